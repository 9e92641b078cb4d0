"""Keeps the application's writes to objects that the user's code loads without a lock and then changes.

Before a flush each such row is locked, and the columns that it changes are read again. If they still hold
what was loaded, nothing can be lost. If not, the batch starts again, with that row locked from the start.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.dialects.base import Dialect
from backfill_dagster.database.faults import TooMany, TransactionLost
from backfill_dagster.database.reading.collection import eager_relationships
from backfill_dagster.database.writing.values import is_expression

if TYPE_CHECKING:
    from backfill_dagster.database.writing.session import BatchSession

MOST_RESTARTS = 40
KEYS_PER_STATEMENT = 500


class OtherRows:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._contended: dict[orm.Mapper[Any], set[Any]] = {}
        self._restarts = 0
        self._changed_mappers: set[orm.Mapper[Any]] = set()

    def begin_batch(self, connection: sa.Connection) -> None:
        self._changed_mappers.clear()
        for mapper, identities in self._contended.items():
            self._lock(connection, mapper, list(identities), [])

    def end_batch(self) -> None:
        self._contended, self._restarts = {}, 0

    def lock_as_it_loads(self, execution: orm.ORMExecuteState) -> bool:
        """Once the batch has changed an object of a class, locking others as they load saves the check."""
        mapper, select = execution.bind_mapper, cast("sa.Select[Any]", execution.statement)
        if mapper not in self._changed_mappers or not execution.is_relationship_load:
            return False
        if not execution.lazy_loaded_from or compat.has_options(select):
            return False
        execution.statement = self._dialect.locking(select, mapper.tables, wait=False)
        execution.update_execution_options(prebuffer_rows=True)
        return True

    def check(self, session: BatchSession, changed: list[compat.State]) -> None:
        loaded_values: dict[orm.Mapper[Any], dict[Any, dict[str, Any]]] = {}
        for state in changed:
            if state not in session.locked and state.identity not in self._contended.get(state.mapper, ()):
                loaded_values.setdefault(state.mapper, {})[state.identity] = _overwritten(session, state)
        for mapper, rows in loaded_values.items():
            names = sorted({name for values in rows.values() for name in values})
            stored = self._lock(session.guard.connection, mapper, list(rows), names)
            if stale := {
                key for key, now in stored.items() if any(now[n] != v for n, v in rows[key].items())
            }:
                self._contended.setdefault(mapper, set()).update(stale)
                self._restarts += 1
                if self._restarts > MOST_RESTARTS:
                    self.end_batch()
                    lost = TransactionLost(f"rows of {mapper.local_table} keep changing under the handler")
                    raise session.guard.interrupt(lost)
                raise session.guard.interrupt(TooMany())
            if _loads_only_itself(mapper):
                self._changed_mappers.add(mapper)

    def _lock(
        self, connection: sa.Connection, mapper: orm.Mapper[Any], identities: Sequence[Any], names: list[str]
    ) -> dict[Any, dict[str, Any]]:
        key, found = mapper.primary_key, {}
        select = sa.select(*key, *(mapper.columns[name].label(None) for name in names))
        select = self._dialect.locking(
            select.select_from(mapper.persist_selectable), mapper.tables, wait=False
        )
        for start in range(0, len(identities), KEYS_PER_STATEMENT):
            part = identity_parameters(identities[start : start + KEYS_PER_STATEMENT])
            for row in connection.execute(select.where(among(key)), part):
                found[row[: len(key)]] = dict(zip(names, row[len(key) :], strict=True))
        return found


def among(key: Sequence[Any]) -> sa.ColumnElement[bool]:
    """The rows whose identities, as objects have them, are given by `identity_parameters`."""
    first: sa.ColumnElement[bool] = key[0].in_(sa.bindparam("backfill_firsts", expanding=True))
    return (
        first if len(key) == 1 else first & sa.tuple_(*key).in_(sa.bindparam("backfill_keys", expanding=True))
    )


def identity_parameters(identities: Sequence[Any]) -> dict[str, Any]:
    return {"backfill_firsts": [identity[0] for identity in identities], "backfill_keys": identities}


def _overwritten(session: BatchSession, state: compat.State) -> dict[str, Any]:
    """The loaded values that a flush of the object replaces or relies on."""
    mapper, values = state.mapper, {}
    for name, old in compat.old_values(state).items():
        if name not in mapper.columns or is_expression(type(state.dict.get(name))):
            continue
        if document := session.in_place.before_change.get((id(state.obj()), name)):
            values[name] = document
            with suppress(pickle.UnpicklingError):  # Then it differs, and the row is locked from the start.
                values[name] = pickle.loads(document)
        elif old is not orm.NO_VALUE:
            values[name] = old
    if mapper.version_id_col is not None:
        name = mapper.get_property_by_column(mapper.version_id_col).key
        if name in state.dict:
            values.setdefault(name, state.dict[name])
    return values


def _loads_only_itself(mapper: orm.Mapper[Any]) -> bool:
    alone = len(mapper.tables) == 1 and len(mapper.self_and_descendants) == 1
    return alone and not eager_relationships(mapper)
