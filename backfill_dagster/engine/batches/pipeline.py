"""One batch: fence, window, lock, work, commit."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from backfill_dagster.database import faults
from backfill_dagster.database.dialects.base import Fault
from backfill_dagster.database.faults import TooMany
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.engine.batches.outcome import Outcome, WindowFailed
from backfill_dagster.engine.batches.user_code import UserCode
from backfill_dagster.engine.worker import Worker
from backfill_dagster.state import failures
from backfill_dagster.state.counters import Counters
from backfill_dagster.state.failures import Failure


@dataclass
class Attempt:
    """One try at a batch: what the loop asks for, and how far it got."""

    size: int
    seconds: float  # After these a batch of rows ends early.
    wait_for_lock: float = 0  # only for a window of one row
    blamed: tuple[KeyValue, BaseException] | None = None  # a row that failed alone, to be recorded
    window: Window | None = None
    only_row: KeyValue | None = None


@dataclass
class Committed:
    counters: Counters = field(default_factory=Counters)
    failed: list[Failure] = field(default_factory=list)
    rows: int = 0
    seconds: float = 0  # for which it held locks
    commit_seconds: float | None = None
    load: float = 0
    last: bool = False
    ended_early: bool = False
    stopped: bool = False  # by a request, before any work
    other_writers_mark: object = None


def run_batch(worker: Worker, user_code: UserCode, attempt: Attempt) -> Committed:
    connection, dialect = worker.connection, worker.database.dialect
    ahead, began = _choose_ahead(worker, attempt.size), time.monotonic()
    with (
        _blaming_the_window_at_commit(worker) as reached_commit,
        worker.transaction(worker.batch_limits),
        _guarding_against_procedures(worker),
    ):
        checkpoint = worker.lease.open(connection)
        if early := worker.ends_here(checkpoint):
            return Committed(last=early == "finished", stopped=early == "stopped")
        if ahead and ahead[0] == checkpoint.cursor:
            window = attempt.window = ahead[1]
        else:
            window = attempt.window = worker.windows.after(connection, checkpoint.cursor, attempt.size)
        if window.size == 1:
            _lock_only_row(worker, window, attempt)

        locked_at = began + window.list_seconds if dialect.single_writer else time.monotonic()
        if attempt.blamed and attempt.blamed[0] == attempt.only_row:
            outcome = Outcome(failed=dict([attempt.blamed]))
        else:
            outcome = user_code.run(worker.guard, window, attempt.seconds)

        failed = [worker.failure(identity, error) for identity, error in outcome.failed.items()]
        resolved = list(set(window.retried) - outcome.failed.keys() - outcome.unreached)
        counters = Counters(
            batches=int(outcome.rows > 0), processed=outcome.processed, changed=outcome.changed
        )
        counters += failures.clear(connection, worker.run.id, resolved)
        counters += failures.record(connection, worker.run.id, failed)
        last = window.last and not outcome.ended_at
        worker.close(checkpoint, counters, window.upper and (outcome.ended_at or window.upper), finished=last)
        mark = dialect.other_writers_mark(connection)
        reached_commit.append(time.monotonic())
    ended = time.monotonic()
    timings = ended - locked_at, ended - reached_commit[0]
    return Committed(
        counters,
        failed,
        outcome.rows,
        *timings,
        outcome.load,
        last,
        bool(outcome.ended_at),
        other_writers_mark=mark,
    )


def _choose_ahead(worker: Worker, size: int) -> tuple[KeyValue | None, Window] | None:
    """Where the batch's reads will take locks, the search for its window has a transaction of its own."""
    if not worker.database.dialect.reads_from_snapshot(worker.connection):
        return None
    with worker.transaction():
        cursor = worker.lease.open(worker.connection).cursor
        return cursor, worker.windows.after(worker.connection, cursor, size)


@contextmanager
def _guarding_against_procedures(worker: Worker) -> Iterator[None]:
    """The first call of a procedure starts the batch again, in a transaction that it cannot commit."""

    def start_again() -> None:
        worker.calls_procedures = True
        raise worker.guard.interrupt(TooMany())

    dialect = worker.database.dialect
    if dialect.procedures_commit and not worker.calls_procedures:
        worker.guard.on_call = start_again
    with dialect.preventing_commits(worker.connection) if worker.calls_procedures else nullcontext():
        yield


def _lock_only_row(worker: Worker, window: Window, attempt: Attempt) -> None:
    """A window of one row holds nothing else yet, so it alone may queue for its lock."""
    connection, dialect = worker.connection, worker.database.dialect
    row = connection.execute(window.identities).first()
    attempt.only_row = row and tuple(row)
    if attempt.wait_for_lock and row:
        dialect.begin(connection, replace(worker.batch_limits, lock=attempt.wait_for_lock), write=True)
        connection.execute(window.collection.locking(window.identities, wait=True))
        dialect.begin(connection, replace(worker.batch_limits, lock=dialect.short_lock_wait * 4), write=True)


@contextmanager
def _blaming_the_window_at_commit(worker: Worker) -> Iterator[list[float]]:
    """A deferred constraint fails only at COMMIT."""
    reached_commit: list[float] = []
    try:
        yield reached_commit
    except sa.exc.DBAPIError as error:
        if reached_commit and faults.classify(worker.database.dialect, error) is Fault.ROW:
            raise WindowFailed(error) from None
        raise
