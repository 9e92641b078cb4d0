"""The life cycle that every test server shares."""

import os
import secrets
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path

import sqlalchemy as sa

from tests.support.engines import engine_for
from tests.support.processes import HOST, Daemon, Workspace, free_port
from tests.support.waiting import wait_until


class ServerMissing(Exception):
    """A server's programs are not installed."""


class Server(ABC):
    """A server with one superuser. `durable` keeps the stock settings; otherwise nothing is synced.

    Wherever a method takes a `database`, it accepts the database's name or its URL.
    """

    name: str
    admin_database: str
    user = "backfill"

    def __init__(self, *, durable=False):
        self.durable = durable
        self.password = secrets.token_hex(8)
        self.port = free_port()
        self.primary = None
        self._replicas = []
        self._workspace = None
        self._daemons = []

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.close()

    def start(self):
        """Start the server unless it is running, and return it once it answers."""
        if not self._daemons:
            try:
                if self._workspace is None:
                    self._workspace = Workspace(self.name)
                    self._initialize()
                self._launch()
            except BaseException:
                self.close()
                raise
        return self

    def stop(self, *, crash=False):
        """Stop the server, keeping its data and port. After a `crash` it has to recover."""
        while self._daemons:
            self._daemons.pop().stop(crash=crash)

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def close(self):
        """Stop the server and its replicas, and delete their data."""
        self.close_replicas()
        self.stop(crash=True)
        if self._workspace is not None:
            self._workspace.remove()
            self._workspace = None

    def url(self, database):
        return self.direct_url(database)

    def direct_url(self, database):
        """Return a URL that passes by any connection pooler."""
        return self._url_on(self.port, database)

    def execute(self, *statements):
        """Run statements as the superuser, outside a transaction, and return the last one's rows."""
        return self._execute_on(self.direct_url(self.admin_database), statements)

    def create_database(self):
        """Create an empty database and return its URL."""
        name = f"test_{secrets.token_hex(6)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def replica(self):
        """Start a read-only streaming replica of every database. It ends with this server at the latest."""
        replica = type(self)(durable=self.durable)
        replica.primary = self
        replica.password = self.password
        self._replicas.append(replica)
        replica.start()._follow_primary()
        return replica

    def close_replicas(self):
        while self._replicas:
            self._replicas.pop().close()

    @abstractmethod
    def drop_database(self, database):
        """Drop a database, ending the connections that still use it."""

    @abstractmethod
    def pause_replay(self):
        """Keep receiving the primary's changes, but apply none."""

    @abstractmethod
    def resume_replay(self):
        """Undo `pause_replay`."""

    @abstractmethod
    def set_delay(self, seconds):
        """Apply each change this many whole seconds after its commit."""

    @abstractmethod
    def disconnect(self):
        """Stop receiving the primary's changes, and keep answering queries."""

    @abstractmethod
    def reconnect(self):
        """Undo `disconnect`."""

    @abstractmethod
    def promote(self):
        """Leave the primary for good and accept writes."""

    @abstractmethod
    def _initialize(self):
        """Create the data directory."""

    @abstractmethod
    def _launch(self):
        """Start the server's processes with `_spawn`."""

    @abstractmethod
    def _follow_primary(self):
        """Return once this new replica is streaming."""

    @property
    def _data(self):
        return self._workspace.path / "data"

    def _program(self, *names):
        """Return the path of the first of these programs that the installation has."""
        variable = f"BACKFILL_TEST_{self.name.upper()}_BIN"
        servers = os.environ.get("BACKFILL_TEST_SERVERS") or Path(tempfile.gettempdir(), "backfill-servers")
        folder = Path(os.environ.get(variable) or Path(servers, self.name, "bin")).absolute()
        for name in names:
            # Distributions spread one installation over bin and sbin.
            for path in (folder / name, folder.parent / "bin" / name, folder.parent / "sbin" / name):
                # Anyone can write to the temporary folder; run nothing that another user put there.
                if path.exists() and path.lstat().st_uid in {0, os.geteuid()}:
                    return path
        raise ServerMissing(
            f"{self.name} is not installed in {folder}. "
            f"Run `make servers` with micromamba, mamba or conda on PATH, or set {variable}."
        )

    def _spawn(self, command, port, **signals):
        daemon = Daemon(self._workspace, command, **signals)
        self._daemons.append(daemon)

        def answers():
            daemon.require_running()
            try:
                return self._execute_on(self._url_on(port, self.admin_database), ["SELECT 1"])
            except sa.exc.OperationalError:
                return False

        wait_until(answers, timeout=120)

    def _url_on(self, port, database):
        return f"{self.name}://{self.user}:{self.password}@{HOST}:{port}/{self._name_of(database)}"

    @staticmethod
    def _name_of(database):
        return sa.make_url(database).database if "://" in database else database

    @staticmethod
    def _execute_on(url, statements):
        engine = engine_for(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
        with engine.connect().execution_options(no_parameters=True) as connection:
            for statement in statements:
                result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else []
