"""The code location that the command-line tests work on. An item's `name` decides what happens to it."""

import os
import subprocess

import dagster as dg
import pydantic
import sqlalchemy as sa

from backfill_dagster import (
    BatchBackfill,
    DatabaseResource,
    EffectBackfill,
    Ids,
    LagMonitor,
    RowBackfill,
    build_definitions,
)
from tests.support.items import items

HOSTILE = "[bold]x[/oops]\x1b[2J\r\n\x9b:smile:"
ESCAPED = r"[bold]x[/oops]\x1b[2J\r\n\x9b:smile:"

labels = sa.Table("labels", sa.MetaData(), sa.Column("code", sa.String(60), primary_key=True))


class Bump(RowBackfill):
    """Add one to [each] item."""

    name = "bump"
    tries = 1

    def collection(self):
        return sa.select(items)

    def before_batch(self):
        if self.session.scalar(sa.select(sa.exists().where(items.c.name == "outage"))):
            raise RuntimeError("the service is down")

    def process(self, row):
        if row.name == "bad":
            raise ValueError("a bad item")
        if row.name == "noisy":
            print("from Python")
            subprocess.run(["echo", "from a child"], check=True)
        return {"n": row.n + 1}


class Stepped(BatchBackfill):
    name = "stepped"

    class Params(pydantic.BaseModel):
        step: int = 1

    def collection(self):
        return sa.select(items)

    def process_batch(self, batch):
        batch.update(n=items.c.n + self.params.step)


class Chosen(BatchBackfill):
    name = "chosen"

    class Params(pydantic.BaseModel):
        ids: Ids
        slug: str | None = None

    def collection(self):
        return sa.select(items).where(items.c.id.in_(self.params.ids))

    def process_batch(self, batch):
        batch.update(n=items.c.n + 1)


class ByName(Bump):
    name = "by_name"

    def tenants(self):
        return self.session.scalars(sa.select(items.c.name).distinct().order_by(items.c.name))

    def guard(self):
        return "it is closed" if self.tenant == "closed" else None

    def collection(self):
        return sa.select(items).where(items.c.name == self.tenant)


class Send(EffectBackfill):
    name = "send"

    def collection(self):
        return sa.select(items)

    def perform(self, row):
        if row.name == "bad":
            raise TimeoutError("no answer")
        return {"n": row.n + 1}


class Labels(RowBackfill):
    name = "labels"

    def collection(self):
        return sa.select(labels)

    def process(self, row):
        raise ValueError(f"cannot read {row.code}")


class ScriptedLag(LagMonitor):
    def lag_seconds(self):
        return float(os.environ.get("SCRIPTED_LAG", "0"))


defs = build_definitions(
    [Bump, Stepped, Chosen, ByName, Send, Labels],
    database=DatabaseResource(url=dg.EnvVar("DATABASE_URL"), production=True),
    lag_monitor=ScriptedLag(),
)
