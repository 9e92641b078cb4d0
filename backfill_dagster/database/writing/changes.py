"""Calls a handler on one row, and turns what it returned or changed in place into the row's new values."""

from collections.abc import Callable
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.writing.in_place import fingerprint, is_mutable
from backfill_dagster.database.writing.values import IMMUTABLE, is_expression
from backfill_dagster.errors import InvalidBackfill


class RowCaller:
    """The one way into `process` and `perform`."""

    def __init__(self, handler: Callable[[Any], Any], collection: Collection, dialect: sa.Dialect) -> None:
        self._handler, self._collection, self._positions = handler, collection, collection.positions
        columns = collection.columns
        # A custom type may store an equal value differently, under a new encryption key for instance.
        self._custom = {name for name, column in columns.items() if isinstance(column.type, sa.TypeDecorator)}
        self._key_names = {name for name in self._positions if columns[name].name in collection.key_names}
        self._mutable = {at: n for n, at in self._positions.items() if is_mutable(columns[n].type, dialect)}
        self._attribute: Callable[[type, str], str] = cache(self._find_attribute)
        # It returns the values to write for a Core row. Those for an object are set on the object.
        self.call: Callable[..., dict[str, Any] | None] = (
            self._on_object if collection.selects_objects else self._on_core_row
        )

    def _checked(self, result: object) -> dict[str, Any]:
        if not isinstance(result, dict):
            returned = f"`{self._handler.__name__}` returned {type(result).__name__}"
            raise InvalidBackfill(f"{returned}. Return a dict of values, or None.")
        return dict(result)  # A handler may fill in the same dict for every row.

    def _on_object(self, row: Any, _read_again: object = None) -> None:
        if (result := self._handler(row)) is not None:
            kept = []
            for name, value in self._checked(result).items():
                attribute = self._attribute(type(row), name)
                setattr(row, attribute, value)
                if name in self._custom:
                    orm.attributes.flag_modified(row, attribute)
                elif attribute in self._collection.self_updating:
                    kept.append(attribute)
            # A flush leaves out a value that has not changed, and the column would then update itself.
            for attribute in kept if kept and _has_changes(row) else ():
                orm.attributes.flag_modified(row, attribute)

    def _find_attribute(self, cls: type, name: str) -> str:
        """The attribute that a returned name means: a mapped one, a property, or the name of a column."""
        mapper: orm.Mapper[Any] = sa.inspect(cls)
        if name in mapper.all_orm_descriptors or isinstance(getattr(cls, name, None), property):
            return name
        return mapper.get_property_by_column(self._collection.column(name)).key

    def _on_core_row(self, row: Any, read_again: Callable[[], Any] | None = None) -> dict[str, Any] | None:
        before = {at: fingerprint(row[at]) for at in self._mutable} if self._mutable else None
        result = self._handler(row)
        values, differs = {} if result is None else self._checked(result), False
        for at, old in before.items() if before else ():
            if fingerprint(row[at]) != old:
                differs = True
                if at not in map(self._positions.get, values):
                    values[self._mutable[at]] = row[at]
        if not self._key_names.isdisjoint(values):  # As in `{**row._mapping, "n": 1}`.
            for name in self._key_names & values.keys():
                if _same(values[name], row[self._positions[name]]):
                    del values[name]
        if differs or self._differ(values, row):
            return values
        now = read_again() if values and read_again else None
        return values if now is not None and self._differ(values, now) else None

    def _differ(self, values: dict[str, Any], row: Any) -> bool:
        for name, value in values.items():
            selected = self._positions.get(name)
            if name in self._custom or selected is None or not _same(value, row[selected]):
                return True
        return False


def _has_changes(row: Any) -> bool:
    state = orm.attributes.instance_state(row)
    if tracker := getattr(state.session, "in_place", None):
        tracker.flag(row)
    return any(state.attrs[name].history.has_changes() for name in compat.old_values(state))


def _same(new: Any, old: Any) -> bool:
    if type(new) is not type(old):
        return False
    if type(new) in IMMUTABLE and not getattr(new, "tzinfo", None):
        return bool(new == old)
    return not is_expression(type(new)) and fingerprint(new) == fingerprint(old)
