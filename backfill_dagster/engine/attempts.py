"""One attempt on a shard: claim it, do something, and record how that ended."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from backfill_dagster.backfill import Backfill
from backfill_dagster.database import faults
from backfill_dagster.database.dialect import Fault
from backfill_dagster.database.faults import BatchTimeout
from backfill_dagster.engine.admission import already_running
from backfill_dagster.engine.busy import persistently
from backfill_dagster.engine.journal import Journal, journal
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.plan import plan
from backfill_dagster.engine.worker import Hold
from backfill_dagster.errors import BackfillError, InvalidBackfill, Refused
from backfill_dagster.events import EventKind
from backfill_dagster.policy import retries
from backfill_dagster.settings import LaunchSettings
from backfill_dagster.state import liveness, migrations, runs, summaries, tables
from backfill_dagster.state.columns import now
from backfill_dagster.state.lease import Deposed, Lease
from backfill_dagster.state.runs import Run
from backfill_dagster.status import Status, Stop, StopCode, Summary


class AttemptFailed(BackfillError):
    """The attempt failed and another is allowed, `delay` seconds from now."""

    def __init__(self, message: str, delay: float) -> None:
        super().__init__(message)
        self.delay = delay


def run_of(launch: Launch) -> Run:
    """The run that this launch planned. A re-executed step may have to plan it first."""
    target = launch.target
    for planned in (False, True):
        if migrations.has_state(target.database):
            with target.database.reading() as connection:
                if run := runs.of_launch(connection, target.scope, launch.id):
                    return run
        if not planned:
            try:
                plan(launch)
            except Refused as refusal:
                refused = refusal  # unless another step of this launch got there first
    raise refused


def summary_of(launch: Launch, run_id: str) -> Summary:
    database = launch.target.database

    def read() -> Summary:
        with database.reading() as connection:
            return summaries.of_run(database, connection, run_id)

    return persistently(database, read)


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
    with database.reading() as connection:
        backfill = target.instance(runs.stored_params(connection, run.id), need_secrets=need_secrets)
    settings = launch.settings_for(backfill, run)
    liveness.await_verdict(database, target.scope, shard)
    with liveness.staying_alive(database, worker, settings.lease_seconds):
        hold = _claim(launch, run.id, shard, worker, backfill, settings, any_status=any_status)
        if hold is None:
            return
        try:
            stop = body(hold)
        except Deposed:
            raise
        except (Exception, BatchTimeout) as error:
            failure = error
        except BaseException:
            _release(
                hold, Stop(StopCode.CTRL_C, "Interrupted. The batch in flight was rolled back.", launch.actor)
            )
            raise
        else:
            persistently(database, partial(_release, hold, stop))
            return
        _fail(hold, failure)  # outside the handler, so that no driver's message is chained to what is raised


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
    with journal(target) as entries:
        connection, run = entries.connection, entries.settle(run_id)
        running = run.status == Status.RUNNING
        if run.request_code or not (running or any_status):
            return None
        for live in entries.live_shards():
            if live.run_id != run.id or live.shard == index or any_status:
                raise already_running(target.scope, live.worker_name)
        [shard] = liveness.read_shards(
            target.database, connection, tables.runs.c.id == run.id, tables.shards.c.shard == index
        )
        spent = shard.attempts and retries.reason_to_give_up(
            settings, shard.attempts, 0, run.retry_until, now()
        )
        if not (running and spent):
            name = f"{launch.actor} (process {os.getpid()} on {socket.gethostname()})"
            lease = Lease.claim(
                target.database, connection, shard, worker, worker_name=name, attempts=shard.attempts + 1
            )
            liveness.register(target.database, connection, worker, settings.lease_seconds)
            return Hold(launch, runs.update(connection, run, retry_at=None), lease, backfill, settings)
        error = BackfillError(f"{spent} The last one ended without finishing.")
        gave_up = entries.stop(run, Stop(StopCode.ERROR, str(error)))
    if gave_up:
        tell_of_failure(launch, backfill, error)
    return None


def _release(hold: Hold, stop: Stop | None) -> None:
    with journal(hold.launch.target) as entries:
        if hold.lease.release(entries.connection, attempts=0):
            run = runs.update(entries.connection, hold.run)
            if stop and run.status == Status.RUNNING:
                runs.request_stop(entries.connection, run, stop)
        entries.settle(hold.run.id)


def _fail(hold: Hold, error: BaseException) -> None:
    """Record the failed attempt, and raise if the launch has more to do or to say."""
    target, place = hold.launch.target, faults.place(error)
    problem = target.describe(error).rstrip(".") + (f" (at {place})." if place else ".")
    hopeless = faults.classify(target.database.dialect, error) is Fault.BUG
    # If the database cannot be told, the next attempt finds this one in the count all the same.
    retry: AttemptFailed | None = AttemptFailed(problem, retries.backoff_after(hold.settings, 1))
    try:
        with journal(target) as entries:
            recorded, gave_up = _record_failure(hold, entries, problem, hopeless=hopeless)
        retry = recorded
    except Exception as unrecorded:
        if faults.classify(target.database.dialect, unrecorded) not in faults.PASSING:
            raise
        gave_up = False
    if gave_up:
        tell_of_failure(hold.launch, hold.backfill, error)
    if hopeless and isinstance(error, Refused):
        raise InvalidBackfill(str(error), summary_of(hold.launch, hold.run.id))
    if hold.run.status != Status.RUNNING:
        raise BackfillError(problem, summary_of(hold.launch, hold.run.id))
    if retry:
        raise retry


def _record_failure(
    hold: Hold, entries: Journal, problem: str, *, hopeless: bool
) -> tuple[AttemptFailed | None, bool]:
    """The retry that is allowed, if any, and whether this was the attempt that failed the run."""
    connection = entries.connection
    if not hold.lease.release(connection):
        raise Deposed
    run, attempts = runs.get(connection, hold.run.id), hold.lease.attempts(connection)
    run = runs.update(connection, run, exceptions=run.exceptions + 1)
    spent = retries.reason_to_give_up(hold.settings, attempts, run.exceptions, run.retry_until, now())
    if run.status == Status.RUNNING and (hopeless or spent):
        return None, entries.stop(run, Stop(StopCode.ERROR, problem if hopeless else f"{problem} {spent}"))
    if run.status != Status.RUNNING or run.request_code:
        entries.settle(run.id)
        return None, False
    delay = retries.backoff_after(hold.settings, attempts)
    runs.update(connection, run, retry_at=now() + timedelta(seconds=delay))
    message = f"Attempt {attempts} failed: {problem} The next is in {delay:g} s."
    entries.say(EventKind.RETRYING, run.id, message, attempt=attempts, delay=delay)
    return AttemptFailed(message, delay), False


def tell_of_failure(launch: Launch, backfill: Backfill, error: BaseException) -> None:
    with launch.target.harmless("`on_failure`"):
        backfill.on_failure(error)
