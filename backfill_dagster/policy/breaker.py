"""The circuit breaker: too many failed rows mean that the code is wrong, not the rows."""

from collections import deque

from backfill_dagster.status import counted

RECENT_ROWS = 200


class Breaker:
    def __init__(self, ratio: float, min_rows: int) -> None:
        self._ratio, self._min_rows = ratio, min_rows
        self._recent: deque[tuple[int, int]] = deque()
        self._tried = self._failed = 0

    def record(self, tried: int, failed: int) -> str | None:
        """Add a batch to the recent window, and give the reason to pause if there is one."""
        if not tried:
            return None
        self._recent.append((tried, failed))
        self._tried += tried
        self._failed += failed
        while self._tried - self._recent[0][0] >= max(RECENT_ROWS, self._min_rows):
            old_tried, old_failed = self._recent.popleft()
            self._tried -= old_tried
            self._failed -= old_failed
        return self.judge(self._tried, self._failed, "most recently")

    def judge(self, tried: int, failed: int, when: str) -> str | None:
        if tried < self._min_rows or failed <= tried * self._ratio:
            return None
        # The share gets as many decimals as it needs to be seen to exceed the limit.
        share, limit = 100 * failed / tried, round(100 * self._ratio, 9)
        decimals = next((n for n in range(9) if limit < round(share, n) < 1.5 * share), 9)
        return (
            f"The circuit breaker tripped: {failed:,} of the {counted(tried, 'row')} tried {when} failed "
            f"({share:.{decimals}f}%; the limit is {limit:g}%)."
        )
