"""Keeps the application's writes to objects that the user's code loads without a lock and then changes.

Before a flush each such row is locked, and read again. If it still holds what was first read, nothing can
be lost. If not, the batch starts again, with that row locked from the start.
"""

import pickle
from collections import defaultdict
from collections.abc import Container, Sequence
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

Values = dict[str, Any]


class Reads:
    """What one session knows of other rows, by mapper and identity. It outlasts their objects' values."""

    def __init__(self) -> None:
        self.first: dict[orm.Mapper[Any], dict[Any, Values]] = defaultdict(dict)
        self.locked: dict[orm.Mapper[Any], set[Any]] = defaultdict(set)  # These are known to be current too.

    def note(self, state: compat.State, names: Container[str] | None = None, *, locked: bool = False) -> None:
        mapper, identity = state.mapper, state.identity
        if locked and identity not in self.first[mapper]:
            self.locked[mapper].add(identity)
        if identity in self.locked[mapper]:
            return
        first = self.first[mapper].setdefault(identity, {})
        for name, column in mapper.columns.items():
            read = name in state.dict and (not names or name in names)
            if read and name not in first and isinstance(column, sa.Column):
                value = state.dict[name]
                with suppress(Exception):  # A value that cannot be copied is left to `as_loaded`.
                    first[name] = value if type(value) in IMMUTABLE else pickle.loads(pickle.dumps(value))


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
        """Before a flush writes these."""
        unchecked: dict[orm.Mapper[Any], dict[Any, list[Values]]] = {}
        for state in changed:
            mapper, identity = state.mapper, state.identity
            first = session.reads.first[mapper].pop(identity, {})
            if state in session.own:
                session.reads.locked[mapper].add(identity)
            elif identity not in session.reads.locked[mapper]:
                unchecked.setdefault(mapper, {})[identity] = [first, as_loaded(session, state)]
        for mapper, reads in unchecked.items():
            if _loads_only_itself(mapper):
                self._changed_mappers.add(mapper)
            self._verify(session, mapper, reads)

    def check_before_sql(self, session: BatchSession, names: Container[str]) -> None:
        """Afterwards, what the user's own SQL wrote to these tables would look like the application's."""
        for mapper, first in session.reads.first.items():
            if first and any(table.name.lower() in names for table in mapper.tables):
                own = {state.identity for state in session.own if state.mapper is mapper}
                self._verify(session, mapper, {key: [first[key]] for key in first.keys() - own})
                session.reads.locked[mapper].update(own)
                first.clear()

    def _verify(self, session: BatchSession, mapper: orm.Mapper[Any], reads: dict[Any, list[Values]]) -> None:
        unlocked = list(reads.keys() - self._contended.get(mapper, set()))
        names = sorted({name for identity in unlocked for values in reads[identity] for name in values})
        stored = self._lock(session.guard.connection, mapper, unlocked, names) if unlocked else {}
        if stale := {key for key, now in stored.items() if any(differ(v, now) for v in reads.get(key, ()))}:
            self._contended.setdefault(mapper, set()).update(stale)
            self._restarts += 1
            if self._restarts > MOST_RESTARTS:
                self.end_batch()
                lost = TransactionLost(f"rows of {mapper.local_table} keep changing under the handler")
                raise session.guard.interrupt(lost)
            raise session.guard.interrupt(TooMany())
        session.reads.locked[mapper].update(reads)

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


def differ(loaded: dict[str, Any], stored: dict[str, Any]) -> bool:
    return any(
        (value == stored[name]) is not True and fingerprint(value) != fingerprint(stored[name])
        for name, value in loaded.items()
    )


def _loads_only_itself(mapper: orm.Mapper[Any]) -> bool:
    alone = len(mapper.tables) == 1 and len(mapper.self_and_descendants) == 1
    return alone and not eager_relationships(mapper)
