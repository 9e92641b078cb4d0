"""The short list of things that leave rows independent of each other, and so keep a run in the fast lane.

A handler may change plain columns of its own row, read tables that the batch does not write, and add
objects that it does not read. Whatever is not on the list raises NotIndependent.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.catalog import ServerCatalog, columns_named
from backfill_dagster.database.faults import Interruption
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.statements import Statement, Words
from backfill_dagster.database.writing.values import IMMUTABLE, is_expression


class NotIndependent(Interruption):
    """Without a reason, only this window needs the plain lane, to tell which row an error belongs to."""

    def __init__(self, reason: str | None) -> None:
        self.reason = reason


@dataclass(frozen=True)
class Model:
    """What a flush does with a changed object of one class."""

    plain: dict[str, Any]  # The attributes that an UPDATE of the walked table saves, with their types.
    backrefs: set[str]  # Collections that count as changed when an added object points to this one.
    has_events: bool
    version: str | None
    generated: list[str]  # The attributes that it leaves with other values.

    def new_values(self, state: compat.State) -> dict[str, Any]:
        """Those of the object's plain columns that a flush would send."""
        now, values = state.dict, {}
        for name, old in compat.old_values(state).items():
            if name in self.plain and name in now:
                new = now[name]
                if type(new) in IMMUTABLE:
                    if new != old:
                        values[name] = new
                elif is_expression(type(new)) or self.plain[name].compare_values(new, old) is not True:
                    values[name] = copied(new)
        return values


class Independence:
    def __init__(self, connection: sa.Connection, collection: Collection, catalog: ServerCatalog) -> None:
        self._collection, self._catalog, self.table = collection, catalog, collection.table.name.lower()
        self.triggers = catalog.triggers(connection, collection.table, "UPDATE")
        self.referenced = collection.dialect.referenced_columns(connection, collection.table)
        self.referring = _referring_columns(connection, collection.table)
        self.model: Callable[[type], Model] = cache(self._find_model)
        # `city.city` is a column, unless a schema has that name too.
        schemas = {collection.table.schema, collection.dialect.schema, connection.dialect.default_schema_name}
        self._has_namesake_column = self.table not in {str(schema).lower() for schema in schemas}
        self._insertable: set[orm.Mapper[Any]] = set()
        on_update = self._expressions(connection, [column.onupdate for column in collection.table.columns])
        self.objection = self._objection_to(connection)
        # The reference loop flushes before each read. Where that shows in the row, we cannot leave it out.
        self.counts_updates = self.triggers.counting or any(
            columns_named(collection.table, sql) for sql in on_update
        )

    def _objection_to(self, connection: sa.Connection) -> str | None:
        if name := self.triggers.reaching_out:
            return f"a write sets off {name}, which may reach other rows"
        if not self._stay_in_their_row(connection, [c.onupdate for c in self._collection.table.columns]):
            return f"an `onupdate` of {self.table} may read other rows"
        if not self._collection.loads_alike_for_every_row:
            return "the collection's options fill related objects differently for each row"
        return None

    def may_read_ahead(self, connection: sa.Connection) -> bool:
        """Whether loading and writing the rows does no more than the two statements show."""
        collection = self._collection
        unseen = self.objection or self.triggers.hidden or self._catalog.is_view(connection, collection.table)
        return not (unseen or collection.loads_others or collection.is_random)

    def _stay_in_their_row(self, connection: sa.Connection, defaults: list[Any]) -> bool:
        expressions = self._expressions(connection, defaults)
        return not any(map(compat.reads_its_context, filter(None, defaults))) and all(
            self._catalog.stays_in_its_row(connection, sql) for sql in expressions
        )

    @staticmethod
    def _expressions(connection: sa.Connection, defaults: list[Any]) -> list[str]:
        return [str(d.arg.compile(connection)) for d in defaults if d is not None and d.is_clause_element]

    def check_read(self, connection: sa.Connection, sent: Statement, *, of_window: bool) -> None:
        """A statement that selects the window's rows names their table once."""
        who = "the collection" if of_window else "the handler"
        if sent.kind != "read" or sent.words.may_write:
            raise NotIndependent(f"{who} sends SQL that may write")
        self._check_names(connection, sent.words, who, of_window=of_window)

    def check_write(self, connection: sa.Connection, sent: Statement, names_in_window: set[str]) -> None:
        """It may change one table, if the statement that selects the window's rows does not name that."""
        target = sent.target
        if not target or target.name.lower() in names_in_window | {self.table}:
            raise NotIndependent("the handler may write what the collection reads")
        if not self._catalog.writes_one_table(connection, sent):
            raise NotIndependent(f"a write to {target.name} may reach other tables")
        self._check_names(connection, sent.words, "the handler", of_window=False)

    def _check_names(self, connection: sa.Connection, words: Words, who: str, *, of_window: bool) -> None:
        mentions = words.names[self.table] - words.namesakes[self.table] * self._has_namesake_column
        if mentions > of_window:
            raise NotIndependent(f"{who} reads {self.table} beyond the row in hand")
        if name := self._catalog.opaque_name(connection, words, ignoring=self.table):
            raise NotIndependent(f"{who} uses {name}, which may reach any table")

    def _find_model(self, cls: type) -> Model:
        mapper: orm.Mapper[Any] = sa.inspect(cls)
        links, version = mapper.relationships, mapper.version_id_col
        # A flush may pass a change of these on to the rows that refer to them.
        passed_on = {
            source
            for other in mapper.registry.mappers
            for link in other.relationships
            for source, _ in (*link.synchronize_pairs, *(link.secondary_synchronize_pairs or ()))
        }
        columns = {name: column for name, column in mapper.columns.items() if column not in passed_on}
        counted = mapper.version_id_generator is not False
        return Model(
            {name: c.type for name, c in columns.items() if self._collection.columns.get(name) is c},
            {link.key for link in links if link.lazy == "select" and link.direction is orm.ONETOMANY},
            bool(compat.listeners(mapper, "before_update", "after_update")),
            mapper.get_property_by_column(version).key if version is not None and counted else None,
            [
                name
                for name, c in mapper.columns.items()
                if not isinstance(c, sa.Column) or c.onupdate is not None or c.server_onupdate is not None
            ],
        )

    def take_changes(self, connection: sa.Connection, state: compat.State, model: Model) -> dict[str, Any]:
        """Do for a changed object what a flush would, but return the new values in place of sending them."""
        if model.has_events:
            compat.fire("before_update", state, connection)
        now = state.dict
        for name in compat.old_values(state):
            if name not in (model.plain if name in now else model.backrefs):
                raise NotIndependent(f"the handler changes `{name}`, which is not a plain column")
        values = model.new_values(state)
        if values and (version := model.version) and version not in values:
            generate: Any = state.mapper.version_id_generator
            values[version] = now[version] = generate(getattr(state.obj(), version))
        if model.has_events:
            compat.fire("after_update", state, connection)
        return values

    def take_addition(self, connection: sa.Connection, state: compat.State) -> dict[str, Any]:
        """The values that a flush would insert for a new object, by the keys of its table's columns."""
        mapper, given, values = state.mapper, state.dict, {}
        if mapper not in self._insertable:
            self._check_insertable(connection, mapper)
        for name, column in mapper.columns.items():
            if not isinstance(column, sa.Column):
                continue
            if (value := given.get(name)) is not None:
                values[column.key] = value if type(value) in IMMUTABLE else copied(value)
            elif column.type.should_evaluate_none:
                values |= {column.key: None} if name in given else {}
            elif not (column.primary_key or column.default or column.server_default):
                values[column.key] = None
        return values | _foreign_keys(state) if mapper.relationships else values

    def _check_insertable(self, connection: sa.Connection, mapper: orm.Mapper[Any]) -> None:
        table: Any = mapper.local_table
        if (
            not isinstance(table, sa.Table)
            or len(mapper.tables) > 1
            or mapper.version_id_col is not None
            or compat.listeners(mapper, "before_insert", "after_insert")
            or self._catalog.triggers(connection, table, "INSERT").reaching_out
            or self._catalog.is_view(connection, table)
            or not self._stay_in_their_row(connection, [column.default for column in table.columns])
        ):
            raise NotIndependent(f"adding a {mapper.class_.__name__} takes more than a plain INSERT")
        self._insertable.add(mapper)


def _foreign_keys(state: compat.State) -> dict[str, Any]:
    """Those that a flush would take from the stored objects which a new one points to."""
    values = {}
    for name, link in state.mapper.relationships.items():
        if name in state.dict:
            target = state.dict[name]
            is_stored = link.direction is orm.MANYTOONE and target is not None and sa.inspect(target).key
            if not is_stored or link.post_update or link.viewonly:
                raise NotIndependent(f"the handler adds a {state.class_.__name__} that has `{name}` set")
            for source, column in link.synchronize_pairs:
                values[str(column.key)] = getattr(target, link.mapper.get_property_by_column(source).key)
    return values


def _referring_columns(connection: sa.Connection, table: sa.TableClause) -> set[str]:
    keys = sa.inspect(connection).get_foreign_keys(table.name, table.schema)
    return {name.lower() for key in keys for name in key["constrained_columns"]}


def copied_values(values: dict[str, Any]) -> dict[str, Any]:
    if IMMUTABLE.issuperset(map(type, values.values())):
        return values
    return {name: v if type(v) in IMMUTABLE else copied(v) for name, v in values.items()}


def copied(value: Any) -> Any:
    """A value that nothing which the handler keeps can change before it is written."""
    if is_expression(type(value)):
        raise NotIndependent("a new value is a SQL expression")
    try:
        return pickle.loads(pickle.dumps(value))
    except Exception:
        raise NotIndependent(f"a new value of type {type(value).__name__} cannot be copied") from None
