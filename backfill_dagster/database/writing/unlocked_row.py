"""Rows that are changed without a lock, and so may be changed by the application meanwhile.

Each is locked and read again just before it is written. A column that no longer holds what the user's code
saw is stale, and a new value for a stale column is refused. A SQL expression reads the current value, so it
never conflicts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.orm.attributes import instance_state

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.keys import Key, KeyValue, Raw, raw
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.writing.other_rows import as_loaded, differ
from backfill_dagster.database.writing.session import BatchSession
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.database.writing.values import is_expression

Reader = Callable[[Any, dict[str, Any]], dict[KeyValue, Any]]


class ChangedMeanwhile(Exception):
    def __init__(self, name: str) -> None:
        super().__init__(f"the application changed `{name}` meanwhile, and its value was kept")


class ByIdentity:
    """Reads some rows of a SELECT. The usual statements are built only once."""

    def __init__(self, select: sa.Select[Any], identity: Key, reader: Callable[[Any], Reader]) -> None:
        self._select, self._identity, self._reader = select, identity, reader
        self._names = [f"backfill_identity_{i}" for i in range(len(identity.raw))]
        pairs = zip(identity.raw, self._names, strict=True)
        self._one = reader(select.where(*(c == sa.bindparam(name, type_=Raw()) for c, name in pairs)))

    def read(self, source: sa.Connection | orm.Session, rows: Sequence[KeyValue]) -> dict[KeyValue, Any]:
        if len(rows) == 1:
            return self._one(source, dict(zip(self._names, rows[0], strict=True)))
        found: dict[KeyValue, Any] = {}
        for among in self._identity.among(rows):
            found |= self._reader(self._select.where(among))(source, {})
        return found


class StoredValues:
    """Reads every column that a handler could write in a walked row, whether it is selected or not."""

    def __init__(self, connection: sa.Connection, collection: Collection) -> None:
        def comparable(column: Any) -> Any:
            # PostgreSQL's drivers reject some stored values, such as a date of infinity.
            return sa.cast(column, sa.Text) if connection.dialect.name == "postgresql" else raw(column)

        self.collection, identity = collection, collection.identity
        tables: dict[Any, Any] = {collection.table: collection.table}
        if collection.mapper and collection.selects_objects:
            for member in (*collection.mapper.iterate_to_root(), *collection.mapper.self_and_descendants):
                tables.setdefault(member.local_table, member.persist_selectable)
        self.parts: list[tuple[list[Any], ByIdentity, ByIdentity]] = []
        for table, source in tables.items():
            # A declaration may have a column that the table has yet to get.
            declared = table is not collection.table
            columns = [c for c in table.columns if declared or c.name.lower() in collection.stored.columns]
            select = sa.select(*(c.label(None) for c in (*identity.raw, *map(comparable, columns))))
            select = select.select_from(source)
            locking = collection.dialect.locking(select, [table], wait=True)
            plain, locked = (ByIdentity(s, identity, self._reader) for s in (select, locking))
            self.parts.append((columns, plain, locked))

    def _reader(self, select: sa.Select[Any]) -> Reader:
        width = len(self.collection.identity.raw)
        return lambda connection, values: {r[:width]: r[width:] for r in connection.execute(select, values)}


class UnlockedRows:
    def __init__(self, connection: sa.Connection, values: StoredValues, rows: Sequence[KeyValue]) -> None:
        """Notes the stored values. Make it before the rows are loaded, so that no write falls in between."""
        self._values = values
        self._before = [plain.read(connection, rows) for _, plain, _ in values.parts]

    def lock(self, connection: sa.Connection, rows: Sequence[KeyValue]) -> dict[KeyValue, set[Any]]:
        """Returns the stale columns of each row."""
        stale: dict[KeyValue, set[Any]] = {identity: set() for identity in rows}
        for (columns, _, locked), before in zip(self._values.parts, self._before, strict=True):
            for identity, now in locked.read(connection, rows).items():
                # As text, a NaN equals itself.
                if identity in before and repr(now) != repr(before[identity]):
                    values = zip(columns, now, before[identity], strict=True)
                    stale[identity].update(column for column, new, old in values if repr(new) != repr(old))
        return stale

    def conflict(self, stale: set[Any], values: dict[str, Any]) -> ChangedMeanwhile | None:
        for name, value in values.items() if stale else ():
            if self._values.collection.columns.get(name) in stale and not is_expression(type(value)):
                return ChangedMeanwhile(name)
        return None


class UnlockedSession(BatchSession):
    """A session whose flushes refuse to overwrite the application, in any object.

    Only the flush knows which columns it writes, since relationships and events add to them. So stale
    columns are found before it and compared after it, when raising still rolls it back.
    """

    def __init__(self, guard: StatementGuard) -> None:
        super().__init__(guard, None)
        self.before_flush: Callable[[], dict[compat.State, set[Any]]] = dict  # Locks the walked rows.
        self.on_connection: Callable[[], None] | None = None  # The guard cannot see a raw cursor.
        self.stale: dict[compat.State, set[Any]] = {}

    def connection(self, *args: Any, **options: Any) -> sa.Connection:
        if self.on_connection:
            self.on_connection()
        return super().connection(*args, **options)

    def get_bind(self, *args: Any, **options: Any) -> Any:
        if self.on_connection and not (args or options):
            self.on_connection()
        return super().get_bind(*args, **options)

    def flush(self, objects: Any = None) -> None:
        self.in_place.flag_all()
        if not self.flushing and (self.new or self.deleted or self.dirty):
            with self.guard.watch(on=False):
                self.stale |= self.before_flush()
                for state in self._may_be_written():
                    if state not in self.stale and state not in self.own:
                        self.stale[state] = self._lock(state)
        super().flush()

    def _may_be_written(self) -> list[compat.State]:
        """In one order, so that two calls do not deadlock."""
        deleted = set(map(instance_state, self.deleted))
        changed = [it for it in self.dirty if self.is_modified(it, include_collections=False)]
        states = {*deleted, *map(instance_state, changed)}
        for state in map(instance_state, [*self.dirty, *self.new]):
            for link in state.mapper.relationships:
                if link.direction is orm.ONETOMANY:  # Its children get or lose a foreign key.
                    history = state.attrs[link.key].history
                    states.update(map(instance_state, filter(None, [*history.added, *history.deleted])))
        return sorted(
            (s for s in states if s.persistent), key=lambda s: (s.class_.__name__, repr(s.identity))
        )

    def _lock(self, state: compat.State) -> set[Any]:
        mapper, loaded = state.mapper, as_loaded(self, state)
        select = sa.select(*(mapper.columns[name].label(None) for name in loaded), sa.literal(1))
        pairs = zip(mapper.primary_key, state.identity or (), strict=True)
        select = select.select_from(mapper.persist_selectable).where(*(c == value for c, value in pairs))
        row = self.guard.connection.execute(self.guard.dialect.locking(select, mapper.tables, wait=True))
        stored = zip(loaded, row.first() or (), strict=False)
        return {mapper.columns[n] for n, value in stored if differ({n: loaded[n]}, {n: value})}


@sa.event.listens_for(UnlockedSession, "after_flush")
def _refuse_overwriting(session: UnlockedSession, _flush: object) -> None:
    for state, stale in session.stale.items():
        deleted = stale and state.obj() in session.deleted
        for name, column in state.mapper.columns.items() if stale and state.session is session else ():
            if column in stale and (deleted or state.attrs[name].history.has_changes()):
                raise session.guard.interrupt(ChangedMeanwhile(name))


@sa.event.listens_for(UnlockedSession, "after_soft_rollback")
def _forget_locks(session: UnlockedSession, _transaction: object) -> None:
    session.stale.clear()  # PostgreSQL has released the locks that were taken since the savepoint.
