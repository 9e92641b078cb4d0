"""What the three kinds of backfill have in common when they work on a window."""

from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database.faults import TooMany
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.windows import Window

BATCH_BYTES = 16_000_000  # A batch is held in memory a few times over.


@dataclass
class Outcome:
    """What became of a window's rows."""

    processed: int = 0
    changed: int = 0
    failed: dict[KeyValue, BaseException] = field(default_factory=dict)
    load: float = 0  # The share that it used of a hard limit, such as memory.
    ended_at: KeyValue | None = None  # The key of the last row, if that was short of the window's end.
    unreached: set[KeyValue] = field(default_factory=set)  # The identities after that key.

    @property
    def rows(self) -> int:
        return self.processed + len(self.failed)


class WindowFailed(Exception):
    """Some row of the window is bad, and only a narrower window can tell which."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def fit_in_memory(connection: sa.Connection, window: Window) -> float:
    """The share of a batch's memory that the window's rows will take. Too many are refused unread."""
    collection = window.collection
    if collection.row_bytes is None or window.size == 1:
        return 0
    measure = collection.only(
        window.rows.order_by(None), [sa.func.sum(collection.row_bytes), sa.func.count()]
    )
    measured: Any = connection.execute(measure).one()
    size, rows = measured
    load = float(size or 0) / BATCH_BYTES
    if load > 2:
        raise TooMany(rows / load)
    return load
