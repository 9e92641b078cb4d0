"""The code location of the tests of Dagster's UI. Each backfill has a hundred items of its own."""

import dagster as dg

from backfill_dagster import DatabaseResource, LagMonitor, build_definitions
from tests.orchestration.location import Bump
from tests.support.items import items


class Hundred(Bump):
    lease_seconds = 5

    def collection(self):
        return super().collection().where(items.c.id.between(self.first, self.first + 99))


class Pausing(Hundred):
    name, first = "pausing", 1


class Failing(Hundred):
    name, first = "failing", 101

    def process(self, row):
        if row.name == "priceless":
            raise ValueError(f"item {row.id} has no price")
        return super().process(row)

    def verify(self):
        return True


class Held(Hundred):
    name, first = "held", 201


class Purge(Hundred):
    name, first = "purge", 301

    def tenants(self):
        return ["acme", "zenith"]


@dg.asset(deps=["purge"])
def after_purge(): ...


@dg.asset
def unrelated(): ...


defs = dg.Definitions.merge(
    build_definitions(
        [Pausing, Failing, Held, Purge],
        database=DatabaseResource(url=dg.EnvVar("DATABASE_URL")),
        lag_monitor=LagMonitor(
            replica_urls=[dg.EnvVar("REPLICA_URL")], lag_soft=2, lag_hard=3, slow_batch_multiplier=0
        ),
    ),
    dg.Definitions([after_purge, unrelated], executor=dg.in_process_executor),
)
