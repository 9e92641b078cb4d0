"""A worker's hold on one shard, and the fence around each of its transactions."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database import keys
from backfill_dagster.database.faults import TransactionLost
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.errors import Refused
from backfill_dagster.state import heartbeat
from backfill_dagster.state.counters import Counters
from backfill_dagster.state.shards import UNHELD, Shard
from backfill_dagster.state.tables import runs, shards


class LeaseLost(Refused):
    """Another worker has taken the shard."""

    def __init__(self) -> None:
        super().__init__(
            "This worker was taken for dead and has lost the run, so it stops. Nothing was repeated."
        )


@dataclass(frozen=True)
class Checkpoint:
    """What the shard's row says at the start of a transaction."""

    cursor: KeyValue | None
    finished: bool
    sequence: int
    in_flight: int
    stop_requested: bool
    batch_open: bool
    pass_handled: int | None
    calls_held_until: float | None
    assumed: bool = False  # The row has not been read. `close` is then the fence, and checks the assumption.


class Lease:
    def __init__(self, shard: Shard, worker: str) -> None:
        self.run_id, self.shard, self.worker = shard.run_id, shard.shard, worker
        self.last_key = keys.decode(shard.last_key) if shard.last_key else None
        self.sequence: int = shard.sequence + 1  # This numbers the worker's latest commit.
        self._row = sa.and_(shards.c.run_id == self.run_id, shards.c.shard == self.shard)
        self._ours = sa.and_(self._row, shards.c.epoch == shard.epoch + 1)
        of_run = [
            sa.select(column).where(runs.c.id == self.run_id).scalar_subquery()
            for column in runs.c["request_code", "calls_held_until"]
        ]
        self._state = shards.c[
            "cursor_key", "finished", "sequence", "in_flight", "batch_open", "pass_handled"
        ]
        self._open = shards.update().where(self._ours).values(sequence=shards.c.sequence + 1)
        self._read = sa.select(*self._state, *of_run).where(self._ours)
        self._open_and_read = self._open.returning(*self._state, *of_run)
        moved = {name: shards.c[name] + sa.bindparam(f"add_{name}") for name in vars(Counters())}
        opened, (request, held) = sa.bindparam("opened", type_=sa.BigInteger), of_run
        self._close = shards.update().where(self._ours, shards.c.sequence == opened).values(moved)
        undisturbed = sa.and_(
            request.is_(None), sa.func.coalesce(held, 0) == sa.bindparam("held", type_=sa.Double)
        )
        self._open_and_close = self._open.where(shards.c.sequence + 1 == opened, undisturbed).values(moved)

    @classmethod
    def claim(cls, connection: sa.Connection, shard: Shard, worker: str, worker_name: str) -> Lease:
        """Take a shard that no worker holds, and count the attempt. The caller holds the scope's lock."""
        lease = cls(shard, worker)
        taken = {"epoch": shard.epoch + 1, "sequence": shards.c.sequence + 1, "attempts": shard.attempts + 1}
        holder = {"worker": worker, "worker_name": worker_name, "in_flight": None}
        connection.execute(shards.update().where(lease._row).values(**taken, **holder))
        return lease

    def open(self, connection: sa.Connection) -> Checkpoint:
        """Lock the shard's row if it is still ours, and read the cursor from it."""
        if connection.dialect.update_returning:
            row = connection.execute(self._open_and_read).first()
        else:
            connection.execute(self._open)
            row = connection.execute(self._read).first()
        if row is None:
            raise LeaseLost
        cursor, finished, sequence, in_flight, batch_open, handled, request, held = row
        cursor = cursor and keys.decode(cursor)
        return Checkpoint(
            cursor, finished, sequence, in_flight or 0, bool(request), bool(batch_open), handled, held
        )

    def close(
        self, connection: sa.Connection, opened: Checkpoint, counters: Counters, **columns: Any
    ) -> None:
        """Move the counters and set columns, if this is still the transaction that `open` began."""
        values = {
            "opened": opened.sequence,
            **{f"add_{name}": n for name, n in vars(counters).items()},
            **columns,
        }
        if opened.assumed:
            values["held"] = opened.calls_held_until or 0
        if connection.execute(self._open_and_close if opened.assumed else self._close, values).rowcount != 1:
            raise TransactionLost("the batch's transaction was rolled back before it ended")

    def note(self, connection: sa.Connection, **columns: Any) -> bool:
        """Set columns of the shard's row, and say whether it is still ours."""
        return connection.execute(shards.update().where(self._ours).values(**columns)).rowcount == 1

    def attempts(self, connection: sa.Connection) -> int:
        return connection.execute(sa.select(shards.c.attempts).where(self._row)).scalar_one()  # type: ignore[no-any-return]

    def release(self, connection: sa.Connection, **columns: Any) -> bool:
        heartbeat.unregister(connection, self.worker)
        return self.note(connection, **UNHELD, **columns)
