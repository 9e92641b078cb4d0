"""The user's SELECT, checked and made ready to be cut into windows."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.sql import operators, visitors

from backfill_dagster.database.dialect import Clause, Column, Dialect
from backfill_dagster.database.key_choice import StoredTable
from backfill_dagster.database.keys import Key, KeyValue
from backfill_dagster.errors import InvalidBackfill
from backfill_dagster.settings import suggest

LONG_LIST = 500
_LAZY = {"select", True, "raise", "raise_on_sql", "noload", "dynamic", "write_only"}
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
_EXAMPLE = "such as `sa.select(User).where(User.slug.is_(None))`"


@dataclass(frozen=True)
class ListFilter:
    """A condition `column IN (values)` that every row of the collection meets."""

    position: int
    column: sa.ColumnElement[Any]
    values: list[Any]


class Collection:
    def __init__(
        self, connection: sa.Connection, dialect: Dialect, select: Any, key: Sequence[str] | None
    ) -> None:
        _refuse_unwindowable(select)
        self.dialect = dialect
        first = select.column_descriptions[0]
        entity = sa.inspect(first["entity"]) if first.get("entity") is not None else None
        self.mapper: orm.Mapper[Any] | None = entity if isinstance(entity, orm.Mapper) else None
        self.selects_objects = self.mapper is not None and any(
            first["expr"] is it for it in (first["entity"], entity)
        )
        self.table = _walked_table(select, self.mapper, objects=self.selects_objects)
        self.columns: dict[str, Column] = {column.key: column for column in self.table.columns}
        if self.mapper:
            self.columns |= {
                name: c for name, c in self.mapper.columns.items() if self.table.c.contains_column(c)
            }

        self.conditions = _conditions(select)
        self.lists = [found for i, c in enumerate(self.conditions) if (found := _list_filter(i, c))]
        self.conditions = [_with_long_lists_inline(condition) for condition in self.conditions]
        self.unfiltered: sa.Select[Any] = select.order_by(None)
        self.unfiltered._where_criteria = ()
        self.unfiltered._distinct = False  # repeats are dropped by key, and DISTINCT cannot lock
        self.unfiltered._for_update_arg = None
        self.select = self.unfiltered.where(*self.conditions)

        self.stored = StoredTable(connection, dialect, self.table)
        primary = self.mapper.primary_key if self.mapper else self.table.primary_key.columns
        walked, identity = self.stored.choose([self.column(name) for name in key or ()], list(primary))  # type: ignore[arg-type]
        self.key, self.identity = Key(dialect, walked), Key(dialect, identity)
        self.key_names = {*self.key.names, *self.identity.names}

        sources = self.only(self.select, self.identity.raw).get_final_froms()
        if len(sources) > 1:
            _refuse_cartesian_product(self.only(self.select, self.identity.raw), connection)
        self.joined = len(sources) > 1 or isinstance(sources[0], sa.Join)
        inherits = bool(self.mapper and self.mapper.inherits)
        # A plain collection is wholly described by its conditions, so an UPDATE can reuse them.
        self.plain = not (self.joined or inherits or select._with_options)
        eager = any(link.lazy not in _LAZY for link in self.mapper.relationships) if self.mapper else False
        self.loads_others = self.selects_objects and bool(eager or select._with_options)
        selected = {column._deannotate(): position for position, column in enumerate(select.selected_columns)}
        self.positions = {
            name: selected[column] for name, column in self.columns.items() if column in selected
        }
        self.row_bytes = self.stored.bytes_of({self.columns[name].name for name in self.positions})
        self._identity_in_row = self._identity_readers()

    @property
    def signature(self) -> str:
        """What a cursor depends on. A run cannot continue once this has changed."""
        return json.dumps(
            {"table": self.table.fullname, "key": self.key.names, "identity": self.identity.names}
        )

    def column(self, name: str) -> Column:
        if name not in self.columns:
            raise InvalidBackfill(
                f"Table {self.table.name} has no column {name!r}. {suggest(str(name), self.columns)}"
            )
        return self.columns[name]

    def writable(self, name: str) -> Column:
        column = self.column(name)
        self.refuse_key_change(column.name)
        return column

    def refuse_key_change(self, column_name: str) -> None:
        if column_name in self.key_names:
            raise InvalidBackfill(
                f"The handler changes {self.table.name}.{column_name}, a column of the key, so rows could "
                "be skipped or repeated. Nothing of this batch was committed. Walk another `key`."
            )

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

    def load(self, session: orm.Session, select: sa.Select[Any]) -> dict[KeyValue, Any]:
        """The selected rows by identity, in order. A row that a join repeats is there once."""
        if self._identity_in_row is not None:
            result = session.execute(select)
            if self.selects_objects:
                rows = (result.scalars().unique() if self.loads_others else result.scalars()).all()
            else:
                rows = result.all()
            parts = [map(read, rows) for read in self._identity_in_row]
            return dict(zip(zip(*parts, strict=True), rows, strict=True))
        result = session.execute(select.add_columns(*(column.label(None) for column in self.identity.raw)))
        if self.selects_objects:
            return {row[1:]: row[0] for row in result.unique(lambda row: id(row[0]))}
        width, frozen = len(select.selected_columns), result.freeze()
        visible = frozen().columns(*range(width)).all()
        return dict(zip([tuple(row[width:]) for row in frozen.data], visible, strict=True))

    def _identity_readers(self) -> list[Callable[[Any], Any]] | None:
        """How to read the identity from a loaded row, where it is there and no type converts it."""
        readers: list[Callable[[Any], Any]] = []
        for column in self.identity.columns:
            names = [name for name, candidate in self.columns.items() if candidate is column]
            if type(column.type) not in _UNCONVERTED or names[-1] not in self.positions:
                return None
            readers.append(
                attrgetter(names[-1]) if self.selects_objects else itemgetter(self.positions[names[-1]])
            )
        return readers


def _refuse_unwindowable(select: Any) -> None:
    if isinstance(select, sa.CompoundSelect):
        raise InvalidBackfill("A union cannot be cut into batches. Join its conditions with `sa.or_`.")
    if not isinstance(select, sa.Select):
        raise InvalidBackfill(f"`collection` must return a SELECT, {_EXAMPLE}, not {type(select).__name__}.")
    windowed = any(isinstance(column, sa.Over) for top in select.selected_columns for column in _shallow(top))
    for present, what in (
        (select._has_row_limiting_clause, "LIMIT or OFFSET"),
        (select._group_by_clauses or select._having_criteria, "GROUP BY"),
        (select._distinct_on or getattr(select, "_pre_columns_clause", None) is not None, "DISTINCT ON"),
        (windowed, "window function"),
    ):
        if present:
            raise InvalidBackfill(
                f"A collection with its own {what} cannot be cut into batches. Select the rows with a "
                "plain filter, and move the rest into a subquery. To do only some rows, use `max_batches`."
            )


def _shallow(element: Any) -> list[Any]:
    """An expression and its parts, short of any subquery."""
    if isinstance(element, sa.Select | sa.ColumnClause):
        return []
    return [element, *(part for child in element.get_children() for part in _shallow(child))]


def _walked_table(select: sa.Select[Any], mapper: orm.Mapper[Any] | None, *, objects: bool) -> sa.Table:
    if objects and len(select.column_descriptions) > 1:
        raise InvalidBackfill("A collection selects one ORM class, or columns. Select the class alone.")
    if any(
        isinstance(column, sa.TextClause) or "bundle" in column._annotations for column in select._raw_columns
    ):
        raise InvalidBackfill("A collection cannot select `text()` or a bundle. Use `sa.literal_column`.")
    table = mapper.base_mapper.local_table if mapper else next(iter(select.columns_clause_froms), None)
    if not isinstance(table, sa.Table):
        raise InvalidBackfill(f"A collection must start with a table or ORM class, not an alias, {_EXAMPLE}.")
    return table


def _conditions(select: sa.Select[Any]) -> list[Clause]:
    """The filter as a list of conditions that can each be put beside another."""
    where = select.whereclause
    if where is None:
        return []
    if any(isinstance(part, sa.TextClause) for part in _shallow(where)):
        return [sa.sql.elements.Grouping(where)]  # SQLAlchemy would leave a textual OR bare
    return list(where.clauses) if getattr(where, "operator", None) is operators.and_ else [where]


def _list_filter(position: int, condition: Any) -> ListFilter | None:
    if getattr(condition, "operator", None) is not operators.in_op or isinstance(condition.left, sa.Tuple):
        return None
    values = getattr(condition.right, "value", None)
    return ListFilter(position, condition.left, values) if isinstance(values, list) else None


def _with_long_lists_inline(condition: Clause) -> Clause:
    """Servers limit a statement's parameters, but not its literals."""

    def is_long(part: Any) -> bool:
        values = part.value if isinstance(part, sa.BindParameter) and part.expanding else None
        return bool(values) and len(values) > LONG_LIST and isinstance(values[0], int | str | UUID)  # type: ignore[arg-type,index]

    def inline(parameter: Any) -> None:
        parameter.literal_execute = parameter.literal_execute or is_long(parameter)

    if not any(map(is_long, visitors.iterate(condition))):
        return condition
    return visitors.cloned_traverse(condition, {}, {"bindparam": inline})


def _refuse_cartesian_product(select: sa.Select[Any], connection: sa.Connection) -> None:
    compiled: Any = select.compile(connection, linting=sa.sql.compiler.COLLECT_CARTESIAN_PRODUCTS)
    if compiled.from_linter and compiled.from_linter.lint()[0]:
        raise InvalidBackfill(
            "The collection filters on a table that it does not join, so the filter would match every row. "
            "Add the `.join(...)`."
        )
