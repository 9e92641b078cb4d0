"""PostgreSQL, alone or behind PgBouncer."""

import os
import shutil
from signal import SIGINT, SIGKILL, SIGQUIT

from tests.support.processes import HOST, free_port
from tests.support.servers.base import Server, ServerMissing
from tests.support.waiting import wait_until

FAST = ["--fsync=off", "--full_page_writes=off", "--shared_buffers=32MB"]

PGBOUNCER_INI = """\
[databases]
* = host={host} port={server.port} auth_user={server.user}

[pgbouncer]
listen_addr = {host}
listen_port = {server.pooler_port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {users}
pool_mode = transaction
server_login_retry = 1
"""


class PostgreSQL(Server):
    name = "postgresql"
    admin_database = "postgres"

    def __init__(self, *, durable=False, pgbouncer=None):
        super().__init__(durable=durable)
        if pgbouncer is None:
            pgbouncer = os.environ.get("BACKFILL_TEST_PGBOUNCER") == "1"
        self.pooler_port = free_port() if pgbouncer else None

    def url(self, database):
        return self._url_on(self.pooler_port or self.port, database)

    def drop_database(self, database):
        self.execute(f"DROP DATABASE IF EXISTS {self._name_of(database)} WITH (FORCE)")

    def pause_replay(self):
        self.execute("SELECT pg_wal_replay_pause()")
        wait_until(lambda: self.execute("SELECT pg_get_wal_replay_pause_state()") == [("paused",)])

    def resume_replay(self):
        self.execute("SELECT pg_wal_replay_resume()")

    def set_delay(self, seconds):
        self._configure("recovery_min_apply_delay", seconds * 1000)

    def disconnect(self):
        self._configure("primary_conninfo", "")
        wait_until(lambda: not self.execute("SELECT 1 FROM pg_stat_wal_receiver"))

    def reconnect(self):
        self._configure("primary_conninfo", self.primary.direct_url(self.admin_database))
        self._follow_primary()

    def promote(self):
        self.execute("SELECT pg_promote()")
        self.primary = None

    def _configure(self, setting, value):
        self.execute(f"ALTER SYSTEM SET {setting} = '{value}'", "SELECT pg_reload_conf()")
        wait_until(
            lambda: self.execute(
                f"SELECT 1 FROM pg_settings WHERE (name, setting) = ('{setting}', '{value}')"
            )
        )

    def _initialize(self):
        if self.primary:
            program = "pg_basebackup"
            source = self.primary.direct_url(self.admin_database)
            options = [f"--dbname={source}", "--write-recovery-conf", "--checkpoint=fast"]
        else:
            program = "initdb"
            options = [
                f"--username={self.user}",
                f"--pwfile={self._workspace.write('password', self.password)}",
                "--auth=scram-sha-256",
                "--encoding=UTF8",
                "--locale=C",
                # A linguistic order, as in production, so that no test passes by comparing keys in Python.
                "--locale-provider=icu",
                "--icu-locale=en-US",
            ]
        self._workspace.run(self._program(program), f"--pgdata={self._data}", "--no-sync", *options)

    def _launch(self):
        command = [
            self._program("postgres"),
            *("-D", self._data),
            f"--port={self.port}",
            f"--listen_addresses={HOST}",
            "--unix_socket_directories=",
            # A replica that was held back must still find its WAL, and look for it promptly.
            "--wal_keep_size=1GB",
            "--wal_retrieve_retry_interval=100ms",
            *([] if self.durable else FAST),
        ]
        self._spawn(command, self.port, stop_signal=SIGINT, kill_signal=SIGQUIT)
        if self.pooler_port:
            self._launch_pgbouncer()

    def _launch_pgbouncer(self):
        program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
        if program is None:
            raise ServerMissing("pgbouncer is not on PATH. Install it, or unset BACKFILL_TEST_PGBOUNCER.")
        users = self._workspace.write("users.txt", f'"{self.user}" "{self.password}"\n')
        ini = self._workspace.write(
            "pgbouncer.ini", PGBOUNCER_INI.format(host=HOST, server=self, users=users)
        )
        self._spawn([program, ini], self.pooler_port, stop_signal=SIGKILL, kill_signal=SIGKILL)

    def _follow_primary(self):
        wait_until(lambda: self.execute("SELECT status FROM pg_stat_wal_receiver") == [("streaming",)])
