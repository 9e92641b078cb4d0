"""How each new connection is made: with the application's arguments, or as its own engine makes them."""

import re
import sqlite3
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database import json_numbers
from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.dialects import url_options
from backfill_dagster.errors import InvalidInput, Unreachable
from backfill_dagster.privacy import scrub

_ADDRESS = {"host", "hostaddr", "port", "unix_socket", "dbname", "database", "db"}
_FOUND_ROWS = 2  # With this flag, MySQL counts the rows that an UPDATE matches, changed or not.
_UNKNOWN_OPTION = re.compile(r"""(?:invalid connection option|unexpected keyword argument) ['"]([^'"]+)""")


@dataclass(frozen=True, eq=False)
class Access:
    connect_args: Callable[[], Mapping[str, Any]] = dict
    engine: sa.Engine | None = None  # It serves every database of its own server and user.

    @classmethod
    def to(cls, bind: str | sa.URL | sa.Engine) -> tuple[str | sa.URL, Access]:
        """The URL of what a caller gave, and the way to connect there."""
        if isinstance(bind, str | sa.URL):
            return bind, BY_URL
        if not isinstance(bind, sa.Engine) or bind.dialect.is_async:
            raise InvalidInput("Give the database as a URL, or as a SQLAlchemy `Engine` that is not async.")
        if bind.get_execution_options().get("schema_translate_map"):
            raise InvalidInput(
                "The engine has a `schema_translate_map`, which a backfill does not follow. Give one "
                "without, and name the schema in `tenant_schema`."
            )
        return bind.url.set(drivername=f"{bind.name}+{bind.driver}", query={}), cls(engine=bind)

    def json_options(self, url: sa.URL) -> dict[str, Any]:
        own = compat.json_functions(self.engine) if self.engine and self._serves(url) else (None, None)
        return {
            "json_serializer": own[0] or json_numbers.dumps,
            "json_deserializer": own[1] or json_numbers.loads,
        }

    def connect(self, url: sa.URL, dialect: sa.Dialect, positional: Any, named: dict[str, Any]) -> Any:
        if self.engine and self._serves(url):
            connection = self._connect_as(self.engine, url)
        else:
            connection = self._connect_with_arguments(dialect, positional, named)
        # The application may have each statement commit at once, but a batch is one transaction.
        if dialect.name == "sqlite":
            connection.autocommit, connection.isolation_level = sqlite3.LEGACY_TRANSACTION_CONTROL, None
        elif dialect.driver in {"pymysql", "mysqldb"}:
            connection.autocommit(False)
        return connection

    def _connect_with_arguments(self, dialect: sa.Dialect, positional: Any, named: dict[str, Any]) -> Any:
        arguments = named | self._ask()
        if "client_flag" in arguments:
            arguments["client_flag"] |= _FOUND_ROWS
        try:
            if dialect.driver == "pymysql":
                return _connect_pymysql(dialect, url_options.with_tls_mode(arguments))
            return dialect.connect(*positional, **arguments)
        except Exception as error:
            if found := _UNKNOWN_OPTION.search(str(error)):
                raise url_options.unknown_option(found[1]) from None
            if isinstance(error, OSError):
                raise InvalidInput(f"A TLS file of the connection cannot be read: {error}.") from None
            raise

    def _serves(self, url: sa.URL) -> bool:
        assert self.engine
        own = self.engine.url
        # On MySQL a tenant's schema is another database, which the same connection can turn to.
        same_database = url.database == own.database or self.engine.name in {"mysql", "mariadb"}
        same_server = (url.host, url.port, url.username) == (own.host, own.port, own.username)
        return same_database and same_server and not url.query  # Options make it a URL of a tenant's own.

    def _ask(self) -> dict[str, Any]:
        try:
            arguments = self.connect_args()
        except Exception as error:  # A service that hands out tokens may be back in a moment.
            cause = scrub(f"{type(error).__name__}: {error}").rstrip(".")
            raise Unreachable(f"`connect_args` failed with {cause}.") from None
        if not isinstance(arguments, Mapping):
            raise InvalidInput("`connect_args` must return a dict of the driver's arguments.")
        if address := _ADDRESS.intersection(arguments):
            raise InvalidInput(
                f"`connect_args` gives `{min(address)}`, which would hold for replicas and tenants too. "
                "Put it into the URL."
            )
        return dict(arguments)

    def _connect_as(self, engine: sa.Engine, url: sa.URL) -> Any:
        """A copy of the pool runs the engine's creator and listeners, and leaves its connections alone."""
        pool = engine.pool.recreate()
        pooled = pool.connect()
        pooled.detach()
        pool.dispose()
        connection: Any = pooled.dbapi_connection
        connection.commit()  # A rollback would undo a listener's `SET search_path` or `SET ROLE`.
        if engine.driver == "psycopg":
            from psycopg.types import json

            functions = self.json_options(url)
            json.set_json_dumps(functions["json_serializer"], connection)
            json.set_json_loads(functions["json_deserializer"], connection)
            connection.prepare_threshold = None
        elif engine.name in {"mysql", "mariadb"}:
            if not getattr(connection, "client_flag", _FOUND_ROWS) & _FOUND_ROWS:
                connection.close()
                raise InvalidInput(
                    "The engine's connections do not count the rows that an UPDATE matches. Add "
                    "`CLIENT.FOUND_ROWS` to the `client_flag` in its `creator` or `connect_args`."
                )
            if url.database != engine.url.database:
                connection.select_db(url.database)
        return connection


BY_URL = Access()


def _connect_pymysql(dialect: sa.Dialect, arguments: dict[str, Any]) -> Any:
    """Its `connect_timeout` ends with the TCP handshake, and it would wait for a silent server for ever."""
    connection: Any = dialect.connect(**arguments | {"read_timeout": arguments["connect_timeout"]})
    connection._read_timeout = arguments.get("read_timeout")  # PyMySQL has no public way to change it.
    if arguments.get("ssl"):
        _insist_on_tls(connection)
    return connection


def _insist_on_tls(connection: Any) -> None:
    """Older releases of PyMySQL go on in the clear if the server offers no TLS."""
    with connection.cursor() as cursor:
        cursor.execute("SHOW SESSION STATUS LIKE 'Ssl_cipher'")
        if cursor.fetchone()[1]:
            return
    connection.close()
    raise Unreachable("The connection asks for TLS, and the server offers none. Switch TLS on there.")
