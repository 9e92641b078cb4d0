"""The geometry of a line chart over time. The template draws it as SVG in a box of 100 by 100."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from backfill_dagster.events import Event

GAP = timedelta(seconds=60)  # a longer silence is a pause, and no line crosses it


@dataclass(frozen=True)
class Chart:
    line: str
    area: str
    top: float
    latest: float
    peak: float
    start: datetime
    end: datetime

    def y(self, value: float) -> float:
        return _y(value, self.top)


def chart_of(progress: Sequence[Event], figure: str) -> Chart | None:
    points = [(event.at, float(value)) for event in progress if (value := event.data.get(figure)) is not None]
    if len(points) < 2:
        return None
    points.sort()
    start, end, peak = points[0][0], points[-1][0], max(value for _, value in points)
    top, span = _round_up(peak), max(end - start, timedelta(seconds=1))
    stretches: list[list[tuple[float, float]]] = []
    previous = None
    for at, value in points:
        if previous is None or at - previous > GAP:
            stretches.append([])
        stretches[-1].append((round(100 * (at - start) / span, 2), _y(value, top)))
        previous = at
    lines = ["M" + " ".join(f"{x:g},{y:g}" for x, y in stretch) + "h0" for stretch in stretches]
    areas = [f"{line}V100H{stretch[0][0]:g}Z" for line, stretch in zip(lines, stretches, strict=True)]
    return Chart("".join(lines), "".join(areas), top, points[-1][1], peak, start, end)


def _y(value: float, top: float) -> float:
    return round(100 - 100 * value / top, 1)


def _round_up(peak: float) -> float:
    """A top for the axis whose half is a round number too."""
    scale = 10.0 ** math.floor(math.log10(max(peak, 1)))
    return next(step * scale for step in (1, 2, 3, 4, 6, 8, 10) if step * scale >= peak)
