"""What `catch_up = True` adds to a batch.

Handled rows must leave the collection, and listed rows are passed over. So whatever a later pass finds is
new work, and no pass repeats another's.
"""

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from backfill_dagster.database.faults import TooMany
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.engine.batches.handlers import Handled, LockingHandler
from backfill_dagster.engine.batches.outcome import WindowFailed
from backfill_dagster.engine.batches.passes import Walk
from backfill_dagster.state import failures
from backfill_dagster.state.lease import Checkpoint

MOST_VALUES = 10_000  # A batch names each of its rows.


class StillMatches(Exception):
    pass


class CatchUp(Walk):
    """The whole collection again, without the run's failed rows. It borrows the first shard's cursor."""

    def __init__(self, collection: Collection, last: KeyValue, run_id: str) -> None:
        super().__init__(collection, last)
        self._run_id = run_id

    def window(self, connection: sa.Connection, opened: Checkpoint, size: int) -> Window:
        window = super().window(connection, opened, size)
        found = _identities(connection, window)
        listed = failures.entries(connection, self._run_id, found)
        return _only(window, [identity for identity in found if identity not in listed])


class LeavingHandler(LockingHandler):
    """Fails a window in which a handled row still matches. Narrowing then finds that row."""

    def run(self, guard: StatementGuard, window: Window, seconds: float) -> Handled:
        # The rows are named first, so that one which the application adds meanwhile is left to the next pass.
        collection, rows = window.collection, _identities(guard.connection, window)
        load = len(rows) * len(collection.identity.columns) / MOST_VALUES
        if load > 2:
            raise TooMany(len(rows) / load)
        handled = super().run(guard, _only(window, rows), seconds)
        outcome = handled.outcome
        outcome.load = max(outcome.load, load)
        reached = [row for row in rows if row not in outcome.failed and row not in outcome.unreached]
        matching = collection.only(collection.select, collection.identity.raw)
        for among in collection.identity.among(reached if outcome.processed else []):
            if guard.connection.execute(matching.where(among).limit(1)).first():
                raise WindowFailed(
                    StillMatches(
                        "the row still matches the collection after its handler, so it was rolled back. "
                        "With `catch_up`, the filter must leave out the rows that are done"
                    )
                )
        return handled


def _identities(connection: sa.Connection, window: Window) -> list[KeyValue]:
    return list(dict.fromkeys(map(tuple, connection.execute(window.identities))))


def _only(window: Window, rows: Sequence[KeyValue]) -> Window:
    named = sa.or_(sa.false(), *window.collection.identity.among(rows))
    return replace(window, conditions=[*window.conditions, named])
