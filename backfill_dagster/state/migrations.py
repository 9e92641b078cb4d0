"""Creates and upgrades the state tables."""

import importlib
import io
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database import faults
from backfill_dagster.database.connect import Database, check_state_schema
from backfill_dagster.database.dialects.base import Dialect
from backfill_dagster.errors import Refused
from backfill_dagster.state.connection import in_state_schema
from backfill_dagster.state.tables import schema_version

VERSION = 2


def stored_version(database: Database, connection: sa.Connection) -> int:
    if not sa.inspect(connection).has_table(schema_version.name, database.state_schema):
        return 0
    newest = sa.select(sa.func.max(schema_version.c.version))
    version = connection.scalar(newest, execution_options=in_state_schema(database)) or 0
    if version > VERSION:
        raise Refused(
            f"The state tables in {database} are at version {version}, and this code knows only up to "
            f"{VERSION}. Upgrade backfill-dagster."
        )
    return version


def migrate(database: Database, found: int) -> list[int]:
    """Apply what is pending, and return those versions. A racing process may have moved on from `found`."""
    importlib.import_module("alembic.operations")  # slow, so not while SQLite's only lock is held
    try:
        with database.writing(lock="migrations") as connection:
            if (schema := database.state_schema) and not sa.inspect(connection).has_schema(schema):
                raise Refused(f"There is no schema {schema!r} in {database}. Create it first.")
            if schema:
                connection.execute(sa.select(sa.func.set_config("search_path", _quoted(schema), True)))
            pending = list(range(stored_version(database, connection) + 1, VERSION + 1))
            _apply(pending, connection=connection)
    except sa.exc.DBAPIError as error:
        verb, since = ("upgrade", f" --since {found}") if found else ("create", "")
        raise Refused(
            f"Cannot {verb} the state tables in {database}: {faults.describe(database.dialect, error, [])}. "
            "Run `backfill migrate` as a role that may, or apply the output of "
            f"`backfill migrate --sql{since}`."
        ) from None
    return pending


def as_sql(dialect: Dialect, since: int = 0, schema: str | None = None) -> str:
    check_state_schema(dialect, schema)
    script = io.StringIO()
    if schema:
        script.write(f"SET search_path TO {_quoted(schema)};\n\n")
    options = {"as_sql": True, "output_buffer": script, "literal_binds": True}
    _apply(list(range(since + 1, VERSION + 1)), dialect_name=dialect.url.get_backend_name(), opts=options)
    return script.getvalue()


def _quoted(schema: str) -> str:
    return '"{}"'.format(schema.replace('"', '""'))


def _apply(versions: list[int], **context: Any) -> None:
    from alembic.migration import MigrationContext  # slow to import, and seldom needed
    from alembic.operations import Operations

    operations = Operations(MigrationContext.configure(**context))
    for version in versions:
        importlib.import_module(f"backfill_dagster.state.versions.v{version}").upgrade(operations)
        operations.execute(schema_version.insert().values(version=version))
