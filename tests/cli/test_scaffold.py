import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import PROGRAM, ROOT, Cli

cli = Cli()


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def output_of(*arguments):
    """In a process of its own, where `backfills` is the new package and not this repository's."""
    result = subprocess.run([*PROGRAM, *arguments], capture_output=True, text=True, check=False)
    return result.stdout + result.stderr


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_the_example_runs_beside_new_backfills_of_every_kind(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "sqlite:///not-for-the-example.db")
    cli("init")
    for kind in ("row", "batch", "effect"):
        assert cli.json("new", f"my_{kind}", "--kind", kind) == {"created": [f"backfills/my_{kind}.py"]}
    assert "example is done: 20,000 processed, 20,000 changed." in output_of("run", "example")
    assert "my_effect.py:12: NotImplementedError: return a SELECT" in output_of("run", "my_effect")


def test_init_joins_an_existing_project_and_overwrites_nothing():
    Path("workspace.yaml").write_text("load_from:\n  - python_file: shop.py\n")
    Path("dagster.yaml").write_text("# ours\n")
    Path("shop.py").write_text("import dagster as dg\ndefs = dg.Definitions()\n")
    before = contents()
    assert "add the module backfills.definitions" in cli("init").stdout
    assert before.items() < contents().items()
    assert "example is done" in output_of("run", "example")

    Path("backfills/example.py").unlink()
    before = contents()
    assert cli.json("init")["created"] == []
    assert "exists already" in cli("new", "definitions", code=1).stderr
    assert contents() == before


def test_init_leaves_a_location_in_pyproject_in_charge():
    Path("pyproject.toml").write_text('[tool.dagster]\nmodule_name = "shop"\n')
    assert "workspace.yaml" not in cli.json("init")["created"]


@pytest.mark.parametrize(
    "name", ["../up", "User-Slugs", "class", "1st", "", "config", "backfill_control", "example_backfill"]
)
def test_new_refuses_a_bad_name(name):
    cli("init")
    assert "user_slugs" in cli("new", name, code=2).stderr


@pytest.mark.parametrize("name", ["dagster.yaml", "workspace.yaml"])
def test_init_writes_the_configuration_that_this_repository_uses(name):
    cli("init")
    assert Path(name).read_text() == (ROOT / name).read_text()


def test_help_and_init_do_not_import_dagster():
    script = """
import sys
from backfill_dagster.cli import main
for command in ["--help", "run --help", "init"]:
    try:
        main(command.split())
    except SystemExit as exit:
        assert exit.code == 0
assert "dagster" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    assert Path("backfills/example.py").exists()
