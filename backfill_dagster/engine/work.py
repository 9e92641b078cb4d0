"""What the three kinds of backfill have in common when they work on a window."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from backfill_dagster.database.keys import KeyValue

BATCH_BYTES = 16_000_000  # a batch is held in memory a few times over


@dataclass
class Outcome:
    """What became of a window's rows."""

    processed: int = 0
    changed: int = 0
    failed: dict[KeyValue, BaseException] = field(default_factory=dict)
    load: float = 0  # the share that it used of a hard limit, such as memory

    @property
    def rows(self) -> int:
        return self.processed + len(self.failed)


class WindowFailed(Exception):
    """Some row of the window is bad, and only a narrower window can tell which."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class TooMany(BaseException):
    """The window must be rolled back and narrowed to about `rows`. No handler may catch this."""

    def __init__(self, rows: float, *, too_slow: bool = False) -> None:
        self.rows, self.too_slow = rows, too_slow


def memory_load(rows: list[Any]) -> float:
    """The share of a batch's memory that these rows take, judged from a sample."""
    sample = rows[:: max(1, len(rows) // 16)]
    return sum(map(_bytes_of, sample)) / max(1, len(sample)) * len(rows) / BATCH_BYTES


def _bytes_of(row: Any) -> int:
    values: Iterable[Any] = vars(row).values() if hasattr(row, "_sa_instance_state") else row
    return 500 + sum(
        len(value)
        if isinstance(value, str | bytes)
        else 4 * len(str(value))
        if isinstance(value, dict | list)
        else 50
        for value in values
    )
