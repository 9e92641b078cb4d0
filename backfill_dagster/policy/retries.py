"""When to try again: after a busy database, and after a failed attempt."""

import random
from datetime import datetime

from backfill_dagster.settings import Settings
from backfill_dagster.status import counted

BUSY_RETRIES = 3


def busy_delay(retry: int) -> float | None:
    """Seconds before the nth retry of a batch, or None once they are spent."""
    return 0.25 * 2 ** (retry - 1) * random.uniform(1, 1.25) if retry <= BUSY_RETRIES else None


def backoff_after(settings: Settings, attempt: int) -> float:
    delays = settings.backoff if isinstance(settings.backoff, list) else [settings.backoff]
    return delays[min(max(attempt, 1), len(delays)) - 1]


def reason_to_give_up(
    settings: Settings, attempts: int, exceptions: int, deadline: datetime | None, now: datetime
) -> str | None:
    if settings.max_exceptions and exceptions >= settings.max_exceptions:
        return f"Gave up after {counted(exceptions, 'exception')}, the `max_exceptions` limit."
    if deadline:
        return f"Gave up at the deadline of {deadline:%Y-%m-%d %H:%M:%S %Z}." if now >= deadline else None
    return f"Gave up after {counted(attempts, 'attempt')}." if 0 < settings.tries <= attempts else None
