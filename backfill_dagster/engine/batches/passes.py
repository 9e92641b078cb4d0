"""A pass chooses the rows that a worker goes over, and owns the record of how far it has got."""

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, ClassVar

import sqlalchemy as sa

from backfill_dagster.database import keys
from backfill_dagster.database.connect import Database
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.windows import Window, windows_for
from backfill_dagster.engine.transient_errors import retry_transient
from backfill_dagster.state import failures
from backfill_dagster.state.lease import Checkpoint

MOST_KEYS = 500  # One statement may name this many keys on any server.


class Pass(ABC):
    trips_breaker: ClassVar[bool]  # Its failed rows are evidence against the user's code.
    continued_by_sensor: ClassVar[bool]  # A queued launch may be cut into slices.

    @abstractmethod
    def window(self, connection: sa.Connection, opened: Checkpoint, size: int) -> Window:
        """The next rows. Until a batch commits, asking again gives a window with the same start."""

    @abstractmethod
    def checkpoint(
        self, opened: Checkpoint, key: KeyValue | None, rows: int, *, last: bool
    ) -> dict[str, Any]:
        """The shard's columns once `rows` more rows, up to `key`, are behind the pass.

        Effects move it back when a call is put off: `rows` is then negative, and the key `()` is the start.
        """

    def is_finished(self, opened: Checkpoint) -> bool:
        """Whether the checkpoint shows, without a search for a window, that nothing is left."""
        return False

    def timed_out(self) -> None:  # noqa: B027
        """Choosing a window hit the statement timeout, so read less next time."""


class Walk(Pass):
    """Every row of a shard, in key order. Its checkpoint is the shard's cursor."""

    trips_breaker = continued_by_sensor = True

    def __init__(self, collection: Collection, last: KeyValue) -> None:
        self._windows = windows_for(collection, last)

    def window(self, connection: sa.Connection, opened: Checkpoint, size: int) -> Window:
        return self._windows.after(connection, opened.cursor, size)

    def checkpoint(
        self, opened: Checkpoint, key: KeyValue | None, rows: int, *, last: bool
    ) -> dict[str, Any]:
        return {"finished": last} | ({} if key is None else {"cursor_key": keys.encode(key) if key else None})

    def is_finished(self, opened: Checkpoint) -> bool:
        return opened.finished

    def timed_out(self) -> None:
        self._windows.timed_out()


class Retry(Pass):
    """A run's failed rows, in key order, without walking the table.

    The list of failed rows is its checkpoint: a row is due while it is listed and has not failed again
    since the pass began. The shard only counts the rows, so that a status can show the progress.
    """

    trips_breaker = continued_by_sensor = False

    def __init__(
        self, collection: Collection, database: Database, run_id: str, due: dict[KeyValue, int]
    ) -> None:
        """`due` gives each row's attempts so far."""
        self._collection, self._run_id, self._attempts = collection, run_id, due
        self._waiting = _KeyOrder(collection, database).sort(list(due))

    def window(self, connection: sa.Connection, opened: Checkpoint, size: int) -> Window:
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

    def checkpoint(
        self, opened: Checkpoint, key: KeyValue | None, rows: int, *, last: bool
    ) -> dict[str, Any]:
        before_window = len(self._attempts) - len(self._waiting)
        return {"pass_handled": max(opened.pass_handled or 0, before_window) + rows}


class _KeyOrder:
    """Sorts any number of rows by the walked key, as the server would.

    Python does not know the server's collations, so this is a merge sort in which the server makes every
    comparison, `MOST_KEYS` rows at a time. It starts from Python's order, which usually needs no merging.
    """

    def __init__(self, collection: Collection, database: Database) -> None:
        self._collection, self._database = collection, database

    def sort(self, identities: list[KeyValue]) -> list[KeyValue]:
        """Rows that have been deleted come first."""
        found: dict[KeyValue, KeyValue] = {}
        for start in range(0, len(identities), MOST_KEYS):
            found |= self._keys_of(identities[start : start + MOST_KEYS])
        present = list(found)
        if len(identities) > MOST_KEYS:
            with suppress(TypeError):  # SQLite allows a column to mix types.
                present = self._collection.key.sorted(found, found.__getitem__)
            present = self._merge_sort(present)
        return [identity for identity in identities if identity not in found] + present

    def _merge_sort(self, rows: list[KeyValue]) -> list[KeyValue]:
        if len(rows) <= MOST_KEYS:
            return self._sort_few(rows)
        left, right = self._merge_sort(rows[: len(rows) // 2]), self._merge_sort(rows[len(rows) // 2 :])
        if self._sort_few([left[-1], right[0]])[0] == left[-1]:
            return left + right
        merged, half = [], MOST_KEYS // 2
        while left and right:
            ordered = self._sort_few(left[:half] + right[:half])
            # Beyond the end of either sample, a row that the server has not seen may come first.
            certain = ordered[: 1 + min(ordered.index(side[:half][-1]) for side in (left, right))]
            merged += certain
            taken = set(certain)
            for side in (left, right):
                side[:half] = [identity for identity in side[:half] if identity not in taken]
        return merged + left + right

    def _sort_few(self, rows: list[KeyValue]) -> list[KeyValue]:
        found = self._keys_of(rows)
        return [*(identity for identity in rows if identity not in found), *found]

    def _keys_of(self, rows: list[KeyValue]) -> dict[KeyValue, KeyValue]:
        """The key of each row that still exists, in the server's order."""
        identity, key, wanted = self._collection.identity, self._collection.key, set(rows)
        select = sa.select(*(column.label(None) for column in (*identity.raw, *key.raw)))
        select = select.where(next(identity.among(rows), sa.false())).order_by(*key.order)

        def read() -> dict[KeyValue, KeyValue]:
            with self._collection.reading(self._database) as connection:
                width = len(identity.columns)
                return {
                    row[:width]: row[width:] for row in connection.execute(select) if row[:width] in wanted
                }

        return retry_transient(self._database, read)
