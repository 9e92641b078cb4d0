"""The command line in a project that `dg` manages, and the `.env` file."""

import os
import subprocess
import sys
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
ATTRIBUTES = """
  lag_monitor: {replica_urls: [{env: REPLICA_URL}], lag_hard: 70}
  databases: {billing: {url: {env: BILLING_URL}, production: true}}
  lag_monitors: {billing: {lag_hard: 80}}
  settings: {sleep_ms: 20}
  tags: {env: live}
  owners: ["team:shop"]
  group_name: repairs
  key_prefix: [shop, fixes]
  pool: slow
  automation_condition: "{{ dg.AutomationCondition.on_missing() }}"
"""
INSPECTION = """
import dagster as dg
from shop.definitions import defs

defs = defs()
dg.Definitions.validate_loadable(defs)
[spec], catalog = defs.resolve_all_asset_specs(), defs.resources["backfill_catalog"]
assert (spec.key.path, spec.group_name) == (["shop", "fixes", "example"], "repairs")
assert (spec.tags["env"], spec.owners) == ("live", ["team:shop"])
assert spec.automation_condition.get_label() == "on_missing"
assert (catalog.defaults, catalog.lag_monitors[None].lag_hard) == ({"sleep_ms": 20}, 70)
assert isinstance(catalog.lag_monitors[None].replica_urls[0], dg.EnvVar)
billing = catalog.databases["billing"]
assert (billing.url.env_var_name, billing.production) == ("BILLING_URL", True)
assert catalog.lag_monitors["billing"].lag_hard == 80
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


def test_the_component_passes_its_attributes_on(defs):
    cli("init")
    with (defs / "backfills/defs.yaml").open("a") as file:
        file.write(ATTRIBUTES)
    done = subprocess.run(
        [sys.executable, "-c", INSPECTION], cwd="src", capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr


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


@pytest.mark.parametrize("in_shell", [None, "DATABASE_URL", "ADDRESS"])
def test_the_env_file_gives_only_what_the_shell_does_not(monkeypatch, url, table, in_shell):
    table.fill(1)
    address = "sqlite:///missing.db" if in_shell else url
    Path(".env").write_text(f"export ADDRESS='{address}'\nDATABASE_URL=${{ADDRESS}}\nWITHOUT_A_VALUE\n")
    monkeypatch.delenv("DATABASE_URL", raising=False)
    if in_shell:
        monkeypatch.setenv(in_shell, url)
    result = cli("-m", "tests.cli.definitions", "migrate")
    assert (f"Using {in_shell} from the shell" in result.stderr) if in_shell else not result.stderr
    assert table.execute("SELECT count(*) FROM backfill_runs") == [(0,)]
    assert {"ADDRESS", "DATABASE_URL"} & set(os.environ) == {in_shell} - {None}
