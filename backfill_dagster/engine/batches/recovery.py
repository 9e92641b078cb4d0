"""What to do about a batch that rolled back."""

import time

from backfill_dagster.database import faults
from backfill_dagster.database.dialects.base import Fault
from backfill_dagster.database.faults import TooMany
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.engine.batches.outcome import WindowFailed
from backfill_dagster.engine.batches.pipeline import PendingBatch
from backfill_dagster.engine.batches.worker import Worker
from backfill_dagster.engine.transient_errors import Backoff
from backfill_dagster.policy.sizing import Sizer
from backfill_dagster.state import failures
from backfill_dagster.status import Stop, StopCode


class Recovery:
    """Remembers the errors since the last commit, and narrows the batch, waits or gives up."""

    def __init__(self, worker: Worker, sizer: Sizer) -> None:
        self._worker, self._sizer = worker, sizer
        self._backoff = Backoff()
        self._locked_since: float | None = None
        self.wait_for_lock = 0.0
        self.blamed: tuple[KeyValue, BaseException] | None = None

    def absorb(self, error: BaseException, batch: PendingBatch) -> float | Stop:
        """Seconds to wait before the next try, or a reason to pause. Raises if the attempt has failed."""
        if isinstance(error, TooMany):
            self._sizer.narrow(min(error.rows, batch.size / 2))
            return 0
        if isinstance(error, WindowFailed):
            self._find_bad_row(error.error, batch)
            return 0
        fault = faults.classify(self._worker.database.dialect, error)
        if fault is Fault.LOCKED:
            return self._give_way(batch)
        if fault is Fault.SLOW:
            self._worker.pass_.timed_out()
            if self._narrow(batch, by=4):
                return 0
        if fault is Fault.BUSY:
            self._narrow(batch)
        if fault is Fault.DISCONNECTED and not self._worker.connection.invalidated:
            self._worker.connection.invalidate()  # It may lead to a former primary.
            self._worker.database.engine.dispose()
        if (delay := self._backoff.delay(fault)) is None:
            raise error
        return delay

    def _find_bad_row(self, error: BaseException, batch: PendingBatch) -> None:
        if not self._narrow(batch):
            if batch.only_row is None or self.blamed:
                faults.mark_as_a_rows(error)
                raise error
            self.blamed = batch.only_row, error

    def _narrow(self, batch: PendingBatch, by: int = 2) -> bool:
        size = batch.window.size if batch.window else 1
        if size > 1:
            self._sizer.narrow(size // by)
        return size > 1

    def _give_way(self, batch: PendingBatch) -> float | Stop:
        if self._narrow(batch):
            return 0
        settings, moment = self._worker.settings, time.monotonic()
        self._locked_since = self._locked_since or moment
        waited = moment - self._locked_since
        if waited >= settings.lock_timeout:
            held = f"Row {failures.label(batch.only_row)} of" if batch.only_row else "The whole of"
            return Stop(
                StopCode.LOCK_TIMEOUT,
                f"{held} {self._worker.collection.table.name}, or something that it needs, stayed locked "
                f"by another transaction for {waited:.1f} s (`lock_timeout` is {settings.lock_timeout:g} s).",
            )
        # The wait grows: a short one obeys requests sooner, and a long one reaches the head of the queue.
        longest = min(settings.lock_timeout - waited, settings.statement_timeout * 0.9)
        self.wait_for_lock = max(0.01, min(max(1, self.wait_for_lock * 2), longest))
        return 0.02
