"""State that release 0.1.0 wrote on each database, and the backfills that it belongs to.

The JSON files are what `record.py` dumped under that release. Never edit them.
"""

import json
from datetime import datetime
from pathlib import Path

import pydantic
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations

from backfill_dagster import EffectBackfill, NotPerformed
from backfill_dagster.state.versions import v1
from tests.support.items import BumpRows, Item

ROWS = 8


class Letters(EffectBackfill):
    """Its run sent 1 and 4, failed 2, left 3 in doubt, was paused, and has a queued `resume`."""

    name = "letters"
    sent = {}
    broken = False

    class Params(pydantic.BaseModel):
        greeting: str = "hello"

    def collection(self):
        return sa.select(Item)

    def perform(self, item):
        if self.broken and item.id in {2, 3}:
            raise NotPerformed("no address") if item.id == 2 else TimeoutError("no answer")
        self.sent[item.id] = (self.params.greeting, self.idempotency_key(item))
        item.slug = f"sent {item.id}"


class Recalled(Letters):
    """Its run left row 1 in doubt and was cancelled. Then that row was released."""

    name = "recalled"

    def perform(self, item):
        if self.broken:
            raise TimeoutError("no answer")
        item.name = "recalled"


class Count(BumpRows):
    """Its run has two shards and failed row 1. It stopped after one batch of each shard."""

    name = "count"
    broken = False

    def process(self, row):
        if self.broken and row.id == 1:
            raise ValueError("not yet")
        return super().process(row)


def file_for(engine):
    return Path(__file__).with_name(f"{engine.dialect.name}.json")


def restore(engine):
    """Put the dump into a database that has an empty `items` table."""
    with engine.begin() as connection:
        v1.upgrade(Operations(MigrationContext.configure(connection)))
        for name, rows in json.loads(file_for(engine).read_text()).items():
            table = sa.Table(name, sa.MetaData(), autoload_with=connection)
            moments = [column.name for column in table.columns if isinstance(column.type, sa.DateTime)]
            for row in rows:
                row.pop("position", None)  # the server's own counter hands these out again, in order
                times = {name: row[name] and datetime.fromisoformat(row[name]) for name in moments}
                connection.execute(table.insert(), row | times)
