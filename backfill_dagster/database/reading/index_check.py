"""Whether each batch seeks to its rows, or scans or sorts the table again. This only reads."""

import warnings
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import operators

from backfill_dagster.database import faults
from backfill_dagster.database.connect import Database
from backfill_dagster.database.dialects.base import Access, Limits
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading import windows
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.windows import SCAN_ROWS, Window, fetch_key, nth_key
from backfill_dagster.policy.sizing import FIRST_SIZE

SMALL = 5_000  # up to here a scan or a sort is a planner's fair choice, and costs next to nothing
LIMITS = Limits(lock=2, statement=2)


@dataclass(frozen=True)
class IndexCheck:
    ok: bool
    message: str
    plan: str = ""
    cure: str | None = None  # a statement

    def __str__(self) -> str:
        return f"{self.message} To cure it: {self.cure};" if self.cure else self.message


def index_warning(database: Database, collection: Collection, rows: int) -> str | None:
    """What a run over `rows` rows should be told. A short run is spared the queries."""
    if rows <= SMALL:
        return None
    check = check_index(database, collection, rows)
    return None if check.ok else str(check)


def check_index(database: Database, collection: Collection, rows: int) -> IndexCheck:
    """Explain the statements that the loop issues for a collection of `rows` rows."""
    try:
        with collection.reading(database, LIMITS) as connection:
            return _check(connection, collection, rows)
    except sa.exc.DBAPIError as error:
        if faults.classify(database.dialect, error) not in faults.PASSING:
            raise
        return IndexCheck(
            False, f"The index check was cut off: {faults.describe(database.dialect, error, [])}."
        )


def _check(connection: sa.Connection, collection: Collection, rows: int) -> IndexCheck:
    table, key = collection.table, collection.key
    walk = f"{table.name} ({', '.join(key.names)})"
    indexes = _indexes(connection, collection)
    keyed = _has_index(indexes, key.names, collection)
    some_keys = sa.select(*key.raw).limit(1)
    cursor = fetch_key(connection, some_keys.order_by(*key.order) if keyed else some_keys)
    small = fetch_key(connection, some_keys.offset(SMALL)) is None
    filtered = bool(collection.conditions) or collection.joined
    served = filtered and windows.index_serves_filter(connection, collection)
    access = _worst_access(connection, collection, cursor, keyed=keyed, served=served)
    if access.scans and keyed and not small:
        # From the first row, reading a whole index is as good as seeking. Near the last row it is not.
        late = fetch_key(connection, some_keys.order_by(*key.reverse_order).offset(SMALL // 2))
        access = _worst_access(connection, collection, late, keyed=keyed, served=served)

    if not (access.scans or access.sorts):
        message = f"Each batch seeks along an index on {walk}."
        if filtered and not served and not small:
            message += " No index serves the filter, so the run reads the whole table once, in bounded steps."
        return IndexCheck(True, message, access.plan)
    if small and keyed:
        return IndexCheck(
            True, f"There is an index on {walk}, which a table this small hardly needs.", access.plan
        )
    if served and rows <= SMALL and not access.scans:
        return IndexCheck(True, "An index finds the matching rows, and they are few to sort.", access.plan)

    cost = " and ".join(word for word, does in (("scans", access.scans), ("sorts", access.sorts)) if does)
    message = f"Each batch {cost} {table.name} to find its rows, so the run slows as the table grows."
    wanted = list(dict.fromkeys([*(_pinned_columns(collection) if served else ()), *key.names]))
    names = connection.dialect.identifier_preparer
    schema = table.schema or collection.dialect.schema
    qualified = ".".join(names.quote(part) for part in (schema, table.name) if part).replace("%%", "%")
    if _has_index(indexes, wanted, collection):
        refresh = "ANALYZE TABLE" if connection.dialect.name in {"mysql", "mariadb"} else "ANALYZE"
        message += " The planner passes over an index that fits, as it does when statistics are stale."
        return IndexCheck(False, message, access.plan, f"{refresh} {qualified}")
    create = "CREATE INDEX CONCURRENTLY" if connection.dialect.name == "postgresql" else "CREATE INDEX"
    name = names.quote("_".join(["ix", table.name, *wanted])[:60])
    cure = f"{create} {name} ON {qualified} ({', '.join(map(names.quote, wanted))})"
    return IndexCheck(False, message, access.plan, cure)


def _worst_access(
    connection: sa.Connection, collection: Collection, cursor: KeyValue | None, *, keyed: bool, served: bool
) -> Access:
    """The first bad plan among a batch's statements. Without an index on the key, none of them is run."""

    def explain(select: sa.Select[Any]) -> Access:
        return collection.dialect.explain(connection, select, collection.table)

    horizon = windows.last_key(connection, collection) if keyed else None
    if not served:
        ahead = nth_key(collection, cursor, horizon, FIRST_SIZE, matching=False)
        if (access := explain(ahead)).scans or access.sorts:
            return access
        if collection.conditions or collection.joined:
            horizon = fetch_key(connection, ahead.offset(SCAN_ROWS - 1)) or horizon
    probe = explain(nth_key(collection, cursor, horizon, FIRST_SIZE, matching=True))
    if probe.scans or probe.sorts or not keyed:
        return probe
    upper = fetch_key(connection, nth_key(collection, cursor, horizon, FIRST_SIZE, matching=False)) or horizon
    bounds = collection.key.between(cursor, upper)
    read = explain(Window(collection, collection.conditions, bounds, upper, FIRST_SIZE, last=False).rows)
    return read if read.scans else probe  # sorting one batch's own rows is cheap


def _indexes(connection: sa.Connection, collection: Collection) -> list[list[str]]:
    """The columns of each index that covers the whole table."""
    inspector, table = sa.inspect(connection), collection.table
    where = (table.name, table.schema or collection.dialect.schema)
    with warnings.catch_warnings(action="ignore", category=sa.exc.SAWarning):
        found: list[Any] = [*inspector.get_unique_constraints(*where), *inspector.get_indexes(*where)]
    whole = [i for i in found if not any(name.endswith("_where") for name in i.get("dialect_options", {}))]
    return [collection.stored.primary, *([str(name).lower() for name in i["column_names"]] for i in whole)]


def _has_index(indexes: list[list[str]], wanted: Any, collection: Collection) -> bool:
    """MySQL and SQLite end every index with the primary key."""
    names = [name.lower() for name in wanted]
    tail = [] if collection.dialect.url.get_backend_name() == "postgresql" else collection.stored.primary
    return any([*index, *tail][: len(names)] == names for index in indexes)


def _pinned_columns(collection: Collection) -> list[str]:
    """The walked table's columns that the filter holds to one value."""
    conditions: list[Any] = collection.conditions
    return [
        condition.left.name
        for condition in conditions
        if getattr(condition, "operator", None) in {operators.eq, operators.is_}
        and isinstance(condition.left, sa.Column)
        and collection.table.c.corresponding_column(condition.left) is not None
        and not isinstance(condition.right, sa.Column)
    ]
