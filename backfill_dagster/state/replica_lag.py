"""Measures replica lag by reading our own checkpoints back, which needs no monitoring grant."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import sqlalchemy as sa

from backfill_dagster.database import faults
from backfill_dagster.database.connect import Database
from backfill_dagster.database.dialects.base import Limits
from backfill_dagster.errors import BackfillError, Unreachable
from backfill_dagster.state.tables import shards

READ_LIMITS = Limits(lock=2, statement=2)
RECONNECT_AFTER = 30  # seconds for which an ignored replica is left alone, since each failed try takes time

current_gauge: ContextVar[LagGauge | None] = ContextVar("current_gauge", default=None)


class ReplicaUnreadable(BackfillError):
    """A replica that the user named gave no reading."""


class LagGauge:
    """The age of the oldest commit of one shard that some replica does not show yet."""

    def __init__(
        self,
        primary: Database,
        replicas: Sequence[Database],
        shard: tuple[str, int],
        *,
        ignore_unreadable: bool,
        say_once: Callable[[str], None],
    ) -> None:
        self._primary, self._replicas = primary, replicas
        self._ignore_unreadable, self._say_once = ignore_unreadable, say_once
        self._shard = shard
        self._unseen: deque[tuple[int, float]] = deque()
        self._first: int | None = None
        self._ignored_until: dict[Database, float] = {}
        self.awaiting_first = False

    def committed(self, sequence: int) -> None:
        self._first = self._first or sequence
        now = time.monotonic()
        if self._replicas and not (self._unseen and now - self._unseen[-1][1] < 0.02):
            self._unseen.append((sequence, now))

    def read(self) -> float | None:
        """Seconds of lag, or None where there is no signal to be had."""
        self.awaiting_first = False
        if not self._replicas:
            return self._primary_view()
        shown = [sequence for replica in self._replicas if (sequence := self._shown_on(replica)) is not None]
        while self._unseen and (not shown or self._unseen[0][0] <= min(shown)):
            self._unseen.popleft()
        if not shown:
            return None
        self.awaiting_first = bool(self._unseen) and self._unseen[0][0] == self._first
        return time.monotonic() - self._unseen[0][1] if self._unseen else 0.0

    def _primary_view(self) -> float | None:
        with self._primary.reading() as connection:
            lag = self._primary.dialect.replica_lag(connection)
        if isinstance(lag, str):
            self._say_once(f"There is no replica lag to watch ({lag}), so the run goes at full speed.")
            return None
        return lag

    def _shown_on(self, replica: Database) -> int | None:
        if time.monotonic() < self._ignored_until.get(replica, 0):
            return None
        try:
            with replica.reading(READ_LIMITS) as connection:
                if replica.dialect.promoted(connection):
                    self._say_once(f"{replica} is not following a primary, so it is not waited for.")
                    return None
                return committed_sequence(replica, connection, *self._shard)
        except (Unreachable, sa.exc.DBAPIError) as error:
            problem = f"Replica {replica} cannot be read ({faults.describe(replica.dialect, error, [])})"
        if not self._ignore_unreadable:
            raise ReplicaUnreadable(problem)
        self._say_once(f'Replica {replica} cannot be read, and is ignored (`on_unreadable="proceed"`).')
        self._ignored_until[replica] = time.monotonic() + RECONNECT_AFTER
        return None


def committed_sequence(database: Database, connection: sa.Connection, run_id: str, shard: int) -> int:
    """The shard's count of commits as this server shows it, which is 0 until the shard has arrived."""
    if not sa.inspect(connection).has_table(shards.name, database.state_schema):
        return 0
    select = sa.select(shards.c.sequence).where(shards.c.run_id == run_id, shards.c.shard == shard)
    return connection.scalar(select) or 0


def measured_lag() -> float | None:
    """The lag of the run that is asking."""
    gauge = current_gauge.get()
    return gauge.read() if gauge else None
