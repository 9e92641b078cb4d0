"""Reads the state tables at whichever version they have, so that no caller has to ask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database.connect import Database
from backfill_dagster.status import Scope

Condition = sa.ColumnElement[bool]


@dataclass(frozen=True)
class StateConnection:
    database: Database
    connection: sa.Connection
    version: int  # 0 where there are no state tables

    def rows(self, select: sa.Executable) -> Sequence[Any]:
        """Tables that do not exist yet read as empty."""
        options = in_state_schema(self.database)
        return self.connection.execute(select, execution_options=options).all() if self.version else []

    def column(self, column: sa.Column[Any]) -> sa.ColumnElement[Any]:
        """A column that a later version adds reads as NULL."""
        if column.info.get("since", 1) <= self.version:
            return column
        return sa.literal_column("NULL").label(column.name)

    def select(self, table: sa.Table, *conditions: Condition) -> sa.Select[Any]:
        return sa.select(*map(self.column, table.columns)).where(*conditions)

    def write(self, statement: sa.Executable, rows: Sequence[dict[str, Any]] | None = None) -> int:
        return self.connection.execute(statement, rows).rowcount


def in_state_schema(database: Database) -> dict[str, Any]:
    """Options for a statement on the state alone, whose connection may not have been prepared by us."""
    return {"schema_translate_map": {None: database.state_schema}} if database.state_schema else {}


def in_scope(table: sa.FromClause, scope: Scope) -> Condition:
    return sa.and_(table.c.name == scope.name, table.c.tenant == scope.tenant)
