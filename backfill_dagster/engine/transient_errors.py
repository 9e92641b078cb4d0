"""Retries a transaction while the database is busy or restarting."""

import time
from collections.abc import Callable

from backfill_dagster.database import faults
from backfill_dagster.database.connect import Database
from backfill_dagster.database.dialects.base import Fault
from backfill_dagster.policy.retries import busy_delay

RESTART_SECONDS = 30  # A restart or a failover takes longer than three quick retries.


class Backoff:
    """The retries left for one batch."""

    def __init__(self) -> None:
        self._retries = 0
        self._down_since: float | None = None

    def delay(self, fault: Fault) -> float | None:
        """Seconds to wait before trying again, or None to give up."""
        self._retries += 1
        if fault is Fault.DISCONNECTED:
            self._down_since = self._down_since or time.monotonic()
            if time.monotonic() - self._down_since < RESTART_SECONDS:
                return busy_delay(min(self._retries, 3))
        return busy_delay(self._retries) if fault in faults.PASSING else None


def retry_transient[Result](database: Database, action: Callable[[], Result]) -> Result:
    """Run a transaction that is safe to repeat."""
    backoff = Backoff()
    while True:
        try:
            return action()
        except Exception as error:
            delay = backoff.delay(faults.classify(database.dialect, error))
            if delay is None:
                raise
            time.sleep(delay)
