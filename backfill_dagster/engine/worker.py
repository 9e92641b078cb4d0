"""What one worker has in hand while it holds a shard."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import sqlalchemy as sa

from backfill_dagster.backfill import Backfill, EffectBackfill
from backfill_dagster.database import faults
from backfill_dagster.database.dialects.base import Limits
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.windows import Windows
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.watchdog import Watchdog
from backfill_dagster.settings import LaunchSettings
from backfill_dagster.state.counters import Counters
from backfill_dagster.state.failures import Failure
from backfill_dagster.state.lease import Checkpoint, Lease
from backfill_dagster.state.runs import Run
from backfill_dagster.status import Status


@dataclass(frozen=True)
class Hold:
    """A claimed shard."""

    launch: Launch
    run: Run
    lease: Lease
    backfill: Backfill
    settings: LaunchSettings


class Worker:
    def __init__(
        self,
        hold: Hold,
        connection: sa.Connection,
        collection: Collection,
        windows: Windows,
        *,
        retrying: bool,
    ) -> None:
        self.launch, self.run, self.lease = hold.launch, hold.run, hold.lease
        self.backfill, self.settings = hold.backfill, hold.settings
        self.target, self.database = hold.launch.target, hold.launch.target.database
        self.connection, self.collection, self.windows, self.retrying = (
            connection,
            collection,
            windows,
            retrying,
        )
        self.calls_procedures = False
        self.guard = StatementGuard(connection, self.database.dialect, collection)
        self.watchdog = Watchdog(
            self.database, self.guard, self.settings.timeout, self.settings.statement_timeout
        )
        frozen_after = (
            self.settings.timeout + 10
        )  # the server's backstop for a process that cannot cut itself off
        self.limits = Limits(
            lock=self.database.dialect.short_lock_wait,
            statement=self.settings.statement_timeout,
            transaction=frozen_after,
            idle=frozen_after,
            worker=self.lease.worker,
        )
        self.batch_limits = replace(
            self.limits, current_reads=self.database.dialect.reads_from_snapshot(connection)
        )
        self.performs_effects = isinstance(self.backfill, EffectBackfill)
        self._closed: int | None = None

    @contextmanager
    def transaction(self, limits: Limits | None = None) -> Iterator[None]:
        self.guard.reset()
        self._closed = None
        with self.watchdog.timing(), self.database.transaction(self.connection, limits or self.limits):
            yield
        self.lease.sequence = self._closed or self.lease.sequence

    def ends_here(self, checkpoint: Checkpoint) -> Literal["finished", "stopped"] | None:
        if checkpoint.finished and not self.retrying:
            return "finished"
        return "stopped" if checkpoint.stop_requested and self.run.status == Status.RUNNING else None

    def close(
        self,
        opened: Checkpoint,
        counters: Counters,
        cursor: KeyValue | None,
        *,
        finished: bool,
        **columns: Any,
    ) -> None:
        if not self.retrying:
            columns |= {"finished": finished, "attempts": 1}  # progress starts the count of attempts again
        self.lease.close(self.connection, opened, counters, cursor, **columns)
        self._closed = opened.sequence

    def failure(self, identity: KeyValue, error: BaseException, *, in_doubt: bool = False) -> Failure:
        return Failure(
            identity, self.target.describe(error), faults.trace(error, self.target.secrets), in_doubt, error
        )
