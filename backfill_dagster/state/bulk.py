"""Statements on many rows of the ledger or the failures, in the form that each server runs quickly."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa


def chunks(values: Sequence[str]) -> Iterator[Sequence[str]]:
    return (values[start : start + 1_000] for start in range(0, len(values), 1_000))


def with_digests(
    connection: sa.Connection, statement: Any, table: sa.Table, digests: Sequence[str], **values: Any
) -> list[Any]:
    """Execute a statement, which must be a constant, for the rows that have these key digests."""
    if len(digests) == 1:
        return [connection.execute(_narrowed(statement, table, "one"), values | {"digests": digests[0]})]
    narrowed = _narrowed(statement, table, "array" if connection.dialect.name == "postgresql" else "list")
    return [connection.execute(narrowed, values | {"digests": chunk}) for chunk in chunks(digests)]


@cache
def _narrowed(statement: Any, table: sa.Table, form: str) -> Any:
    column = table.c.key_digest
    if form == "array":
        return statement.where(column == sa.any_(sa.bindparam("digests", type_=sa.ARRAY(sa.Text))))
    if form == "list":
        return statement.where(column.in_(sa.bindparam("digests", expanding=True)))
    return statement.where(column == sa.bindparam("digests"))


def insert_many(
    connection: sa.Connection, table: sa.Table, shared: dict[str, Any], columns: dict[str, list[Any]]
) -> None:
    """Insert rows that all have the `shared` values, and whose other values are given column by column."""
    count = len(columns["key_digest"])
    if count > 1 and connection.dialect.name == "postgresql":  # Its drivers send a statement for each row.
        values = {f"new_{name}": value for name, value in (shared | columns).items()}
        connection.execute(_from_arrays(table, tuple(shared), tuple(columns)), values)
    elif count:
        rows = [shared | dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        connection.execute(_insert(table), rows)


@cache
def _insert(table: sa.Table) -> sa.Insert:
    return table.insert()


@cache
def _from_arrays(table: sa.Table, shared: tuple[str, ...], columns: tuple[str, ...]) -> sa.Insert:
    constants = [sa.bindparam(f"new_{name}", type_=table.c[name].type) for name in shared]
    kinds = {name: sa.ARRAY(table.c[name].type) for name in columns}
    arrays = [sa.cast(sa.bindparam(f"new_{name}", type_=kind), kind) for name, kind in kinds.items()]
    return table.insert().from_select(
        [*shared, *columns], sa.select(*constants, *map(sa.func.unnest, arrays))
    )
