"""A fresh `create-dagster` project, with this package installed from its wheel."""

import json
import sqlite3
import sys
import urllib.request
from contextlib import closing, suppress

import pytest

from tests.support.dagster import ROOT, materializations, start_dagster  # noqa: F401
from tests.support.processes import HOST, free_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.e2e


@pytest.mark.timeout(600)
def test_a_dg_project(start_dagster, tmp_path):  # noqa: F811
    def start(*command, folder):
        return dagster.start("sh", "-c", 'cd "$0" && exec "$@"', folder, *command)

    def run(*command, folder=tmp_path / "shop"):
        process = start(*command, folder=folder)
        assert process.wait() == 0, process.log.read_text()
        return process.log.read_text()

    def sensor_has_materialized():
        assert server.poll() is None, server.log.read_text()
        return len(materializations(dagster.instance, "example")) == 2

    def assets():
        query = json.dumps({"query": "{assetNodes {assetKey {path}}}"}).encode()
        request = urllib.request.Request(
            f"http://{HOST}:{port}/graphql", query, {"Content-Type": "application/json"}
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(request, timeout=10) as answer:
            return sorted(node["assetKey"]["path"] for node in json.load(answer)["data"]["assetNodes"])
        return None

    site, project = tmp_path / "site", tmp_path / "shop"
    env = {
        "PYTHONPATH": f"{site}:{project / 'src'}",
        "DAGSTER_DISABLE_TELEMETRY": "1",
        "DAGSTER_DG_UPDATE_CHECK_ENABLED": "0",
        "DG_CLI_CONFIG": str(tmp_path / "dg-user.toml"),
    }
    (tmp_path / "dg-user.toml").write_text("[cli.telemetry]\nenabled = false\n")
    dagster, pip = start_dagster(None, env), [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT, folder=tmp_path)
    run(*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"), folder=tmp_path)
    run("create-dagster", "project", "shop", "--no-uv-sync", folder=tmp_path)

    backfill, package = site / "bin/backfill", project / "src/shop/defs/fixes"
    run("dg", "scaffold", "defs", "backfill_dagster.BackfillsComponent", "fixes")
    assert "src/shop/defs/fixes/later.py" in run(backfill, "new", "later")
    templates = site / "backfill_dagster/cli/templates"
    (package / "example.py").write_text((templates / "example.py.template").read_text())
    with closing(sqlite3.connect(project / "shop.db")) as database:
        database.executescript((templates / "example.sql").read_text().replace("20000", "50"))
    (project / ".env").write_text(f"DATABASE_URL=sqlite:///{project}/shop.db\n")

    run("dg", "check", "defs")
    run("dg", "launch", "--job", "example")
    assert len(materializations(dagster.instance, "example")) == 1
    outside = run("env", "-u", "DAGSTER_HOME", backfill, "run", "example", "--fresh", "--force")
    assert "example is done" in outside

    port = free_port()
    server = start("dg", "dev", "--host", HOST, "--port", port, folder=project)
    wait_until(sensor_has_materialized, timeout=180)
    assert wait_until(assets, timeout=120) == [["example"], ["later"]]
