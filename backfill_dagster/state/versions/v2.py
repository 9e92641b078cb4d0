"""Adds nullable columns only, so a worker of version 1 that is still running is not disturbed."""

import sqlalchemy as sa
from alembic.operations import Operations

from backfill_dagster.state.columns import Document
from backfill_dagster.state.versions import add_column


def upgrade(operations: Operations) -> None:
    add_column(operations, "backfill_requests", sa.Column("retry", Document))
    add_column(operations, "backfill_requests", sa.Column("advice", Document))
    add_column(operations, "backfill_failures", sa.Column("released", sa.Boolean))
    add_column(operations, "backfill_shards", sa.Column("batch_open", sa.Boolean))
    add_column(operations, "backfill_shards", sa.Column("pass_total", sa.BigInteger))
    add_column(operations, "backfill_shards", sa.Column("pass_handled", sa.BigInteger))
    add_column(operations, "backfill_shards", sa.Column("in_flight", sa.Integer))
    add_column(operations, "backfill_failures", sa.Column("claimed_by", sa.String(16)))
    add_column(operations, "backfill_runs", sa.Column("next_call_at", sa.Double))
    add_column(operations, "backfill_runs", sa.Column("calls_held_until", sa.Double))
    add_column(operations, "backfill_runs", sa.Column("code", sa.String(16)))
    add_column(operations, "backfill_runs", sa.Column("passes", Document))
    add_column(operations, "backfill_runs", sa.Column("reopened", sa.Boolean))

    # Version 1 hid the released rows of a cancelled run, and marked them only by their error.
    failures = sa.table("backfill_failures", sa.column("run_id"), sa.column("error"), sa.column("released"))
    runs = sa.table("backfill_runs", sa.column("id"), sa.column("status"), sa.column("superseded"))
    cancelled = sa.select(runs.c.id).where(runs.c.status == "cancelled", runs.c.superseded == sa.false())
    hidden = [failures.c.run_id.in_(cancelled), sa.func.substr(failures.c.error, 1, 11) == "Released by"]
    operations.execute(failures.update().where(*hidden).values(released=sa.true()))
