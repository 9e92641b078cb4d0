"""The user's SELECT, checked and made ready to be cut into windows."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.connect import STATE_LIMITS, Database
from backfill_dagster.database.dialects.base import Column, Dialect, Limits
from backfill_dagster.database.keys import Key, KeyValue
from backfill_dagster.database.reading import selects
from backfill_dagster.database.reading.key_choice import StoredTable, bytes_of
from backfill_dagster.database.statements import Statement
from backfill_dagster.errors import InvalidBackfill
from backfill_dagster.settings import suggest

if TYPE_CHECKING:
    from backfill_dagster.database.writing.session import BatchSession

_UNCONVERTED = {
    sa.Integer,
    sa.BigInteger,
    sa.SmallInteger,
    sa.INTEGER,
    sa.BIGINT,
    sa.String,
    sa.VARCHAR,
    sa.Text,
}


class Collection:
    def __init__(
        self,
        connection: sa.Connection,
        dialect: Dialect,
        select: Any,
        key: Sequence[str] | None,
        *,
        descending: bool = False,
    ) -> None:
        selects.refuse_unwindowable(select)
        self.dialect = dialect
        self.preserved: dict[str, Any] = {}
        self.has_policies = False  # Row policies choose its rows, as the backfill intends.
        self.free_tables: list[str] = []  # Otherwise, the tables that must stay free of them.
        self.on_begin: Callable[[sa.Connection], None] = lambda _connection: None
        first = select.column_descriptions[0]
        entity = sa.inspect(first["entity"]) if first.get("entity") is not None else None
        self.mapper: orm.Mapper[Any] | None = entity if isinstance(entity, orm.Mapper) else None
        self.selects_objects = self.mapper is not None and any(
            first["expr"] is it for it in (first["entity"], entity)
        )
        self.table = selects.walked_table(select, self.mapper, objects=self.selects_objects)
        self.columns: dict[str, Column] = {column.key: column for column in self.table.columns}
        if self.mapper:
            self.columns |= {
                name: c for name, c in self.mapper.columns.items() if self.table.c.contains_column(c)
            }

        self.conditions = selects.conditions_of(select)
        self.lists = [found for i, c in enumerate(self.conditions) if (found := selects.list_filter(i, c))]
        self.conditions = [selects.with_long_lists_inline(condition) for condition in self.conditions]
        self.unfiltered = compat.without_filter(select)  # Repeats are dropped by key: DISTINCT cannot lock.
        self.select = self.unfiltered.where(*self.conditions)

        self.stored = StoredTable(connection, dialect, self.table)
        primary = self.mapper.primary_key if self.mapper else self.table.primary_key
        walked, identity = self.stored.choose([self.column(name) for name in key or ()], list(primary))  # type: ignore[arg-type]
        self.key, self.identity = Key(dialect, walked, descending=descending), Key(dialect, identity)
        self.time_zone = self.identity.time_zone(connection)
        self.had_order = not select.compare(select.order_by(None))
        self.key_names = {*self.key.names, *self.identity.names}

        self.self_updating = self._self_updating(connection)
        self._study(connection, select)

    def _study(self, connection: sa.Connection, select: sa.Select[Any]) -> None:
        """Note what decides between the quick ways and the careful ones."""
        keys = self.only(self.select, self.identity.raw)
        sql, sources = selects.compile_without_cartesian_product(keys, connection), keys.get_final_froms()
        self.joined = len(sources) > 1 or isinstance(sources[0], sa.Join)
        words = Statement(sql).words
        self.reads_others = self.joined or words.names["select"] > 1
        self.is_random = not words.calls.isdisjoint(["random", "rand"])
        self.rounds_json_numbers = self.dialect.rounds_json_numbers(connection)
        # A plain collection is wholly described by its conditions, so an UPDATE can reuse them.
        extras = compat.has_options(select) or compat.has_own_parameters(select) or sql.startswith("WITH")
        self.plain = not (self.joined or extras or (self.mapper and self.mapper.inherits))
        eager = self.mapper and eager_relationships(self.mapper)
        self.loads_others = self.selects_objects and bool(eager or compat.has_options(select))
        self.loads_alike_for_every_row = compat.loads_alike_for_every_row(select)
        selected = {compat.core_element(column): at for at, column in enumerate(select.selected_columns)}
        self.positions = {
            name: selected[column] for name, column in self.columns.items() if column in selected
        }
        loaded = dict.fromkeys(self.columns[name] for name in self.positions)
        self.row_bytes = bytes_of(self.dialect, [(column, self.stored.type_of(column)) for column in loaded])
        self._identity_in_row = self._identity_readers()
        family = self.mapper.self_and_descendants if self.mapper and self.selects_objects else ()
        self._joined_subclasses = [
            member for member in family if not member.single and member is not self.mapper
        ]

    @property
    def signature(self) -> str:
        """What a cursor depends on. A run cannot continue once this has changed."""
        walk = {"table": self.table.fullname, "key": self.key.names, "identity": self.identity.names}
        rare = {"descending": self.key.descending, "time_zone": self.time_zone}
        return json.dumps(walk | {name: value for name, value in rare.items() if value})

    def walks_as(self, signature: str) -> bool:
        """Release 0.1.0 recorded no time zone."""
        ours, theirs = (
            {"time_zone": self.time_zone} | json.loads(text) for text in (self.signature, signature)
        )
        return bool(ours == theirs)

    def column(self, name: str) -> Column:
        if name not in self.columns:
            raise InvalidBackfill(
                f"Table {self.table.name} has no column {name!r}. {suggest(str(name), self.columns)}"
            )
        return self.columns[name]

    def preserve(self, names: Sequence[str]) -> None:
        """Have every UPDATE assign these columns to themselves, which keeps them from changing."""
        inherited = dict(self.mapper.columns.items()) if self.mapper else {}
        self.preserved = {n: inherited[n] if n in inherited else self.column(n) for n in names}

    def _self_updating(self, connection: sa.Connection) -> dict[str, Column]:
        """The columns that an UPDATE changes without being asked to, each under one name."""
        by_server = self.dialect.self_updating_columns(connection, self.table)
        return {
            name: column
            for column, name in {column: name for name, column in self.columns.items()}.items()
            if column.onupdate is not None
            or column.server_onupdate is not None
            or column.name.lower() in by_server
        }

    def writable(self, name: str) -> Column:
        column = self.column(name)
        if column.name in self.key_names:
            raise self._key_change(column.name)
        return column

    def key_change_in(self, sent: Statement) -> InvalidBackfill | None:
        table, assigned = sent.assigned
        changed = [name for name in self.key_names if name.lower() in assigned]
        return self._key_change(min(changed)) if changed and table == self.table.name.lower() else None

    def _key_change(self, column_name: str) -> InvalidBackfill:
        return InvalidBackfill(
            f"The handler changes {self.table.name}.{column_name}, a column of the key, so rows could "
            "be skipped or repeated. Nothing of this batch was committed. Walk another `key`."
        )

    @contextmanager
    def reading(self, database: Database, limits: Limits = STATE_LIMITS) -> Iterator[sa.Connection]:
        """A transaction that sees the rows as a batch does."""
        with database.reading(limits) as connection:
            self.on_begin(connection)
            yield connection

    def only(self, select: sa.Select[Any], columns: Sequence[Any]) -> sa.Select[Any]:
        return select.with_only_columns(*columns, maintain_column_froms=True)

    def locking(self, select: sa.Select[Any], *, wait: bool = False) -> sa.Select[Any]:
        tables = (
            self.mapper.tables
            if self.mapper and self.selects_objects and self.mapper.inherits
            else [self.table]
        )
        return self.dialect.locking(select, tables, wait=wait)

    def check_statement(self, connection: sa.Connection) -> None:
        """Have the server read the statement, so that a missing column shows before any row changes."""
        connection.execute(self.select.limit(0))

    def lock_subclass_rows(self, connection: sa.Connection, identities: Sequence[KeyValue]) -> None:
        """With joined inheritance, part of a row can live in a table that the collection does not name."""
        for subclass in self._joined_subclasses:
            for among in self.identity.among(identities):
                parts = sa.select(*self.identity.raw).select_from(subclass.persist_selectable).where(among)
                connection.execute(self.dialect.locking(parts, [subclass.local_table], wait=False))

    def lock_and_load(self, session: BatchSession, select: sa.Select[Any]) -> dict[KeyValue, Any]:
        if self._joined_subclasses:
            locked = session.execute(self.locking(self.only(select, self.identity.raw)))
            self.lock_subclass_rows(session.guard.connection, list(map(tuple, locked)))
        return self.load(session, self.locking(select))

    def load(self, session: orm.Session, select: sa.Select[Any]) -> dict[KeyValue, Any]:
        return self.loader(select)(session, {})

    def loader(self, select: sa.Select[Any]) -> Callable[[orm.Session, dict[str, Any]], dict[KeyValue, Any]]:
        """Gives the selected rows by identity, in order. A row that a join repeats is there once."""
        readers, width = self._identity_in_row, len(select.selected_columns)
        if readers is None:
            select = select.add_columns(*(column.label(None) for column in self.identity.raw))

        def load(session: orm.Session, parameters: dict[str, Any]) -> dict[KeyValue, Any]:
            result = session.execute(select, parameters)
            if readers is not None:
                if self.selects_objects:
                    rows = (result.scalars().unique() if self.loads_others else result.scalars()).all()
                else:
                    rows = result.all()
                return dict(zip(zip(*[map(read, rows) for read in readers], strict=True), rows, strict=True))
            if self.selects_objects:
                found = {row[1:]: row[0] for row in result.unique(lambda row: (id(row[0]), *row[1:]))}
                if len(set(map(id, found.values()))) < len(found) or self._misleads_the_orm(found):
                    raise LookupError(
                        "the ORM would take this row's primary key for another's. Select the table's columns "
                        "instead of the class"
                    )
                return found
            frozen = result.freeze()
            visible = frozen().columns(*range(width)).all()
            return dict(zip([tuple(row[width:]) for row in frozen.data], visible, strict=True))

        return load

    def _misleads_the_orm(self, objects: dict[KeyValue, Any]) -> bool:
        if self.identity.is_plain or not self.mapper:
            return False
        used = {c: self.mapper.get_property_by_column(c).key for c in self.mapper.primary_key}
        names = [used.get(column, "") for column in self.identity.columns]
        return any(
            self.identity.is_changed(identity, tuple(map(vars(row).get, names)))
            for identity, row in objects.items()
        )

    def _identity_readers(self) -> list[Callable[[Any], Any]] | None:
        """How to read the identity from a loaded row, where it is there and no type converts it."""
        readers: list[Callable[[Any], Any]] = []
        for column in self.identity.columns:
            names = [name for name, candidate in self.columns.items() if candidate is column]
            if (
                not self.identity.is_plain
                or type(column.type) not in _UNCONVERTED
                or names[-1] not in self.positions
            ):
                return None
            if self.mapper and self.selects_objects:
                readers.append(attrgetter(self.mapper.get_property_by_column(column).key))
            else:
                readers.append(itemgetter(self.positions[names[-1]]))
        return readers


def eager_relationships(mapper: orm.Mapper[Any]) -> list[orm.RelationshipProperty[Any]]:
    lazy = {"select", True, "raise", "raise_on_sql", "noload", "dynamic", "write_only"}
    return [r for member in mapper.self_and_descendants for r in member.relationships if r.lazy not in lazy]
