"""Windows over a run's failed rows, so that retrying them never walks the table."""

from __future__ import annotations

from collections.abc import Sequence

import sqlalchemy as sa

from backfill_dagster.database import keys
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.state import failures

MOST_KEYS = 500


class RetryWindows:
    """A row is due while it is listed and has not failed again since this pass began."""

    def __init__(self, collection: Collection, run_id: str, due: dict[KeyValue, int]) -> None:
        """`due` gives each row's attempts so far."""
        self._collection, self._run_id, self._attempts = collection, run_id, due
        self._waiting = _in_key_order(list(due))

    def after(self, connection: sa.Connection, cursor: KeyValue | None, size: int) -> Window:
        size = min(size, MOST_KEYS)
        chosen: list[KeyValue] = []
        while self._waiting and not chosen:
            head = self._waiting[:size]
            stored = failures.attempts_of(connection, self._run_id, head)
            chosen = [identity for identity in head if stored.get(identity) == self._attempts[identity]]
            self._waiting[:size] = chosen
        collection = self._collection
        bounds = next(collection.identity.among(chosen), sa.false())
        last = len(chosen) == len(self._waiting)
        return Window(collection, collection.conditions, bounds, None, max(1, len(chosen)), last, chosen)

    def timed_out(self) -> None:
        """The keys bound the search already."""


def _in_key_order(identities: Sequence[KeyValue]) -> list[KeyValue]:
    try:
        return sorted(identities)
    except TypeError:  # SQLite allows a column to mix types
        return sorted(identities, key=keys.encode)
