import pytest
from click.testing import CliRunner

from backfill_dagster.cli import main


@pytest.mark.parametrize(
    "block",
    [
        '[tool.dagster]\nmodule_name = "tests.cli.definitions"',
        '[tool.dagster]\nmodules = [{type = "module", name = "tests.cli.definitions"}]',
        '[tool.dg.project]\nroot_module = "tests.cli"',
    ],
)
def test_the_module_is_found_as_dagster_finds_it(block, tmp_path, monkeypatch, sqlite_url):
    (tmp_path / "pyproject.toml").write_text(block)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATABASE_URL", sqlite_url)
    assert "There is no backfill named 'nope'" in CliRunner().invoke(main, ["status", "nope"]).output
