"""How many rows the next batch takes."""

FIRST_SIZE = 1_000
SMALLEST_TUNED = 10
LARGEST_TUNED = 50_000
# A batch that locks 1% of the table delays about 1% of the application's writes. One that would lock more
# than this share gets half its time budget, which keeps the 99th percentile of those writes under that half.
RARELY_MET = 0.015


class Sizer:
    """Tunes the size toward a load of 1, and narrows it around trouble.

    A load is a share of a budget: of lock time, or of a hard limit such as memory or savepoints.
    A size that the user gave ignores the first and obeys the second.
    """

    def __init__(self, given: int | None, first: int | None = None, total: int = 0) -> None:
        """`total` is the run's rows, where a batch locks only its own."""
        self._rarely_met = total * RARELY_MET or float("inf")
        self._given = given
        self._tuned = float(given or first or FIRST_SIZE)
        self._ceiling: float | None = None
        self._just_narrowed = False

    @property
    def size(self) -> int:
        return max(1, int(min(self._tuned, self._ceiling or self._tuned)))

    def narrow(self, to: float) -> None:
        self._ceiling = max(1.0, to)
        self._just_narrowed = True

    def committed(self, size: int, rows: int, time_load: float, hard_load: float) -> None:
        # The rest of a narrowed window holds the trouble, so the first success does not widen.
        if self._ceiling is not None and not self._just_narrowed:
            self._ceiling = self._ceiling * 4 if self._ceiling < LARGEST_TUNED * 2 else None
        self._just_narrowed = False
        if hard_load > 0.1:  # A smaller load is mostly the fixed cost of a batch.
            self._ceiling = max(1.0, min(rows / hard_load, self._ceiling or float("inf")))
        # A batch cut short by a sparse stretch says nothing about a full one.
        if self._given is None and rows >= size:
            wanted = min(rows / max(time_load, 1e-6), rows * 4)
            wanted = min(wanted, max(self._rarely_met, rows / max(time_load, 1e-6) / 2))
            if wanted < rows:  # One slow batch may be chance, so it at most halves the size.
                self._tuned = min(self._tuned, max(SMALLEST_TUNED, wanted, self._tuned / 2))
            elif wanted > self._tuned:
                self._tuned = min(LARGEST_TUNED, wanted if time_load < 0.5 else (wanted + self._tuned) / 2)
