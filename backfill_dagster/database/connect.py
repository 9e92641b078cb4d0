"""A database by URL, and transactions on it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any, Self

import sqlalchemy as sa

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.access import BY_URL, Access
from backfill_dagster.database.dialects.base import Dialect, Limits
from backfill_dagster.database.dialects.mysql import MySQL
from backfill_dagster.database.dialects.postgresql import PostgreSQL
from backfill_dagster.database.dialects.sqlite import SQLite
from backfill_dagster.database.dialects.url_options import for_the_driver
from backfill_dagster.database.faults import Interruption, mark_as_ours
from backfill_dagster.errors import InvalidInput, Refused, Unreachable
from backfill_dagster.privacy import scrub

_DIALECTS: dict[str, type[Dialect]] = {
    "postgresql": PostgreSQL,
    "mysql": MySQL,
    "mariadb": MySQL,
    "sqlite": SQLite,
}
STATE_LIMITS = Limits()
STATE_TABLES = sa.MetaData()  # `state/tables.py` fills it.


def dialect_for(url: str | sa.URL, schema: str | None = None) -> Dialect:
    try:
        parsed = sa.make_url(url)
    except sa.exc.ArgumentError, ValueError:
        raise InvalidInput(
            "The database URL cannot be read. It looks like postgresql://user:password@host/name, "
            "mysql://user:password@host/name or sqlite:///file.db."
        ) from None
    if "@" in (parsed.host or ""):
        raise InvalidInput("The database URL has a bare @ in its password. Write it as %40.")
    server, _, driver = parsed.drivername.partition("+")
    server = "postgresql" if server == "postgres" else server
    if server not in _DIALECTS:
        raise InvalidInput(f"{server} is not supported. Use a PostgreSQL, MySQL or SQLite URL.")
    dialect = _DIALECTS[server]
    if driver.startswith(("async", "aio")) or driver.endswith("async"):
        driver = ""  # an application's own URL often names one
    return dialect(for_the_driver(parsed.set(drivername=f"{server}+{driver or dialect.driver}")), schema)


def check_state_schema(dialect: Dialect, state_schema: str | None) -> None:
    if state_schema and not dialect.has_search_path:
        raise InvalidInput(
            "`state_schema` is only for PostgreSQL. Remove it: here the state lives in the URL's database."
        )


class Database:
    """One database, or one schema of it. It holds both the data and our state."""

    def __init__(self, dialect: Dialect, engine: sa.Engine, state_schema: str | None = None) -> None:
        self.dialect, self.engine = dialect, engine
        self.schema = dialect.schema
        self.state_schema = self.schema or state_schema or None  # None leaves it to the search path.

    def __str__(self) -> str:
        url = self.dialect.url
        address = url.set(drivername=url.get_backend_name(), query={}).render_as_string()
        return f"{address} (schema {self.schema})" if self.schema else address

    def connect(self) -> sa.Connection:
        try:
            return self.engine.connect()
        except sa.exc.DBAPIError as error:
            cause = scrub(str(error.orig).splitlines()[0], [self.dialect.url.password or ""])
        raise Unreachable(f"Cannot connect to {self}: {cause}. Check the URL, and that the server is up.")

    @contextmanager
    def reading(self, limits: Limits = STATE_LIMITS) -> Iterator[sa.Connection]:
        with self.connect() as connection:
            self.dialect.begin(connection, limits, write=False)
            yield connection

    @contextmanager
    def writing(self, lock: str | None = None, limits: Limits = STATE_LIMITS) -> Iterator[sa.Connection]:
        """A transaction on a connection of its own, alone among those that name the same lock."""
        with self.connect() as connection, self.transaction(connection, limits, lock):
            yield connection

    @contextmanager
    def transaction(
        self, connection: sa.Connection, limits: Limits, lock: str | None = None
    ) -> Iterator[None]:
        try:
            self.dialect.begin(connection, limits, write=True)
        except BaseException:
            roll_back(connection)
            raise
        with self.dialect.exclusive(connection, lock) if lock else nullcontext():
            try:
                yield
                connection.commit()
            except BaseException:
                roll_back(connection)
                raise


def roll_back(connection: sa.Connection) -> None:
    try:
        # After a failed COMMIT, SQLAlchemy assumes a rollback that the server may not have made.
        if not connection.invalidated:
            connection.connection.rollback()
    except Exception:
        connection.invalidate()
    with suppress(sa.exc.DBAPIError):
        connection.rollback()


class Databases:
    """Opens databases on demand. Schemas of one database share its connections."""

    def __init__(self) -> None:
        self._engines: dict[tuple[sa.URL, str | None, Access], sa.Engine] = {}
        self._databases: dict[tuple[sa.Engine, str | None], Database] = {}
        self._lock = threading.Lock()
        self._dialect_for = cache(dialect_for)  # every tenant asks, and reading a URL takes time

    def get(
        self,
        url: str | sa.URL,
        schema: str | None = None,
        state_schema: str | None = None,
        access: Access = BY_URL,
    ) -> Database:
        """A tenant's own `schema` holds its state too, whatever `state_schema` says."""
        dialect = self._dialect_for(url, schema)
        check_state_schema(dialect, state_schema)
        key = dialect.url, None if schema else state_schema, access
        with self._lock:
            if key not in self._engines:
                self._engines[key] = _create_engine(dialect, key[1], access)
                self._close_idle_connections()
            new = Database(dialect, self._engines[key], state_schema)
            return self._databases.setdefault((new.engine, dialect.schema), new)

    def _close_idle_connections(self) -> None:
        """With a database for each tenant, a pooled connection to each would use up the server's."""
        if len(self._engines) > 8:
            list(self._engines.values())[-9].dispose()

    def close(self) -> None:
        with self._lock:  # a sensor's tick does not wait for its readers, which may still be opening more
            for engine in self._engines.values():
                engine.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_state_table(item: Any) -> bool:
    return getattr(item, "metadata", None) is STATE_TABLES


def _create_engine(dialect: Dialect, state_schema: str | None, access: Access) -> sa.Engine:
    try:
        engine = dialect.create_engine(
            pool_pre_ping=True,
            pool_size=3,
            max_overflow=-1,
            hide_parameters=True,
            **access.json_options(dialect.url),
        )
    except (ImportError, sa.exc.NoSuchModuleError) as error:
        raise Refused(
            f"The database driver is missing ({error}). Install the `{dialect.extra}` extra, "
            f"backfill-dagster[{dialect.extra}], and use a plain {dialect.extra}:// URL."
        ) from None

    def connect(driver: sa.Dialect, _record: object, positional: Any, named: dict[str, Any]) -> Any:
        return access.connect(dialect.url, driver, positional, named)

    sa.event.listen(engine, "do_connect", connect)
    sa.event.listen(engine, "handle_error", _tell_observer)
    if state_schema:
        compat.keep_in_schema(engine, _is_state_table, state_schema)
    return engine


def _tell_observer(context: sa.engine.ExceptionContext) -> None:
    """A handler may swallow a database error, so whoever watches the connection hears of it here."""
    error = context.sqlalchemy_exception or context.original_exception
    if isinstance(error, Interruption):
        context.is_disconnect = False  # It was raised before the statement was sent.
        return
    mark_as_ours(error)
    if context.connection is not None and (
        observer := context.connection.get_execution_options().get("on_error")
    ):
        observer(error)
