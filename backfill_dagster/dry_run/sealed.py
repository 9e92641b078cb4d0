"""Databases on which nothing can commit, so that the engine's own reading code can serve a dry run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import sqlalchemy as sa

from backfill_dagster.database.connect import STATE_LIMITS, Database, Databases
from backfill_dagster.database.dialect import Limits
from backfill_dagster.database.seal import Seal, seal_type
from backfill_dagster.dry_run.interception import block, owning, unwatched
from backfill_dagster.engine.target import Deployment


@contextmanager
def sealed(database: Database, limits: Limits, *, write: bool) -> Iterator[Seal]:
    """A transaction that passes the interception, and is rolled back whatever happens."""

    def vet(statement: str) -> None:
        seal.vet(statement)
        if table := seal.permanent_table(statement):
            block("database", f"a write to {table}, whose storage engine cannot roll back")

    with unwatched():
        connection = database.connect()
    seal = seal_type(database.dialect)(connection)
    try:
        with unwatched():
            database.dialect.begin(connection, limits, write=write)
            seal.apply()
        with owning(seal.driver, vet):
            yield seal
    except Exception:
        if seal.breach is None:
            raise
    finally:
        with unwatched():
            seal.roll_back()
            connection.close()
    if seal.breach:  # whatever the user's code made of it
        raise seal.breach


class _SealedDatabase(Database):
    @contextmanager
    def reading(self, limits: Limits = STATE_LIMITS) -> Iterator[sa.Connection]:
        with sealed(self, limits, write=False) as seal:
            yield seal.connection


class _SealedDatabases(Databases):
    def __init__(self) -> None:
        super().__init__()
        self._sealed: dict[Database, Database] = {}

    def get(self, url: str | sa.URL, schema: str | None = None) -> Database:
        with unwatched():
            plain = super().get(url, schema)
        return self._sealed.setdefault(plain, _SealedDatabase(plain.dialect, plain.engine))


@contextmanager
def sealed_deployment(deployment: Deployment) -> Iterator[Deployment]:
    """The same deployment on connections of its own, which are closed afterwards."""
    with _SealedDatabases() as databases:
        yield replace(deployment, databases=databases, subscribers=())
