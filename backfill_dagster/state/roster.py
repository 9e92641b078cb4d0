"""The tenants of a backfill whose state belongs in this database."""

from __future__ import annotations

import sqlalchemy as sa

from backfill_dagster.database.connect import Database
from backfill_dagster.state.tables import rosters


def read(connection: sa.Connection, name: str) -> set[str]:
    return set(connection.scalar(sa.select(rosters.c.tenants).where(rosters.c.name == name)) or ())


def write(database: Database, name: str, tenants: set[str]) -> None:
    with database.writing(lock=f"roster/{name}") as connection:
        if read(connection, name) != tenants:
            connection.execute(rosters.delete().where(rosters.c.name == name))
            connection.execute(rosters.insert().values(name=name, tenants=sorted(tenants)))
