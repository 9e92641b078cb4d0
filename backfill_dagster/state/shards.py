"""A run's key ranges: their cursors, their counters, and whether a live worker holds each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database import keys
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.settings import MOST_CALLS
from backfill_dagster.state import heartbeat
from backfill_dagster.state.connection import Condition, StateConnection, in_scope
from backfill_dagster.state.counters import Counters
from backfill_dagster.state.tables import heartbeats, runs, shards
from backfill_dagster.status import Scope

UNHELD = dict.fromkeys(
    [
        "worker",
        "worker_name",
        "in_flight",
        "rows_per_second",
        "lag_seconds",
        "throttle",
        "pass_total",
        "pass_handled",
    ]
)


@dataclass(frozen=True)
class Shard:
    """A row of `backfill_shards`, with its worker's heartbeat."""

    run_id: str
    shard: int
    cursor_key: str | None
    last_key: str | None
    finished: bool
    epoch: int
    sequence: int
    worker: str | None
    worker_name: str | None
    attempts: int
    in_flight: int | None
    counters: Counters
    rows_per_second: float | None
    lag_seconds: float | None
    throttle: str | None
    batch_open: bool | None
    pass_total: int | None
    pass_handled: int | None
    expires: float | None
    alive: bool  # when it was read


class Shards:
    def __init__(self, state: StateConnection) -> None:
        self._state = state

    def where(self, *conditions: Condition) -> list[Shard]:
        """The conditions may name columns of the run."""
        seconds_left = (heartbeats.c.expires - self._state.database.dialect.clock).label("seconds_left")
        joined = shards.join(runs, runs.c.id == shards.c.run_id).outerjoin(
            heartbeats, heartbeats.c.worker == shards.c.worker
        )
        select = self._state.select(shards, *conditions).add_columns(heartbeats.c.expires, seconds_left)
        found = self._state.rows(select.select_from(joined).order_by(shards.c.run_id, shards.c.shard))
        return list(map(self._shard, found))

    def of_run(self, run_id: str) -> list[Shard]:
        return self.where(shards.c.run_id == run_id)

    def held(self, scope: Scope) -> list[Shard]:
        return self.where(in_scope(runs, scope), shards.c.worker.is_not(None))

    def live(self, scope: Scope) -> list[Shard]:
        return [shard for shard in self.held(scope) if shard.alive]

    def total(self, run_id: str) -> Counters:
        return sum((shard.counters for shard in self.of_run(run_id)), Counters())

    def create(self, run_id: str, ends: Sequence[KeyValue | None]) -> None:
        """One shard for each of `ends`. An empty table has the single end None."""
        bounds = [None, *(end and keys.encode(end) for end in ends)]
        blank = {"run_id": run_id, "epoch": 0, "sequence": 0, "attempts": 0, **vars(Counters())}
        rows = [
            {**blank, "shard": i, "cursor_key": bounds[i], "last_key": bounds[i + 1], "finished": end is None}
            for i, end in enumerate(ends)
        ]
        self._state.write(shards.insert(), rows)

    def adjust(self, run_id: str, difference: Counters) -> None:
        """Move the counters outside a batch. Only their sum has a meaning, so any shard will do."""
        moved = {name: shards.c[name] + value for name, value in vars(difference).items()}
        self._state.write(shards.update().where(shards.c.run_id == run_id, shards.c.shard == 0).values(moved))

    def reset_attempts(self, run_id: str, at_least: int) -> None:
        spent = sa.and_(shards.c.run_id == run_id, shards.c.attempts >= at_least)
        self._state.write(shards.update().where(spent).values(attempts=0))

    def revoke(self, shard: Shard) -> None:
        """End a silent worker's open transaction, and fence it out so that it changes nothing if it wakes."""
        if shard.worker:
            self._state.database.dialect.evict(self._state.connection, shard.worker)
            slots = range(MOST_CALLS if shard.in_flight else 0)
            for name in {slot_name(self._state.connection, shard.worker, n) for n in slots} - {shard.worker}:
                self._state.database.dialect.evict(self._state.connection, name)
            heartbeat.unregister(self._state.connection, shard.worker)
        row = sa.and_(shards.c.run_id == shard.run_id, shards.c.shard == shard.shard)
        self._state.write(shards.update().where(row).values(epoch=shards.c.epoch + 1, **UNHELD))

    def _shard(self, row: sa.Row[Any]) -> Shard:
        columns = row._asdict()
        del columns["performing"]
        counters = Counters(**{name: columns.pop(name) for name in vars(Counters())})
        alive = heartbeat.is_alive(self._state.database, row.worker, columns.pop("seconds_left"))
        return Shard(**columns, counters=counters, alive=alive)


def slot_name(connection: sa.Connection, worker: str, slot: int) -> str:
    """What marks the connection of a call in flight. MySQL lets only one connection bear a name."""
    return f"{worker}/{slot}" if connection.dialect.name in {"mysql", "mariadb"} else worker


def unwalked_ranges(connection: sa.Connection, run_id: str) -> list[tuple[KeyValue | None, KeyValue]]:
    """The cursor and the last key of each unfinished shard."""
    select = sa.select(shards.c.cursor_key, shards.c.last_key).order_by(shards.c.shard)
    found = connection.execute(select.where(shards.c.run_id == run_id, sa.not_(shards.c.finished)))
    return [(cursor and keys.decode(cursor), keys.decode(last)) for cursor, last in found]
