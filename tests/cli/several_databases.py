"""A code location on two databases."""

import os

import dagster as dg

from backfill_dagster import DatabaseResource, LagMonitor, build_definitions
from tests.support.items import BumpObjects


class Lagging(LagMonitor):
    def lag_seconds(self):
        return float(os.environ.get("BILLING_LAG", "0"))


class Users(BumpObjects):
    name = "users"


class Invoices(BumpObjects):
    name, database = "invoices", "billing"


class Later(BumpObjects):
    name, after = "later", [Invoices]


defs = build_definitions(
    [Users, Invoices, Later],
    database=DatabaseResource(url=dg.EnvVar("DATABASE_URL")),
    databases={"billing": DatabaseResource(url=dg.EnvVar("BILLING_URL"), production=True)},
    lag_monitors={"billing": Lagging()},
)
