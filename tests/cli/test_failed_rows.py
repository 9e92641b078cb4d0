import pytest

from tests.cli.definitions import ESCAPED, HOSTILE, labels


def keys(report):
    return sorted(row["key"] for row in report["rows"])


def test_failed_rows_are_listed_retried_and_forgotten(cli, table):
    table.fill(6, name=lambda n: "bad" if n > 1 else "item")
    assert "backfill failed bump" in cli("run", "bump", code=1).stdout
    assert keys(cli.json("failed")) == ["2", "3", "4", "5", "6"]
    listed = cli("failed", "bump", "--limit", 2, "--trace").stdout
    assert listed.count("ValueError: a bad item") == 2
    assert "There are more" in listed
    assert "in process" in listed

    table.execute("UPDATE items SET name = 'item'")
    assert cli.json("retry-failed", "bump", "--key", 2, code=1)["failed"] == 4
    assert cli.json("forget", "bump", "--key", 3)["forgotten"] == 1
    assert table.column() == [1, 1, 0, 0, 0, 0]
    assert cli.json("retry-failed", "bump", "--limit", 1, code=1)["failed"] == 2
    assert "bump is done" in cli("forget", "bump", "--all").stdout
    assert cli("failed").stdout == "Nothing has failed.\n"


def test_a_retry_over_two_runs_reports_the_rows_of_both(cli, table):
    table.fill(3, n=999)
    for ids in ("1", "2,3"):
        cli("run", "chosen", "--param", f"ids={ids}", code=1)
    assert cli.json("retry-failed", "chosen", code=1)["failed"] == 3
    table.execute("UPDATE items SET n = 0")
    assert "chosen is done: 3 processed, 3 changed." in cli("retry-failed", "chosen").stdout


@pytest.mark.parametrize("drop_first", [False, True])
def test_a_failed_run_is_retried_or_dropped(cli, table, drop_first):
    table.fill(2, name="outage")
    run_id = cli.json("run", "bump", code=1)["run_id"]
    assert "the service is down" in cli("failed").stdout
    table.execute("UPDATE items SET name = 'item'")
    if drop_first:
        assert cli.json("forget", run_id) == {"runs": [run_id]}
        assert cli.json("retry", "--all") == []
    assert cli.json(*(["run", "bump"] if drop_first else ["retry", run_id]))["run_id"] == run_id
    assert table.column() == [1, 1]


def test_rows_in_doubt_are_confirmed_or_released(cli, table):
    table.fill(3, name=lambda n: "bad" if n > 1 else "item")
    cli("run", "send", code=1)
    assert "no answer" in cli("doubts", "send").stdout
    assert cli.json("doubts", "send", "--confirm", "--key", 2)["confirmed"] == 1
    assert keys(cli.json("doubts", "send")) == ["3"]
    assert cli.json("doubts", "send", "--release", "--all")["released"] == 1
    table.execute("UPDATE items SET name = 'item'")
    cli("retry-failed", "send")
    assert table.column() == [1, 0, 1]


def test_nothing_is_settled_without_its_key_or_all(cli, table):
    table.fill(2, name="bad")
    cli("run", "bump", code=1)
    cli("run", "send", code=1)
    for command in [
        "forget",
        "forget bump",
        "forget --key 1",
        "forget bump --key 1 --all",
        "forget bump --key 1 --key 7",
        "forget bumb --all",
        "doubts send --confirm",
        "doubts send --all",
        "doubts send --confirm --release --all",
        "doubts send --release --all --limit 1",
        "doubts send --release --key 1 --key 7",
    ]:
        cli(*command.split(), code=2)
    assert cli.json("forget", "--all") == {"runs": []}
    assert keys(cli.json("failed")) == keys(cli.json("doubts", "send")) == ["1", "2"]


def test_keys_tenants_and_errors_stay_text(cli, table):
    table.fill(1, name=HOSTILE)
    labels.create(table.engine)
    table.execute(labels.insert().values(code=HOSTILE))
    for command, code in [("run labels", 1), ("failed", 0), ("status", 0), ("run by_name --all-tenants", 0)]:
        output = cli(*command.split(), code=code).output
        assert ESCAPED in output
        assert output.replace("\n", "").isprintable()
    assert "Add one to [each] item." in cli("list").stdout
    assert keys(cli.json("failed", "labels")) == [HOSTILE]
    assert cli.json("forget", "labels", "--key", HOSTILE)["forgotten"] == 1
