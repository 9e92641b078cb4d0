"""Chooses each batch's key range before any row is locked."""

import time
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.dialects.base import Clause
from backfill_dagster.database.key_columns import raw
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.selects import LONG_LIST, ListFilter, with_long_lists_inline

SCAN_ROWS = 50_000  # the most that one statement reads where no index serves the filter
SLOW_PROBE = 0.1
MOST_LISTED = 10_000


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
    listed: ListFilter | None = None  # A long list, of which the conditions have only what matched just now.
    list_seconds: float = 0  # What that list cost, whatever the size.

    @property
    def where(self) -> Clause:
        return sa.and_(self.bounds, *self.conditions)

    @property
    def rows(self) -> sa.Select[Any]:
        return self.collection.unfiltered.where(self.where).order_by(*self.collection.key.order)

    @property
    def identities(self) -> sa.Select[Any]:
        return self.collection.only(self.rows, self.collection.identity.raw)

    def lock_after(
        self, connection: sa.Connection, key: KeyValue | None, among: Container[KeyValue] | None = None
    ) -> dict[KeyValue, KeyValue]:
        """Lock the rows after a key. Returns each one's key by its identity, in order."""
        collection, width = self.collection, len(self.collection.identity.columns)
        select = self.identities.add_columns(*(column.label(None) for column in collection.key.raw))
        rows = connection.execute(collection.locking(select.where(collection.key.between(key, None))))
        found = {row[:width]: row[width:] for row in rows if among is None or row[:width] in among}
        collection.lock_subclass_rows(connection, list(found))
        return found

    def loader_of_stretches(self) -> Callable[[orm.Session, KeyValue | None, KeyValue], dict[KeyValue, Any]]:
        """Loads the rows after one key and up to another, by statements that are built only once."""
        collection, key = self.collection, self.collection.key
        upper, lower = key.parameters("upper"), key.parameters("lower")
        names = [parameter.key for parameter in (*upper, *lower)]
        up_to, after = key.compare(upper, after=False), key.compare(lower, after=True)
        # Between two of the window's keys a range needs no further bounds, but a set of rows does.
        rest = [self.bounds, *self.conditions] if self.retried else self.conditions
        first = collection.loader(collection.unfiltered.where(up_to, self.where))
        later = collection.loader(collection.unfiltered.where(after, up_to, *rest))
        return lambda session, lower, upper: (later if lower else first)(
            session, dict(zip(names, (*upper, *(lower or ())), strict=False))
        )


class Windows(Protocol):
    def after(self, connection: sa.Connection, cursor: KeyValue | None, size: int) -> Window: ...

    def timed_out(self) -> None:
        """Choosing a window hit the statement timeout, so read less next time."""


def windows_for(collection: Collection, last: KeyValue) -> Windows:
    longest = max(collection.lists, key=lambda found: len(found.values), default=None)
    if not longest or len(longest.values) <= LONG_LIST:
        return RangeWindows(collection, last)
    [first, *more] = collection.key.columns
    of_the_key = not more and collection.key.is_plain and compat.core_element(longest.column) is first
    return (KeyListWindows if of_the_key else ListWindows)(collection, last, longest)


def nth_key(
    collection: Collection, lower: KeyValue | None, upper: KeyValue | None, n: int, *, matching: bool
) -> sa.Select[Any]:
    """The nth key in a range, counting the collection's rows or all of the table's."""
    key = collection.key
    select = collection.only(collection.select, key.raw) if matching else sa.select(*key.raw)
    return select.where(key.between(lower, upper)).order_by(*key.order).offset(n - 1).limit(1)


def fetch_key(connection: sa.Connection, select: sa.Select[Any]) -> KeyValue | None:
    row = connection.execute(select).first()
    return None if row is None else tuple(row)


def last_key(connection: sa.Connection, collection: Collection) -> KeyValue | None:
    key = collection.key
    return fetch_key(connection, sa.select(*key.raw).order_by(*key.reverse_order).limit(1))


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
    """For a long `IN` list: one statement with all of it finds the batch, whose own have only their part."""

    def __init__(self, collection: Collection, last: KeyValue, listed: ListFilter) -> None:
        self._collection, self._last, self._listed = collection, last, listed

    def after(self, connection: sa.Connection, cursor: KeyValue | None, size: int) -> Window:
        collection, key, size = self._collection, self._collection.key, min(size, MOST_LISTED)
        started = time.monotonic()
        select = collection.only(collection.select, [*key.raw, raw(self._listed.column).label("listed")])
        rows = connection.execute(
            select.where(key.between(cursor, self._last)).order_by(*key.order).limit(size)
        ).all()
        upper = rows[-1][:-1] if len(rows) == size else self._last
        if collection.joined:  # A join can repeat the last key with more listed values.
            rows = [*rows, *connection.execute(select.where(key.equal_to(upper)))]
        window = self._window(
            cursor, upper, raw(self._listed.column).in_(list({row[-1] for row in rows})), size
        )
        return replace(window, listed=self._listed, list_seconds=time.monotonic() - started)

    def timed_out(self) -> None:
        """The list bounds the search already."""

    def _window(self, cursor: KeyValue | None, upper: KeyValue, part: Clause, size: int) -> Window:
        collection, conditions = self._collection, list(self._collection.conditions)
        conditions[self._listed.position] = part
        bounds = collection.key.between(cursor, upper)
        return Window(collection, conditions, bounds, upper, size, last=upper == self._last)


class KeyListWindows(ListWindows):
    """For a long list of the key itself, which does not change, so the list need be sorted only once.

    Keys that are not integers are sorted by the server, which cannot place those that have no row. These
    go with every batch, in case a row has been inserted since.
    """

    def __init__(self, collection: Collection, last: KeyValue, listed: ListFilter) -> None:
        super().__init__(collection, last, listed)
        self._keys: list[KeyValue] = []
        self._absent: list[Any] = []
        self._positions: dict[KeyValue | None, int] = {}  # Of the first key after each possible cursor.

    def after(self, connection: sa.Connection, cursor: KeyValue | None, size: int) -> Window:
        started = time.monotonic()
        if cursor not in self._positions and len(self._absent) <= MOST_LISTED:
            self._sort(connection, cursor)
        if len(self._absent) > MOST_LISTED:
            return super().after(connection, cursor, size)
        start, size, column = self._positions[cursor], min(size, MOST_LISTED), self._listed.column
        part = self._keys[start : start + size]
        upper = part[-1] if start + size < len(self._keys) else self._last
        listed: Clause = raw(column).in_([key for (key,) in part])
        if self._absent:
            listed |= with_long_lists_inline(column.in_(self._absent))
        window = self._window(cursor, upper, listed, size)
        return replace(window, list_seconds=time.monotonic() - started)

    def _sort(self, connection: sa.Connection, cursor: KeyValue | None) -> None:
        key, column = self._collection.key, compat.core_element(self._listed.column)
        values = self._listed.values
        if isinstance(column.type, sa.Integer) and set(map(type, [*values, *self._last])) == {int}:
            listed = set(zip(values))
            ordered = key.sorted(listed | {self._last, cursor or self._last}, tuple)
            start, end = ordered.index(cursor) + 1 if cursor else 0, ordered.index(self._last) + 1
            self._keys = [found for found in ordered[start:end] if found in listed]
        else:
            ahead = sa.case((key.between(cursor, self._last), 1), else_=0)
            select = sa.select(key.raw[0], column.label(None), ahead).order_by(*key.order)
            rows = connection.execute(select.where(with_long_lists_inline(column.in_(values)))).all()
            self._keys = [row[:1] for row in rows if row[2]]
            self._absent = list(set(values) - {row[1] for row in rows})
        self._positions = {key: turn for turn, key in enumerate([cursor, *self._keys])}
