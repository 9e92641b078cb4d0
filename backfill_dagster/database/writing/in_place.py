"""Finds documents, arrays and sets that were changed in place, which SQLAlchemy does not notice."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.dialects import mysql

from backfill_dagster.database import sqlalchemy_compat as compat

_IMMUTABLE = (
    *(sa.Integer, sa.Numeric, sa.Float, sa.Boolean, sa.String, sa.Uuid, sa.Date, sa.DateTime, sa.Time),
    *(sa.Interval, sa.LargeBinary, sa.BINARY, sa.VARBINARY),
)


def is_mutable(kind: sa.types.TypeEngine[Any], dialect: sa.Dialect) -> bool:
    """Whether its values may be. A type that we do not know can give any object."""
    variant = kind.dialect_impl(dialect)
    return isinstance(variant, mysql.SET) or not isinstance(variant, _IMMUTABLE)


def fingerprint(value: object) -> bytes:
    """Unlike `==`, this tells 1 from True inside a document."""
    try:
        return pickle.dumps(value)
    except pickle.PicklingError, TypeError, AttributeError:
        return repr(getattr(value, "__dict__", None) or value).encode()


def _after_refresh(target: object, context: Any, names: Any) -> None:
    if tracker := getattr(getattr(context, "session", None), "in_place", None):
        tracker.remember(target, names)


@dataclass(slots=True)
class _Seen:
    attribute: str
    value: Any
    stored: bytes  # The fingerprint as of the last load or flush.
    outlives_expiry: bool = False


class InPlaceChangeTracker:
    """The mutable values of a session's objects."""

    def __init__(self, dialect: sa.Dialect) -> None:
        self._dialect = dialect
        self._objects: dict[int, tuple[Any, list[_Seen]]] = {}
        self._attributes: Callable[[type], tuple[str, ...]] = cache(self._find_attributes)
        self.before_change: dict[tuple[int, str], bytes] = {}  # By object id and attribute, until a flush.

    def __len__(self) -> int:
        return len(self._objects)

    def _find_attributes(self, cls: type) -> tuple[str, ...]:
        columns = orm.class_mapper(cls).columns.items()
        names = tuple(n for n, c in columns if isinstance(c, sa.Column) and is_mutable(c.type, self._dialect))
        if names and not sa.event.contains(cls, "refresh", _after_refresh):
            sa.event.listen(cls, "refresh", _after_refresh)
        return names

    def remember(self, instance: Any, only: Any = None) -> None:
        if names := self._attributes(type(instance)):
            values, seen = instance.__dict__, self._objects.setdefault(id(instance), (instance, []))[1]
            seen += [
                _Seen(n, values[n], fingerprint(values[n]))
                for n in names
                if n in values and (not only or n in only)
            ]

    def flag(self, instance: Any, *, forget: bool = False) -> None:
        """Mark the instance's changed values as modified."""
        if not (entry := (self._objects.pop if forget else self._objects.get)(id(instance), None)):
            return
        values, seen = instance.__dict__, entry[1]
        assigned = compat.old_values(orm.attributes.instance_state(instance))
        latest = {old.attribute: old for old in seen}
        for old in seen:
            name = old.attribute
            if old.outlives_expiry and name not in assigned and fingerprint(old.value) != old.stored:
                setattr(instance, name, old.value)
                latest[name] = old
        for name in self._attributes(type(instance)):
            if name in values:
                now, known = fingerprint(values[name]), latest.get(name)
                if known and now != known.stored:
                    self.before_change.setdefault((id(instance), name), known.stored)
                    orm.attributes.flag_modified(instance, name)
                if known and known.value is values[name]:
                    known.stored = now
                else:
                    latest[name] = _Seen(name, values[name], now)
        seen[:] = [*(o for o in seen if o.outlives_expiry and latest[o.attribute] is not o), *latest.values()]

    def flag_all(self) -> None:
        for instance, _ in list(self._objects.values()):
            self.flag(instance)

    def outlive_expiry(self) -> None:
        """The user's code did not ask for the coming expiry, and may go on changing values that it holds."""
        self.flag_all()
        for instance, seen in self._objects.values():
            for old in seen:
                old.outlives_expiry |= instance.__dict__.get(old.attribute) is old.value

    def changed_objects(self) -> list[Any]:
        return [
            instance
            for instance, seen in self._objects.values()
            if any(
                instance.__dict__.get(o.attribute) is o.value and fingerprint(o.value) != o.stored
                for o in seen
            )
        ]

    def forget(self) -> None:
        self._objects.clear()
        self.before_change.clear()
