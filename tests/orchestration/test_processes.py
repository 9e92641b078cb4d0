"""Real processes and signals: `dagster job execute`, the multiprocess executor and re-execution."""

import os
import signal
import sys

import dagster as dg
import pytest

from backfill_dagster import EventKind, StopCode
from backfill_dagster.engine import control
from backfill_dagster.orchestration.catalog import load_catalog
from backfill_dagster.orchestration.execute import execute_job
from backfill_dagster.spec import LaunchSpec
from tests.orchestration import location
from tests.orchestration.conftest import Location
from tests.orchestration.location import Bump, Traps
from tests.support.dagster import materializations, observations
from tests.support.items import ask
from tests.support.waiting import wait_until

RETRY = dg.DagsterEventType.STEP_UP_FOR_RETRY


@pytest.fixture
def url(postgresql_url):
    return postgresql_url


@pytest.fixture
def traps(tmp_path):
    return Traps(tmp_path)


@pytest.fixture
def dagster(start_dagster, table, url, tmp_path, monkeypatch):
    table.fill(100)
    monkeypatch.setenv("DATABASE_URL", url)
    monkeypatch.setenv("TRAPS", str(tmp_path))
    return start_dagster(location.__name__)


def events(dagster, kind):
    return dagster.instance.all_logs(dagster.instance.get_runs()[0].run_id, kind)


def test_a_failed_attempt_is_retried_with_the_list_backoff(dagster, table, tmp_path):
    assert dagster.start_job("flaky").wait() == 0, dagster.output()
    calls = list(map(float, (tmp_path / "calls").read_text().split()))
    assert calls[3] - calls[2] >= 0.5
    assert calls[4] - calls[3] >= 1.5
    assert (len(events(dagster, RETRY)), table.column()) == (2, [1] * 100)


def test_terminate_is_not_retried_and_re_execution_is_guarded(dagster, table, url, traps, monkeypatch):
    def re_execute(run_id):
        options = dg.ReexecutionOptions.from_failure(run_id, dagster.instance)
        job = dg.build_reconstructable_job(
            "backfill_dagster.orchestration.execute", "load_job", (location.__name__, "bump")
        )
        return dg.execute_job(job, dagster.instance, reexecution_options=options)

    traps.set(15)
    process = dagster.start_job("bump", {"sleep_ms": 300, "fresh": True})
    traps.caught(15)
    [run] = dagster.instance.get_runs()
    dagster.instance.report_run_canceling(run)
    traps.lift(15)
    assert process.wait() == 1
    stopped = ask(control.status, Bump, url)
    assert (stopped.stop_code, events(dagster, RETRY)) == (StopCode.TERMINATED, [])
    assert dagster.instance.get_run_by_id(run.run_id).status is dg.DagsterRunStatus.CANCELED
    assert 20 <= stopped.processed == sum(table.column()) < 100

    with monkeypatch.context() as patch:
        patch.setattr(Bump, "guard", lambda self: "not today")
        refused = re_execute(run.run_id)
    assert "not today" in refused.get_step_failure_events()[0].step_failure_data.error.message
    assert sum(table.column()) == stopped.processed
    assert re_execute(refused.run_id).success
    assert (ask(control.status, Bump, url).run_id, table.column()) == (stopped.run_id, [1] * 100)
    assert len(materializations(dagster.instance, "bump")) == 1


def test_shards_run_at_once_and_a_killed_one_is_retried(dagster, table, url, traps):
    traps.set(15, 75, 85)
    process = dagster.start_job("bump", {"shards": 2})
    victim, other = traps.caught(15), traps.caught(75)
    assert len({victim, other, process.pid}) == 3
    os.kill(victim, signal.SIGKILL)
    traps.lift(15, 75)
    wait_until(lambda: table.column()[:40] == [1] * 40)
    assert len(events(dagster, RETRY)) == 1

    traps.caught(85)
    process.send_signal(signal.SIGTERM)
    wait_until(lambda: "termination signal" in process.log.read_text())
    traps.lift(85)
    assert process.wait() == 1
    stopped = ask(control.status, Bump, url)
    assert (stopped.stop_code, stopped.processed) == (StopCode.SIGTERM, sum(table.column()))
    assert table.column()[84] == max(table.column()) == 1


def test_ctrl_c_before_the_shards_have_started_is_stored(dagster, url):
    process = dagster.start_job("bump", {"shards": 2, "sleep_ms": 60_000})
    wait_until(lambda: 'Launching subprocess for "bump_backfill.batches[1]"' in process.log.read_text())
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 1
    assert ask(control.status, Bump, url).stop_code is StopCode.CTRL_C


def test_execute_job_hears_shards_in_other_processes(dagster, table, traps, monkeypatch, capfd):
    monkeypatch.setenv("DAGSTER_HOME", str(dagster.home))
    monkeypatch.setattr(sys, "path", list(sys.path))
    catalog, heard = load_catalog(location.__name__), []
    assert execute_job(catalog, "bump", LaunchSpec(settings={"shards": 2}), subscribers=[heard.append]).done
    stored = table.execute("SELECT id FROM backfill_events")
    assert sorted((event.id,) for event in heard) == sorted(stored)
    [run] = dagster.instance.get_runs()
    assert heard[0].kind is EventKind.STARTED
    assert heard[-1].data == {"done": True, "processed": 100, "launch_id": run.run_id}
    assert len({entry.dagster_event.pid for entry in events(dagster, dg.DagsterEventType.STEP_START)}) == 4
    assert capfd.readouterr() == ("", "")


def test_a_dry_run_does_not_take_dagsters_own_log_for_a_side_effect(dagster, table, url):
    class Talking(Bump):
        def process(self, row):
            self.log.info("at row %s", row.id)
            return super().process(row)

    result = Location(dagster.instance, url, [Talking]).run(dry_run=True)
    assert result.success
    assert observations(dagster.instance, "bump")[0]["report_json"]["side_effects"] == []
