"""Statements on many rows of the ledger or the failures, in the form that each server runs quickly."""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database.key_columns import Raw


def chunks(values: Sequence[str]) -> Iterator[Sequence[str]]:
    return (values[start : start + 1_000] for start in range(0, len(values), 1_000))


def with_digests(
    connection: sa.Connection, statement: Any, table: sa.Table, digests: Sequence[str], **values: Any
) -> list[Any]:
    """Execute a statement, which must be a constant, for the rows that have these key digests."""
    if len(digests) == 1:
        return [connection.execute(_narrowed(statement, table, "one"), values | {"digests": digests[0]})]
    if connection.dialect.name == "postgresql":  # Its drivers are slow to write out a list.
        narrowed, arrays = _narrowed(statement, table, "array"), map(",".join, chunks(digests))
        return [connection.execute(narrowed, values | {"digests": f"{{{array}}}"}) for array in arrays]
    narrowed = _narrowed(statement, table, "list")
    return [connection.execute(narrowed, values | {"digests": chunk}) for chunk in chunks(digests)]


@cache
def _narrowed(statement: Any, table: sa.Table, form: str) -> Any:
    column = table.c.key_digest
    if form == "array":  # A parameter with a type of its own would be cast again for every row.
        return statement.where(
            column == sa.any_(sa.cast(sa.bindparam("digests", type_=Raw()), sa.ARRAY(sa.Text)))
        )
    if form == "list":
        return statement.where(column.in_(sa.bindparam("digests", expanding=True)))
    return statement.where(column == sa.bindparam("digests"))


def insert_many(
    connection: sa.Connection, table: sa.Table, shared: dict[str, Any], columns: dict[str, list[Any]]
) -> None:
    """Insert rows that all have the `shared` values, and whose other values are given column by column.

    Those are text, whole numbers or None. Give a boolean as a number.
    """
    count = len(columns["key_digest"])
    if (
        count > 1 and connection.dialect.name != "sqlite"
    ):  # Drivers are slow over a set of parameters for each row.
        on_postgresql = connection.dialect.name == "postgresql"
        given = columns if on_postgresql else {"rows": list(zip(*columns.values(), strict=True))}
        values = shared | {name: json.dumps(value) for name, value in given.items()}
        insert = _from_json(table, tuple(shared), tuple(columns), on_postgresql)
        connection.execute(insert, {f"new_{name}": value for name, value in values.items()})
    elif count:
        rows = [shared | dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        connection.execute(_insert(table), rows)


@cache
def _insert(table: sa.Table) -> sa.Insert:
    return table.insert()


@cache
def _from_json(
    table: sa.Table, shared: tuple[str, ...], columns: tuple[str, ...], on_postgresql: bool
) -> sa.Insert:
    select = sa.select(*(sa.bindparam(f"new_{name}", type_=table.c[name].type) for name in shared))
    if on_postgresql:
        for name in columns:
            array = sa.cast(sa.bindparam(f"new_{name}", type_=Raw()), sa.JSON)
            select = select.add_columns(sa.cast(sa.func.json_array_elements_text(array), table.c[name].type))
    else:
        kinds = [
            "LONGTEXT CHARACTER SET utf8mb4" if isinstance(table.c[name].type, sa.String) else "INT"
            for name in columns
        ]
        declared = ", ".join(f"c{at} {kind} PATH '$[{at}]' ERROR ON ERROR" for at, kind in enumerate(kinds))
        select = select.add_columns(*(sa.column(f"c{at}") for at in range(len(columns))))
        select = select.select_from(sa.text(f"JSON_TABLE(:new_rows, '$[*]' COLUMNS ({declared})) AS new"))
    return table.insert().from_select([*shared, *columns], select)
