"""The steps of a launch after `plan`: walk each shard, then finish. Each can run in its own process."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from backfill_dagster.backfill import overrides
from backfill_dagster.database import faults
from backfill_dagster.database.collection import Collection
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.session import run_hook
from backfill_dagster.database.windows import Windows, windows_for
from backfill_dagster.engine.attempts import attempt, run_of, summary_of
from backfill_dagster.engine.busy import persistently
from backfill_dagster.engine.heap import frozen_heap
from backfill_dagster.engine.journal import HOOK_LIMITS, journal
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.loop import Loop
from backfill_dagster.engine.plan import refuse_changed_walk
from backfill_dagster.engine.retry_windows import RetryWindows
from backfill_dagster.engine.survey import objection_in, read_collection
from backfill_dagster.engine.target import session_on
from backfill_dagster.engine.worker import Hold, Worker
from backfill_dagster.events import EventKind
from backfill_dagster.privacy import scrub
from backfill_dagster.state import failures, liveness, queue, runs, tables, tally
from backfill_dagster.status import Status, Stop, Summary


def work(launch: Launch, shard: int) -> Summary:
    """Walk one shard until it is finished or the run stops. Raises AttemptFailed if it should run again."""
    run = run_of(launch)
    attempt(launch, run, shard, _walk)
    return summary_of(launch, run.id)


def finish(launch: Launch) -> Summary:
    """Complete the run if every shard is finished, and see whether it is done."""
    run, database = run_of(launch), launch.target.database
    with database.reading() as connection:
        walked = all(
            s.finished for s in liveness.read_shards(database, connection, tables.runs.c.id == run.id)
        )
    if walked and not run.verified:
        attempt(launch, run, 0, _conclude, any_status=run.status == Status.COMPLETED)
    summary = summary_of(launch, run.id)
    if launch.request_id and summary.status is Status.COMPLETED:
        with journal(launch.target) as entries:
            queue.close(entries.connection, launch.request_id)
    return summary


def retry_rows(hold: Hold, due: dict[KeyValue, int]) -> Stop | None:
    return (
        _loop(hold, lambda collection: RetryWindows(collection, hold.run.id, due), retrying=True)
        if due
        else None
    )


def verify(hold: Hold) -> None:
    """A completed run with no rows left over is done once `verify` passes."""
    target, backfill, problem = hold.launch.target, hold.backfill, None
    with target.database.reading(HOOK_LIMITS) as connection:
        run = runs.get(connection, hold.run.id)
        if run.status != Status.COMPLETED or run.verified or tally.total(connection, run.id).left_over:
            return
        try:
            with session_on(backfill, target.database, connection) as session:
                problem = objection_in(run_hook(session, backfill.verify), "it returned a false value")
        except Exception as error:
            if faults.classify(target.database.dialect, error) in faults.PASSING:
                raise
            problem = target.describe(error)
    problem = problem and f"`verify` did not pass: {scrub(problem, target.secrets).rstrip('.')}."
    with journal(target) as entries:
        runs.update(entries.connection, run, verified=not problem, verify_problem=problem)
        summary = entries.summary(run.id)
        entries.say(
            EventKind.COMPLETED, run.id, summary.sentence(), done=summary.done, processed=summary.processed
        )


def _walk(hold: Hold) -> Stop | None:
    last = hold.lease.last_key
    return _loop(hold, partial(windows_for, last=last), retrying=False) if last else None


def _loop(hold: Hold, windows: Callable[[Collection], Windows], *, retrying: bool) -> Stop | None:
    target = hold.launch.target
    collection = read_collection(target, hold.backfill)
    refuse_changed_walk(target, hold.run, collection)
    with target.database.connect() as connection:
        worker = Worker(hold, connection, collection, windows(collection), retrying=retrying)
        try:
            with worker.watchdog, frozen_heap():
                return persistently(target.database, partial(Loop, worker)).run()
        finally:
            connection.invalidate()  # so that nothing of this worker's session is handed on


def _conclude(hold: Hold) -> Stop | None:
    target, backfill = hold.launch.target, hold.backfill
    if getattr(backfill, "idempotent", False):
        with target.database.reading() as connection:
            doubts = failures.chosen(connection, failures.matching(hold.run.id, in_doubt=True))
        if stop := retry_rows(hold, doubts):
            return stop
    with journal(target, HOOK_LIMITS) as entries:
        connection = entries.connection
        run = runs.get(connection, hold.run.id)
        if (
            run.status == Status.RUNNING
            and not run.request_code
            and hold.lease.note(connection, performing=None)
        ):
            if overrides(backfill, "after_run"):
                with session_on(backfill, target.database, connection, ddl=True) as session:
                    run_hook(session, backfill.after_run)
            runs.change_status(connection, run, Status.COMPLETED)
            summary = entries.summary(run.id)
            if summary.failed or summary.in_doubt:
                entries.say(
                    EventKind.COMPLETED, run.id, summary.sentence(), done=False, processed=summary.processed
                )
    verify(hold)
    return None
