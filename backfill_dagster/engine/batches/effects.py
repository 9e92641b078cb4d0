"""The handler of an EffectBackfill: the batch's hooks, around calls that commit by themselves."""

from typing import Protocol

import sqlalchemy as sa

from backfill_dagster.backfill import EffectBackfill, overrides
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.database.writing import commit_listeners
from backfill_dagster.database.writing.session import batch_session
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.database.writing.unlocked_row import ByIdentity
from backfill_dagster.engine.batches.calls import Tools
from backfill_dagster.engine.batches.handlers import Handled, Handler, Sizes
from backfill_dagster.engine.batches.outcome import Outcome
from backfill_dagster.errors import InvalidBackfill
from backfill_dagster.settings import Settings

ROWS_IN_BULK = 100
ROUNDS = 4  # A batch ends by waiting for its slowest call, so each slot gets several.


class Claims(Protocol):
    """Surrounds the calls with their transactions. A run claims and settles each, and a dry run does not."""

    @property
    def batch_open(self) -> bool:
        """Whether an earlier batch committed `before_batch`, and died or failed before `after_batch`."""

    def carry_out(self, guard: StatementGuard, tools: Tools, window: Window) -> Handled: ...


class EffectHandler(Handler):
    holds_locks = False

    def __init__(self, backfill: EffectBackfill, collection: Collection, claims: Claims) -> None:
        super().__init__(backfill, collection)
        self._effect, self._claims = backfill, claims
        self._tools: Tools | None = None

    def sizes(self, settings: Settings) -> Sizes:
        calls = 1 if settings.concurrency == 1 else settings.concurrency * ROUNDS
        if overrides(self._effect, "perform_batch"):
            return Sizes(rows_in_bulk(settings) * calls)
        return Sizes(settings.batch_size, max(10, calls), seconds=1 if calls == 1 else 10)

    def run(self, guard: StatementGuard, window: Window, seconds: float) -> Handled:
        if self._collection.is_random:
            raise InvalidBackfill(
                "The collection's filter is random, so it gives another answer when a row is checked just "
                "before its effect. Sample by the key instead, such as `User.id % 10 == 0`."
            )
        if self._claims.batch_open:
            # The hooks commit in pairs, so this batch only ends that one. `after_batch` may need what
            # `before_batch` keeps in memory, so that runs again, and what it writes is rolled back.
            savepoint = guard.connection.begin_nested()
            self._run_hook(guard, "before_batch")
            savepoint.rollback()
            commit_listeners.rolled_back(guard.connection)
            waiting = set(keys_in(guard.connection, window))
            handled = Handled(Outcome(unreached=waiting), whole=not waiting)
        else:
            self._tools = self._tools or Tools(guard.connection, self._effect, self._collection)
            self._run_hook(guard, "before_batch")
            handled = self._claims.carry_out(guard, self._tools, window)
        self._run_hook(guard, "after_batch")
        return handled

    def _run_hook(self, guard: StatementGuard, name: str) -> None:
        with batch_session(self._backfill, guard) as session:
            self._hook(session, name)


def rows_in_bulk(settings: Settings) -> int:
    return settings.batch_size or ROWS_IN_BULK


def keys_in(connection: sa.Connection, window: Window) -> dict[KeyValue, KeyValue]:
    """Each row's key by its identity, in order."""
    collection, width = window.collection, len(window.collection.identity.columns)
    select = window.identities.add_columns(*(column.label(None) for column in collection.key.raw))
    return {row[:width]: row[width:] for row in connection.execute(select).all()}


def rows_of(window: Window) -> ByIdentity:
    """Loads those of the window's rows that still match."""
    collection = window.collection
    return ByIdentity(collection.unfiltered.where(*window.conditions), collection.identity, collection.loader)
