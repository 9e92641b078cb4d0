"""Whether a worker is alive. A wrong answer cannot change a row twice, because every batch is fenced."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import filelock
import sqlalchemy as sa

from backfill_dagster.database.connect import Database
from backfill_dagster.state.connection import in_state_schema
from backfill_dagster.state.tables import heartbeats


def is_alive(database: Database, worker: str | None, seconds_left: float | None) -> bool:
    """A server keeps the time left of a lease. On SQLite a live worker holds a lock file instead."""
    if worker is None:
        return False
    path = database.dialect.lock_file(worker)
    if path is None:
        return bool(seconds_left and seconds_left > 0)
    if not path.exists():
        return False
    try:
        # The short wait outlasts another process that is asking the same question.
        with filelock.FileLock(path, timeout=0.02):
            return False
    except filelock.Timeout:
        return True


def register(database: Database, connection: sa.Connection, worker: str, seconds: float) -> None:
    if database.dialect.lock_file(worker) is None:
        connection.execute(
            heartbeats.insert().values(worker=worker, expires=database.dialect.clock + seconds)
        )


def unregister(connection: sa.Connection, worker: str) -> None:
    connection.execute(heartbeats.delete().where(heartbeats.c.worker == worker))


@contextmanager
def staying_alive(database: Database, worker: str, seconds: float) -> Iterator[None]:
    if path := database.dialect.lock_file(worker):
        with filelock.FileLock(path):
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
        return
    finished = threading.Event()
    # It connects before the work starts, since calls in flight may take all that the server has left.
    arguments = (database, database.connect(), worker, seconds, finished)
    threading.Thread(target=_beat, args=arguments, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _beat(
    database: Database, connection: sa.Connection, worker: str, seconds: float, finished: threading.Event
) -> None:
    renew = (
        heartbeats.update()
        .where(heartbeats.c.worker == worker)
        .values(expires=database.dialect.clock + seconds)
    )
    pause = interval = min(seconds / 6, 1)
    while True:
        # Each beat commits by itself, so a worker that freezes never keeps this row locked.
        with suppress(Exception), database.connect() if connection.closed else connection as connection:
            try:
                connection.execution_options(isolation_level="AUTOCOMMIT")
                while not finished.wait(pause):
                    connection.execute(renew, execution_options=in_state_schema(database))
                    pause = interval
            finally:
                connection.invalidate()  # the pool would hand it on with another isolation level
        if finished.wait(interval):
            return
        pause = 0  # Whatever broke, connect again and beat at once.
