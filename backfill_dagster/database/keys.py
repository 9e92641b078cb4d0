"""Keys: their stored form, and the conditions and order that walk them."""

import hashlib
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from backfill_dagster.database.dialects.base import Clause, Dialect
from backfill_dagster.database.key_columns import (
    ExactTime,
    KeyColumn,
    LocalTimestamp,
    Raw,
    infinity_read_as,
    is_instant,
)
from backfill_dagster.errors import InvalidBackfill

KeyValue = tuple[Any, ...]

_MICROSECOND = timedelta(microseconds=1)
# A stored format: tag, type, to text, from text. Integers and text are stored as themselves.
_CODECS: list[tuple[str, type, Callable[[Any], str], Callable[[str], Any]]] = [
    ("uuid", UUID, str, UUID),
    ("bytes", bytes, bytes.hex, bytes.fromhex),
    ("decimal", Decimal, str, Decimal),
    ("float", float, repr, float),
    ("datetime", datetime, datetime.isoformat, datetime.fromisoformat),
    ("date", date, date.isoformat, date.fromisoformat),
    ("time", time, time.isoformat, ExactTime.fromisoformat),
    ("duration", timedelta, lambda v: str(v // _MICROSECOND), lambda text: int(text) * _MICROSECOND),
]


def encode(key: KeyValue) -> str:
    if len(key) == 1 and type(key[0]) is int:  # The usual key. This gives the same text much sooner.
        return f"[{key[0]}]"
    return json.dumps([_encode(value) for value in key], separators=(",", ":"))


def _encode(value: Any) -> Any:
    if isinstance(value, int | str):
        return value
    for tag, kind, to_text, _ in _CODECS:
        if isinstance(value, kind):
            return {tag: to_text(value)}
    raise InvalidBackfill(f"A key of type {type(value).__name__} cannot be walked. Choose another `key`.")


def decode(text: str) -> KeyValue:
    readers = {tag: from_text for tag, _, _, from_text in _CODECS}
    return tuple(json.loads(text, object_pairs_hook=lambda pairs: readers[pairs[0][0]](pairs[0][1])))


def label(key: KeyValue) -> str:
    """The key as people read and type it."""
    return ",".join(value.hex() if isinstance(value, bytes) else str(value) for value in key)


def digest(key: KeyValue) -> str:
    return hashlib.sha256(encode(key).encode()).hexdigest()[:32]


class Key:
    """Some columns of the walked table, and the conditions on them.

    This alone knows the direction of the walk. Everywhere else, "after", "lower" and "last" follow the walk.
    """

    def __init__(self, dialect: Dialect, parts: Sequence[KeyColumn], *, descending: bool = False) -> None:
        self._parts, self.descending = tuple(parts), descending
        self._seeks_on_tuples = dialect.seeks_on_tuples
        self._local_times = {at: part for at, part in enumerate(parts) if isinstance(part, LocalTimestamp)}
        self.columns = tuple(part.column for part in parts)
        self.names = tuple(column.name for column in self.columns)
        self.raw = tuple(part.read for part in parts)  # Selecting these gives a KeyValue.
        self.is_plain = all(part.is_plain for part in parts)
        self.rejected = [part.rejected for part in parts if part.rejected is not None]
        up: tuple[Any, ...] = self.columns
        down: tuple[Any, ...] = tuple(map(sa.desc, self.columns))
        self.order, self.reverse_order = (down, up) if descending else (up, down)

    def sorted[Item](self, items: Iterable[Item], key: Callable[[Item], KeyValue]) -> list[Item]:
        """In the walk's direction, but by Python's comparisons, which know no collation."""
        return sorted(items, key=key, reverse=self.descending)

    def parameters(self, name: str) -> list[sa.BindParameter[Any]]:
        """For statements that are built once, and given a key each time."""
        return [sa.bindparam(f"backfill_{name}_{at}", type_=Raw()) for at in range(len(self._parts))]

    def between(self, lower: KeyValue | None, upper: KeyValue | None) -> Clause:
        """After `lower`, up to and including `upper`. None leaves that end open."""
        # Servers stop an index scan by the first column alone, so a shared prefix becomes an equality.
        shared = 0
        while lower and upper and shared < len(self.raw) - 1 and lower[shared] == upper[shared]:
            shared += 1
        clauses = [self.equal_to(upper[:shared])] if upper and shared else []
        for bound, after in ((lower, True), (upper, False)):
            if bound is not None:
                clauses.append(self.compare(_literals(bound[shared:]), after=after))
        return sa.and_(sa.true(), *clauses)

    def compare(self, values: Sequence[Any], *, after: bool) -> Clause:
        """The walk reaches the key's last columns after these values, or else no later than them."""
        parts, upwards = self._parts[-len(values) :], after != self.descending
        beyond = operator.gt if upwards else operator.lt
        final = beyond if after else operator.ge if upwards else operator.le
        if len(parts) > 1 and self._seeks_on_tuples:
            return final(sa.tuple_(*(part.raw for part in parts)), sa.tuple_(*values))  # type: ignore[no-any-return]
        clause = parts[-1].compare(final, values[-1])
        for part, value in zip(parts[-2::-1], values[-2::-1], strict=True):
            clause = sa.or_(part.compare(beyond, value), sa.and_(part.compare(operator.eq, value), clause))
        return clause

    def matches(self, values: Sequence[Any]) -> Clause:
        return sa.and_(*(part.compare(operator.eq, v) for part, v in zip(self._parts, values, strict=False)))

    def equal_to(self, key: KeyValue) -> Clause:
        return self.matches(_literals(key))

    def has_no_literal(self, key: KeyValue) -> bool:
        """Whether a plain `column = value` would miss this row, and might find another."""
        return any(is_instant(key[at]) for at in self._local_times)

    def is_changed(self, exact: KeyValue, given: KeyValue) -> bool:
        """Whether the user's own SQL, or the ORM's, would miss a row by the values that it was given."""
        return any(part.is_changed(*pair) for part, *pair in zip(self._parts, exact, given, strict=True))

    def time_zone(self, connection: sa.Connection) -> str | None:
        """The session's zone, if it decides what these columns are read as."""
        return LocalTimestamp.zone(connection) if self._local_times else None

    def is_ambiguous(self, connection: sa.Connection, cursor: KeyValue) -> bool:
        """Whether a cursor could stand for two places. Only release 0.1.0 stored such ones."""
        doubts: list[Clause] = []
        for at, (part, value) in enumerate(zip(self._parts, cursor, strict=True)):
            if at in self._local_times and isinstance(value, datetime) and not is_instant(value):
                doubts.append(LocalTimestamp.repeats(value))
            elif connection.dialect.name == "postgresql" and (infinity := infinity_read_as(value)):
                doubts.append(sa.select(part.column).where(self.equal_to((*cursor[:at], infinity))).exists())
        return any(connection.scalar(sa.select(doubt)) for doubt in doubts)

    def among(self, keys: Sequence[KeyValue]) -> Iterator[Clause]:
        """Conditions that together match these keys, each small enough for any server."""
        columns = [part.raw for part in self._parts]
        most = 10_000 if len(columns) == 1 and not self._local_times else 500
        for start in range(0, len(keys), most):
            chunk, apart = keys[start : start + most], []
            if self._local_times:
                apart = [self.equal_to(key) for key in chunk if self.has_no_literal(key)]
                chunk = [key for key in chunk if not self.has_no_literal(key)]
            # SQLite and PostgreSQL do not seek on a list of tuples, but do on the first column.
            listed: list[Clause] = [columns[0].in_(list(dict.fromkeys(key[0] for key in chunk)))]
            listed += [sa.tuple_(*columns).in_(chunk)] if len(columns) > 1 else []
            listed += [part.named_by_local_time for part in self._local_times.values()]
            yield sa.or_(sa.and_(*listed) if chunk else sa.false(), *apart)


def _literals(key: KeyValue) -> list[sa.BindParameter[Any]]:
    return [sa.literal(value, Raw()) for value in key]
