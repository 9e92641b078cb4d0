"""Rows that are changed without a lock, and so may be changed by the application meanwhile.

Each is locked and read again just before it is written. A column that no longer holds what the user's code
saw is stale, and a new value for a stale column is refused. A SQL expression reads the current value, so it
never conflicts.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.orm.attributes import instance_state

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.key_columns import raw
from backfill_dagster.database.keys import Key, KeyValue
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.writing.other_rows import as_loaded, differ
from backfill_dagster.database.writing.session import BatchSession
from backfill_dagster.database.writing.values import is_expression

Reader = Callable[[Any, dict[str, Any]], dict[KeyValue, Any]]
Snapshot = dict[Any, tuple[Mapping[KeyValue, Any], int]]  # For each column: rows, and its place in them.


class ChangedMeanwhile(Exception):
    def __init__(self, name: str) -> None:
        super().__init__(f"the application changed `{name}` meanwhile, and its value was kept")


class ByIdentity:
    """Reads some rows of a SELECT. The usual statements are built only once."""

    def __init__(self, select: sa.Select[Any], identity: Key, reader: Callable[[Any], Reader]) -> None:
        self._select, self._identity, self._reader = select, identity, reader
        parameters = identity.parameters("identity")
        self._names = [parameter.key for parameter in parameters]
        self._one = reader(select.where(identity.matches(parameters)))
        # Drivers take longer over hundreds of parameters than the server takes to find the rows.
        numbers = sa.bindparam(self._names[0], type_=sa.BigInteger, expanding=True, literal_execute=True)
        self._by_numbers = reader(select.where(identity.raw[0].in_(numbers)))

    def read(self, source: sa.Connection | orm.Session, rows: Sequence[KeyValue]) -> dict[KeyValue, Any]:
        if len(rows) == 1:
            return self._one(source, dict(zip(self._names, rows[0], strict=True)))
        if len(self._names) == 1 and 0 < len(rows) <= 10_000 and all(type(row[0]) is int for row in rows):
            return self._by_numbers(source, {self._names[0]: [row[0] for row in rows]})
        found: dict[KeyValue, Any] = {}
        for among in self._identity.among(rows):
            found |= self._reader(self._select.where(among))(source, {})
        return found


class StoredValues:
    """Reads every column that a handler could write in a walked row, whether it is selected or not."""

    def __init__(self, connection: sa.Connection, collection: Collection) -> None:
        self.collection, self._as_text = collection, connection.dialect.name == "postgresql"
        sources: dict[Any, Any] = {collection.table: collection.table}
        if collection.mapper and collection.selects_objects:
            for member in (*collection.mapper.iterate_to_root(), *collection.mapper.self_and_descendants):
                sources.setdefault(member.local_table, member.persist_selectable)
        self._tables: list[tuple[Any, Any, list[Any]]] = []
        for table, source in sources.items():
            # A declaration may have a column that the table has yet to get.
            declared = table is not collection.table
            columns = [c for c in table.columns if declared or c.name.lower() in collection.stored.columns]
            self._tables.append((table, source, columns))
        self.columns = frozenset(column for *_, columns in self._tables for column in columns)
        select = collection.select
        only_columns = not collection.selects_objects and len(select.column_descriptions) == len(
            select.selected_columns
        )
        # A Core row cannot be changed, and holds these just as they are stored, so they are read only once.
        self.in_row = {
            column: at
            for name, at in collection.positions.items()
            if only_columns
            and isinstance(
                collection.stored.type_of(column := collection.columns[name]), sa.Integer | sa.String
            )
            and _is_read_as_stored(column, connection.dialect)
        }
        self.not_in_row = self.columns.difference(self.in_row)
        self._reads = cache(self._build_reads)

    def read(
        self, connection: sa.Connection, columns: frozenset[Any], rows: Sequence[KeyValue], *, lock: bool
    ) -> Snapshot:
        snapshot: Snapshot = {}
        for positions, select in self._reads(columns, lock):
            found = select.read(connection, rows)
            snapshot |= {column: (found, at) for column, at in positions.items()}
        return snapshot

    def _build_reads(self, wanted: frozenset[Any], lock: bool) -> list[tuple[dict[Any, int], ByIdentity]]:
        identity, reads = self.collection.identity, []
        for table, source, its_columns in self._tables:
            if columns := [column for column in its_columns if column in wanted]:
                select = sa.select(*(c.label(None) for c in (*identity.raw, *map(self._comparable, columns))))
                select = select.select_from(source)
                select = self.collection.dialect.locking(select, [table], wait=True) if lock else select
                positions = {column: at for at, column in enumerate(columns, len(identity.raw))}
                reads.append((positions, ByIdentity(select, identity, self._reader)))
        return reads

    def _comparable(self, column: Any) -> Any:
        # PostgreSQL's drivers reject some stored values, such as a date of infinity.
        return sa.cast(column, sa.Text) if self._as_text and column not in self.in_row else raw(column)

    def _reader(self, select: sa.Select[Any]) -> Reader:
        width = len(self.collection.identity.raw)
        return lambda connection, values: {r[:width]: r for r in connection.execute(select, values).all()}


def _is_read_as_stored(column: Any, dialect: sa.Dialect) -> bool:
    kind = column.type.dialect_impl(dialect)
    is_plain = isinstance(kind, sa.Integer | sa.String) and kind.column_expression(column) is None
    return is_plain and kind.result_processor(dialect, None) is None


class UnlockedRows:
    def __init__(self, connection: sa.Connection, values: StoredValues, rows: Sequence[KeyValue]) -> None:
        """Notes the stored values. Make it before the rows are loaded, so that no write falls in between."""
        self._values = values
        self._before = values.read(connection, values.not_in_row, rows, lock=False)

    def loaded(self, rows: Mapping[KeyValue, Any]) -> None:
        self._before |= {column: (rows, at) for column, at in self._values.in_row.items()}

    def lock(
        self, connection: sa.Connection, rows: Sequence[KeyValue], names: Iterable[str] | None = None
    ) -> dict[KeyValue, set[Any]]:
        """Returns the stale columns of each row: of these names, or of all."""
        values = self._values
        columns = values.columns if names is None else frozenset(map(values.collection.writable, names))
        stale: dict[KeyValue, set[Any]] = {identity: set() for identity in rows}
        for column, (found, at) in values.read(connection, columns, rows, lock=True).items():
            before, was_at = self._before[column]
            for identity, now in found.items():
                # As text, a NaN equals itself.
                if identity in before and repr(now[at]) != repr(before[identity][was_at]):
                    stale[identity].add(column)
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

    def _set_up(self, *given: Any) -> None:
        super()._set_up(*given)
        self.before_flush: Callable[[], dict[compat.State, set[Any]]] = dict  # Locks the walked rows.
        self.on_connection: Callable[[], None] | None = None  # The guard cannot see a raw cursor.
        self.stale: dict[compat.State, set[Any]] = {}

    def objection(self, besides: Container[str] = ()) -> str | None:
        return super().objection(["after_flush", "after_soft_rollback"])  # These have listeners below.

    def leave_transaction(self) -> None:
        """Keep the loaded objects, and join the transaction that the connection has next."""
        if transaction := self.get_transaction():
            transaction.close()
        self.begin()

    def _end_work(self) -> None:
        """The session may have begun the connection's transaction, so SQLAlchemy's own way would commit."""
        compat.fire_on_session("before_commit", self)
        self.flush()
        compat.fire_on_session("after_commit", self)  # This calls only the listeners that do not await it.
        if transaction := self.get_transaction():
            compat.fire_on_session("after_transaction_end", self, transaction)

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
