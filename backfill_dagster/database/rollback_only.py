"""A transaction that cannot commit, whatever is sent on its connection. For dry runs."""

import os
import re
import sqlite3
import statistics
import tempfile
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import sqlalchemy as sa

from backfill_dagster.database.connect import roll_back
from backfill_dagster.database.dialects.base import Dialect
from backfill_dagster.database.dialects.mysql import MySQL
from backfill_dagster.database.dialects.postgresql import PostgreSQL
from backfill_dagster.database.dialects.sqlite import SQLite
from backfill_dagster.database.faults import TransactionLost
from backfill_dagster.database.statements import statement as read
from backfill_dagster.errors import InvalidBackfill

FLUSH_SECONDS = 0.001  # Flushing a log to an SSD takes about this long.


class RollbackOnlyTransaction(ABC):
    rolls_back_ddl: ClassVar[bool] = True

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.driver: Any = connection.connection.dbapi_connection
        self.breach: InvalidBackfill | None = None
        self.unchecked: set[str] = set()  # tables whose deferred constraints took too long to check

    @abstractmethod
    def apply(self) -> None:
        """Keep the transaction that `Dialect.begin` has opened from committing."""

    @abstractmethod
    def vet(self, statement: str) -> None:
        """Refuse a statement, as the driver gets it, that would run outside the transaction."""

    @abstractmethod
    def commit_seconds(self) -> float:
        """What to allow for a commit. Timing one would take a write."""

    def roll_back(self) -> None:
        roll_back(self.connection)

    def permanent_table(self, statement: str) -> str | None:
        """A table that the statement may write to, and that ignores a rollback."""
        return None

    def prepare_deferred_check(self) -> None:  # noqa: B027
        """Call before the writes that `check_deferred` is to judge."""

    def check_deferred(self) -> None:  # noqa: B027
        """Raise what a deferred constraint would raise at COMMIT."""

    def rows_written(self) -> int | None:
        """A counter of written rows that includes triggers and cascades, where the server has one."""
        return None

    def _refuse(self) -> InvalidBackfill:
        self.breach = InvalidBackfill(
            "The backfill's code issues a commit, a rollback or DDL past its session. A batch commits once, "
            "together with its cursor, so remove that. The dry run stopped it."
        )
        return self.breach


class _OnPostgreSQL(RollbackOnlyTransaction):
    def commit_seconds(self) -> float:
        return FLUSH_SECONDS

    def apply(self) -> None:
        # COMMIT runs a held cursor's query, and fails with it. This needs no grant and outlives nothing.
        self.connection.exec_driver_sql(
            "DECLARE backfill_dry_run CURSOR WITH HOLD FOR SELECT 1 / (random() * 0)::int"
        )

    def vet(self, statement: str) -> None:
        idle = self.driver.info.transaction_status == 0
        if idle or read(statement).kind == "end":
            raise self._refuse()

    def check_deferred(self) -> None:
        savepoint = self.connection.begin_nested()  # rolling it back defers them again
        try:
            self.connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")
        finally:
            savepoint.rollback()

    def rows_written(self) -> int | None:
        total = "SELECT coalesce(sum(n_tup_ins + n_tup_upd + n_tup_del), 0) FROM pg_stat_xact_user_tables"
        return int(self.connection.exec_driver_sql(total).scalar_one())


class _OnMySQL(RollbackOnlyTransaction):
    """Inside an XA transaction the server refuses COMMIT, ROLLBACK and all DDL."""

    rolls_back_ddl = False

    def commit_seconds(self) -> float:
        return 3 * FLUSH_SECONDS  # MySQL flushes a redo log and a binary log, on threads of their own.

    def apply(self) -> None:
        connection = self.connection
        if "permanent_tables" not in connection.info:
            with suppress(sa.exc.DBAPIError):  # where the setting exists, it forbids temporary tables
                connection.exec_driver_sql("SET xa_detach_on_prepare = OFF")
            names = connection.exec_driver_sql(
                "SELECT table_name FROM information_schema.tables JOIN information_schema.engines "
                "USING (engine) WHERE transactions <> 'YES' "
                "AND table_schema NOT IN ('mysql', 'performance_schema', 'information_schema')"
            )
            connection.info["permanent_tables"] = {name.lower() for name in names.scalars()}
            self.driver.rollback()
        self._permanent: set[str] = connection.info["permanent_tables"]
        self._name = f"'backfill dry run {self.driver.thread_id()}'"
        connection.exec_driver_sql(f"XA START {self._name}")

    def vet(self, statement: str) -> None:
        if read(self._head(statement)).kind in {"end", "ddl"}:
            raise self._refuse()

    def permanent_table(self, statement: str) -> str | None:
        if not self._permanent or read(self._head(statement)).kind not in {"write", "call"}:
            return None
        written = re.split(r"\b(?:set|values?|select|where)\b", self._head(statement).lower())[0]
        return min(self._permanent.intersection(re.findall(r"[\w$]+", written)), default=None)

    def roll_back(self) -> None:
        try:
            with suppress(sa.exc.DBAPIError):  # a deadlock has ended it already
                self.connection.exec_driver_sql(f"XA END {self._name}")
            self.connection.exec_driver_sql(f"XA ROLLBACK {self._name}")
        except Exception:
            self.connection.invalidate()
        super().roll_back()

    @staticmethod
    def _head(statement: str) -> str:
        return statement[:2_000].partition("'")[0]  # the driver has put the values in


class _OnSQLite(RollbackOnlyTransaction):
    _CHECK_SECONDS = 0.05

    def commit_seconds(self) -> float:
        """The disk is ours, so time its flushes on a nameless file beside the database."""
        path = self.connection.exec_driver_sql("PRAGMA database_list").all()[0].file
        flushes = 1 if self.connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal" else 4
        timings = []
        with suppress(OSError), tempfile.TemporaryFile(dir=Path(path).parent, buffering=0) as file:
            for _ in range(5):
                started = time.perf_counter()
                file.write(bytes(4096))
                os.fsync(file.fileno())
                timings.append(time.perf_counter() - started)
        return flushes * statistics.median(timings or [FLUSH_SECONDS])

    def apply(self) -> None:
        if not self.driver.in_transaction:
            self.connection.exec_driver_sql("BEGIN")
        self._orphans: dict[str, int] = {}
        self.driver.set_authorizer(self._authorize)

    def _authorize(self, action: int, *_: object) -> int:
        if action != sqlite3.SQLITE_TRANSACTION:
            return sqlite3.SQLITE_OK
        self._refuse()
        return sqlite3.SQLITE_DENY

    def vet(self, statement: str) -> None:
        if not self.driver.in_transaction:  # an `OR ROLLBACK` clause or an interrupt ended it
            raise TransactionLost("the dry run's transaction was rolled back before it ended")

    def roll_back(self) -> None:
        with suppress(sqlite3.ProgrammingError):  # The connection may be closed already.
            self.driver.set_authorizer(None)
        super().roll_back()

    def prepare_deferred_check(self) -> None:
        """SQLite can only check a whole table, so compare the number of orphans before and after."""
        deferring = "SELECT name FROM sqlite_master WHERE type = 'table' AND sql LIKE '%INITIALLY%DEFERRED%'"
        deadline = time.monotonic() + self._CHECK_SECONDS
        for table in self.connection.exec_driver_sql(deferring).scalars().all():
            self.connection.info["deadline"] = deadline
            try:
                self._orphans[table] = self._count_orphans(table)
            except sqlite3.OperationalError:
                self.unchecked.add(table)

    def check_deferred(self) -> None:
        for table, before in self._orphans.items():
            if self._count_orphans(table) > before:
                raise ValueError(f"a deferred foreign key of {table} would fail at COMMIT")

    def _count_orphans(self, table: str) -> int:
        return int(
            self.driver.execute("SELECT count(*) FROM pragma_foreign_key_check(?)", (table,)).fetchone()[0]
        )

    def rows_written(self) -> int | None:
        return int(self.driver.total_changes)


_BY_DIALECT: dict[type[Dialect], type[RollbackOnlyTransaction]] = {
    PostgreSQL: _OnPostgreSQL,
    MySQL: _OnMySQL,
    SQLite: _OnSQLite,
}


def rollback_only_type(dialect: Dialect) -> type[RollbackOnlyTransaction]:
    return _BY_DIALECT[type(dialect)]
