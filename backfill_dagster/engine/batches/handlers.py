"""A handler runs the user's code for one window. Real runs and dry runs share them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import sqlalchemy as sa

from backfill_dagster.backfill import Backfill, BatchBackfill, RowBackfill, overrides
from backfill_dagster.database import faults
from backfill_dagster.database.reading import row_policies
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.database.writing.other_rows import OtherRows
from backfill_dagster.database.writing.second_session import refusing_second_sessions
from backfill_dagster.database.writing.session import BatchSession, batch_session, run_hook
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.engine.batches.outcome import Outcome, WindowFailed
from backfill_dagster.engine.batches.rows import RowHandler
from backfill_dagster.engine.batches.sql import SqlHandler
from backfill_dagster.settings import Settings


@dataclass(frozen=True)
class Handled:
    """What a handler leaves for the batch's checkpoint to record."""

    outcome: Outcome
    whole: bool = True  # It reached the end of the window.
    settled: int = 0  # Rows that it has committed one by one, and that `outcome` does not count.


@dataclass(frozen=True)
class Sizes:
    """The rows of a batch."""

    fixed: int | None
    first: int | None = None  # Where the size is tuned.
    seconds: float | None = None  # What a batch should take, if not the lock budget.


class Handler(ABC):
    holds_locks: ClassVar[bool] = True  # The window's rows stay locked while the user's code runs.

    def __init__(self, backfill: Backfill, collection: Collection) -> None:
        self._backfill, self._collection = backfill, collection

    @abstractmethod
    def run(self, guard: StatementGuard, window: Window, seconds: float) -> Handled:
        """Work on the window in the guard's transaction. It may end early, once `seconds` have passed."""

    def sizes(self, settings: Settings) -> Sizes:
        return Sizes(settings.batch_size)

    @property
    def lanes(self) -> RowHandler | None:
        """What knows the lane that rows take, for the kind that has lanes."""
        return None

    def _hook(self, session: BatchSession, name: str) -> None:
        self._backfill.session = session
        if overrides(self._backfill, name):
            run_hook(session, getattr(self._backfill, name))
            session.keep_objects()


class LockingHandler(Handler):
    """Rows or set-based SQL, with both batch hooks, in one transaction and one session."""

    def __init__(self, backfill: Backfill, collection: Collection) -> None:
        super().__init__(backfill, collection)
        self._other_rows = OtherRows(collection.dialect)
        self._work: RowHandler | SqlHandler
        if isinstance(backfill, BatchBackfill):
            self._work = SqlHandler(backfill.process_batch, collection)
        else:
            assert isinstance(backfill, RowBackfill)
            self._work = RowHandler(backfill.process, collection)

    @property
    def lanes(self) -> RowHandler | None:
        return self._work if isinstance(self._work, RowHandler) else None

    def run(self, guard: StatementGuard, window: Window, seconds: float) -> Handled:
        with batch_session(self._backfill, guard, self._other_rows) as session:
            self._other_rows.begin_batch(guard.connection)
            try:
                self._hook(session, "before_batch")
                unlockable = row_policies.unlockable(guard.connection, window)
                with refusing_second_sessions(guard, self._collection.table.name):
                    outcome = self._handle(session, window, seconds)
                self._hook(session, "after_batch")
            except Exception:
                if guard.interruption:
                    raise guard.interruption from None
                raise
        self._other_rows.end_batch()
        outcome.failed |= unlockable
        return Handled(outcome, whole=not outcome.ended_at)

    def _handle(self, session: BatchSession, window: Window, seconds: float) -> Outcome:
        try:
            return self._work.handle(session, window, seconds)
        except sa.exc.DBAPIError as error:
            if faults.is_undecided(self._collection.dialect, error):
                raise WindowFailed(error) from None
            raise
