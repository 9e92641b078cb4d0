"""How long a batch may hold its locks, and when a single-writer database is left to the application."""

from __future__ import annotations

HOLD_SECONDS = 0.05
ROUND_TRIPS = 8  # that a batch needs whatever its size

# SQLite has no queue for its lock: a waiting writer looks again after 1, 2, 5, 10, 15, 20, 25… ms.
SHARED_HOLD = 0.007
SHARED_GAP = 0.011
PROBING_GAP = 0.026
GAP_SHARE = 0.08
COMPANY_LASTS = 10.0


class Turns:
    def __init__(self, round_trip: float, *, single_writer: bool) -> None:
        self._hold = HOLD_SECONDS + ROUND_TRIPS * round_trip  # or latency alone would use up the budget
        self._single_writer = single_writer
        self._mark: object = None
        self._company_until = 0.0
        self._batches = 0
        self.hold_seconds = self._hold

    def gap_after(self, held: float, other_writers_mark: object, now: float) -> float:
        """Seconds to leave the database alone after a batch."""
        if not self._single_writer:
            return 0
        self._batches += 1
        if self._mark not in {None, other_writers_mark}:
            self._company_until = now + COMPANY_LASTS
        self._mark = other_writers_mark
        if now < self._company_until:
            self.hold_seconds = SHARED_HOLD
            return max(SHARED_GAP, min(held, PROBING_GAP))
        self.hold_seconds = self._hold
        return PROBING_GAP if self._batches == 2 else held * GAP_SHARE
