"""Finds runs in other schemas of a PostgreSQL database.

The search path decides which state tables a role uses, so two roles could each run a backfill once.
"""

import sqlalchemy as sa

from backfill_dagster.database.connect import Database
from backfill_dagster.state.connection import in_scope
from backfill_dagster.state.tables import runs
from backfill_dagster.status import Scope


def rival_state(
    database: Database, connection: sa.Connection, scope: Scope, walked: sa.TableClause
) -> str | None:
    """Why a run here might repeat the work of one that is stored in another schema, if it might."""
    if database.schema:  # A tenant's own schema holds its state, whichever role connects.
        return None
    here, found = database.dialect.schemas_with(connection, runs.name, walked)
    here = database.state_schema or here
    if not found.keys() - {here}:
        return None

    def has_run(schema: str) -> bool:
        table = sa.table(runs.name, sa.column("name"), sa.column("tenant"), schema=schema)
        return bool(connection.scalar(sa.select(sa.exists().where(in_scope(table, scope)))))

    with_runs = [schema for schema, readable in found.items() if readable and has_run(schema)]
    if database.state_schema and here in with_runs:
        return None
    if others := [schema for schema in with_runs if schema != here]:
        facts = f"{scope} has a run in the state tables of the schema {others[0]!r}"
    elif not (database.state_schema or with_runs) and (
        others := [schema for schema, readable in found.items() if not readable and schema != here]
    ):
        facts = (
            f"{scope} may have a run in the schema {others[0]!r}, whose state tables this role cannot read"
        )
    else:
        return None
    return (
        f"{facts}, and this launch would keep its state in {here!r}, so rows could be changed twice. "
        "Set `state_schema` to the schema that holds its runs, and let every role use the tables there."
    )
