"""What the three kinds of backfill have in common when they work on a window."""

from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database.faults import TooMany, TransactionLost
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.database.writing.session import BatchSession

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


def end_early(
    connection: sa.Connection, window: Window, outcome: Outcome, loaded: list[KeyValue], reached: int
) -> None:
    """Note where the window ends, if fewer rows were reached than were loaded."""
    if reached < len(loaded):
        # A row whose key the application has just changed can have been loaded out of order.
        order = window.lock_after(connection, None, among=set(loaded))
        if list(order) != loaded:
            raise TooMany(reached)
        outcome.ended_at, outcome.unreached = order[loaded[reached - 1]], set(loaded[reached:])


def roll_back(session: BatchSession, savepoint: sa.NestedTransaction, error: BaseException) -> None:
    guard = session.guard
    try:
        session.empty()
        savepoint.close()  # A failed flush has rolled it back already.
        if guard.dialect.rolled_back_unseen(guard.connection):
            raise TransactionLost
    except Exception:
        raise WindowFailed(error) from None  # The error took the whole transaction with it.
    guard.error = None
