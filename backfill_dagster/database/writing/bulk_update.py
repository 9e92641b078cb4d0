"""Writes the new values of many rows with as few statements as their types allow."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database.dialects.base import BulkUpdate, Column
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.writing.values import ALWAYS_SAFE, check_value, is_expression

Write = tuple[KeyValue, dict[str, Any]]  # a row's identity, and its new values by column or attribute name

FEWEST_IN_BULK = 2


class Writer:
    def __init__(self, collection: Collection) -> None:
        self._collection = collection
        parameters = collection.identity.parameters("key")
        self._key_parameters = [parameter.key for parameter in parameters]
        self._update = sa.update(collection.table).where(collection.identity.matches(parameters))

    def write(self, connection: sa.Connection, writes: Sequence[Write]) -> None:
        groups: dict[tuple[str, ...], list[Write]] = {}
        for write in writes:
            groups.setdefault(tuple(write[1]), []).append(write)
        collection = self._collection
        ordered = any(collection.stored.may_clash(collection.writable(n)) for names in groups for n in names)
        in_turn = groupby(writes, lambda write: tuple(write[1]))
        for names, alike in in_turn if ordered and len(groups) > 1 else groups.items():
            group = list(alike)
            columns = {collection.writable(name): [new[name] for _, new in group] for name in names}
            keys = [identity for identity, _ in group]
            if self._write_group(connection, keys, columns, ordered=ordered) != len(group):
                raise LookupError("the update matched no row: the handler, a trigger or a policy removed it")

    def _write_group(
        self,
        connection: sa.Connection,
        keys: list[KeyValue],
        columns: dict[Column, list[Any]],
        *,
        ordered: bool,
    ) -> int:
        has_expressions = False
        for column, values in columns.items():
            kinds = set(map(type, values))
            has_expressions |= any(map(is_expression, kinds))
            for value in values if kinds - ALWAYS_SAFE else ():
                check_value(self._collection, column, value)
        identity = self._collection.identity
        by_literals = identity.is_plain or not any(map(identity.has_no_literal, keys))
        if len(keys) >= FEWEST_IN_BULK and by_literals and not has_expressions:
            bulk = self._bulk_update(connection.dialect, keys, columns, ordered=ordered)
            if bulk and (count := self._collection.dialect.update_in_bulk(connection, bulk)) is not None:
                return count
        names = [column.key for column in columns]
        rows = [dict(zip(names, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        bound = [dict(zip(self._key_parameters, key, strict=True)) for key in keys]
        if has_expressions:
            pairs = zip(rows, bound, strict=True)
            return sum(connection.execute(self._update.values(row), key).rowcount for row, key in pairs)
        return connection.execute(
            self._update, [row | key for row, key in zip(rows, bound, strict=True)]
        ).rowcount

    def _bulk_update(
        self, dialect: sa.Dialect, keys: list[KeyValue], columns: dict[Column, list[Any]], *, ordered: bool
    ) -> BulkUpdate | None:
        """The values after `onupdate` and the column types, or None if those need SQLAlchemy's own path."""
        table, columns, expressions = self._collection.table, dict(columns), {}
        names = dialect.identifier_preparer
        for column in self._collection.preserved.values():
            if column.table is table and column not in columns:
                expressions[column.name] = f"{names.format_table(table)}.{names.quote(column.name)}"
        try:
            for column in table.columns:
                default: Any = column.onupdate
                if default is None or column in columns or column.name in expressions:
                    continue
                if default.is_clause_element:
                    sql = default.arg.compile(dialect=dialect, compile_kwargs={"literal_binds": True})
                    expressions[column.name] = str(sql)
                else:  # a function that reads its context fails here
                    columns[column] = [
                        default.arg(None) if default.is_callable else default.arg for _ in keys
                    ]
            values = {}
            for column, given in columns.items():
                kind = column.type.dialect_impl(dialect)
                if kind.bind_expression(sa.bindparam(None, type_=kind)) is not None:
                    return None
                convert = kind.bind_processor(dialect)
                values[column.name] = list(map(convert, given)) if convert else given
        except Exception:
            return None  # that path also reports a bad value, without quoting it
        by_column = map(list, zip(*keys, strict=True))
        return BulkUpdate(
            table,
            dict(zip(self._collection.identity.names, by_column, strict=True)),
            values,
            expressions,
            ordered,
        )
