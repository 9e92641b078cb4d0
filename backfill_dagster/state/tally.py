"""A run's counters. They only ever move by differences, in the transaction that earned them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from backfill_dagster.state.tables import shards


@dataclass
class Tally:
    batches: int = 0
    processed: int = 0
    changed: int = 0
    failed: int = 0
    skipped: int = 0
    in_doubt: int = 0

    def __add__(self, other: Tally) -> Tally:
        return Tally(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    @property
    def left_over(self) -> int:
        return self.failed + self.in_doubt

    @property
    def tried(self) -> int:
        return self.processed + self.left_over

    @classmethod
    def of(cls, rows: Any) -> Tally:
        return cls(**{name: sum(getattr(row, name) for row in rows) for name in vars(cls())})


def total(connection: sa.Connection, run_id: str) -> Tally:
    return Tally.of(connection.execute(sa.select(shards).where(shards.c.run_id == run_id)).all())


def adjust(connection: sa.Connection, run_id: str, difference: Tally) -> None:
    """For changes made outside a batch. Only the sum over shards has a meaning, so any shard will do."""
    moved = {name: shards.c[name] + value for name, value in vars(difference).items()}
    connection.execute(shards.update().where(shards.c.run_id == run_id, shards.c.shard == 0).values(moved))
