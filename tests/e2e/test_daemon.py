"""The real daemon, on PostgreSQL storage, heals what is killed."""

import os
import signal

import dagster as dg
import pytest

from backfill_dagster.engine import control
from backfill_dagster.engine.launch import Launch
from tests.orchestration import location
from tests.orchestration.location import Bump, Traps
from tests.support.dagster import Dagster, materializations, observations
from tests.support.items import ask, target_of
from tests.support.processes import HOST, free_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.e2e


@pytest.fixture
def url(postgresql_url):
    return postgresql_url


@pytest.fixture
def dagster(table, url, new_database, tmp_path):
    table.fill(100)
    env = {"DATABASE_URL": url, "TRAPS": str(tmp_path)}
    with Dagster(tmp_path, location.__name__, env, storage=new_database("postgresql")) as dagster:
        yield dagster
        print(dagster.output())  # shown if the test failed


def wait_until_materialized(dagster):
    wait_until(lambda: materializations(dagster.instance, "bump"), timeout=180)


def test_a_queued_run_outlives_sigkill_and_sigterm(dagster, table, url, tmp_path):
    def kinds():
        return [seen["event"] for seen in observations(dagster.instance, "bump") if "event_id" in seen]

    traps = Traps(tmp_path)
    traps.set(25, 55)
    with target_of(Bump, url) as target:
        control.enqueue(Launch(target))
    dagster.start_daemon()
    for row, number in [(25, signal.SIGKILL), (55, signal.SIGTERM)]:
        os.kill(traps.caught(row), number)
        traps.lift(row)
    wait_until_materialized(dagster)
    assert table.column() == [1] * 100
    assert table.execute("SELECT status FROM backfill_runs") == [("completed",)]
    wait_until(lambda: "completed" in kinds())
    after_the_kill = ["interrupted", "resumed", "paused", "resumed", "completed"]
    assert kinds() == ["requested", "started", "note", *after_the_kill]  # The note names the lane.
    assert len(dagster.instance.get_runs()) == 3


def test_two_celery_workers_share_four_shards_and_one_is_killed(dagster, table, url, tmp_path):
    port = free_port()
    dagster.start("redis-server", "--bind", HOST, "--port", port, "--save", "", "--dir", tmp_path)
    broker = dagster.env["BROKER"] = f"redis://{HOST}:{port}/0"
    celery = ["celery", "-A", "dagster_celery.app", "--broker", broker, "--result-backend", broker, "worker"]
    options = ["--queues", "dagster", "--concurrency", "1", "--prefetch-multiplier", "1", "--without-mingle"]
    workers = [dagster.start(*celery, *options, "--hostname", name) for name in ("one", "two")]
    traps, rows = Traps(tmp_path), (15, 40, 65, 90)
    traps.set(*rows)
    dagster.start_job("bump", {"shards": 4, "lease_seconds": 0.5})
    dagster.start_daemon()

    wait_until(lambda: len(ask(control.status, Bump, url).workers) == 2 == len(traps.workers()), timeout=120)
    assert {os.getpgid(pid) for pid in traps.workers()} == {worker.pid for worker in workers}
    os.killpg(workers[0].pid, signal.SIGKILL)
    traps.lift(*rows)
    wait_until_materialized(dagster)
    assert table.column() == [1] * 100
    assert table.execute("SELECT count(*) FROM backfill_shards") == [(4,)]
    assert dagster.instance.get_runs()[-1].status is dg.DagsterRunStatus.FAILURE
