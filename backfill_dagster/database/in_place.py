"""Finds JSON and array values that were changed in place, which SQLAlchemy does not notice."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.dialects import postgresql

_MUTABLE = (sa.JSON, sa.ARRAY, sa.PickleType, postgresql.HSTORE)


def is_mutable(kind: sa.types.TypeEngine[Any]) -> bool:
    # A custom type may turn text into a dict, so its values are watched too.
    return isinstance(kind, (*_MUTABLE, sa.TypeDecorator))


def fingerprint(value: object) -> bytes | None:
    """Unlike `==`, this tells 1 from True inside a document."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return None


def _find_mutable_attributes(cls: type) -> tuple[str, ...]:
    mapper: orm.Mapper[Any] = sa.inspect(cls)
    names = tuple(
        name for name, c in mapper.columns.items() if isinstance(c, sa.Column) and is_mutable(c.type)
    )
    if names:
        sa.event.listen(cls, "refresh", _after_refresh)
    return names


mutable_attributes: Callable[[type], tuple[str, ...]] = cache(_find_mutable_attributes)


def _after_refresh(target: object, context: Any, names: Any) -> None:
    if documents := getattr(getattr(context, "session", None), "documents", None):
        documents.remember(target, names)


@dataclass(slots=True)
class _Seen:
    attribute: str
    value: Any
    fingerprint: bytes | None


class Documents:
    """Every mutable value that a session's objects have held. A handler may keep one past its expiry."""

    def __init__(self) -> None:
        self._loaded: dict[int, tuple[Any, list[_Seen]]] = {}

    def remember(self, instance: Any, only: Any = None) -> None:
        if names := mutable_attributes(type(instance)):
            values, seen = instance.__dict__, self._loaded.setdefault(id(instance), (instance, []))[1]
            seen += [
                _Seen(n, values[n], fingerprint(values[n]))
                for n in names
                if n in values and (not only or n in only)
            ]

    def flag(self, instance: Any) -> None:
        """Mark the instance's changed values as modified."""
        if not (entry := self._loaded.get(id(instance))):
            return
        values, seen = instance.__dict__, entry[1]
        for old in seen:
            if (now := fingerprint(old.value)) != old.fingerprint:
                old.fingerprint = now
                assigned = old.attribute in orm.attributes.instance_state(instance).committed_state
                if values.get(old.attribute) is not old.value and not assigned:
                    setattr(instance, old.attribute, old.value)
                orm.attributes.flag_modified(instance, old.attribute)
        for name, latest in {old.attribute: old for old in seen}.items():
            if name in values and values[name] is not latest.value:
                seen.append(_Seen(name, values[name], fingerprint(values[name])))
                if seen[-1].fingerprint != latest.fingerprint:
                    orm.attributes.flag_modified(instance, name)

    def flag_all(self) -> None:
        for instance, _ in list(self._loaded.values()):
            self.flag(instance)

    def forget(self, instance: Any = None) -> None:
        """Stop watching one instance, or all."""
        if instance is None:
            self._loaded.clear()
        else:
            self._loaded.pop(id(instance), None)
