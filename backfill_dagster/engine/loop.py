"""Batch after batch, asking one question in between: is there a reason to stop or wait?"""

from __future__ import annotations

import time

from backfill_dagster.database.faults import TooMany
from backfill_dagster.engine.batches.effects import EffectBatches
from backfill_dagster.engine.batches.pipeline import Attempt, Committed, run_batch
from backfill_dagster.engine.batches.retry import BatchRetry
from backfill_dagster.engine.batches.rows import RowHandler, lane_sentence
from backfill_dagster.engine.batches.user_code import UserCode
from backfill_dagster.engine.pacing import Pacer
from backfill_dagster.engine.progress import Progress
from backfill_dagster.engine.stopping import Stopping
from backfill_dagster.engine.worker import Worker
from backfill_dagster.policy.lock_budget import LockBudget
from backfill_dagster.policy.sizing import Sizer
from backfill_dagster.status import Stop, StopCode

EFFECT_BATCH_SECONDS = 1.0  # effects hold no locks, so their size only sets how often the throttle is asked


class Loop:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._sizer = Sizer(worker.settings.batch_size, first=10 if worker.performs_effects else None)
        self._user_code = UserCode(worker.backfill, worker.collection)
        self._pacer = Pacer(worker)
        self._progress = Progress(worker, self._pacer)
        self._stopping = Stopping(worker)
        self._effects = EffectBatches(worker, self._after_effect) if worker.performs_effects else None
        self._lock_budget = self._measure()

    def run(self) -> Stop | None:
        """Work until the shard is finished (None) or there is a reason to stop."""
        worker, retry, first = self._worker, BatchRetry(self._worker, self._sizer), True
        while True:
            began = time.monotonic()
            attempt = Attempt(self._sizer.size, self._seconds_allowed(), retry.wait_for_lock, retry.blamed)
            try:
                if stop := self._stopping.reason() or self._obey_throttle(attempt, first=first):
                    return stop
                began = time.monotonic()
                batch = (
                    self._effects.run_batch(attempt)
                    if self._effects
                    else run_batch(worker, self._user_code, attempt)
                )
            except (Exception, TooMany) as error:
                answer, first = retry.absorb(error, attempt), True
                self._leave_a_gap(began, None)
                if stop := answer if isinstance(answer, Stop) else self._stopping.wait(answer):
                    return stop
                continue
            retry, first = BatchRetry(worker, self._sizer), not batch.rows
            self._committed(attempt, batch)
            if batch.last:
                return self._stopping.tripped  # so that `after_run` does not follow a broken run
            if batch.stopped and (stop := self._stopping.requested()):
                return stop
            self._leave_a_gap(began, batch.other_writers_mark)

    def _leave_a_gap(self, began: float, other_writers_mark: object) -> None:
        now = time.monotonic()
        if gap := self._lock_budget.gap_after(now - began, other_writers_mark, now):
            time.sleep(gap)

    def _obey_throttle(self, attempt: Attempt, *, first: bool) -> Stop | None:
        """Wait for as long as the throttle says, and size the attempt. `first` skips the ordinary sleep."""
        while True:
            pace = self._pacer.next(attempt.size)
            if pace.state == "pause":
                return Stop(StopCode.THROTTLE, pace.sentence)
            self._progress.report_if_due()
            if stop := self._stopping.wait(0 if first and pace.size else pace.sleep, held=not pace.size):
                return stop
            if pace.size:
                attempt.size = pace.size
                return None

    def _committed(self, attempt: Attempt, batch: Committed) -> None:
        self._lock_budget.commit_took(batch.commit_seconds)
        budget = EFFECT_BATCH_SECONDS if self._effects else self._lock_budget.hold_seconds
        size = batch.rows if batch.ended_early else attempt.size
        self._sizer.committed(size, batch.rows, batch.seconds / budget, batch.load)
        self._pacer.committed(None if self._effects or attempt.wait_for_lock else batch.seconds, batch.rows)
        self._stopping.committed(batch)
        self._progress.committed(batch)
        handler = self._user_code.handler
        if batch.rows and not self._effects and isinstance(handler, RowHandler):
            self._pacer.say_once(lane_sentence(handler.why_plain))

    def _after_effect(self, row: Committed) -> bool:
        self._pacer.committed(None, row.rows)
        self._stopping.committed(row)
        self._progress.committed(row)
        self._progress.report_if_due()
        return self._stopping.reason() is not None

    def _seconds_allowed(self) -> float:
        return float("inf") if self._worker.settings.batch_size else self._lock_budget.hold_seconds

    def _measure(self) -> LockBudget:
        dialect, trips = self._worker.database.dialect, []
        with self._worker.database.reading() as connection:
            for _ in range(3):
                started = time.monotonic()
                connection.exec_driver_sql("SELECT 1")
                trips.append(time.monotonic() - started)
        return LockBudget(min(trips), single_writer=dialect.single_writer)
