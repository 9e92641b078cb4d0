"""A worker's reasons to stop: signals, requests, slice limits and the circuit breaker."""

import time
from contextlib import suppress

import sqlalchemy as sa

from backfill_dagster.engine.batches.worker import BatchResult, Worker
from backfill_dagster.errors import Unreachable
from backfill_dagster.policy.breaker import Breaker
from backfill_dagster.status import Stop, StopCode, counted

NAP = 0.05
REQUEST_POLL = 0.25


class Stopping:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._settings, self._slice = worker, worker.settings, worker.slice
        self._breaker = Breaker(self._settings.breaker_ratio, self._settings.breaker_min_rows)
        self.tripped: Stop | None = None  # A reason that was met in the middle of a batch.
        self._asked_at = time.monotonic()

    def committed(self, batch: BatchResult) -> None:
        self._slice.batches += batch.counters.batches
        self._slice.rows += batch.rows
        if not self._worker.pass_.trips_breaker:
            return
        failed = len(batch.failed)
        reason = self._breaker.record(batch.counters.processed + failed, failed)
        if failed and not reason:
            run = self._worker.run
            with suppress(sa.exc.DBAPIError, Unreachable), self._worker.target.store.reading() as state:
                counts = state.shards.total(run.id)
                since = counts.tried - run.tried_before_launch, counts.left_over - run.failed_before_launch
                reason = self._breaker.judge(*since, "since the launch")
        if reason:
            self.tripped = Stop(StopCode.BREAKER, reason)

    def reason(self, *, held: bool = False) -> Stop | None:
        """A slice gets through at least one row, unless the throttle holds it (`held`)."""
        settings, elapsed = self._settings, time.monotonic() - self._slice.started
        if stop := self.tripped or self._worker.launch.interruption():
            return stop
        if settings.max_batches and self._slice.batches >= settings.max_batches:
            batches = counted(self._slice.batches, "batch", "batches")
            return Stop(StopCode.MAX_BATCHES, f"Stopped after {batches}, as asked.")
        # A queued slice does not end while the throttle holds it. The next slice would start
        # `lag_timeout` again, and the run would never pause.
        queued = self._worker.launch.request_id and not held and self._worker.pass_.continued_by_sensor
        limit = settings.max_seconds or (settings.slice_seconds if queued else None)
        if limit and elapsed >= limit and (self._slice.rows or held):
            return Stop(StopCode.MAX_SECONDS, f"Stopped after {limit:g} s, as asked.")
        return None

    def requested(self) -> Stop | None:
        self._asked_at = time.monotonic()
        with suppress(sa.exc.DBAPIError, Unreachable), self._worker.target.store.reading() as state:
            return state.runs.get(self._worker.run.id).stop_request
        return None

    def wait(self, seconds: float, *, held: bool = False) -> Stop | None:
        """Sleep outside any transaction, and wake early for a reason to stop."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, NAP))
            due = time.monotonic() - self._asked_at > REQUEST_POLL
            if stop := self.reason(held=held) or (self.requested() if due else None):
                return stop
        return None
