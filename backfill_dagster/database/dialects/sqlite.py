"""SQLite. A write transaction locks the whole file, so there are no row locks to take or to yield."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database.dialects.base import (
    Access,
    BulkUpdate,
    Column,
    Dialect,
    Explain,
    Fault,
    Limits,
)
from backfill_dagster.errors import InvalidBackfill, Unreachable

_FAULTS = {
    **dict.fromkeys(["BUSY", "LOCKED"], Fault.LOCKED),
    "INTERRUPT": Fault.SLOW,
    "READONLY": Fault.DISCONNECTED,
    **dict.fromkeys(["CONSTRAINT", "MISMATCH", "TOOBIG"], Fault.ROW),
    "ERROR": Fault.BUG,
}

# A trigger here cannot assign to NEW, so it sets a column of its own row by an UPDATE.
_SETS_OWN_ROW = re.compile(
    r"(?s)(?P<head>.*?)\bbegin\s+update\s+(?P<table>\w+)\s+set\s(?P<values>[^;]*)"
    r"\swhere\s+(?:(?P=table)\.)?(?P<key>\w+)\s*=\s*(?:new|old)\.(?P=key)\s*;\s*end\s*"
)


class SQLite(Dialect):
    extra = ""
    driver = "pysqlite"
    clock = sa.literal_column("(julianday('now') - 2440587.5) * 86400")
    short_lock_wait = 0.2
    single_writer = True

    def __init__(self, url: sa.URL, schema: str | None) -> None:
        if schema:
            raise InvalidBackfill("SQLite has no schemas. Give each tenant a file with `tenant_url`.")
        super().__init__(url, None)
        self._path = Path((url.database or ":memory:").removeprefix("file:")).resolve()

    def create_engine(self, **options: Any) -> sa.Engine:
        if not self._path.is_file():  # connecting would create an empty database
            raise Unreachable(f"There is no SQLite database at {self._path}. Check the path in the URL.")
        arguments = {"isolation_level": None, "check_same_thread": False}
        engine = sa.create_engine(self.url, connect_args=arguments, **options)
        sa.event.listen(engine, "connect", _prepare_connection)
        sa.event.listen(engine, "before_cursor_execute", _start_statement_clock)
        return engine

    def begin(self, connection: sa.Connection, limits: Limits, *, write: bool) -> None:
        if not connection.in_transaction():
            connection.begin()
        if connection.info.get("limits") != limits:
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {int(limits.lock * 1000)}")
            connection.info["limits"] = limits
        if write and self.rolled_back_unseen(connection):
            connection.exec_driver_sql("BEGIN IMMEDIATE")

    @contextmanager
    def exclusive(self, connection: sa.Connection, name: str) -> Iterator[None]:
        yield  # every write transaction is

    def evict(self, connection: sa.Connection, worker: str) -> None:
        if path := self.lock_file(worker):
            path.unlink(missing_ok=True)  # the worker is dead, and its locks went with it

    def cancel(self, engine: sa.Engine, driver_connection: Any) -> None:
        driver_connection.interrupt()

    def rolled_back_unseen(self, connection: sa.Connection) -> bool:
        return not connection.connection.in_transaction

    def lock_file(self, worker: str) -> Path | None:
        # A heartbeat would queue behind the worker's own batch.
        return self._path.with_name(f"{self._path.name}-backfill-{worker}.lock")

    def other_writers_mark(self, connection: sa.Connection) -> object:
        return connection.exec_driver_sql("PRAGMA data_version").scalar()

    def code(self, error: BaseException) -> str | None:
        return getattr(error, "sqlite_errorname", None)

    def classify(self, error: BaseException) -> Fault:
        code = self.code(error)
        if code is None or str(error).startswith(
            ("malformed JSON", "JSON path", "bad JSON", "integer overflow")
        ):
            return Fault.ROW
        if str(error) == "too many SQL variables":
            return Fault.SLOW  # a narrower batch cures it
        return _FAULTS.get(code.split("_")[1], Fault.OTHER)

    def culprit(self, error: BaseException) -> str | None:
        found = re.fullmatch(r"(NOT NULL|UNIQUE|CHECK) constraint failed: (.+)", str(error))
        return found and f"{'constraint' if found[1] == 'CHECK' else 'column'} {found[2]}"

    def views_among(self, connection: sa.Connection, names: list[str]) -> set[str]:
        views = "SELECT lower(name) FROM sqlite_master WHERE type = 'view' OR sql LIKE 'CREATE VIRTUAL%'"
        return set(connection.exec_driver_sql(views).scalars()).intersection(names)

    def user_functions_among(self, connection: sa.Connection, names: list[str]) -> set[str]:
        return set()  # A function belongs to a connection, and ours have none that reach a table.

    def triggers(self, connection: sa.Connection, table: sa.TableClause, event: str) -> dict[str, str | None]:
        send, found = connection.exec_driver_sql, {}
        key = send("SELECT lower(name) FROM pragma_table_info(?) WHERE pk", (table.name,)).scalars().all()
        stored = "SELECT name, lower(sql) FROM sqlite_master WHERE type = 'trigger' AND lower(tbl_name) = ?"
        for name, sql in send(stored, (table.name.lower(),)):
            text = re.sub(r"[\"`](\w+)[\"`]", r"\1", sql)
            if re.findall(r"\b(insert|update|delete)\s+o[nf]\b", text)[0] == event.lower():
                own = _SETS_OWN_ROW.fullmatch(text)
                fits = own and own["table"] == table.name.lower() and [own["key"]] in (key, ["rowid"])
                found[name] = own["values"] if own and fits and "select" not in own["head"] else None
        return found

    def referenced_columns(self, connection: sa.Connection, table: sa.TableClause) -> set[str]:
        found = connection.exec_driver_sql(
            'SELECT lower(k."to") FROM sqlite_master AS t, pragma_foreign_key_list(t.name) AS k '
            "WHERE t.type = 'table' AND lower(k.\"table\") = ?",
            (table.name.lower(),),
        )
        return set(found.scalars())

    def cascades(self, connection: sa.Connection, table: sa.TableClause, event: str) -> bool:
        # Under a constraint with ON CONFLICT REPLACE, any write can delete.
        found = connection.exec_driver_sql(
            "SELECT 1 FROM sqlite_master AS t, pragma_foreign_key_list(t.name) AS k, sqlite_master AS own "
            "WHERE t.type = 'table' AND lower(k.\"table\") = :name AND lower(own.name) = :name AND ("
            "(:event = 'UPDATE' AND k.on_update NOT IN ('NO ACTION', 'RESTRICT')) OR "
            "((:event = 'DELETE' OR own.sql LIKE '%replace%') "
            "AND k.on_delete NOT IN ('NO ACTION', 'RESTRICT')))",
            {"name": table.name.lower(), "event": event},
        )
        return bool(found.first())

    def may_hold_null(self, connection: sa.Connection, column: Column, *, primary: bool) -> bool:
        # SQLite lets a primary key hold NULL, and few schemas forbid it, so look.
        return not primary or bool(connection.scalar(sa.select(sa.exists().where(column.is_(None)))))

    def locking(self, select: sa.Select[Any], tables: Sequence[Any], *, wait: bool) -> sa.Select[Any]:
        return select

    def update_in_bulk(self, connection: sa.Connection, bulk: BulkUpdate) -> int | None:
        names = connection.dialect.identifier_preparer
        assignments = {**dict.fromkeys(bulk.values, "?"), **bulk.expressions}
        statement = (
            f"UPDATE {names.format_table(bulk.table)} "
            f"SET {', '.join(f'{names.quote(name)} = {value}' for name, value in assignments.items())} "
            f"WHERE {' AND '.join(f'{names.quote(name)} = ?' for name in bulk.keys)}"
        )
        rows = list(zip(*bulk.values.values(), *bulk.keys.values(), strict=True))
        return connection.exec_driver_sql(statement, rows).rowcount

    def explain(self, connection: sa.Connection, select: sa.Select[Any], table: sa.TableClause) -> Access:
        steps = [row[3] for row in connection.execute(Explain("EXPLAIN QUERY PLAN", select))]
        partial = connection.exec_driver_sql(
            "SELECT name FROM pragma_index_list(?) WHERE partial", (table.name,)
        )
        served = tuple(f"INDEX {name}" for name in partial.scalars())
        return Access(
            any(f"{step} ".startswith(f"SCAN {table.name} ") and not step.endswith(served) for step in steps),
            any("TEMP B-TREE FOR ORDER BY" in step for step in steps),
            " > ".join(steps),
        )

    def estimate_rows(self, connection: sa.Connection, table: sa.TableClause) -> int:
        return connection.execute(sa.select(sa.func.count()).select_from(table)).scalar_one()

    def replica_lag(self, connection: sa.Connection) -> float | str:
        return "SQLite has no replicas"


def _prepare_connection(driver_connection: Any, record: Any) -> None:
    driver_connection.execute("PRAGMA foreign_keys = ON")  # or a delete would leave orphans
    info = record.info
    driver_connection.set_progress_handler(lambda: time.monotonic() > info.get("deadline", 1e18), 100_000)


def _start_statement_clock(connection: sa.Connection, *_: object) -> None:
    limits = connection.info.get("limits")
    connection.info["deadline"] = time.monotonic() + ((limits and limits.statement) or 1e9)
