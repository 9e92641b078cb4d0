"""One module for each version of the state schema. A released one never changes."""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations

from backfill_dagster.state.columns import TABLE_OPTIONS


def create_table(operations: Operations, name: str, *parts: sa.schema.SchemaItem) -> None:
    """Create what is missing: MySQL commits each DDL statement, so a killed migration runs again."""
    table = sa.Table(name, sa.MetaData(), *parts, **TABLE_OPTIONS)
    operations.execute(sa.schema.CreateTable(table, if_not_exists=True))
    offline = operations.get_context().as_sql
    present = (
        [] if offline else [index["name"] for index in sa.inspect(operations.get_bind()).get_indexes(name)]
    )
    for index in sorted(table.indexes, key=lambda index: str(index.name)):
        if index.name not in present:
            operations.execute(sa.schema.CreateIndex(index))


def add_column(operations: Operations, table: str, column: sa.Column[Any]) -> None:
    """Add the column unless a killed migration has done so already."""
    offline = operations.get_context().as_sql
    present = [] if offline else sa.inspect(operations.get_bind()).get_columns(table)
    if column.name not in {found["name"] for found in present}:
        operations.add_column(table, column)
