import shutil
import sys
from contextlib import suppress

import dagster as dg
import pytest
from dagster_graphql import DagsterGraphQLClient

from tests.support.dagster import ROOT, materializations, start_dagster  # noqa: F401
from tests.support.processes import HOST, free_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.e2e


def test_a_fresh_clone_materializes(start_dagster, tmp_path):  # noqa: F811
    def launched():
        assert make.poll() is None, make.log.read_text()
        with suppress(Exception):  # The server is not up yet.
            return DagsterGraphQLClient(HOST, port).submit_job_execution("user_slugs")
        return None

    clone, port = tmp_path / "clone", free_port()
    shutil.copytree(ROOT / "backfills", clone / "backfills")
    for name in ("Makefile", "pyproject.toml", "dagster.yaml", "workspace.yaml"):
        shutil.copy(ROOT / name, clone)
    dagster = start_dagster(None, {"DATABASE_URL": "", "DAGSTER_CLI_DEV_PORT": str(port)})
    # The environment of these tests stands in for the one that `make install` builds.
    make = dagster.start("make", "-C", clone, "--old-file=install", "dev", f"VENV={sys.prefix}")
    run_id = wait_until(launched, timeout=120)
    with dg.DagsterInstance.from_config(str(clone / ".dagster")) as instance:
        wait_until(lambda: instance.get_run_by_id(run_id).is_finished, timeout=110)
        assert instance.get_run_by_id(run_id).is_success, make.log.read_text()
        assert len(materializations(instance, "user_slugs")) == 1
