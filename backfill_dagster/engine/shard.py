"""One attempt on a shard: claim it, work on it, and record how that ended."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from backfill_dagster.backfill import Backfill
from backfill_dagster.database import faults
from backfill_dagster.database.dialects.base import Fault
from backfill_dagster.database.faults import BatchTimeout
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.windows import Windows, windows_for
from backfill_dagster.engine.garbage_collection import rare_garbage_collection
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.loop import Loop
from backfill_dagster.engine.plan import already_running, changed_walk, refuse
from backfill_dagster.engine.retry_windows import RetryWindows
from backfill_dagster.engine.start import run_of
from backfill_dagster.engine.target import read_collection
from backfill_dagster.engine.transient_errors import retry_transient
from backfill_dagster.engine.worker import Hold, Worker
from backfill_dagster.errors import BackfillError, InvalidBackfill, Refused
from backfill_dagster.events import EventKind
from backfill_dagster.policy import retries
from backfill_dagster.settings import LaunchSettings
from backfill_dagster.state import heartbeat
from backfill_dagster.state.columns import now
from backfill_dagster.state.lease import Lease, LeaseLost
from backfill_dagster.state.runs import Run
from backfill_dagster.state.store import StateTransaction
from backfill_dagster.status import Status, Stop, StopCode, Summary


class AttemptFailed(BackfillError):
    """The attempt failed and another is allowed, `delay` seconds from now."""

    def __init__(self, message: str, delay: float) -> None:
        super().__init__(message)
        self.delay = delay


def walk(launch: Launch, shard: int) -> Summary:
    """Walk one shard until it is finished or the run stops. Raises AttemptFailed if it should run again."""
    run = run_of(launch)
    attempt(launch, run, shard, _walk)
    return launch.summary_of(run.id)


def retry_rows(hold: Hold, due: dict[KeyValue, int]) -> Stop | None:
    if not due:
        return None
    return _loop(hold, lambda collection: RetryWindows(collection, hold.run.id, due), retrying=True)


def attempt(
    launch: Launch,
    run: Run,
    shard: int,
    body: Callable[[Hold], Stop | None],
    *,
    any_status: bool = False,
    need_secrets: bool = True,
) -> None:
    """Run `body` holding the shard. A run that has stopped is left alone, unless `any_status`."""
    target, database, worker = launch.target, launch.target.database, secrets.token_hex(8)
    with target.store.reading() as state:
        backfill = target.instance(state.runs.params(run.id), need_secrets=need_secrets)
    settings = launch.settings_for(backfill, run)
    target.store.await_heartbeats(target.scope, shard)
    with heartbeat.staying_alive(database, worker, settings.lease_seconds):
        hold = _claim(launch, run.id, shard, worker, backfill, settings, any_status=any_status)
        if hold is None:
            return
        try:
            stop = body(hold)
        except LeaseLost:
            raise
        except (Exception, BatchTimeout) as error:
            failure = error
        except BaseException:
            reason = "Interrupted. The batch in flight was rolled back."
            _release(hold, Stop(StopCode.CTRL_C, reason, launch.actor))
            raise
        else:
            retry_transient(database, partial(_release, hold, stop))
            return
        _fail(hold, failure)  # outside the handler, so that no driver's message is chained to what is raised


def _walk(hold: Hold) -> Stop | None:
    last = hold.lease.last_key
    return _loop(hold, partial(windows_for, last=last), retrying=False) if last else None


def _loop(hold: Hold, windows: Callable[[Collection], Windows], *, retrying: bool) -> Stop | None:
    target = hold.launch.target
    collection = read_collection(target, hold.backfill)
    refuse(changed_walk(hold.run, collection))
    with target.database.connect() as connection:
        worker = Worker(hold, connection, collection, windows(collection), retrying=retrying)
        try:
            with worker.watchdog, rare_garbage_collection():
                return retry_transient(target.database, partial(Loop, worker)).run()
        finally:
            connection.invalidate()  # so that nothing of this worker's session is handed on


def _claim(
    launch: Launch,
    run_id: str,
    index: int,
    worker: str,
    backfill: Backfill,
    settings: LaunchSettings,
    *,
    any_status: bool,
) -> Hold | None:
    target = launch.target
    with target.transaction() as state:
        run = state.apply_stop_request(run_id)
        running = run.status is Status.RUNNING
        if run.stop_request or not (running or any_status):
            return None
        for held in state.shards.held(target.scope):
            is_wanted = (held.run_id, held.shard) == (run.id, index)
            if held.alive and (is_wanted or held.run_id != run.id or any_status):
                raise already_running(target.scope, held.worker_name)
            if is_wanted:
                state.revoke(held)
        shard = state.shards.of_run(run.id)[index]
        spent = shard.attempts and retries.reason_to_give_up(
            settings, shard.attempts, 0, run.retry_until, now()
        )
        if not (running and spent):
            name = f"{launch.actor} (process {os.getpid()} on {socket.gethostname()})"
            lease = Lease.claim(state.connection, shard, worker, name)
            heartbeat.register(target.database, state.connection, worker, settings.lease_seconds)
            return Hold(launch, state.runs.update(run, retry_at=None), lease, backfill, settings)
        error = BackfillError(f"{spent} The last one ended without finishing.")
        gave_up = state.stop(run, Stop(StopCode.ERROR, error.facts))
    if gave_up:
        _call_on_failure(launch, backfill, error)
    return None


def _release(hold: Hold, stop: Stop | None) -> None:
    with hold.launch.target.transaction() as state:
        if hold.lease.release(state.connection, attempts=0):
            run = state.runs.update(hold.run)
            if stop and run.status is Status.RUNNING:
                state.runs.request_stop(run, stop)
        state.apply_stop_request(hold.run.id)


def _fail(hold: Hold, error: BaseException) -> None:
    """Record the failed attempt. Raise AttemptFailed if another is due, or an error that the run lacks."""
    launch, target, place = hold.launch, hold.launch.target, faults.place(error)
    problem = target.describe(error).rstrip(".") + (f" (at {place})." if place else ".")
    hopeless = faults.classify(target.database.dialect, error) is Fault.BUG
    # If the database cannot be told, the next attempt finds this one in the count all the same.
    retry: AttemptFailed | None = AttemptFailed(problem, retries.backoff_after(hold.settings, 1))
    try:
        with target.transaction() as state:
            recorded, gave_up = _record_failure(hold, state, problem, hopeless=hopeless)
        retry = recorded
    except Exception as unrecorded:
        if faults.classify(target.database.dialect, unrecorded) not in faults.PASSING:
            raise
        gave_up = False
    if gave_up:
        _call_on_failure(launch, hold.backfill, error)
    if hopeless and isinstance(error, Refused):
        raise InvalidBackfill(error.facts, launch.summary_of(hold.run.id), advice=error.advice)
    if hold.run.status is not Status.RUNNING:
        raise BackfillError(problem, launch.summary_of(hold.run.id))
    if retry:
        raise retry


def _record_failure(
    hold: Hold, state: StateTransaction, problem: str, *, hopeless: bool
) -> tuple[AttemptFailed | None, bool]:
    """The retry that is allowed, if any, and whether this was the attempt that failed the run."""
    if not hold.lease.release(state.connection):
        raise LeaseLost
    run, attempts = state.runs.get(hold.run.id), hold.lease.attempts(state.connection)
    run = state.runs.update(run, exceptions=run.exceptions + 1)
    spent = retries.reason_to_give_up(hold.settings, attempts, run.exceptions, run.retry_until, now())
    if run.status is Status.RUNNING and (hopeless or spent):
        return None, state.stop(run, Stop(StopCode.ERROR, problem if hopeless else f"{problem} {spent}"))
    if run.status is not Status.RUNNING or run.stop_request:
        state.apply_stop_request(run.id)
        return None, False
    delay = retries.backoff_after(hold.settings, attempts)
    state.runs.update(run, retry_at=now() + timedelta(seconds=delay))
    message = f"Attempt {attempts} failed: {problem} The next is in {delay:g} s."
    state.record_event(EventKind.RETRYING, run.id, message, attempt=attempts, delay=delay)
    return AttemptFailed(message, delay), False


def _call_on_failure(launch: Launch, backfill: Backfill, error: BaseException) -> None:
    with launch.target.log_errors("`on_failure`"):
        backfill.on_failure(error)
