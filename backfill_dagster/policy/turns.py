"""How long a batch may hold its locks, and when a single-writer database is left to the application."""

from __future__ import annotations

HOLD_SECONDS = 0.05
ROUND_TRIPS = 8  # that a batch needs whatever its size

# SQLite has no queue for its lock, and no way to see who waits. A waiting writer looks again after
# 1, 3, 8, 18, 33, 53, 78… ms, and in the end every 100 ms.
SHARED_HOLD = 0.011
SHARED_GAP = 0.012
PROBING_GAP = 0.026  # after the first batch, to meet an application early
SURE_GAP = 0.105  # lets in a writer however long it has waited
SURE_GAP_EVERY = 1.0
COMPANY_LASTS = 10.0


class Turns:
    def __init__(self, round_trip: float, *, single_writer: bool) -> None:
        self._latency = ROUND_TRIPS * round_trip
        self._single_writer = single_writer
        self._quickest_commit: float | None = None
        self._mark: object = None
        self._shared = False
        self._company_until = self._sure_gap_due = 0.0

    @property
    def hold_seconds(self) -> float:
        """Allows for latency and a slow disk, which would otherwise use up the budget at any size."""
        hold = SHARED_HOLD if self._shared else HOLD_SECONDS
        return max(hold + self._latency, 2 * (self._quickest_commit or 0))

    def commit_took(self, seconds: float | None) -> None:
        if seconds is not None:
            self._quickest_commit = min(seconds, self._quickest_commit or seconds)

    def gap_after(self, other_writers_mark: object, now: float) -> float:
        """Seconds to leave the database alone after a batch."""
        if not self._single_writer or other_writers_mark is None:
            return 0
        previous, self._mark = self._mark, other_writers_mark
        if previous not in {None, other_writers_mark}:
            self._company_until = now + COMPANY_LASTS
        self._shared = now < self._company_until
        # A writer that has just had its turn is not starving.
        if previous != other_writers_mark:
            self._sure_gap_due = now + SURE_GAP_EVERY
        if now >= self._sure_gap_due:
            self._sure_gap_due = now + SURE_GAP + SURE_GAP_EVERY
            return SURE_GAP
        return PROBING_GAP if previous is None else SHARED_GAP * self._shared


GAP_SHARE = SURE_GAP / SURE_GAP_EVERY
