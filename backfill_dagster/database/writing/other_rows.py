"""Keeps the application's writes to objects that the user's code loads without a lock and then changes.

Before a flush each such row is locked, and read again. If it still holds
what was loaded, nothing can be lost. If not, the batch starts again, with that row locked from the start.
"""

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
from backfill_dagster.database.writing.in_place import fingerprint
from backfill_dagster.database.writing.values import IMMUTABLE
from backfill_dagster.errors import InvalidBackfill

if TYPE_CHECKING:
    from backfill_dagster.database.writing.session import BatchSession

MOST_RESTARTS = 40
KEYS_PER_STATEMENT = 500


class OtherRows:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._contended: dict[orm.Mapper[Any], set[Any]] = {}
        self._restarts = 0
        self.detached = compat.DetachedObjects()
        self._changed_mappers: set[orm.Mapper[Any]] = set()

    def begin_batch(self, connection: sa.Connection) -> None:
        for mapper, identities in self._contended.items():
            self._lock(connection, mapper, list(identities), [])

    def end_batch(self) -> None:
        self._contended, self._restarts = {}, 0
        self._changed_mappers.clear()

    def refuse_detached_changes(self) -> None:
        if changed := self.detached.changed():
            raise InvalidBackfill(
                f"The backfill's code changes a {changed[0].class_.__name__} that it kept from an earlier "
                "row, so the change would be lost. Load it where it is changed, or in `before_batch`."
            )

    def lock_as_it_loads(self, execution: orm.ORMExecuteState) -> bool:
        """Once the batch has changed an object of a class, locking others as they load saves the check."""
        mapper, select = execution.bind_mapper, cast("sa.Select[Any]", execution.statement)
        if mapper not in self._changed_mappers or not execution.is_relationship_load:
            return False
        link: Any = execution.loader_strategy_path[-1]  # type: ignore[index]
        if not execution.lazy_loaded_from or compat.has_options(select) or link.entity is not mapper:
            return False
        execution.statement = self._dialect.locking(select, mapper.tables, wait=False)
        execution.update_execution_options(prebuffer_rows=True)
        return True

    def check(self, session: BatchSession, changed: list[compat.State]) -> None:
        unchecked: dict[orm.Mapper[Any], dict[Any, compat.State]] = {}
        first_read = {}
        for state in changed:
            first_read[state] = session.first_read.pop(state.key, {})
            safe = state in session.own or state in session.locked
            if not safe and state.identity not in self._contended.get(state.mapper, ()):
                unchecked.setdefault(state.mapper, {})[state.identity] = state
        for mapper, states in unchecked.items():
            if _loads_only_itself(mapper):
                self._changed_mappers.add(mapper)
            loaded = {identity: as_loaded(session, state) for identity, state in states.items()}
            # A new value may have been worked out from a read that has since been expired or repeated.
            first = {
                identity: {
                    name: v for name, v in first_read[state].items() if name in compat.old_values(state)
                }
                for identity, state in states.items()
            }
            names = sorted(set().union(*loaded.values(), *first.values()))
            stored = self._lock(session.guard.connection, mapper, list(states), names)
            if stale := {
                key
                for key in stored.keys() & loaded.keys()
                if differ(loaded[key], stored[key]) or differ(first[key], stored[key])
            }:
                self._contended.setdefault(mapper, set()).update(stale)
                self._restarts += 1
                if self._restarts > MOST_RESTARTS:
                    self.end_batch()
                    lost = TransactionLost(f"rows of {mapper.local_table} keep changing under the handler")
                    raise session.guard.interrupt(lost)
                raise session.guard.interrupt(TooMany())
            session.locked.update(states.values())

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


def as_loaded(session: BatchSession, state: compat.State) -> dict[str, Any]:
    """The column values that the user's code can have read from the object."""
    old_values, values = compat.old_values(state), {}
    for name, column in state.mapper.columns.items():
        value = old_values.get(name, state.dict.get(name, orm.NO_VALUE))
        if document := session.in_place.before_change.get((id(state.obj()), name)):
            with suppress(pickle.UnpicklingError):
                value = pickle.loads(document)
        if isinstance(column, sa.Column) and value is not orm.NO_VALUE:
            values[name] = value
    return values


def comparable_values(state: compat.State) -> dict[str, Any]:
    """The object's column values, safe from changes in place."""
    values = {}
    for name, column in state.mapper.columns.items():
        if name in state.dict and isinstance(column, sa.Column):
            with suppress(Exception):  # A value that cannot be copied is left to `as_loaded`.
                value = state.dict[name]
                values[name] = value if type(value) in IMMUTABLE else pickle.loads(pickle.dumps(value))
    return values


def differ(loaded: dict[str, Any], stored: dict[str, Any]) -> bool:
    return any(
        (value == stored[name]) is not True and fingerprint(value) != fingerprint(stored[name])
        for name, value in loaded.items()
    )


def _loads_only_itself(mapper: orm.Mapper[Any]) -> bool:
    alone = len(mapper.tables) == 1 and len(mapper.self_and_descendants) == 1
    return alone and not eager_relationships(mapper)
