def test_only_the_default_run_or_the_named_one_opens_the_gate(cli, table):
    table.fill(2)
    cli("run", "stepped", "--param", "step=2")
    assert "only with other parameters" in cli("require", "stepped", code=1).output
    assert "is done" in cli("require", "stepped", "--param", "step=2").output
    assert "required parameters" in cli("require", "chosen", code=2).output
