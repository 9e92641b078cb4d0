"""Batch after batch, asking one question in between: is there a reason to stop or wait?"""

import time
from contextlib import closing

from backfill_dagster.database.faults import TooMany
from backfill_dagster.engine.batches.pipeline import PendingBatch, Pipeline
from backfill_dagster.engine.batches.recovery import Recovery
from backfill_dagster.engine.batches.rows import lane_sentence
from backfill_dagster.engine.batches.worker import BatchResult, Worker
from backfill_dagster.engine.pacing import Pacer, throttle_settings
from backfill_dagster.engine.progress import Progress
from backfill_dagster.engine.stopping import Stopping
from backfill_dagster.policy.lock_budget import LockBudget
from backfill_dagster.policy.sizing import Sizer
from backfill_dagster.status import Stop, StopCode


class Loop:
    """It is also the `Supervisor` of a batch of effects, which asks the same question between calls."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self.lag_timeout = worker, throttle_settings(worker.target).lag_timeout
        self._pipeline = Pipeline(worker, self)
        handler = self._pipeline.handler
        locks_rows = handler.holds_locks and not worker.database.dialect.single_writer
        self._sizes = handler.sizes(worker.settings)
        self._sizer = Sizer(self._sizes.fixed, self._sizes.first, worker.run.total * locks_rows)
        self._pacer = Pacer(worker)
        self._progress = Progress(worker, self._pacer)
        self.stopping = Stopping(worker)
        self._lane: str | None = None
        self._lock_budget = self._measure_lock_budget()

    def run(self) -> Stop | None:
        """Work until the pass is finished (None) or there is a reason to stop."""
        with closing(self._pipeline):
            return self._run()

    def _run(self) -> Stop | None:
        recovery, rested = Recovery(self._worker, self._sizer), True
        while True:
            began = time.monotonic()
            seconds = float("inf") if self._worker.settings.batch_size else self._lock_budget.hold_seconds
            batch = PendingBatch(self._sizer.size, seconds, recovery.wait_for_lock, recovery.blamed)
            try:
                if stop := self.stopping.reason() or self._obey_throttle(batch, rested=rested):
                    return stop
                began = time.monotonic()
                result = self._pipeline.run(batch)
            except (Exception, TooMany) as error:
                answer, rested = recovery.absorb(error, batch), True
                self._leave_a_gap(began, None)
                if stop := answer if isinstance(answer, Stop) else self.stopping.wait(answer):
                    return stop
                continue
            recovery, rested = Recovery(self._worker, self._sizer), not result.rows
            self._after_batch(batch, result)
            if result.last:
                return self.stopping.tripped  # `after_run` must not follow a run that tripped the breaker.
            if result.stopped and (stop := self.stopping.requested()):
                return stop
            self._leave_a_gap(began, result.other_writers_mark)

    def _leave_a_gap(self, began: float, other_writers_mark: object) -> None:
        now = time.monotonic()
        if gap := self._lock_budget.gap_after(now - began, other_writers_mark, now):
            time.sleep(gap)

    def _obey_throttle(self, batch: PendingBatch, *, rested: bool) -> Stop | None:
        """Wait for as long as the throttle says, and size the batch. `rested` skips the ordinary sleep."""
        while True:
            pace = self._pacer.next(batch.size)
            if pace.state == "pause":
                return Stop(StopCode.THROTTLE, pace.sentence)
            self._progress.report_if_due(held=not pace.size)
            if stop := self.stopping.wait(0 if rested and pace.size else pace.sleep, held=not pace.size):
                return stop
            if pace.size:
                batch.size = pace.size
                return None

    def _after_batch(self, batch: PendingBatch, result: BatchResult) -> None:
        handler = self._pipeline.handler
        self._lock_budget.commit_took(result.commit_seconds)
        time_load = result.seconds / (self._sizes.seconds or self._lock_budget.hold_seconds)
        size = result.rows if result.ended_early else batch.size
        self._sizer.committed(size, result.rows, time_load, result.load)
        # Time spent waiting for a receiver or for a lock says nothing about the load on the database.
        self._report(result, result.seconds if handler.holds_locks and not batch.wait_for_lock else None)
        if result.rows and handler.lanes and (lane := lane_sentence(handler.lanes.why_plain)) != self._lane:
            self._pacer.say_once(lane)
            # The note is written on another connection, which must not be taken for the application's.
            self._lane, result.other_writers_mark = lane, None
            self._lock_budget.forget_mark()

    def settled(self, result: BatchResult) -> None:
        self._report(result, None)

    def should_end_batch(self) -> bool:
        self._progress.report_if_due()
        return self.stopping.reason() is not None or self._pacer.holds()

    def wait(self, seconds: float, why: str | None) -> bool:
        self._pacer.receiver_sentence, until = why, time.monotonic() + seconds
        self._progress.report_if_due()
        stop = self.stopping.wait(until - time.monotonic(), held=why is not None)
        self._pacer.receiver_sentence = None
        if stop:
            self.stop(stop)
        return stop is not None

    def stop(self, stop: Stop) -> None:
        self.stopping.tripped = self.stopping.tripped or stop

    def _report(self, result: BatchResult, database_seconds: float | None) -> None:
        self._pacer.committed(database_seconds, result.rows)
        self.stopping.committed(result)
        self._progress.committed(result)

    def _measure_lock_budget(self) -> LockBudget:
        dialect, trips = self._worker.database.dialect, []
        with self._worker.database.reading() as connection:
            for _ in range(3):
                started = time.monotonic()
                connection.exec_driver_sql("SELECT 1")
                trips.append(time.monotonic() - started)
        return LockBudget(min(trips), single_writer=dialect.single_writer)
