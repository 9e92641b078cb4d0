"""The guards that `force` passes. Each gives its reason to refuse a new run, or None."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from backfill_dagster.settings import WEEKDAYS, FreezeWindow
from backfill_dagster.status import counted


@dataclass(frozen=True)
class RowCount:
    rows: int
    exact: bool
    at_most: int | None  # a proven upper bound, which an estimate is not


def frozen(windows: Iterable[FreezeWindow], now: datetime) -> str | None:
    for window in windows:
        local = now.astimezone(window.timezone)
        clock, weekday = local.time(), local.weekday()
        started_today = WEEKDAYS[weekday] in window.days and clock >= window.start
        if window.start < window.end:
            inside = started_today and clock < window.end
        else:
            inside = started_today or (WEEKDAYS[weekday - 1] in window.days and clock < window.end)
        if inside:
            return (
                f"A deploy freeze runs from {window.start:%H:%M} to {window.end:%H:%M} {window.timezone.key} "
                f"and it is {local:%a %H:%M} there."
            )
    return None


def over_ceiling(count: RowCount, ceiling: int) -> str | None:
    if count.at_most is not None and count.at_most <= ceiling:
        return None
    if count.exact:
        matching = counted(count.rows, "row matches", "rows match")
        return f"{matching}, over the ceiling of {ceiling:,} (`max_rows`)."
    return (
        f"Counting was cut off (the estimate is {counted(count.rows, 'row')}), "
        f"and the table may hold more than the ceiling of {ceiling:,} (`max_rows`)."
    )
