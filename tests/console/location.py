"""The code location that the browser tests give to the daemon and to `backfill console`."""

import dagster as dg

from backfill_dagster import DatabaseResource, build_definitions
from tests.console import tasks

defs = build_definitions(tasks.ALL, database=DatabaseResource(url=dg.EnvVar("DATABASE_URL")))
