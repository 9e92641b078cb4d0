"""Chooses each batch's key range before any row is locked."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import sqlalchemy as sa

from backfill_dagster.database.collection import Collection
from backfill_dagster.database.dialect import Clause
from backfill_dagster.database.keys import KeyValue, raw
from backfill_dagster.database.selects import LONG_LIST, ListFilter

SCAN_ROWS = 50_000  # the most that one statement reads where no index serves the filter
SLOW_PROBE = 0.1
LOOKAHEAD = 200_000


@dataclass(frozen=True)
class Window:
    """The rows of one batch: those of the collection that meet `bounds`."""

    collection: Collection
    conditions: Sequence[Clause]
    bounds: Clause
    upper: KeyValue | None  # becomes the cursor; None leaves it where it is
    size: int  # how many rows matched at most when it was chosen
    last: bool
    retried: Sequence[KeyValue] = ()  # the failed rows that it covers

    @property
    def where(self) -> Clause:
        return sa.and_(self.bounds, *self.conditions)

    @property
    def rows(self) -> sa.Select[Any]:
        return self.collection.unfiltered.where(self.where).order_by(*self.collection.key.columns)

    @property
    def identities(self) -> sa.Select[Any]:
        return self.collection.only(self.rows, self.collection.identity.raw)


class Windows(Protocol):
    def after(self, connection: sa.Connection, cursor: KeyValue | None, size: int) -> Window: ...

    def timed_out(self) -> None:
        """Choosing a window hit the statement timeout, so read less next time."""


def windows_for(collection: Collection, last: KeyValue) -> Windows:
    longest = max(collection.lists, key=lambda found: len(found.values), default=None)
    if longest and len(longest.values) > LONG_LIST:
        return ListWindows(collection, last, longest)
    return RangeWindows(collection, last)


def nth_key(
    collection: Collection, lower: KeyValue | None, upper: KeyValue | None, n: int, *, matching: bool
) -> sa.Select[Any]:
    """The nth key in a range, counting the collection's rows or all of the table's."""
    key = collection.key
    select = collection.only(collection.select, key.raw) if matching else sa.select(*key.raw)
    return select.where(key.between(lower, upper)).order_by(*key.columns).offset(n - 1).limit(1)


def fetch_key(connection: sa.Connection, select: sa.Select[Any]) -> KeyValue | None:
    row = connection.execute(select).first()
    return None if row is None else tuple(row)


def last_key(connection: sa.Connection, collection: Collection) -> KeyValue | None:
    key = collection.key
    return fetch_key(connection, sa.select(*key.raw).order_by(*(c.desc() for c in key.columns)).limit(1))


def index_serves_filter(connection: sa.Connection, collection: Collection) -> bool:
    if not collection.conditions and not collection.joined:
        return True
    keys = collection.only(collection.select, collection.key.raw)
    return not collection.dialect.explain(connection, keys, collection.table).scans


class RangeWindows:
    """Windows of `size` matching rows, so that a sparse stretch cannot inflate the size.

    Where no index serves the filter, the search for them stops at a horizon some rows ahead.
    """

    def __init__(self, collection: Collection, last: KeyValue) -> None:
        self._collection, self._last = collection, last
        self._indexed: bool | None = None
        self._scan_rows = SCAN_ROWS
        self._slow_probes = 0
        self._horizon: KeyValue = last
        self._before_horizon: set[KeyValue | None] = set()  # cursors known to lie before it

    def after(self, connection: sa.Connection, cursor: KeyValue | None, size: int) -> Window:
        collection = self._collection
        if self._indexed is None:
            self._indexed = index_serves_filter(connection, collection)
        known_horizon = cursor in self._before_horizon
        if not self._indexed and not known_horizon:
            ahead = nth_key(collection, cursor, self._last, max(self._scan_rows, size * 8), matching=False)
            self._horizon = fetch_key(connection, ahead) or self._last
        started = time.monotonic()
        found = fetch_key(connection, nth_key(collection, cursor, self._horizon, size, matching=True))
        upper = found or self._horizon
        self._before_horizon = set() if self._indexed else {cursor, upper} - {self._horizon}
        self._judge_probe(time.monotonic() - started)
        bounds = collection.key.between(cursor, upper)
        if size == 1:  # never wait for a locked row that does not match
            bounds = collection.key.equal_to(found) if found else sa.false()
        return Window(collection, collection.conditions, bounds, upper, size, last=upper == self._last)

    def timed_out(self) -> None:
        self._scan_rows = max(1, self._scan_rows // 8)
        self._indexed, self._before_horizon = False, set()

    def _judge_probe(self, seconds: float) -> None:
        self._slow_probes = self._slow_probes + 1 if seconds > SLOW_PROBE else 0
        if self._slow_probes >= 3:  # the index finds the rows, but they are sorted again for every batch
            self._scan_rows = self._scan_rows if self._indexed else max(1_000, self._scan_rows // 2)
            self._indexed, self._slow_probes = False, 0


class ListWindows:
    """For a long `IN` list: sends the list once, and each batch only its own part of it."""

    def __init__(self, collection: Collection, last: KeyValue, listed: ListFilter) -> None:
        self._collection, self._last, self._listed = collection, last, listed
        self._ahead: list[tuple[KeyValue, Any]] = []
        self._positions: dict[KeyValue | None, int] = {}

    def after(self, connection: sa.Connection, cursor: KeyValue | None, size: int) -> Window:
        collection, key, size = self._collection, self._collection.key, min(size, 10_000)
        if cursor not in self._positions:
            self._look_ahead(connection, cursor)
        start = self._positions[cursor]
        # A join can repeat a key with several listed values, and a window must take them all.
        end = min(start + size, len(self._ahead))
        while end < len(self._ahead) and self._ahead[end][0] == self._ahead[end - 1][0]:
            end += 1
        rows, exhausted = self._ahead[start:end], end == len(self._ahead)
        last = exhausted and len(self._ahead) < LOOKAHEAD
        upper = rows[-1][0] if rows else self._last
        self._positions = {cursor: start} if exhausted else {cursor: start, upper: end}
        conditions = list(collection.conditions)
        conditions[self._listed.position] = raw(self._listed.column).in_(list({value for _, value in rows}))
        return Window(collection, conditions, key.between(cursor, upper), upper, size, last)

    def timed_out(self) -> None:
        """The list bounds the search already."""

    def _look_ahead(self, connection: sa.Connection, cursor: KeyValue | None) -> None:
        collection, key = self._collection, self._collection.key
        select = collection.only(collection.select, [*key.raw, raw(self._listed.column).label("listed")])
        select = select.where(key.between(cursor, self._last)).order_by(*key.columns).limit(LOOKAHEAD)
        self._ahead = [(row[:-1], row[-1]) for row in connection.execute(select)]
        self._positions = {cursor: 0}
