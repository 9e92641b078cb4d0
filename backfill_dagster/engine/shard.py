"""One attempt on a shard: claim it, work on it, and record how that ended."""

import os
import secrets
import socket
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial

from backfill_dagster.backfill import Backfill, in_app_context, overrides
from backfill_dagster.database import faults
from backfill_dagster.database.dialects.base import Fault
from backfill_dagster.database.faults import BatchTimeout
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.engine.batches.catch_up import CatchUp
from backfill_dagster.engine.batches.passes import Pass, Retry, Walk
from backfill_dagster.engine.batches.worker import HeldShard, Slice, Worker
from backfill_dagster.engine.code_changes import code_digest, earlier_code
from backfill_dagster.engine.garbage_collection import rare_garbage_collection
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.loop import Loop
from backfill_dagster.engine.plan import already_running, changed_walk, refuse
from backfill_dagster.engine.start import run_of
from backfill_dagster.engine.target import Target, read_collection
from backfill_dagster.engine.transient_errors import retry_transient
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

WHOLE_RUN = None  # In place of a shard: the run may have any status, but no other worker.


class AttemptFailed(BackfillError):
    """The attempt failed and another is allowed, `delay` seconds from now."""

    def __init__(self, message: str, delay: float) -> None:
        super().__init__(message)
        self.delay = delay


def walk(launch: Launch, shard: int, slice_: Slice | None = None) -> Summary:
    """Walk one shard until it is finished or the run stops. Raises AttemptFailed if it should run again."""
    run = run_of(launch)
    attempt(launch, run, shard, lambda held: _walk(replace(held, slice=slice_ or held.slice)))
    return launch.summary_of(run.id)


def retry_rows(held: HeldShard, due: dict[KeyValue, int]) -> Stop | None:
    """This also ends a batch that a killed retry left open, even if no row is due any more."""
    if not (due or owes_after_batch(held.launch.target, held.run)):
        return None
    database = held.launch.target.database

    def show_progress_of(rows: int | None) -> None:
        with database.writing() as connection:
            held.lease.note(connection, pass_total=rows, pass_handled=0)

    retry_transient(database, partial(show_progress_of, len(due)))
    stop = _run_pass(held, partial(Retry, database=database, run_id=held.run.id, due=due))
    retry_transient(database, partial(show_progress_of, None))
    return stop


def owes_after_batch(target: Target, run: Run) -> bool:
    """Whether the first shard, on which retries work, has committed a `before_batch` that is unpaired."""
    if not overrides(target.cls, "after_batch"):
        return False
    with target.store.reading() as state:
        return bool(state.shards.of_run(run.id)[0].batch_open)


def attempt(
    launch: Launch,
    run: Run,
    shard: int | None,
    body: Callable[[HeldShard], Stop | None],
    *,
    need_secrets: bool = True,
) -> Stop | None:
    """Run `body` holding a shard of a running run, or `WHOLE_RUN`. Returns any stop that came meanwhile."""
    target, database, worker = launch.target, launch.target.database, secrets.token_hex(8)
    with target.store.reading() as state:
        backfill = target.instance(state.runs.params(run.id), need_secrets=need_secrets)
    settings = launch.settings_for(backfill, run)
    target.store.await_heartbeats(target.scope, shard or 0)
    with heartbeat.staying_alive(database, worker, settings.lease_seconds):
        held = _claim(launch, run.id, shard, worker, backfill, settings)
        if held is None:
            return None
        try:
            with in_app_context(backfill):
                stop = body(held)
        except LeaseLost:
            raise
        except (Exception, BatchTimeout) as error:
            failure = error
        except BaseException:
            reason = "Interrupted. The batch in flight was rolled back."
            _release(held, Stop(StopCode.CTRL_C, reason, launch.actor))
            raise
        else:
            return retry_transient(database, partial(_release, held, stop, whole_run=shard is WHOLE_RUN))
        _fail(held, failure)  # Inside `except`, the driver's message would be chained to what this raises.
    return None


def _walk(held: HeldShard) -> Stop | None:
    last = held.lease.last_key
    if last and held.run.passes:
        if not held.backfill.catch_up:
            raise InvalidBackfill("The run is catching up. Restore `catch_up = True` to continue it.")
        return _run_pass(held, partial(CatchUp, last=last, run_id=held.run.id))
    return _run_pass(held, partial(Walk, last=last)) if last else None


def _run_pass(held: HeldShard, pass_over: Callable[[Collection], Pass]) -> Stop | None:
    target = held.launch.target
    collection = read_collection(target, held.backfill)
    refuse(changed_walk(held.run, collection))
    pass_ = pass_over(collection)
    with target.database.connect() as connection:
        worker = Worker(held, connection, collection, pass_)
        try:
            with worker.watchdog, rare_garbage_collection():
                loop = retry_transient(target.database, partial(Loop, worker))
                return loop.run() if held.run.status is Status.RUNNING else _with_tries(held, loop)
        finally:
            connection.invalidate()  # The pool must not hand on this worker's session settings.


def _with_tries(held: HeldShard, loop: Loop) -> Stop | None:
    """Nothing relaunches a run that is not running, so its worker makes the attempts and keeps the lease."""
    target, settings = held.launch.target, held.settings
    attempts = exceptions = 0
    while True:
        rows_before = held.slice.rows
        try:
            return loop.run()
        except LeaseLost:
            raise
        except (Exception, BatchTimeout) as error:
            attempts, exceptions = 1 if held.slice.rows > rows_before else attempts + 1, exceptions + 1
            spent = retries.reason_to_give_up(settings, attempts, exceptions, settings.retry_until, now())
            if spent or _is_hopeless(held, error):
                raise
            problem = _problem(held, error)
        with target.transaction() as state:
            retry = _record_retry(held, state, problem, attempts)
        if stop := loop.stopping.wait(retry.delay):
            return stop


def _claim(
    launch: Launch,
    run_id: str,
    index: int | None,
    worker: str,
    backfill: Backfill,
    settings: LaunchSettings,
) -> HeldShard | None:
    target = launch.target
    with target.transaction() as state:
        run = state.apply_stop_request(run_id)
        running = run.status is Status.RUNNING
        if run.stop_request or not (running or index is WHOLE_RUN):
            return None
        for other in state.shards.held(target.scope):
            is_wanted = (other.run_id, other.shard) == (run.id, index or 0)
            if other.alive and (is_wanted or other.run_id != run.id or index is WHOLE_RUN):
                raise already_running(target.scope, other.worker_name)
            if is_wanted:
                state.revoke(other)
        shard = state.shards.of_run(run.id)[index or 0]
        spent = shard.attempts and retries.reason_to_give_up(
            settings, shard.attempts, 0, run.retry_until, now()
        )
        if not (running and spent):
            name = f"{launch.actor} (process {os.getpid()} on {socket.gethostname()})"
            lease = Lease.claim(state.connection, shard, worker, name)
            heartbeat.register(target.database, state.connection, worker, settings.lease_seconds)
            if run.status.rule.unfinished and (note := earlier_code(state, run, target.cls)):
                state.record_event(EventKind.NOTE, run.id, note)
            run = state.runs.update(run, retry_at=None, code=code_digest(target.cls))
            return HeldShard(launch, run, lease, backfill, settings)
        error = BackfillError(f"{spent} The last one ended without finishing.")
        gave_up = state.stop(run, Stop(StopCode.ERROR, error.facts))
    if gave_up:
        _call_on_failure(launch, backfill, error)
    return None


def _release(held: HeldShard, stop: Stop | None, *, whole_run: bool = False) -> Stop | None:
    with held.launch.target.transaction() as state:
        requested = state.runs.get(held.run.id).stop_request
        if whole_run and held.run.status is Status.RUNNING and not (stop or requested):
            # The run's own worker had died. A shard that is held by no live worker goes on saying so.
            heartbeat.unregister(state.connection, held.lease.worker)
            return None
        if held.lease.release(state.connection, attempts=0):
            run = state.runs.update(held.run)
            if stop and run.status is Status.RUNNING:
                state.runs.request_stop(run, stop)
            elif stop:  # The run's status will not show it.
                state.record_event(
                    EventKind.NOTE, run.id, f"The launch ended early. {stop.reason}", stop.actor
                )
        state.apply_stop_request(held.run.id)
    return stop or requested


def _fail(held: HeldShard, error: BaseException) -> None:
    """Record the failed attempt. Raises if another is due, or if the run's status cannot show the error."""
    launch, target = held.launch, held.launch.target
    problem, hopeless = _problem(held, error), _is_hopeless(held, error)
    # The claim has counted this attempt, so another may follow even if the failure cannot be recorded.
    retry: AttemptFailed | None = AttemptFailed(problem, retries.backoff_after(held.settings, 1))
    try:
        with target.transaction() as state:
            recorded, gave_up = _record_failure(held, state, problem, hopeless=hopeless)
        retry = recorded
    except Exception as unrecorded:
        if faults.classify(target.database.dialect, unrecorded) not in faults.PASSING:
            raise
        gave_up = False
    if gave_up:
        _call_on_failure(launch, held.backfill, error)
    if hopeless and isinstance(error, Refused):
        raise InvalidBackfill(error.facts, launch.summary_of(held.run.id), advice=error.advice)
    if held.run.status is not Status.RUNNING:
        raise BackfillError(problem, launch.summary_of(held.run.id))
    if retry:
        raise retry


def _record_failure(
    held: HeldShard, state: StateTransaction, problem: str, *, hopeless: bool
) -> tuple[AttemptFailed | None, bool]:
    """The retry that is allowed, if any, and whether this was the attempt that failed the run."""
    if not held.lease.release(state.connection):
        raise LeaseLost
    run, attempts = state.runs.get(held.run.id), held.lease.attempts(state.connection)
    run = state.runs.update(run, exceptions=run.exceptions + 1)
    spent = retries.reason_to_give_up(held.settings, attempts, run.exceptions, run.retry_until, now())
    if run.status is Status.RUNNING and (hopeless or spent):
        return None, state.stop(run, Stop(StopCode.ERROR, problem if hopeless else f"{problem} {spent}"))
    if run.status is not Status.RUNNING or run.stop_request:
        state.apply_stop_request(run.id)
        return None, False
    retry = _record_retry(held, state, problem, attempts)
    state.runs.update(run, retry_at=now() + timedelta(seconds=retry.delay))
    return retry, False


def _record_retry(held: HeldShard, state: StateTransaction, problem: str, attempts: int) -> AttemptFailed:
    delay = retries.backoff_after(held.settings, attempts)
    message = f"Attempt {attempts} failed: {problem} The next is in {delay:g} s."
    state.record_event(EventKind.RETRYING, held.run.id, message, attempt=attempts, delay=delay)
    return AttemptFailed(message, delay)


def _problem(held: HeldShard, error: BaseException) -> str:
    place = faults.place(error)
    return held.launch.target.describe(error).rstrip(".") + (f" (at {place})." if place else ".")


def _is_hopeless(held: HeldShard, error: BaseException) -> bool:
    return faults.classify(held.launch.target.database.dialect, error) is Fault.BUG


def _call_on_failure(launch: Launch, backfill: Backfill, error: BaseException) -> None:
    with launch.target.log_errors("`on_failure`"), in_app_context(backfill):
        backfill.on_failure(error)
