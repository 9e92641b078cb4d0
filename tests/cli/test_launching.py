import pytest

from backfill_dagster.cli import flags
from tests.cli.conftest import every_database


@every_database
def test_a_run_is_sliced_paused_resumed_and_required(cli, table):
    table.fill(10)
    assert cli.json("status", "bump")["status"] == "not_started"
    sliced = cli.json("run", "bump", "--batch-size", 3, "--max-batches", 2)
    assert (sliced["processed"], sliced["stop_code"]) == (6, "max_batches")
    assert "bump is paused" in cli("require", "bump", code=1).stdout

    assert "a deploy" in cli("pause", "bump", "--reason", "a deploy").stdout
    assert "backfill resume bump" in cli("run", "bump", code=1).stderr
    resumed = cli("resume", "bump")
    assert resumed.stdout == "bump is done: 10 processed, 10 changed.\n"
    assert f"Resumed run {sliced['run_id']}" in resumed.stderr
    assert "\x1b" not in resumed.output

    assert cli.json("run", "bump")["run_id"] == sliced["run_id"]
    assert cli.json("require", "bump")["done"]
    assert "10 of 10 rows" in cli("status", "bump").stdout
    assert table.column() == [1] * 10


def test_a_cancelled_run_needs_fresh(cli, table):
    table.fill(4)
    assert "nothing to cancel" in cli("cancel", "bump", code=1).stderr
    cli("run", "bump", "--batch-size", 2, "--max-batches", 1)
    assert cli.json("cancel", "bump")["status"] == "cancelled"
    assert "--fresh" in cli.json("run", "bump", code=1)["error"]
    cli("run", "bump", "--fresh")
    assert table.column() == [2, 2, 1, 1]


def test_parameters_come_from_values_files_and_stdin(cli, table, tmp_path):
    table.fill(4)
    (tmp_path / "ids.csv").write_bytes(b"\xef\xbb\xbfid,note\r\n1,a\r\n99,b")
    summary = cli.json("run", "chosen", "--param", f"ids=@{tmp_path}/ids.csv", "--param", "slug=@@a=b")
    assert summary["params"] == {"ids": [1, 99], "slug": "@a=b"}
    assert summary["unmatched_ids"] == {"ids": ["99"]}
    cli("run", "chosen", "--param", "ids=@-", stdin="3\n")
    assert table.column() == [1, 0, 1, 0]


def test_a_dry_run_reports_and_changes_nothing(cli, table):
    table.fill(3)
    assert "n: 0 → 1" in cli("run", "bump", "--dry-run").stdout
    assert cli.json("run", "bump", "--dry-run", "--samples", 1)["dry_run"]
    assert cli.json("status", "bump")["status"] == "not_started"
    assert table.column() == [0, 0, 0]


def test_a_queued_run_waits_for_the_daemon_until_it_is_withdrawn(cli, table):
    table.fill(3)
    assert "is queued" in cli("run", "bump", "--queue").stdout
    assert "No daemon has picked it up" in cli("status", "bump").stdout
    assert cli.json("cancel", "bump")["queued"] is None
    assert table.column() == [0, 0, 0]


def test_one_refused_tenant_leaves_the_others_working(cli, table):
    table.fill(3, name={1: "acme", 2: "closed", 3: "zeta"}.get)
    acme, closed, zeta = cli("run", "by_name", "--all-tenants", code=1).stdout.splitlines()
    assert ("is done" in acme, "it is closed" in closed, "is done" in zeta) == (True, True, True)
    assert table.column() == [1, 0, 1]
    assert [summary["done"] for summary in cli.json("status", "by_name")] == [True, False, True]
    assert cli.json("status", "by_name", "--tenant", "acme")["done"]
    assert "2 of 3 tenants done" in cli("list").stdout
    cli("require", "by_name", "--tenant", "acme")
    cli("require", "by_name", code=1)


def test_all_tenants_pauses_and_resumes_only_unfinished_runs(cli, table):
    table.fill(4, name=lambda n: "acme" if n < 4 else "zeta")
    cli("run", "by_name", "--tenant", "acme", "--batch-size", 1, "--max-batches", 1)
    assert [s["tenant"] for s in cli.json("pause", "by_name", "--all-tenants")] == ["acme"]
    assert [s["tenant"] for s in cli.json("resume", "by_name", "--all-tenants")] == ["acme"]
    assert table.column() == [1, 1, 1, 0]


def test_only_the_settings_given_are_passed_on():
    given = {"backoff": "10, 60", "batch_size": "5", "force": True, "tries": None}
    assert flags.read_settings(given) == {"backoff": [10, 60], "batch_size": 5, "force": True}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run bumb", "Did you mean 'bump'?"),
        ("run bump --batch-sise 1", "--batch-size"),
        ("run bump --batch-size 0", "--batch-size: Input should be greater than or equal to 1"),
        ("run bump --max-rows 5", "No such option"),
        ("run bump --resume --fresh", "choose one"),
        ("run bump --tenant acme", "has no tenants"),
        ("run bump --all-tenants", "has no tenants"),
        ("run by_name", "needs a tenant"),
        ("run by_name --tenant iten", "Did you mean 'item'?"),
        ("run by_name --tenant item --all-tenants", "not both"),
        ("run chosen", "ids: is required"),
        ("run chosen --param ids", "KEY=VALUE"),
        ("run chosen --param ids=1 --param ids=2", "twice"),
        ("run chosen --param ids=@absent.csv", "cannot read 'absent.csv'"),
        ("run chosen --param ids=4.2E+15", "rounded"),
        ("retry", "either a run's id or --all"),
        ("retry bump", "backfill retry-failed bump"),
        ("retry abc123", "No failed run has the id"),
        ("retry-failed by_name --key 1 --all-tenants", "--tenant"),
        ("status --tenant iten", "Did you mean 'item'?"),
    ],
)
def test_bad_usage_names_its_cause_and_changes_nothing(cli, table, command, cause):
    table.fill(1)
    result = cli(*command.split(), code=2)
    assert cause in result.stderr
    assert (result.stdout, table.column()) == ("", [0])


def test_resume_takes_a_flag_that_puts_a_setting_back_to_its_default(cli, table):
    table.fill(3)
    cli("run", "bump", "--batch-size", 1, "--max-batches", 1, "--sleep-ms", 2000)
    result = cli("resume", "bump", "--sleep-ms", 0, "--max-batches", 1)
    assert "sleep_ms" not in table.execute("SELECT settings FROM backfill_runs")[0].settings
    assert "`sleep_ms` was 2000 and is now 0" in result.stderr


def test_a_queued_dry_run_is_withdrawn_by_itself_or_with_the_run(cli, table):
    table.fill(3)
    cli("run", "bump", "--batch-size", 1, "--max-batches", 1)
    cli("run", "bump", "--dry-run", "--queue")
    assert "A dry run by" in cli.json("pause", "bump")["queued"]
    withdrawn = cli.json("cancel", "bump", "--queued")
    assert (withdrawn["status"], withdrawn["queued"]) == ("paused", None)
    assert "nothing to withdraw" in cli("cancel", "bump", "--queued", code=1).stderr
    cli("run", "bump", "--dry-run", "--queue")
    cancelled = cli.json("cancel", "bump")
    assert (cancelled["status"], cancelled["queued"]) == ("cancelled", None)


def test_resume_refuses_another_value_even_if_it_is_the_default(cli, table):
    table.fill(2)
    chosen = ["run", "stepped", "--batch-size", 1]
    cli(*chosen, "--param", "step=5", "--max-batches", 1)
    assert "stored parameters" in cli(*chosen, "--resume", "--param", "step=1", code=2).stderr
    assert table.column() == [5, 0]
