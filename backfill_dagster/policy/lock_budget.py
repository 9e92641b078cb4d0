"""How long a batch may hold its locks, and when a single-writer database is left to the application."""

HOLD_SECONDS = 0.05
ROUND_TRIPS = 12  # A batch of any size needs this many.

# SQLite has no queue for its lock, and no way to see who waits. A waiting writer looks again after
# 1, 3, 8, 18, 33, 53, 78… ms. Each pair is a longest hold, and a gap after it that such a writer cannot miss.
GAPS = [(0.016, 0.012), (0.031, 0.018), (0.125, 0.028), (0.225, 0.055), (float("inf"), 0.105)]
SHARED_HOLD = 0.009
LONGEST_ALONE = 0.075  # Until another writer is seen, a gap follows this long a hold, or two batches.
GAP_SHARE = GAPS[2][1] / (2 * HOLD_SECONDS)
COMPANY_LASTS = 10.0  # Batches stay short for this long after another writer was seen.


def gap_for(held: float) -> float:
    return next(gap for longest, gap in GAPS if held < longest)


class LockBudget:
    def __init__(self, round_trip: float, *, single_writer: bool) -> None:
        self._latency = ROUND_TRIPS * round_trip
        self._single_writer = single_writer
        self._quickest_commit: float | None = None
        self._mark: object = None
        self._shared = False
        self._company_until = self._held = 0.0

    @property
    def hold_seconds(self) -> float:
        """Allows for latency and a slow disk, which would otherwise use up the budget at any size."""
        hold = SHARED_HOLD if self._shared else HOLD_SECONDS
        return max(hold + self._latency, 2 * (self._quickest_commit or 0))

    def commit_took(self, seconds: float | None) -> None:
        if seconds is not None:
            self._quickest_commit = min(seconds, self._quickest_commit or seconds)

    def forget_mark(self) -> None:
        self._mark = None

    def gap_after(self, held: float, other_writers_mark: object, now: float) -> float:
        """Seconds to leave the database alone after holding it. The mark is None after a rollback."""
        if not self._single_writer:
            return 0
        met = None not in {self._mark, other_writers_mark} and self._mark != other_writers_mark
        if met:
            self._company_until = now + COMPANY_LASTS
        self._mark = self._mark if other_writers_mark is None else other_writers_mark
        self._shared, self._held = now < self._company_until, self._held + held
        if not self._shared and self._held < LONGEST_ALONE:
            return 0
        # A writer that did not get into the last gap may still be waiting, and now looks less often.
        gap, self._held = gap_for(self._held if met else max(self._held, HOLD_SECONDS)), 0
        return gap
