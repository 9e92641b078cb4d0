"""The command line in a project that `dg` manages, and the `.env` file."""

import os
from pathlib import Path

import pytest

from tests.cli.test_scaffold import _empty_folder, cli, contents, output_of  # noqa: F401

DEFINITIONS = """
from pathlib import Path
import dagster as dg

@dg.definitions
def defs():
    return dg.load_from_defs_folder(path_within_project=Path(__file__).parent)
"""


@pytest.fixture
def defs(_empty_folder):  # noqa: F811
    folder = Path("src/shop/defs")
    folder.mkdir(parents=True)
    Path("pyproject.toml").write_text(
        '[tool.dg]\ndirectory_type = "project"\n[tool.dg.project]\nroot_module = "shop"\n'
    )
    for package in (folder, folder.parent):
        (package / "__init__.py").touch()
    (folder.parent / "definitions.py").write_text(DEFINITIONS)
    return folder


def test_init_and_new_on_the_src_layout(defs):
    assert "backfill init" in cli("new", "later", code=2).stderr
    assert "src/shop/defs/backfills/defs.yaml" in cli.json("init")["created"]
    assert cli.json("new", "later") == {"created": ["src/shop/defs/backfills/later.py"]}
    before = contents()
    assert (cli.json("init")["created"], contents()) == ([], before)
    assert "example is done: 20,000 processed" in output_of("run", "example")


def test_a_mistake_in_the_component_is_named(defs):
    cli("init")
    with (defs / "backfills/defs.yaml").open("a") as file:
        file.write("    prodution: true\n")
    said = output_of("list")
    assert "Did you mean 'production'" in said
    assert len(said) < 300, said


def test_new_follows_the_components_package(defs):
    Path("src/shop/fixes").mkdir()
    (defs / "defs.yaml").write_text(
        "type: backfill_dagster.BackfillsComponent\nattributes: {package: shop.fixes}"
    )
    assert cli.json("new", "later") == {"created": ["src/shop/fixes/later.py"]}


def test_init_hides_no_definitions(defs):
    (defs / "backfills").mkdir()
    (defs / "backfills/assets.py").touch()
    assert "dg scaffold defs" in cli("init", code=1).stderr


def test_the_env_file_wins_as_in_dagster(monkeypatch, url, table):
    table.fill(1)
    Path(".env").write_text(f"export DATABASE_URL='{url}'\nWITHOUT_A_VALUE\n")
    monkeypatch.setenv("DATABASE_URL", "sqlite:///missing.db")
    result = cli("-m", "tests.cli.definitions", "migrate")
    assert "Using DATABASE_URL from .env" in result.stderr
    assert table.execute("SELECT count(*) FROM backfill_runs") == [(0,)]
    assert os.environ["DATABASE_URL"] == "sqlite:///missing.db"
