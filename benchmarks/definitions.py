"""The code location that the Dagster benchmarks launch."""

from typing import Any

import dagster as dg
import sqlalchemy as sa

from backfill_dagster import Batch, BatchBackfill, DatabaseResource, build_definitions
from benchmarks.data import users
from benchmarks.jobs import Rows


class Count(BatchBackfill):
    """Not self-excluding, so a repeated row would show."""

    name = "count"

    def collection(self) -> sa.Select[Any]:
        return sa.select(users)

    def process_batch(self, batch: Batch) -> None:
        batch.update(n=users.c.n + 1)


defs = build_definitions(
    [Rows, Count], database=DatabaseResource(url=dg.EnvVar("DATABASE_URL")), max_rows=10**7
)
