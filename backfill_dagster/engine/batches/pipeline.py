"""One batch, of any kind and in any pass: fence, window, lock, handle, write, checkpoint."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import sqlalchemy as sa

from backfill_dagster.backfill import Backfill, EffectBackfill
from backfill_dagster.database import faults
from backfill_dagster.database.dialects.base import Fault
from backfill_dagster.database.faults import TooMany
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading import row_policies
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.private_columns import PrivateColumns
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.engine.batches.catch_up import LeavingHandler
from backfill_dagster.engine.batches.dispatcher import Dispatcher, Supervisor
from backfill_dagster.engine.batches.effects import Claims, EffectHandler, keys_in
from backfill_dagster.engine.batches.handlers import Handled, Handler, LockingHandler
from backfill_dagster.engine.batches.outcome import Outcome, WindowFailed
from backfill_dagster.engine.batches.worker import BatchResult, Worker
from backfill_dagster.state import failures
from backfill_dagster.state.counters import Counters
from backfill_dagster.state.lease import Checkpoint

ROWS_LOOKED_AHEAD = 1_000
FEW_ROWS = 3


class _Tried(Exception):
    """Rolls back a row that was only being tried."""


def _complaint(error: BaseException) -> str:
    return str(getattr(error, "orig", error)).partition("\n")[0]


def handler_for(backfill: Backfill, collection: Collection, claims: Claims) -> Handler:
    if isinstance(backfill, EffectBackfill):
        return EffectHandler(backfill, collection, claims)
    return (LeavingHandler if backfill.catch_up else LockingHandler)(backfill, collection)


@dataclass
class PendingBatch:
    """What the loop asks of a batch, and what is known of it if it rolls back."""

    size: int
    seconds: float  # After these a batch of rows ends early.
    wait_for_lock: float = 0  # This applies only to a window of one row.
    blamed: tuple[KeyValue, BaseException] | None = None  # A row that failed alone, and is to be recorded.
    window: Window | None = None
    only_row: KeyValue | None = None


class Pipeline:
    def __init__(self, worker: Worker, supervisor: Supervisor) -> None:
        self._worker, self._connection, self._dialect = worker, worker.connection, worker.database.dialect
        self._dispatcher = Dispatcher(worker, lambda: self._opened, self._between_transactions, supervisor)
        self.handler = handler_for(worker.backfill, worker.collection, self._dispatcher)
        locking = replace(worker.limits, current_reads=self._dialect.reads_from_snapshot(self._connection))
        self._limits = locking if self.handler.holds_locks else worker.waiting_limits
        self._transaction = ExitStack()
        self._private = PrivateColumns(worker.collection, worker.backfill.private_columns)
        self._calls_procedures = False

    def run(self, batch: PendingBatch) -> BatchResult:
        blamed = batch.blamed
        if blamed and faults.is_undecided(self._dialect, blamed[1]) and not self._is_to_blame(*blamed):
            batch.blamed = None
        pass_, ahead, began = self._worker.pass_, self._choose_ahead(batch.size), time.monotonic()
        with self._transaction:
            opened = self._fence()
            if (finished := pass_.is_finished(opened)) or opened.stop_requested:
                return BatchResult(last=finished, stopped=not finished)

            if ahead and ahead[0] == opened.cursor:
                window = batch.window = ahead[1]
            else:
                window = batch.window = pass_.window(self._connection, opened, batch.size)

            # A wider window is locked by its handler, in the statement that reads or writes it.
            if window.size == 1 and self.handler.holds_locks:
                self._lock_only_row(window, batch)
            locked_at = began + window.list_seconds if self._dialect.single_writer else time.monotonic()

            if batch.blamed and batch.blamed[0] == batch.only_row:
                handled = Handled(Outcome(failed=dict([batch.blamed])))
            else:
                handled = self.handler.run(self._worker.guard, window, batch.seconds)

            row_policies.refuse_new_ones(self._connection, window.collection)
            result = self._checkpoint(window, handled)
            result.commit_seconds = self._commit()
        result.seconds = time.monotonic() - locked_at
        return result

    def close(self) -> None:
        self._dispatcher.close()

    def _is_to_blame(self, failed: KeyValue, error: BaseException) -> bool:
        """Tries some of the next rows, ever further ahead, and then this one again.

        An error that they all meet is the code's or the schema's, and is raised. One that has gone meanwhile
        was an outage. If hardly any rows are left, those that have been processed decide. A retry has only
        rows that have been blamed before.
        """
        worker = self._worker
        with self._transaction:
            window = worker.pass_.window(self._connection, self._fence(), ROWS_LOOKED_AHEAD)
            others = [identity for identity in keys_in(self._connection, window) if identity != failed]
        if window.retried:
            return True
        spread = [others[2**step - 1] for step in range(len(others).bit_length())]
        complaints = set()
        for identity in dict.fromkeys([*spread, *others[-1:]]):
            if (found := self._try(window, identity)) is None:
                return self._try(window, failed) is not None
            complaints.add(_complaint(found))
        with worker.target.store.reading() as state:
            if len(others) < FEW_ROWS and state.shards.total(worker.run.id).processed > 0:
                return True
        if complaints != {_complaint(error)}:  # A message that differs from row to row quotes them.
            faults.mark_as_a_rows(error)
        raise error

    def _try(self, window: Window, identity: KeyValue) -> BaseException | None:
        """Handles one row and rolls it back. Returns what kept it from getting through."""
        alone = replace(window, bounds=window.collection.identity.equal_to(identity), size=1)
        try:
            with self._transaction:
                self._fence()
                outcome = self.handler.run(self._worker.guard, alone, float("inf")).outcome
                self._dialect.check_deferred(self._connection)
                raise _Tried
        except _Tried:
            return None if outcome.processed else outcome.failed.get(identity, LookupError())
        except WindowFailed as failed:
            return failed.error
        except sa.exc.DBAPIError as error:
            if faults.classify(self._dialect, error) in faults.PASSING:
                raise
            return error

    def _choose_ahead(self, size: int) -> tuple[KeyValue | None, Window] | None:
        """Where the batch's reads will take locks, the search for its window has a transaction of its own."""
        if not self._limits.current_reads:
            return None
        with self._worker.fenced() as opened:
            self._worker.on_begin()
            return opened.cursor, self._worker.pass_.window(self._connection, opened, size)

    def _fence(self) -> Checkpoint:
        worker = self._worker
        self._transaction.enter_context(worker.transaction(self._limits))
        if self._calls_procedures:
            self._transaction.enter_context(self._dialect.preventing_commits(self._connection))
        elif self._dialect.procedures_commit:
            worker.guard.on_call = self._restart_for_procedure
        worker.on_begin()
        self._opened = worker.lease.open(self._connection)
        return self._opened

    def _restart_for_procedure(self) -> None:
        """The first call of a procedure starts the batch again, in a transaction that it cannot commit."""
        self._calls_procedures = True
        raise self._worker.guard.interrupt(TooMany())

    def _lock_only_row(self, window: Window, batch: PendingBatch) -> None:
        """A window of one row holds nothing else yet, so it alone may queue for its lock."""
        connection, dialect = self._connection, self._dialect
        row = connection.execute(window.identities).first()
        batch.only_row = row and tuple(row)
        if batch.wait_for_lock and row:
            dialect.begin(connection, replace(self._limits, lock=batch.wait_for_lock), write=True)
            connection.execute(window.collection.locking(window.identities, wait=True))
            dialect.begin(connection, replace(self._limits, lock=dialect.short_lock_wait * 4), write=True)

    @contextmanager
    def _between_transactions(self) -> Iterator[None]:
        """Commit the start of the batch, and fence a new transaction for its end."""
        row_policies.refuse_new_ones(self._connection, self._worker.collection)
        self._worker.close(self._opened, Counters(), batch_open=True, in_flight=0)
        self._commit()
        yield
        self._fence()

    def _checkpoint(self, window: Window, handled: Handled) -> BatchResult:
        worker, connection, outcome = self._worker, self._connection, handled.outcome
        rows, last = outcome.rows + handled.settled, window.last and handled.whole
        failed = [self._failure(identity, error) for identity, error in outcome.failed.items()]
        resolved = list(set(window.retried) - outcome.failed.keys() - outcome.unreached)
        counters = Counters(batches=int(rows > 0), processed=outcome.processed, changed=outcome.changed)
        counters += failures.clear(connection, worker.run.id, resolved)
        counters += failures.record(connection, worker.run.id, failed)
        key = window.upper if handled.whole else outcome.ended_at
        worker.advance(self._opened, counters, key, outcome.rows, last=last, batch_open=None, in_flight=None)
        return BatchResult(
            counters,
            failed,
            rows,
            load=outcome.load,
            last=last,
            ended_early=not handled.whole,
            other_writers_mark=self._dialect.other_writers_mark(connection),
        )

    def _failure(self, identity: KeyValue, error: BaseException) -> failures.Failure:
        """The server's errors are stored without their text, and may come from reading the row."""
        worker, from_server = self._worker, isinstance(error, sa.exc.DBAPIError)
        row = worker.collection.identity.equal_to(identity)
        return worker.failure(
            identity, error, [] if from_server else self._private.texts_where(self._connection, row)
        )

    def _commit(self) -> float:
        """Returns the seconds that it took."""
        started = time.monotonic()
        try:
            self._transaction.close()
        except sa.exc.DBAPIError as error:
            # A deferred constraint or trigger fails only now.
            undecided = self.handler.holds_locks and faults.is_undecided(self._dialect, error)
            if undecided or faults.classify(self._dialect, error) is Fault.ROW:
                raise WindowFailed(error) from None
            raise
        return time.monotonic() - started
