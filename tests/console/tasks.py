"""The backfills that the console's tests work with."""

import datetime as dt
from typing import Literal

import pydantic
import sqlalchemy as sa

from backfill_dagster import EffectBackfill, Ids, RowBackfill
from tests.support.items import BumpRows, items


class Chosen(BumpRows):
    """Bump the chosen items."""

    name = "chosen"
    operator_runnable = True
    recurring = True

    class Params(pydantic.BaseModel):
        item_ids: Ids = pydantic.Field(title="Item IDs", max_length=50_000)

    def collection(self):
        return sa.select(items).where(items.c.id.in_(self.params.item_ids))


class BySlug(BumpRows):
    """Bump items by their slugs."""

    name = "by_slug"
    operator_runnable = True

    class Params(pydantic.BaseModel):
        slugs: Ids[str]

    def collection(self):
        return sa.select(items).where(items.c.slug.in_(self.params.slugs))


class PerShop(BumpRows):
    """Bump the items of one shop."""

    name = "per_shop"
    operator_runnable = True

    def tenants(self):
        return self.session.scalars(sa.select(items.c.name).distinct())

    def collection(self):
        return sa.select(items).where(items.c.name == self.tenant)


class EveryField(BumpRows):
    """Take one of every kind."""

    name = "every_field"
    operator_runnable = True

    class Params(pydantic.BaseModel):
        count: int = pydantic.Field(ge=1, le=9, description="How many to take.")
        more_ids: Ids | None = None
        note: str | None = None
        greeting: str = "hello"
        letter: str = pydantic.Field("", max_length=1_000)
        share: float = 0.5
        loud: bool = True
        tone: Literal["formal", "friendly"] = "formal"
        level: Literal[1, 2] | None = None
        since: dt.date | None = None
        token: pydantic.SecretStr = pydantic.SecretStr("env:CONSOLE_TEST_TOKEN")


class Private(RowBackfill):
    """For engineers alone."""

    name = "private"
    breaker_ratio = 1

    def collection(self):
        return sa.select(items)

    def process(self, row):
        if row.name != "item":
            raise ValueError(f"cannot take {row.name}")
        return {"n": row.n + 1}


class Send(EffectBackfill):
    name = "send"

    def collection(self):
        return sa.select(items)

    def perform(self, row):
        if row.name != "item":
            raise TimeoutError("no answer")
        return {"n": row.n + 1}


ALL = [Chosen, BySlug, PerShop, EveryField, Private, Send]
