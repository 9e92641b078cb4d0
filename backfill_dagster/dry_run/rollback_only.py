"""Databases on which nothing can commit, so that the engine's own reading code can serve a dry run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import sqlalchemy as sa

from backfill_dagster.database.access import BY_URL, Access
from backfill_dagster.database.connect import STATE_LIMITS, Database, Databases
from backfill_dagster.database.dialects.base import Limits
from backfill_dagster.database.rollback_only import RollbackOnlyTransaction, rollback_only_type
from backfill_dagster.dry_run.interception import block, owning, unintercepted
from backfill_dagster.engine.target import Deployment


@contextmanager
def rollback_only(database: Database, limits: Limits, *, write: bool) -> Iterator[RollbackOnlyTransaction]:
    """A transaction that passes the interception, and is rolled back whatever happens."""

    def vet(statement: str) -> None:
        transaction.vet(statement)
        if table := transaction.permanent_table(statement):
            block("database", f"a write to {table}, whose storage engine cannot roll back")

    with unintercepted():
        connection = database.connect()
    transaction = rollback_only_type(database.dialect)(connection)
    try:
        with unintercepted():
            database.dialect.begin(connection, limits, write=write)
            transaction.apply()
        with owning(transaction.driver, vet):
            yield transaction
    except Exception:
        if transaction.breach is None:
            raise
    finally:
        with unintercepted():
            transaction.roll_back()
            connection.close()
    if transaction.breach:  # The user's code may have caught it.
        raise transaction.breach


class _RollbackOnlyDatabase(Database):
    @contextmanager
    def reading(self, limits: Limits = STATE_LIMITS) -> Iterator[sa.Connection]:
        with rollback_only(self, limits, write=False) as transaction:
            yield transaction.connection


class _RollbackOnlyDatabases(Databases):
    def __init__(self) -> None:
        super().__init__()
        self._rollback_only: dict[Database, Database] = {}

    def get(
        self,
        url: str | sa.URL,
        schema: str | None = None,
        state_schema: str | None = None,
        access: Access = BY_URL,
    ) -> Database:
        with unintercepted():
            plain = super().get(url, schema, state_schema, access)
        return self._rollback_only.setdefault(
            plain, _RollbackOnlyDatabase(plain.dialect, plain.engine, state_schema)
        )


@contextmanager
def rollback_only_deployment(deployment: Deployment) -> Iterator[Deployment]:
    """The same deployment on connections of its own, which are closed afterwards."""
    with _RollbackOnlyDatabases() as databases:
        yield replace(deployment, databases=databases, subscribers=())
