"""A worker holds one shard, and fences every transaction that it makes there."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import sqlalchemy as sa

from backfill_dagster.backfill import Backfill
from backfill_dagster.database import faults
from backfill_dagster.database.dialects.base import Limits
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.writing.commit_listeners import telling_listeners
from backfill_dagster.database.writing.on_begin import call_on_begin
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.engine.batches.passes import Pass
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.watchdog import Watchdog
from backfill_dagster.settings import LaunchSettings
from backfill_dagster.state.counters import Counters
from backfill_dagster.state.failures import Failure
from backfill_dagster.state.lease import Checkpoint, Lease
from backfill_dagster.state.runs import Run


@dataclass
class Slice:
    """What counts against `max_batches` and `max_seconds`."""

    started: float = field(default_factory=time.monotonic)
    batches: int = 0
    rows: int = 0


@dataclass(frozen=True)
class HeldShard:
    launch: Launch
    run: Run
    lease: Lease
    backfill: Backfill
    settings: LaunchSettings
    slice: Slice = field(default_factory=Slice)  # A retry shares one among its runs.


@dataclass
class BatchResult:
    """What a batch has committed. Effects also give one for each row as it is settled."""

    counters: Counters = field(default_factory=Counters)
    failed: list[Failure] = field(default_factory=list)
    rows: int = 0
    seconds: float = 0  # These count from the first lock, where the handler takes locks.
    commit_seconds: float | None = None
    load: float = 0  # The share that it used of a hard limit, such as memory.
    last: bool = False
    ended_early: bool = False
    stopped: bool = False  # The fence showed a stop request, so no work was done.
    other_writers_mark: object = None


class Worker:
    def __init__(
        self, held: HeldShard, connection: sa.Connection, collection: Collection, pass_: Pass
    ) -> None:
        self.launch, self.run, self.lease = held.launch, held.run, held.lease
        self.backfill, self.settings, self.slice = held.backfill, held.settings, held.slice
        self.target, self.database = held.launch.target, held.launch.target.database
        self.connection, self.collection, self.pass_ = connection, collection, pass_
        dialect, settings = self.database.dialect, held.settings
        self.guard = StatementGuard(connection, dialect, collection)
        self.watchdog = Watchdog(self.database, self.guard, settings.timeout, settings.statement_timeout)
        # The server ends the transaction of a process that is too frozen for its own watchdog to act.
        frozen_after = settings.timeout + 10
        self.limits = Limits(
            lock=dialect.short_lock_wait,
            statement=settings.statement_timeout,
            transaction=frozen_after,
            idle=frozen_after,
            worker=self.lease.worker,
        )
        # A transaction that has locked none of the application's rows may afford to wait for a lock.
        self.waiting_limits = replace(self.limits, lock=settings.lock_timeout)
        self._closed: int | None = None

    @contextmanager
    def transaction(self, limits: Limits | None = None) -> Iterator[None]:
        self.guard.reset()
        self._closed = None
        with telling_listeners(self.connection, self.target.log_errors):
            with self.watchdog.timing(), self.database.transaction(self.connection, limits or self.limits):
                yield
            self.lease.sequence = self._closed or self.lease.sequence

    @contextmanager
    def fenced(self, limits: Limits | None = None) -> Iterator[Checkpoint]:
        with self.transaction(limits):
            yield self.lease.open(self.connection)

    def on_begin(self) -> None:
        """Call first in a transaction that reads or writes the user's rows."""
        call_on_begin(self.backfill, self.guard)

    def close(self, opened: Checkpoint, counters: Counters, **columns: Any) -> None:
        """End the fenced work without moving the pass."""
        self.lease.close(self.connection, opened, counters, **columns)
        self._closed = opened.sequence

    def advance(
        self,
        opened: Checkpoint,
        counters: Counters,
        key: KeyValue | None,
        rows: int,
        *,
        last: bool = False,
        **columns: Any,
    ) -> None:
        """End the fenced work and move the pass. Only progress starts the count of attempts again."""
        if key is not None or rows or last:
            columns |= self.pass_.checkpoint(opened, key, rows, last=last) | {"attempts": 1}
        self.close(opened, counters, **columns)

    def failure(
        self, identity: KeyValue, error: BaseException, private: list[str], *, in_doubt: bool = False
    ) -> Failure:
        """`private` has the texts of the row that the error may quote and must not."""
        secrets = [*self.target.secrets, *private]
        faults.mark_as_a_rows(error)
        described = faults.describe(self.database.dialect, error, secrets)
        return Failure(identity, described, faults.trace(error, self.target.secrets), in_doubt, error)
