"""Health checks that hold a run as replica lag does. Each is opt-in."""

from collections.abc import Callable
from dataclasses import dataclass

import sqlalchemy as sa

# Given a connection to the target database, returns why the run must wait, or None.
HealthCheck = Callable[[sa.Connection], str | None]


@dataclass(frozen=True)
class MySQLThreadsRunning:
    """Holds the run while more than `limit` threads are running."""

    limit: int = 25

    def __call__(self, connection: sa.Connection) -> str | None:
        running = int(connection.exec_driver_sql("SHOW GLOBAL STATUS LIKE 'Threads_running'").one()[1])
        return (
            f"MySQL is running {running} threads, over the limit of {self.limit}"
            if running > self.limit
            else None
        )


@dataclass(frozen=True)
class PostgreSQLArchiveBacklog:
    """Holds the run while more than `limit` WAL files wait to be archived. Needs `pg_monitor`."""

    limit: int = 64

    def __call__(self, connection: sa.Connection) -> str | None:
        query = "SELECT count(*) FROM pg_ls_archive_statusdir() WHERE name ~ '[.]ready$'"
        waiting = connection.exec_driver_sql(query).scalar_one()
        if waiting <= self.limit:
            return None
        return f"{waiting} WAL files wait to be archived, over the limit of {self.limit}"
