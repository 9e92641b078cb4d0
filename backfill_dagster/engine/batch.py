"""One batch: fence, window, lock, work, commit."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from backfill_dagster.backfill import Backfill, BatchBackfill, overrides
from backfill_dagster.database import faults
from backfill_dagster.database.dialect import Fault
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.sentry import Sentry
from backfill_dagster.database.session import BatchSession, batch_session, run_hook
from backfill_dagster.database.windows import Window
from backfill_dagster.database.writeback import Writer
from backfill_dagster.engine.rows import RowWork
from backfill_dagster.engine.sets import WindowBatch
from backfill_dagster.engine.work import Outcome, WindowFailed
from backfill_dagster.engine.worker import Worker
from backfill_dagster.state import failures
from backfill_dagster.state.failures import Failure
from backfill_dagster.state.tally import Tally


@dataclass
class Attempt:
    """One try at a batch: what the loop asks for, and how far it got."""

    size: int
    patience: float  # seconds after which a batch that is far from done is given up as too large
    wait_for_lock: float = 0  # only for a window of one row
    blamed: tuple[KeyValue, BaseException] | None = None  # a row that failed alone, to be recorded
    window: Window | None = None
    only_row: KeyValue | None = None


@dataclass
class Committed:
    tally: Tally = field(default_factory=Tally)
    failed: list[Failure] = field(default_factory=list)
    rows: int = 0
    seconds: float = 0  # for which it held locks
    commit_seconds: float | None = None
    load: float = 0
    last: bool = False
    stopped: bool = False  # by a request, before any work
    other_writers_mark: object = None


def run_batch(worker: Worker, attempt: Attempt) -> Committed:
    connection, dialect, began = worker.connection, worker.database.dialect, time.monotonic()
    with _blaming_the_window_at_commit(worker) as reached_commit, worker.transaction():
        checkpoint = worker.lease.open(connection)
        if early := worker.ends_here(checkpoint):
            return Committed(last=early == "finished", stopped=early == "stopped")
        window = attempt.window = worker.windows.after(connection, checkpoint.cursor, attempt.size)
        if window.size == 1:
            _lock_only_row(worker, window, attempt)

        locked_at = began if dialect.single_writer else time.monotonic()
        if attempt.blamed and attempt.blamed[0] == attempt.only_row:
            outcome = Outcome(failed=dict([attempt.blamed]))
        else:
            outcome = work_on(worker.backfill, worker.sentry, window, worker.writer, attempt.patience)

        failed = [worker.failure(identity, error) for identity, error in outcome.failed.items()]
        resolved = [identity for identity in window.retried if identity not in outcome.failed]
        tally = Tally(batches=int(outcome.rows > 0), processed=outcome.processed, changed=outcome.changed)
        tally += failures.clear(connection, worker.run.id, resolved)
        tally += failures.record(connection, worker.run.id, failed)
        worker.close(checkpoint, tally, window.upper, finished=window.last)
        mark = dialect.other_writers_mark(connection)
        reached_commit.append(time.monotonic())
    ended = time.monotonic()
    timings = ended - locked_at, ended - reached_commit[0]
    return Committed(
        tally, failed, outcome.rows, *timings, outcome.load, window.last, other_writers_mark=mark
    )


def work_on(backfill: Backfill, sentry: Sentry, window: Window, writer: Writer, patience: float) -> Outcome:
    """Call the user's code on a window. Real runs, retries and dry runs all come through here."""
    with batch_session(sentry) as session:
        backfill.session = session
        batch_hook(backfill, session, "before_batch")
        if isinstance(backfill, BatchBackfill):
            outcome = WindowBatch(session, window).run(backfill.process_batch)
        else:
            outcome = RowWork(getattr(backfill, backfill._handler), session, window, writer, patience).run()
        batch_hook(backfill, session, "after_batch")
        return outcome


def batch_hook(backfill: Backfill, session: BatchSession, hook: str) -> None:
    if overrides(backfill, hook):
        session.before_flush = None
        run_hook(session, getattr(backfill, hook))
        session.expire_all()  # its objects were read without a lock
        session.adds_and_deletes = 0


def _lock_only_row(worker: Worker, window: Window, attempt: Attempt) -> None:
    """A window of one row holds nothing else yet, so it alone may queue for its lock."""
    connection, dialect = worker.connection, worker.database.dialect
    row = connection.execute(window.identities).first()
    attempt.only_row = row and tuple(row)
    if attempt.wait_for_lock and row:
        dialect.begin(connection, replace(worker.limits, lock=attempt.wait_for_lock), write=True)
        connection.execute(window.collection.locking(window.identities, wait=True))
        dialect.begin(connection, replace(worker.limits, lock=dialect.short_lock_wait * 4), write=True)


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
