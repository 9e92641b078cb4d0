"""PostgreSQL's row policies hide rows without an error, so a run could end as done without seeing them."""

from collections.abc import Sequence

import sqlalchemy as sa

from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.errors import InvalidBackfill

NOT_LOCKABLE = "a row policy lets this role read the row, but not update it"
# The transaction has a lock on every table that the collection has read, by whatever way.
_FREE_TABLES = """
    SELECT DISTINCT oid::regclass::text FROM pg_locks JOIN pg_class ON oid = relation
    WHERE pid = pg_backend_pid() AND relkind IN ('r', 'p') AND relnamespace <> 'pg_catalog'::regnamespace
    AND NOT (relispartition OR row_security_active(oid))
"""
_ANY_BOUND = "SELECT bool_or(row_security_active(to_regclass(name))) FROM unnest(%s::text[]) name"


def check_statement(connection: sa.Connection, collection: Collection) -> bool:
    """Has the server check the collection. Returns whether policies bind this role in any of its tables."""
    is_postgresql = connection.dialect.name == "postgresql"
    if is_postgresql:
        savepoint = connection.begin_nested()
        try:
            # With this off, the server raises an error where it would have applied a policy.
            connection.exec_driver_sql("SET LOCAL row_security = off")
            collection.check_statement(connection)
            walked = connection.dialect.identifier_preparer.format_table(collection.table).replace("%%", "%")
            collection.free_tables = [walked, *connection.exec_driver_sql(_FREE_TABLES).scalars()]
        except sa.exc.DBAPIError as error:
            if error.orig is None or collection.dialect.code(error.orig) != "42501":
                raise
        else:
            return False
        finally:
            savepoint.rollback()
    collection.check_statement(connection)  # A missing grant has the same code, and is raised here.
    return is_postgresql


def refuse_new_ones(connection: sa.Connection, collection: Collection) -> None:
    """Ask this after reading the rows, whose locks keep policies from being turned on before the commit."""
    if collection.free_tables and connection.exec_driver_sql(_ANY_BOUND, (collection.free_tables,)).scalar():
        raise refusal(collection)


def refusal(collection: Collection) -> InvalidBackfill:
    return InvalidBackfill(
        f"Row policies apply to this role in {collection.table.name} or a table that the collection reads, "
        "so rows may be hidden from the run. Connect as a role with BYPASSRLS. If the policies are meant to "
        "choose the rows, set `row_security = True`, and set what they read in `on_begin`."
    )


def unlockable(connection: sa.Connection, window: Window) -> dict[KeyValue, BaseException]:
    """The window's rows that a lock passes over. One that has just come or gone is seen only once."""
    if not window.collection.has_policies:
        return {}
    select = window.identities
    before, locked, after = (
        set(map(tuple, connection.execute(statement)))
        for statement in (select, window.collection.locking(select), select)
    )
    return {identity: PermissionError(NOT_LOCKABLE) for identity in (before & after) - locked}


def check_deleted(connection: sa.Connection, collection: Collection, rows: Sequence[KeyValue]) -> None:
    for among in collection.identity.among(rows) if collection.has_policies else ():
        if connection.execute(sa.select(*collection.identity.raw).where(among).limit(1)).first():
            raise PermissionError("a row policy or a trigger kept the row from being deleted")
