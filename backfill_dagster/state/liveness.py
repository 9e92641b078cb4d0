"""Whether a shard's worker is alive. Safety never rests on the answer: the fence sees to that."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import filelock
import sqlalchemy as sa

from backfill_dagster.database.connect import Database
from backfill_dagster.state.tables import heartbeats, runs, shards
from backfill_dagster.status import Scope

Shard: TypeAlias = sa.Row[Any]  # a row of `backfill_shards`, with `expires` and `seconds_left`


def read_shards(
    database: Database, connection: sa.Connection, *conditions: sa.ColumnElement[bool]
) -> list[Shard]:
    seconds_left = (heartbeats.c.expires - database.dialect.clock).label("seconds_left")
    joined = shards.join(runs, runs.c.id == shards.c.run_id).outerjoin(
        heartbeats, heartbeats.c.worker == shards.c.worker
    )
    select = sa.select(shards, heartbeats.c.expires, seconds_left).select_from(joined).where(*conditions)
    return list(connection.execute(select.order_by(shards.c.run_id, shards.c.shard)))


def is_alive(database: Database, shard: Shard) -> bool:
    if shard.worker is None:
        return False
    path = database.dialect.lock_file(shard.worker)
    if path is None:
        return bool(shard.seconds_left and shard.seconds_left > 0)
    if not path.exists():
        return False
    try:
        # The short wait outlasts another process that is asking the same question.
        with filelock.FileLock(path, timeout=0.02):
            return False
    except filelock.Timeout:
        return True


def held_shards(database: Database, connection: sa.Connection, scope: Scope) -> list[Shard]:
    held = [runs.c.name == scope.name, runs.c.tenant == scope.tenant, shards.c.worker.is_not(None)]
    return read_shards(database, connection, *held)


def await_verdict(database: Database, scope: Scope, shard: int | None = None) -> None:
    """Wait until a worker that seems alive beats again or its lease runs out, as it may just have died."""
    seen: dict[str, float] = {}
    while True:
        with database.reading() as connection:
            held = [s for s in held_shards(database, connection, scope) if shard in {None, s.shard}]
        beating = [s for s in held if s.expires is not None and is_alive(database, s)]
        if not beating or any(seen.setdefault(s.worker, s.expires) != s.expires for s in beating):
            return
        time.sleep(0.05)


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
    threading.Thread(target=_beat, args=(database, worker, seconds, finished), daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _beat(database: Database, worker: str, seconds: float, finished: threading.Event) -> None:
    renew = (
        heartbeats.update()
        .where(heartbeats.c.worker == worker)
        .values(expires=database.dialect.clock + seconds)
    )
    interval = min(seconds / 6, 1)
    while not finished.wait(interval):
        # Autocommit, so that a frozen worker is never caught holding this row.
        with suppress(Exception), database.connect() as connection:  # whatever broke, connect again
            connection.execution_options(
                isolation_level="AUTOCOMMIT", schema_translate_map={None: database.schema}
            )
            try:
                connection.execute(renew)
                while not finished.wait(interval):
                    connection.execute(renew)
            finally:
                connection.invalidate()  # the pool would hand it on with another isolation level
