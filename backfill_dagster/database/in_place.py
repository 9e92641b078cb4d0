"""Finds JSON and array values that were changed in place, which SQLAlchemy does not notice."""

from __future__ import annotations

import pickle
from collections.abc import Callable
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


class Documents:
    """The mutable values of a session's objects, as they were loaded."""

    def __init__(self) -> None:
        self._loaded: dict[int, tuple[Any, dict[str, bytes | None]]] = {}

    def remember(self, instance: Any, only: Any = None) -> None:
        if names := mutable_attributes(type(instance)):
            values = instance.__dict__
            prints = {n: fingerprint(values[n]) for n in names if n in values and (only is None or n in only)}
            self._loaded.setdefault(id(instance), (instance, {}))[1].update(prints)

    def flag(self, instance: Any) -> None:
        """Mark the instance's changed values as modified."""
        if entry := self._loaded.get(id(instance)):
            values, prints = instance.__dict__, entry[1]
            for name, before in prints.items():
                if name in values and (now := fingerprint(values[name])) != before:
                    orm.attributes.flag_modified(instance, name)
                    prints[name] = now

    def flag_all(self) -> None:
        for instance, _ in list(self._loaded.values()):
            self.flag(instance)

    def forget(self, instance: Any = None) -> None:
        """Stop watching one instance, or all."""
        if instance is None:
            self._loaded.clear()
        else:
            self._loaded.pop(id(instance), None)
