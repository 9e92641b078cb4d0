"""Let plain reads through other database connections, and block every other statement."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .hooks import Hook, Patch
from .interceptor import Interceptor, let_through, unintercepted
from .statements import is_harmless, verb

_MYSQL_QUERY = 3


@dataclass(frozen=True)
class _Driver:
    name: str
    # The database behind a connection, or None if it lives only in this process.
    database: Callable[[Any], str | None]

    def check(self, interceptor: Interceptor, connection: Any, statement: Any) -> None:
        if hasattr(statement, "as_string"):
            statement = statement.as_string(connection)
        text = os.fsdecode(bytes(statement)) if isinstance(statement, bytes | bytearray) else str(statement)
        if vet := interceptor.own.get(connection):
            vet(text)
            return
        if is_harmless(text):
            return
        with unintercepted():
            database = self.database(connection)
        if database is not None or "attach" in text.lower() or "vacuum" in text.lower():
            interceptor.block("database", f"{verb(text)} on {self.name} {database or ':memory:'}")

    def guard(self, fixed_statement: str | None = None) -> Callable[..., Any]:
        """Guard a method whose first argument is a statement, or which amounts to `fixed_statement`."""

        def guarded(
            interceptor: Interceptor, original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any
        ) -> Any:
            arguments = (
                *args,
                *(kwargs.get(name) for name in ("query", "sql", "statement") if name in kwargs),
            )
            statement = fixed_statement or next(iter(arguments), "")
            self.check(interceptor, getattr(owner, "connection", owner), statement)
            return original(owner, *args, **kwargs)

        return guarded


def _sqlite_file(connection: Any) -> str | None:
    cursor = sys.modules["sqlite3"].Cursor(connection)  # a plain one, without the connection's row factory
    files = [os.fsdecode(file) for _, _, file in cursor.execute("PRAGMA database_list") if file]
    return Path(files[0]).name if files else None


_sqlite = _Driver("SQLite", _sqlite_file)
_postgresql = _Driver("PostgreSQL", lambda connection: str(connection.info.dbname))
_mysql = _Driver("MySQL", lambda connection: os.fsdecode(connection.db or connection.host))


def _sqlite_backup(
    interceptor: Interceptor, original: Callable[..., Any], source: Any, target: Any, **options: Any
) -> Any:
    _sqlite.check(interceptor, target, "BACKUP")
    return original(source, target, **options)


def _mysql_command(
    interceptor: Interceptor, original: Callable[..., Any], connection: Any, command: int, sql: Any
) -> Any:
    if command == _MYSQL_QUERY:
        _mysql.check(interceptor, connection, sql)
    return let_through(interceptor, original, connection, command, sql)


def _mysql_connect(
    interceptor: Interceptor, original: Callable[..., Any], connection: Any, /, *args: Any, **kw: Any
) -> Any:
    if connection.init_command:
        _mysql.check(interceptor, connection, connection.init_command)
    return let_through(interceptor, original, connection, *args, **kw)


async def _let_through_async(_interceptor: Interceptor, original: Callable[..., Any], /, *args: Any) -> Any:
    with unintercepted():
        return await original(*args)


HOOKS: list[Hook] = [
    Patch("sqlite3", "Connection", "execute executemany executescript", _sqlite.guard()),
    Patch("sqlite3", "Cursor", "execute executemany executescript", _sqlite.guard()),
    Patch("sqlite3", "Connection", "blobopen", _sqlite.guard("BLOB")),
    Patch("sqlite3", "Connection", "backup", _sqlite_backup),
    Patch("psycopg2", "extensions.cursor", "execute executemany copy_expert", _postgresql.guard()),
    Patch("psycopg2", "extensions.cursor", "callproc", _postgresql.guard("CALL")),
    Patch("psycopg2", "extensions.cursor", "copy_from copy_to", _postgresql.guard("COPY")),
    Patch("psycopg2", "extensions.connection", "lobject", _postgresql.guard("LOBJECT")),
    Patch("psycopg", "Cursor", "execute executemany stream copy", _postgresql.guard()),
    Patch("psycopg", "AsyncCursor", "execute executemany stream copy", _postgresql.guard()),
    Patch("psycopg", "ServerCursor", "execute", _postgresql.guard()),
    Patch("psycopg", "AsyncServerCursor", "execute", _postgresql.guard()),
    Patch("psycopg", "connection", "conninfo_attempts", let_through),
    Patch("psycopg", "connection_async", "conninfo_attempts_async", _let_through_async),
    Patch("pymysql.connections", "Connection", "_execute_command", _mysql_command),
    Patch("pymysql.connections", "Connection", "connect", _mysql_connect),
    Patch("pymysql.connections", "Connection", "_write_bytes", let_through),
]
