"""Trims history. Cursors, counters, failed rows, ledger claims and completed runs are never touched."""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime

import sqlalchemy as sa

from backfill_dagster.database.connect import Database
from backfill_dagster.state.tables import events, requests

STEP = 5_000


def prune(database: Database, names: Collection[str], before: datetime) -> int:
    """Delete old events and answered requests in short transactions, and count them."""
    deleted = 0
    for table, key, moment in (
        (events, events.c.position, events.c.happened_at),
        (requests, requests.c.id, requests.c.closed_at),
    ):
        while True:
            with database.writing() as connection:
                select = sa.select(key).where(table.c.name.in_(names), moment < before)
                old = connection.scalars(select.limit(STEP)).all()
                deleted += connection.execute(table.delete().where(key.in_(old))).rowcount
            if len(old) < STEP:
                break
    return deleted
