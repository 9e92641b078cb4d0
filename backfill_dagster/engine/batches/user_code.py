"""The user's code for one window: its batch hooks, and the handler for its kind."""

from __future__ import annotations

from backfill_dagster.backfill import Backfill, BatchBackfill, overrides
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.database.writing.other_rows import OtherRows
from backfill_dagster.database.writing.session import BatchSession, batch_session, run_hook
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.engine.batches.outcome import Outcome
from backfill_dagster.engine.batches.rows import RowHandler
from backfill_dagster.engine.batches.sql import SqlHandler


class UserCode:
    def __init__(self, backfill: Backfill, collection: Collection) -> None:
        kind = SqlHandler if isinstance(backfill, BatchBackfill) else RowHandler
        self.handler = kind(getattr(backfill, backfill._handler), collection)
        self._backfill, self._other_rows = backfill, OtherRows(collection.dialect)

    def run(self, guard: StatementGuard, window: Window, seconds: float) -> Outcome:
        with batch_session(guard, self._other_rows) as session:
            self._backfill.session = session
            self._other_rows.begin_batch(guard.connection)
            try:
                batch_hook(self._backfill, session, "before_batch")
                outcome = self.handler.handle(session, window, seconds)
                batch_hook(self._backfill, session, "after_batch")
            except Exception:
                if guard.interruption:
                    raise guard.interruption from None
                raise
        self._other_rows.end_batch()
        return outcome


def batch_hook(backfill: Backfill, session: BatchSession, hook: str) -> None:
    if overrides(backfill, hook):
        run_hook(session, getattr(backfill, hook))
        session.keep_objects()
