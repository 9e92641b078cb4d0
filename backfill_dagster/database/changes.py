"""Collects what a handler did to its rows, so that they can be written together."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.orm.attributes import instance_state

from backfill_dagster.database.collection import Collection
from backfill_dagster.database.in_place import fingerprint, is_mutable, mutable_attributes
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.session import BatchSession
from backfill_dagster.database.values import check_value, is_expression
from backfill_dagster.database.writeback import Write, Writer
from backfill_dagster.errors import InvalidBackfill

_SCALARS = {int, str, bool, float, bytes, type(None)}


class Changes(ABC):
    """The changes of the rows handled since the last flush."""

    def __init__(self, session: BatchSession, collection: Collection, writer: Writer) -> None:
        self._session, self._collection, self._writer = session, collection, writer
        self.current: Any = None
        self.identity: KeyValue = ()
        self.changed: set[KeyValue] = set()
        self.unwritten = 0  # rows that were finished after the last flush
        self.strayed = False  # the latest handler changed or deleted more than its own row's columns
        session.before_flush = self._write_finished_rows

    def call(self, handler: Any, identity: KeyValue, row: Any) -> None:
        """The one way into `process` and `perform`."""
        self.current, self.identity, self.strayed = row, identity, False
        before = self._before(row)
        result = handler(row)
        if result is not None and not isinstance(result, dict):
            raise InvalidBackfill(
                f"`{handler.__name__}` returned {type(result).__name__}. Return a dict of values, or None."
            )
        if self._session.sentry.error is not None or self._session.flush_error is not None:
            self._raise_swallowed()
        if self._session.reached_others:
            self.strayed |= self._has_strayed()
        self._finish(identity, row, result, before)
        self.current = None
        self.unwritten += 1

    def _raise_swallowed(self) -> None:
        if self._session.flush_error is not None and not self._session.is_active:
            raise self._session.flush_error
        self._session.sentry.raise_swallowed()
        self._session.flush_error = None

    def _has_strayed(self) -> bool:
        return bool(self._session.identity_map._modified or self._session.deleted)

    def _write_finished_rows(self) -> None:
        self.strayed |= self.current is not None and self._has_strayed()
        if writes := self.take():
            try:
                with self._session.sentry.watch(on=False):
                    self._writer.write(self._session.joined_connection(), writes)
            except Exception as error:
                raise EarlierRowFailed(error) from None
        self._written(ordinary_flush_follows=writes is None)

    @abstractmethod
    def _before(self, row: Any) -> Any: ...

    @abstractmethod
    def _finish(self, identity: KeyValue, row: Any, result: dict[str, Any] | None, before: Any) -> None: ...

    @abstractmethod
    def _written(self, *, ordinary_flush_follows: bool) -> None: ...

    @abstractmethod
    def take(self) -> list[Write] | None:
        """The finished rows' new values, or None where only the ordinary flush will do."""

    @abstractmethod
    def own_values(self, row: Any) -> dict[str, Any]:
        """The unwritten values of the row that was handled last."""

    @abstractmethod
    def drop_current(self) -> None:
        """Forget the row that has just failed, which touched nothing else."""


class EarlierRowFailed(BaseException):
    """Writing finished rows failed inside a later row's handler, which must not catch it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def changes_for(session: BatchSession, collection: Collection, writer: Writer) -> Changes:
    return (ObjectChanges if collection.selects_objects else CoreChanges)(session, collection, writer)


class CoreChanges(Changes):
    def __init__(self, session: BatchSession, collection: Collection, writer: Writer) -> None:
        super().__init__(session, collection, writer)
        self._writes: list[Write] = []
        self._positions, self._custom = collection.positions, _of_custom_type(collection)
        self._key_names = {
            name for name in self._positions if collection.columns[name].name in collection.key_names
        }
        self._mutable = {
            at: name for name, at in self._positions.items() if is_mutable(collection.columns[name].type)
        }

    def _before(self, row: Any) -> Any:
        return self._mutable and {position: fingerprint(row[position]) for position in self._mutable}

    def _finish(self, identity: KeyValue, row: Any, result: dict[str, Any] | None, before: Any) -> None:
        # A copy, since a handler may fill in the same dict for every row.
        values, differs = dict(result) if result else {}, False
        if before:
            returned = {self._positions.get(name) for name in values}
            for position, name in self._mutable.items():
                if fingerprint(row[position]) != before[position]:
                    differs = True
                    if position not in returned:
                        values[name] = row[position]
        if not self._key_names.isdisjoint(values):  # as in `{**row._mapping, "n": 1}`
            for name in self._key_names & values.keys():
                if _same(values[name], row[self._positions[name]]):
                    del values[name]
        for name, value in values.items():
            selected = self._positions.get(name)
            # A custom type may store an equal value differently, under a new encryption key for instance.
            if differs or name in self._custom or selected is None or not _same(value, row[selected]):
                self._writes.append((identity, values))
                self.changed.add(identity)
                return

    def take(self) -> list[Write] | None:
        session = self._session
        if self._writes and (session.new or session.deleted):
            # The new values may refer to objects that the handler added.
            session.before_flush = None
            try:
                session.flush()
            finally:
                session.before_flush = self._write_finished_rows
        writes, self._writes = self._writes, []
        return writes

    def _written(self, *, ordinary_flush_follows: bool) -> None:
        self.unwritten = 0

    def own_values(self, row: Any) -> dict[str, Any]:
        return self._writes[-1][1] if self._writes else {}

    def drop_current(self) -> None:
        self.current = None


class ObjectChanges(Changes):
    def __init__(self, session: BatchSession, collection: Collection, writer: Writer) -> None:
        super().__init__(session, collection, writer)
        self._finished: list[tuple[KeyValue, Any]] = []
        self._own_columns: Callable[[type], set[str]] = cache(partial(_own_columns, collection=collection))
        self._attribute: Callable[[type, str], str] = cache(partial(_attribute, collection=collection))
        self._columns_of: Callable[[type], set[str]] = cache(lambda cls: set(sa.inspect(cls).columns.keys()))
        self._custom, self._finished_modified = _of_custom_type(collection), 0
        self._has_flush_listeners = bool(
            session.dispatch.before_flush
            or session.dispatch.after_flush
            or session.dispatch.after_flush_postexec
        )

    def _before(self, row: Any) -> Any:
        return None

    def _finish(self, identity: KeyValue, row: Any, result: dict[str, Any] | None, before: Any) -> None:
        for name, value in result.items() if result else ():
            attribute = self._attribute(type(row), name)
            setattr(row, attribute, value)
            if name in self._custom:
                orm.attributes.flag_modified(row, attribute)
        if mutable_attributes(type(row)):
            self._session.documents.flag(row)
        self._finished.append((identity, row))
        self._finished_modified += instance_state(row).modified

    def _has_strayed(self) -> bool:
        state, session = instance_state(self.current), self._session
        others = len(session.identity_map._modified) - self._finished_modified - state.modified
        return bool(
            others or session.deleted or state.committed_state.keys() - self._columns_of(type(self.current))
        )

    def take(self) -> list[Write] | None:
        session = self._session
        # This may be a flush inside a handler, which can have reached finished rows too.
        for row in [self.current, *(row for _, row in self._finished)] if self.current is not None else ():
            session.documents.flag(row)
        if self._has_flush_listeners or session.new or session.deleted:
            return None
        writes, modified = [], 0
        for identity, row in self._finished:
            state = instance_state(row)
            if not state.modified:
                continue
            modified += 1
            own, now, values = self._own_columns(type(row)), state.dict, {}
            for name, old in state.committed_state.items():
                new = now.get(name)
                if name not in own or (type(new) not in _SCALARS and is_expression(type(new))):
                    return None
                if not _same(new, old):
                    values[name] = new
            if values:
                writes.append((identity, values))
        modified += self.current is not None and instance_state(self.current).modified
        if modified != len(session.identity_map._modified):
            return None
        self.changed.update([identity for identity, _ in writes])
        return writes

    def _written(self, *, ordinary_flush_follows: bool) -> None:
        session = self._session
        current = [] if self.current is None else [(self.identity, self.current)]
        for identity, row in [*self._finished, *current] if ordinary_flush_follows else current:
            state = instance_state(row)
            if state.modified and session.is_modified(row):
                self.changed.add(identity)
                for name in state.committed_state.keys() & state.mapper.columns.keys():
                    check_value(self._collection, state.mapper.columns[name], state.dict.get(name))
        if not ordinary_flush_follows:
            self.unwritten = 0
            for _, row in self._finished:
                if instance_state(row).modified:
                    session.expire(row)
        self._finished, self._finished_modified = [], 0

    def own_values(self, row: Any) -> dict[str, Any]:
        state = instance_state(row)
        return {name: state.dict.get(name) for name in state.committed_state}

    def drop_current(self) -> None:
        self._session.documents.forget(self.current)
        self._session.expunge(self.current)
        self.current = None


def _same(new: Any, old: Any) -> bool:
    if type(new) is not type(old):
        return False
    if type(new) in _SCALARS:
        return bool(new == old)
    return (
        not is_expression(type(new)) and (mark := fingerprint(new)) is not None and mark == fingerprint(old)
    )


def _own_columns(cls: type, collection: Collection) -> set[str]:
    """The attributes that a plain UPDATE of the table can save."""
    mapper: orm.Mapper[Any] = sa.inspect(cls)
    has_events = mapper.dispatch.before_update or mapper.dispatch.after_update
    if has_events or mapper.version_id_col is not None or len(mapper.tables) > 1:
        return set()
    return {name for name, column in mapper.columns.items() if collection.columns.get(name) is column}


def _of_custom_type(collection: Collection) -> set[str]:
    return {name for name, column in collection.columns.items() if isinstance(column.type, sa.TypeDecorator)}


def _attribute(cls: type, name: str, collection: Collection) -> str:
    """The attribute that a returned name means: a mapped one, a property, or else the name of a column."""
    mapper: orm.Mapper[Any] = sa.inspect(cls)
    if name in mapper.all_orm_descriptors or isinstance(getattr(cls, name, None), property):
        return name
    return mapper.get_property_by_column(collection.column(name)).key
