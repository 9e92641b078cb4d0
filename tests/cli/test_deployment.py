import sys

import pytest
import sqlalchemy as sa

from tests.cli.conftest import MODULE, Cli, every_database
from tests.support.processes import free_port


@every_database
def test_migrate_creates_the_state_tables_once(cli, table):
    assert [result["applied"] for result in cli.json("migrate")] == [[1, 2]]
    assert "already up to date" in cli("migrate").stdout
    assert sa.inspect(table.engine).has_table("backfill_runs")


@every_database
def test_the_printed_script_does_what_migrate_does(cli, table):
    script = cli("migrate", "--sql").stdout
    assert not sa.inspect(table.engine).has_table("backfill_runs")
    for statement in filter(str.strip, script.split(";")):
        table.execute(statement)
    assert [result["applied"] for result in cli.json("migrate")] == [[]]


def test_prune_trims_history_and_redoes_nothing(cli, table):
    table.fill(2)
    cli("run", "bump")
    assert cli.json("prune") == {"deleted": 0}
    assert cli.json("prune", "--hours", 0)["deleted"] > 0
    cli("run", "bump")
    assert table.column() == [1, 1]


def test_doctor_fails_only_on_a_problem(cli, table):
    assert "problem" not in {finding["level"] for finding in cli.json("doctor", "bump")}
    assert "labels" in cli("doctor", "labels", code=1).stdout


@pytest.mark.parametrize(
    ("command", "code"),
    [("list", 0), *((c, 1) for c in ["run bump", "status bump", "status", "failed", "migrate", "doctor"])],
)
def test_an_unreachable_database_is_named_without_its_password(monkeypatch, command, code):
    monkeypatch.setenv("DATABASE_URL", f"postgresql://app:hunter2@127.0.0.1:{free_port()}/shop")
    output = Cli("-m", MODULE)(*command.split(), code=code).output
    assert "Cannot connect" in output
    assert "hunter2" not in output


def test_an_unset_variable_is_named():
    assert "DATABASE_URL" in Cli("-m", MODULE)("status", "bump", code=2).stderr


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "backfill-dagster[console]" in cli("console", code=1).stderr


def test_storage_that_needs_an_extra_names_it(cli, table, tmp_path, monkeypatch):
    storage = f"postgresql+psycopg2://dagster@127.0.0.1:{free_port()}/dagster"
    (tmp_path / "dagster.yaml").write_text(f"storage: {{postgres: {{postgres_url: '{storage}'}}}}")
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "dagster_postgres", None)
    assert "backfill-dagster[postgres-storage]" in cli("run", "bump", code=1).stderr


def test_definitions_that_cannot_be_imported_are_explained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken_defs.py").write_text("\nraise KeyError('mysql://app:hunter2@127.0.0.1/shop')")
    error = Cli("-m", "broken_defs")("list", code=1).stderr
    assert "broken_defs.py:2" in error
    assert "hunter2" not in error
    assert "absent_defs" in Cli("-m", "absent_defs")("list", code=2).stderr
    assert "backfill init" in Cli()("list", code=2).stderr
    (tmp_path / "workspace.yaml").write_text("load_from: [")
    assert "workspace.yaml cannot be read" in Cli()("list", code=2).stderr
