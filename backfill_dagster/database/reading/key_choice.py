"""Chooses the columns that identify a row and those that are walked, from the table as it really is."""

import operator
import warnings
from collections.abc import Sequence
from functools import reduce
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from backfill_dagster.database.dialects.base import Column, Dialect
from backfill_dagster.database.key_columns import KeyColumn, key_column
from backfill_dagster.errors import InvalidBackfill
from backfill_dagster.settings import suggest

_WALKABLE = (
    *(sa.Integer, sa.Numeric, sa.Float, sa.Boolean, sa.String, sa.Uuid, sa.Date, sa.DateTime, sa.Time),
    *(sa.LargeBinary, sa.BINARY, sa.VARBINARY),
    sa.types.NullType,  # a SQLite column without a type
)
_UNWALKABLE = (mysql.ENUM, mysql.SET)  # These do not compare as they sort.
_SMALL = (sa.Integer, sa.Numeric, sa.Float, sa.Boolean, sa.Uuid, sa.Date, sa.DateTime, sa.Time, sa.Enum)
_ADVICE = "Set `key` to columns that are NOT NULL and never change, or remove it to walk the primary key."
_IDENTITY_ADVICE = "Set `key` to the columns of a unique index that are NOT NULL and never change."
_DOUBTFUL_INDEXES = """
    SELECT relname, indisvalid FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
    WHERE indrelid = to_regclass(:table) AND indisunique AND NOT (indisvalid AND indimmediate)
"""


class StoredTable:
    """A table as the server describes it. The user's declaration may be out of date."""

    def __init__(self, connection: sa.Connection, dialect: Dialect, table: sa.TableClause) -> None:
        self._connection, self._dialect, self.table = connection, dialect, table
        inspector, where = sa.inspect(connection), (table.name, table.schema or dialect.schema)
        with warnings.catch_warnings(action="ignore", category=sa.exc.SAWarning):
            try:
                found_columns = inspector.get_columns(*where)
            except sa.exc.NoSuchTableError:
                nearest = suggest(table.name, inspector.get_table_names(where[1]))
                raise InvalidBackfill(
                    f"There is no table {table.fullname}. {nearest} "
                    "Check the database URL, and run your schema migrations first."
                ) from None
            self.columns: dict[str, Any] = {found["name"].lower(): found for found in found_columns}
            self.primary = [
                name.lower() for name in inspector.get_pk_constraint(*where)["constrained_columns"]
            ]
            unique: list[Any] = [*inspector.get_unique_constraints(*where)]
            self._unique_in_other_ways = False  # By a condition, an expression or a computed column.
            for index in inspector.get_indexes(*where):
                partial = any(option.endswith("_where") for option in index.get("dialect_options", {}))
                if index["unique"] and not partial:
                    unique.append(index)
                elif index["unique"]:
                    self._unique_in_other_ways = True
        doubtful = self._doubtful_indexes()
        primary = [set(self.primary)] if self.primary else []
        indexes = [(found["name"], {str(name).lower() for name in found["column_names"]}) for found in unique]
        self._clashing = primary + [names for _, names in indexes]
        self._unique = primary + [names for index, names in indexes if index not in doubtful]
        plain = {name for name, found in self.columns.items() if not found.get("computed")}
        self._unique_in_other_ways |= not all(unique <= plain for unique in self._clashing)
        dialect.check_table(connection, table)

    def _doubtful_indexes(self) -> set[str]:
        """A failed concurrent build leaves an index over duplicates.

        A deferred one lets a transaction hold duplicates, so it cannot identify a row. Beside a primary key,
        which does that, it still orders the committed rows.
        """
        if self._connection.dialect.name != "postgresql":
            return set()
        name = self._connection.dialect.identifier_preparer.format_table(self.table).replace("%%", "%")
        found = self._connection.execute(sa.text(_DOUBTFUL_INDEXES), {"table": name})
        return {index for index, valid in found if not (valid and self.primary)}

    def choose(
        self, key: Sequence[Column], declared_primary: Sequence[Column]
    ) -> tuple[list[KeyColumn], list[KeyColumn]]:
        """The columns to walk, and the columns that identify a row."""
        by_name = {column.name.lower(): column for column in self.table.columns}
        stored_primary = [by_name[name] for name in self.primary if name in by_name]
        candidates = [
            columns for columns in (declared_primary, stored_primary, key) if self._is_unique(columns)
        ]
        if not candidates:
            raise InvalidBackfill(
                f"Table {self.table.name} has no primary key in the database to tell its rows apart. "
                "Add one, or set `key` to the columns of a unique index that is valid, not partial and "
                "not deferred."
            )
        safe = (columns for columns in candidates if not any(map(self._why_unsafe, columns)))
        identity, walked = next(safe, candidates[0]), list(key)
        if not self._is_unique(walked):
            walked += [column for column in identity if column.name not in {c.name for c in key}]
        for columns, advice in ((identity, _IDENTITY_ADVICE), (walked, _ADVICE)):
            for column in columns:
                if problem := self._why_unsafe(column):
                    raise InvalidBackfill(
                        f"{self.table.name}.{column.name} is not a safe key: {problem}, so rows could be "
                        f"skipped or repeated. {advice}"
                    )
        return (
            [key_column(self._connection, column, self.type_of(column), walked=True) for column in walked],
            [key_column(self._connection, column, self.type_of(column), walked=False) for column in identity],
        )

    def type_of(self, column: sa.ColumnElement[Any]) -> Any:
        return self.columns.get(column.name.lower(), {}).get("type", column.type)

    def may_clash(self, column: Column) -> bool:
        """Whether writing the column can make one row collide with another."""
        return self._unique_in_other_ways or any(column.name.lower() in unique for unique in self._clashing)

    def _is_unique(self, columns: Sequence[Column]) -> bool:
        names = {column.name.lower() for column in columns}
        return any(unique <= names for unique in self._unique)

    def _why_unsafe(self, column: Column) -> str | None:
        stored = self.columns.get(column.name.lower())
        if stored is None:
            raise InvalidBackfill(f"Table {self.table.name} has no column {column.name}. Migrate it first.")
        kind, primary = stored["type"], column.name.lower() in self.primary
        if not isinstance(kind, _WALKABLE) or isinstance(kind, _UNWALKABLE):
            return f"its type is {type(kind).__name__}"
        if stored.get("computed"):
            return "it is computed, and changes when the row does"
        if stored["nullable"] and self._dialect.may_hold_null(self._connection, column, primary=primary):
            return "it is nullable"
        if column.onupdate or column.server_onupdate or "ON UPDATE" in str(stored.get("default")).upper():
            return "it has an `onupdate`, and changes when the row does"
        return None


def bytes_of(dialect: Dialect, columns: Sequence[tuple[Column, Any]]) -> sa.ColumnElement[int] | None:
    """About the memory that a row's values take, if some of these columns and types have no small limit."""
    sizes = []
    for column, kind in columns:
        stored = kind.impl_instance if isinstance(kind, sa.TypeDecorator) else kind
        if not 0 < (getattr(stored, "length", None) or 0) <= 1_000 and not isinstance(stored, _SMALL):
            parsed = 5 if isinstance(column.type, sa.JSON | sa.ARRAY) else 1
            sizes.append(sa.func.coalesce(dialect.size_of(column, stored), 0) * parsed)
    return reduce(operator.add, sizes) if sizes else None
