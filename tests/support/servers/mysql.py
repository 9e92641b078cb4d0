"""MySQL, or MariaDB in its place."""

from contextlib import suppress
from functools import cached_property
from signal import SIGKILL, SIGTERM

import sqlalchemy as sa

from tests.support.processes import HOST
from tests.support.servers.base import Server
from tests.support.waiting import wait_until

FAST = [
    "--innodb-flush-log-at-trx-commit=2",
    "--innodb-flush-method=nosync",
    "--innodb-doublewrite=0",
    "--innodb-buffer-pool-size=64M",
    "--sync-binlog=0",
]

ACCOUNT_SQL = """\
SET sql_log_bin = 0;
FLUSH PRIVILEGES;
CREATE USER IF NOT EXISTS '{user}'@'{host}' IDENTIFIED BY '{password}';
GRANT ALL ON *.* TO '{user}'@'{host}' WITH GRANT OPTION;
"""


class MySQL(Server):
    name = "mysql"
    admin_database = "mysql"

    @cached_property
    def is_mariadb(self):
        return self._mysqld.name == "mariadbd"

    def drop_database(self, database):
        name = self._name_of(database)
        for (thread,) in self.execute(f"SELECT id FROM information_schema.processlist WHERE db = '{name}'"):
            with suppress(sa.exc.OperationalError):  # It may have ended since.
                self.execute(f"KILL {thread}")
        self.execute(f"DROP DATABASE IF EXISTS {name}")

    def pause_replay(self):
        self.execute("STOP REPLICA SQL_THREAD")

    def resume_replay(self):
        self.execute("START REPLICA SQL_THREAD")

    def set_delay(self, seconds):
        self.execute("STOP REPLICA", self._change_source(DELAY=seconds))
        self._start_streaming()

    def disconnect(self):
        self.execute("STOP REPLICA IO_THREAD")

    def reconnect(self):
        self._start_streaming("IO_THREAD")

    def promote(self):
        self.execute("STOP REPLICA", "RESET REPLICA ALL", "SET GLOBAL read_only = OFF")
        self.primary = None

    @property
    def _mysqld(self):
        return self._program("mariadbd", "mysqld")

    @property
    def _options(self):
        return [
            "--no-defaults",
            f"--basedir={self._mysqld.parent.parent}",
            f"--datadir={self._data}",
            f"--tmpdir={self._workspace.path}",  # a starting MariaDB deletes the temporary tables there
            "--character-set-server=utf8mb4",
            *([] if self.durable else FAST),
        ]

    def _initialize(self):
        if self.is_mariadb:
            self._workspace.run(self._program("mariadb-install-db"), *self._options, "--skip-test-db")
        else:
            self._workspace.run(self._mysqld, *self._options, "--initialize-insecure")

    def _launch(self):
        account = ACCOUNT_SQL.format(user=self.user, host=HOST, password=self.password)
        command = [
            self._mysqld,
            *self._options,
            f"--port={self.port}",
            f"--bind-address={HOST}",
            "--socket=mysql.sock",
            "--skip-name-resolve",
            "--loose-mysqlx=OFF",
            f"--server-id={self.port}",
            "--log-bin=binlog",
            "--relay-log=relay",
            f"--init-file={self._workspace.write('account.sql', account)}",
        ]
        self._spawn(command, self.port, stop_signal=SIGTERM, kill_signal=SIGKILL)
        if self.primary:
            self._refuse_writes()

    def _refuse_writes(self):
        # MariaDB has no setting that binds a superuser.
        self.execute(f"SET GLOBAL {'read_only' if self.is_mariadb else 'super_read_only'} = ON")

    def _follow_primary(self):
        source = {"HOST": HOST, "PORT": self.primary.port, "USER": self.user, "PASSWORD": self.password}
        self.execute("SET GLOBAL read_only = OFF", self._change_source(**source, CONNECT_RETRY=1))
        if not self.is_mariadb:
            self.execute("CHANGE REPLICATION SOURCE TO GET_SOURCE_PUBLIC_KEY = 1")
        # The dump carries the log position at which it was taken, so the primary keeps running.
        dump = self._workspace.run(
            self._program("mariadb-dump", "mysqldump"),
            *self._client_options(self.primary),
            "--all-databases",
            "--single-transaction",
            "--master-data" if self.is_mariadb else "--source-data",
        )
        self._workspace.run(self._program("mariadb", "mysql"), *self._client_options(self), stdin=dump)
        self._refuse_writes()
        self._start_streaming()

    def _start_streaming(self, thread=""):
        def streaming():
            status = self.execute("SHOW REPLICA STATUS")[0]
            return (status.Slave_IO_Running if self.is_mariadb else status.Replica_IO_Running) == "Yes"

        self.execute(f"START REPLICA {thread}")
        wait_until(streaming)

    def _change_source(self, **options):
        target, prefix = ("MASTER", "MASTER") if self.is_mariadb else ("REPLICATION SOURCE", "SOURCE")
        assignments = ", ".join(f"{prefix}_{name} = {value!r}" for name, value in options.items())
        return f"CHANGE {target} TO {assignments}"

    @staticmethod
    def _client_options(server):
        return [
            "--no-defaults",
            f"--host={HOST}",
            f"--port={server.port}",
            f"--user={server.user}",
            f"--password={server.password}",
            "--default-character-set=utf8mb4",
        ]
