"""From a health reading and recent batch times to the pace of the next batch."""

import statistics
from collections import deque
from dataclasses import dataclass
from typing import Literal

from backfill_dagster.settings import ThrottleSettings

SMALLEST_SLEEP = 0.05
SLOW_BATCH_FLOOR = 0.1  # anything quicker is scheduling noise, whatever the median


@dataclass(frozen=True)
class Reading:
    lag: float | None = None
    problem: str | None = None  # an unreadable replica or a failed health check
    awaiting_first: bool = False  # `lag` is only a lower bound until the first checkpoint arrives


@dataclass(frozen=True)
class Pace:
    state: Literal["clear", "soft", "slow", "hold", "first", "pause"]
    sleep: float
    size: int
    sentence: str


class Throttle:
    def __init__(self, settings: ThrottleSettings, sleep_ms: int) -> None:
        self._settings = settings
        self._sleep = sleep_ms / 1000
        self._batches: deque[tuple[float, int]] = deque(maxlen=20)
        self._slow: str | None = None
        self._halved: int | None = None
        self._held_since: float | None = None

    def record(self, seconds: float, rows: int) -> None:
        multiplier, self._slow = self._settings.slow_batch_multiplier, None
        if multiplier and len(self._batches) >= 5 and seconds > SLOW_BATCH_FLOOR:
            median = statistics.median(duration for duration, _ in self._batches)
            growth = max(1.0, rows / max(1, statistics.median(count for _, count in self._batches)))
            if seconds > multiplier * median * growth:
                self._slow = (
                    f"A batch took {seconds * 1000:,.0f} ms, over {multiplier:g} times the median "
                    f"of {median * 1000:,.0f} ms"
                )
        self._batches.append((seconds, rows))

    def decide(self, reading: Reading, size: int, now: float) -> Pace:
        limits, lag = self._settings, reading.lag or 0.0
        if not limits.enabled:
            return Pace("clear", self._sleep, size, "")
        if reading.problem:
            return self._hold(reading.problem.rstrip("."), now)
        if lag >= limits.lag_hard:
            return self._hold(
                f"Replica lag is {lag:.1f} s, at or over the limit of {limits.lag_hard:g} s", now
            )
        self._held_since = None
        if reading.awaiting_first:
            wait = min(max(lag / 4, 0.005), max(limits.poll_ms / 1000, 0.005))
            return Pace("first", wait, 0, f"A replica has not shown our first checkpoint after {lag:.1f} s.")
        if lag >= limits.lag_soft:
            cause = f"Replica lag is {lag:.1f} s, over the soft limit of {limits.lag_soft:g} s"
            position = (lag - limits.lag_soft) / (limits.lag_hard - limits.lag_soft)
            return self._back_off("soft", cause, position, size)
        if self._slow:
            return self._back_off("slow", self._slow, 0, size)
        self._halved = None
        measured = "" if reading.lag is None else f" (replica lag {lag:.1f} s)"
        return Pace("clear", self._sleep, size, f"The database is healthy again{measured}: full speed.")

    def _hold(self, cause: str, now: float) -> Pace:
        if self._held_since is None:
            self._held_since = now
        waited, limit = now - self._held_since, self._settings.lag_timeout
        if waited >= limit:
            return Pace(
                "pause",
                0,
                0,
                f"{cause}. Paused after waiting {waited:.1f} s, as long as `lag_timeout` allows.",
            )
        poll = min(max(self._settings.poll_ms / 1000, 0.005), limit - waited)
        return Pace("hold", poll, 0, f"{cause}: holding, {waited:.0f} s of at most {limit:g} s so far.")

    def _back_off(self, state: Literal["soft", "slow"], cause: str, position: float, size: int) -> Pace:
        self._halved = min(size, max(self._settings.min_batch_size, (self._halved or size) // 2))
        sleep = max(self._sleep, SMALLEST_SLEEP) * (2 + 8 * position)
        return Pace(
            state, sleep, self._halved, f"{cause}: batches of {self._halved:,}, {sleep * 1000:,.0f} ms apart."
        )
