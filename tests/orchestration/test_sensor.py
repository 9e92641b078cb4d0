"""The sensor: events, the queue and healing."""

import dagster as dg
import pytest
import sqlalchemy as sa

from backfill_dagster import Status, StopCode
from backfill_dagster.engine import control
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.start import start
from backfill_dagster.errors import InvalidInput
from backfill_dagster.orchestration import ops, relaunch
from backfill_dagster.spec import LaunchSpec
from backfill_dagster.state import tables
from backfill_dagster.status import Launcher
from tests.orchestration.conftest import failure_of
from tests.support.dagster import materializations, observations
from tests.support.items import BumpRows, ask, target_of

RunStatus = dg.DagsterRunStatus


@pytest.fixture
def location(locate, table):
    table.fill(6)
    return locate(BumpRows)


def enqueue(location, retry_failed=False, **settings):
    with target_of(location.cls, location.url) as target:
        return control.enqueue(Launch(target, LaunchSpec({}, settings, retry_failed=retry_failed), "kim"))


def drain(location):
    """Tick and launch until nothing is asked for, and return the results."""
    results = []
    while requests := location.tick().run_requests:
        results += map(location.launch, requests)
        assert len(results) < 8, "it goes round in circles"
    return results


def kinds(location):
    return [seen["event"] for seen in observations(location.instance, "bump") if "event_id" in seen]


def dagster_run(location, status, tags=None):
    """A Dagster run that no process is working on."""
    run = location.instance.create_run_for_job(location.job(), status=status, tags=tags)
    location.instance.report_engine_event("Begun.", run)
    return run


def die(location, table, run, **settings):
    """Leave the state as a worker of this Dagster run does when it is killed."""
    with target_of(location.cls, location.url) as target:
        start(Launch(target, LaunchSpec(settings=settings), "kim", Launcher.AUTOMATIC, run.run_id))
    table.execute(tables.shards.update().values(worker="dead", attempts=tables.shards.c.attempts + 1))


def test_events_arrive_in_order_and_once(location):
    location.run(batch_size=2, max_batches=1)
    location.tick()
    location.run()
    location.tick()
    location.tick()
    assert kinds(location) == ["started", "note", "note", "paused", "resumed", "completed"]


def test_an_event_that_commits_late_is_not_lost(location, table):
    location.run()
    late = table.execute(sa.select(tables.events).order_by(tables.events.c.position))[0]
    table.execute(tables.events.delete().where(tables.events.c.id == late.id))
    location.tick()
    table.execute(tables.events.insert().values(late._asdict()))
    location.tick()
    assert kinds(location) == ["note", "note", "completed", "started"]


def test_a_queued_run_is_a_chain_of_slices_that_starts_fresh_once(location, table):
    location.run()
    enqueue(location, fresh=True, batch_size=2, max_batches=1)
    assert "No daemon" in location.status().queued
    results = drain(location)
    assert len(results) >= 3
    assert all(result.success for result in results)
    assert (table.column(), location.status().started_by, location.status().queued) == ([2] * 6, "kim", None)
    assert len(materializations(location.instance, "bump")) == 2


def test_queued_dry_runs_and_retries(location, table):
    table.execute("UPDATE items SET n = 999 WHERE id = 3")
    request = enqueue(location, dry_run=True)
    drain(location)
    assert table.execute(sa.select(tables.requests.c.report).filter_by(id=request.id))[0].report
    location.run()
    table.execute("UPDATE items SET n = 0 WHERE id = 3")
    enqueue(location, retry_failed=True)
    assert [result.success for result in drain(location)] == [True]
    assert table.column() == [1] * 6


@pytest.mark.parametrize("requested_already", [False, True])
def test_a_cancel_between_slices_ends_the_chain(location, table, requested_already):
    enqueue(location, batch_size=2, max_batches=1)
    location.launch(*location.tick().run_requests)
    waiting = location.tick().run_requests if requested_already else []
    ask(control.cancel, BumpRows, location.url, "kim")
    assert not any(location.launch(request).success for request in waiting)
    assert drain(location) == []
    assert (sum(table.column()), table.execute("SELECT status FROM backfill_runs")) == (2, [("cancelled",)])


def test_a_cancel_as_the_last_batch_commits_leaves_one_final_status(locate, table, url):
    def cancel(event):
        if event.kind == "batch" and sum(table.column()) == 6:
            ask(control.cancel, BumpRows, url, "kim")

    table.fill(6)
    location = locate(BumpRows, subscribers=[cancel])
    enqueue(location, batch_size=2)
    assert [result.success for result in drain(location)] == [False]
    assert [kind for kind in kinds(location) if kind in {"completed", "cancelled"}] == ["cancelled"]
    assert table.execute("SELECT status FROM backfill_runs") == [("cancelled",)]


def test_a_request_outlives_dagster_runs_that_never_plan_but_not_for_ever(location):
    enqueue(location)
    keys = set()
    for _ in range(relaunch.MISFIRES):
        [request] = location.tick().run_requests
        keys.add(request.run_key)
        run = dagster_run(location, RunStatus.STARTING, request.tags)
        assert not location.tick().run_requests
        location.instance.report_run_failed(run)
    assert len(keys) == relaunch.MISFIRES
    assert not location.tick().run_requests
    assert location.status().queued is None
    location.tick()
    assert "could not start it" in observations(location.instance, "bump")[-1]["message"]


def test_a_slice_that_ends_during_the_tick_is_not_launched_again(location, table, monkeypatch):
    def run_then_dispatch(self, pending):
        location.launch(first)
        return dispatch(self, pending)

    enqueue(location, fresh=True)
    [first], dispatch = location.tick().run_requests, relaunch.Relauncher.dispatch
    monkeypatch.setattr(relaunch.Relauncher, "dispatch", run_then_dispatch)
    assert not location.tick().run_requests
    assert table.column() == [1] * 6


def test_terminating_a_waiting_slice_ends_the_chain(location):
    enqueue(location, batch_size=2, max_batches=1)
    location.launch(*location.tick().run_requests)
    [request] = location.tick().run_requests
    dagster_run(location, RunStatus.CANCELED, request.tags)
    assert drain(location) == []
    assert (location.status().stop_code, location.status().queued) == (StopCode.TERMINATED, None)


def test_a_dead_run_is_healed_with_its_own_settings(location, table):
    die(location, table, dagster_run(location, RunStatus.FAILURE), batch_size=2)
    assert [result.success for result in drain(location)] == [True]
    assert (location.status().batches, table.column()) == (3, [1] * 6)


def test_healing_ends_with_the_tries(location, table):
    die(location, table, dagster_run(location, RunStatus.FAILURE), tries=1)
    assert [result.success for result in drain(location)] == [False]
    assert (location.status().status, sum(table.column())) == (Status.FAILED, 0)


def test_no_healing_beside_a_pending_retry_or_after_terminate(location, table):
    die(location, table, dagster_run(location, RunStatus.FAILURE, {"dagster/will_retry": "true"}))
    assert drain(location) == []
    die(location, table, dagster_run(location, RunStatus.CANCELED))
    assert drain(location) == []
    assert location.status().stop_code is StopCode.TERMINATED


def test_no_healing_beside_a_live_worker(locate, table):
    def tick(event):
        if event.kind == "batch":
            asked.extend(location.tick().run_requests)

    table.fill(6)
    location, asked = locate(BumpRows, subscribers=[tick]), []
    enqueue(location, batch_size=2)
    assert location.run(batch_size=2).success
    assert asked == []
    assert "started" in kinds(location)


def test_a_dagster_run_that_stays_started_gets_a_margin(location, table, monkeypatch):
    run = dagster_run(location, RunStatus.STARTED)
    die(location, table, run)
    assert drain(location) == []
    monkeypatch.setattr(relaunch, "LEASES_OF_SILENCE", 0)
    assert [result.success for result in drain(location)] == [True]
    assert location.instance.get_run_by_id(run.run_id).status is RunStatus.FAILURE


def test_a_killed_run_that_a_person_took_over_frees_its_place_in_the_queue(location, table, monkeypatch):
    run = dagster_run(location, RunStatus.STARTED)
    die(location, table, run)
    location.run()
    location.tick()
    assert location.instance.get_run_by_id(run.run_id).status is RunStatus.STARTED
    monkeypatch.setattr(relaunch, "SILENT_SECONDS", 0)
    location.tick()
    assert location.instance.get_run_by_id(run.run_id).status is RunStatus.FAILURE


def test_a_retry_that_was_withdrawn_while_its_run_waited_changes_nothing(location, table):
    table.execute("UPDATE items SET n = 999 WHERE id = 3")
    location.run()
    table.execute("UPDATE items SET n = 0 WHERE id = 3")
    enqueue(location, retry_failed=True)
    [request] = location.tick().run_requests
    ask(control.cancel, BumpRows, location.url, "kim")
    assert "withdrawn" in failure_of(location.launch(request))[1].message
    assert table.column() == [1, 1, 0, 1, 1, 1]


def test_a_queued_retry_that_fails_is_answered_with_its_error(locate, table):
    class Down(BumpRows):
        def before_batch(self):
            raise RuntimeError("down")

    table.fill(6, n=lambda i: 999 * (i == 3))
    locate(BumpRows).run()
    location = locate(Down)
    enqueue(location, retry_failed=True)
    assert len(drain(location)) == 1
    assert "down" in table.execute(sa.select(tables.requests.c.refusal))[0].refusal


@pytest.mark.parametrize("completed", [False, True])
@pytest.mark.parametrize("hook", ["after_run", "verify"])
def test_a_chain_ends_when_a_last_hook_raises(locate, table, hook, completed):
    table.fill(6)
    location = locate(type("Broken", (BumpRows,), {hook: lambda _: 1 / 0, "backoff": 0}))
    if completed:
        location.run()
    enqueue(location)
    assert [result.success for result in drain(location)] == [False]
    assert location.status().queued is None


@pytest.mark.parametrize("queued", [False, True])
def test_a_run_whose_workers_cannot_begin_is_not_relaunched_for_ever(location, table, monkeypatch, queued):
    def refuse(*_):
        raise InvalidInput("TOKEN is not set on this machine.")

    monkeypatch.setattr(ops, "walk", refuse)
    if queued:
        enqueue(location)
    else:
        die(location, table, dagster_run(location, RunStatus.FAILURE))
    drain(location)
    assert (location.status().status, location.status().queued) == (Status.FAILED, None)


def test_the_history_of_a_healed_run_has_the_death_and_an_automatic_restart(location, table):
    enqueue(location)
    [request] = location.tick().run_requests
    run = dagster_run(location, RunStatus.FAILURE, request.tags)
    die(location, table, run)
    table.execute(tables.requests.update().values(run_id=location.status().run_id, launch_id=run.run_id))
    assert [result.success for result in drain(location)] == [True]
    events = table.execute(sa.select(tables.events).order_by(tables.events.c.position))
    death, restart = [event for event in events if event.kind in {"interrupted", "resumed"}]
    assert (death.kind, "died" in death.message) == ("interrupted", True)
    assert (restart.actor, "automatically" in restart.message) == (None, True)


def test_a_queued_resume_keeps_the_runs_pace_in_every_slice(location, table):
    location.run(batch_size=1, max_batches=1)
    enqueue(location, resume=True, max_batches=2)
    drain(location)
    assert (location.status().done, location.status().batches) == (True, 6)


def test_a_queued_retry_keeps_its_choice_of_rows(location, table):
    table.execute("UPDATE items SET n = 999 WHERE id IN (3, 4)")
    location.run()
    table.execute("UPDATE items SET n = 0 WHERE id IN (3, 4)")
    with target_of(BumpRows, location.url) as target:
        control.enqueue(Launch(target, LaunchSpec(retry_failed=True, retry_keys=["4"])))
    drain(location)
    assert table.column() == [1, 1, 0, 1, 1, 1]
