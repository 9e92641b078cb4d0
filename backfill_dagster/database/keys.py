"""Keys as the driver gives them.

They bypass SQLAlchemy's type conversion in both directions, so a cursor compares exactly as the
stored value does, even where a Python round trip would change it (a SQLite datetime with a `T`).
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from backfill_dagster.database.dialects.base import Clause, Column, Dialect
from backfill_dagster.errors import InvalidBackfill

KeyValue = tuple[Any, ...]

_TIMESTAMPTZ, _BYTEA = 1184, 17  # PostgreSQL's type ids
_MICROSECOND = timedelta(microseconds=1)
# A stored format: tag, type, to text, from text. Integers and text are stored as themselves.
_CODECS: list[tuple[str, type, Callable[[Any], str], Callable[[str], Any]]] = [
    ("uuid", UUID, str, UUID),
    ("bytes", bytes, bytes.hex, bytes.fromhex),
    ("decimal", Decimal, str, Decimal),
    ("float", float, repr, float),  # how SQLite holds a decimal
    ("datetime", datetime, datetime.isoformat, datetime.fromisoformat),
    ("date", date, date.isoformat, date.fromisoformat),
    ("time", time, time.isoformat, time.fromisoformat),
    ("duration", timedelta, lambda v: str(v // _MICROSECOND), lambda text: int(text) * _MICROSECOND),
]


class Raw(sa.types.UserDefinedType[Any]):
    cache_ok = True

    def result_processor(self, dialect: sa.Dialect, coltype: Any) -> Any:
        if dialect.name != "postgresql":
            return None
        # Python takes the two 02:30s of an autumn night in one zone for equal.
        return {_TIMESTAMPTZ: lambda value: value and value.astimezone(UTC), _BYTEA: _as_bytes}.get(coltype)


def _as_bytes(value: Any) -> bytes | None:
    return value if value is None else bytes(value)


def raw(column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    return sa.type_coerce(column, Raw())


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
    """Some columns of the walked table, and the conditions on them."""

    def __init__(self, dialect: Dialect, columns: Sequence[Column]) -> None:
        self._dialect = dialect
        self.columns = tuple(columns)
        self.names = tuple(column.name for column in columns)
        self.raw = tuple(map(raw, columns))

    def between(self, lower: KeyValue | None, upper: KeyValue | None) -> Clause:
        """`lower < key <= upper`. None leaves that end open."""
        # Servers stop an index scan by the first column alone, so a shared prefix becomes an equality.
        shared = 0
        while lower and upper and shared < len(self.raw) - 1 and lower[shared] == upper[shared]:
            shared += 1
        clauses = [self.equal_to(upper[:shared])] if upper and shared else []
        for bound, after in ((lower, True), (upper, False)):
            if bound is not None:
                values = [sa.literal(value, Raw()) for value in bound[shared:]]
                clauses.append(self.compare(values, after=after))
        return sa.and_(sa.true(), *clauses)

    def compare(self, values: Sequence[Any], *, after: bool) -> Clause:
        """The key's last columns are greater than these values, or else at most equal to them."""
        columns = self.raw[-len(values) :]
        if len(columns) > 1:
            return self._dialect.compare(columns, values, after=after)
        return columns[0] > values[0] if after else columns[0] <= values[0]  # type: ignore[no-any-return]

    def equal_to(self, key: KeyValue) -> Clause:
        return sa.and_(*(column == sa.literal(v, Raw()) for column, v in zip(self.raw, key, strict=False)))

    def among(self, keys: Sequence[KeyValue]) -> Iterator[Clause]:
        """Conditions that together match these keys, each small enough for any server."""
        if len(self.raw) == 1:
            for start in range(0, len(keys), 10_000):
                yield self.raw[0].in_([key[0] for key in keys[start : start + 10_000]])
        else:
            for start in range(0, len(keys), 500):
                chunk = keys[start : start + 500]
                # SQLite and PostgreSQL do not seek on a list of tuples, but do on the first column.
                yield sa.and_(
                    self.raw[0].in_(list({key[0] for key in chunk})), sa.tuple_(*self.raw).in_(chunk)
                )
