"""The first schema."""

from functools import partial

import sqlalchemy as sa
from alembic.operations import Operations

from backfill_dagster.state.columns import Document, LongText, Moment, Serial
from backfill_dagster.state.versions import create_table


def upgrade(operations: Operations) -> None:
    create = partial(create_table, operations)
    create(
        "backfill_schema",
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
    )
    create(
        "backfill_runs",
        sa.Column("id", sa.String(16), primary_key=True),
        sa.Column("name", sa.String(100), nullable=False),
        sa.Column("tenant", sa.String(200), nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("supplied_digest", sa.String(64), nullable=False),
        sa.Column("essential_digest", sa.String(64), nullable=False),
        sa.Column("signature", LongText, nullable=False),
        sa.Column("settings", Document, nullable=False),
        sa.Column("status", sa.String(20), nullable=False),
        sa.Column("stop_code", sa.String(20)),
        sa.Column("stop_reason", LongText),
        sa.Column("stopped_by", LongText),
        sa.Column("request_code", sa.String(20)),
        sa.Column("request_reason", LongText),
        sa.Column("requested_by", LongText),
        sa.Column("total", sa.BigInteger, nullable=False),
        sa.Column("total_is_estimate", sa.Boolean, nullable=False),
        sa.Column("tried_before_launch", sa.BigInteger, nullable=False),
        sa.Column("failed_before_launch", sa.BigInteger, nullable=False),
        sa.Column("exceptions", sa.Integer, nullable=False),
        sa.Column("retry_until", Moment),
        sa.Column("retry_at", Moment),
        sa.Column("verified", sa.Boolean, nullable=False),
        sa.Column("verify_problem", LongText),
        sa.Column("forgotten", sa.Boolean, nullable=False),
        sa.Column("superseded", sa.Boolean, nullable=False),
        sa.Column("launch_id", sa.String(64), nullable=False),
        sa.Column("started_by", LongText, nullable=False),
        sa.Column("started_at", Moment, nullable=False),
        sa.Column("touched_at", Moment, nullable=False),
        sa.Column("finished_at", Moment),
        sa.UniqueConstraint("name", "tenant", "number", name="backfill_runs_number"),
        sa.Index("backfill_runs_status", "status"),
    )
    create(
        "backfill_parameters",
        sa.Column("run_id", sa.String(16), primary_key=True),
        sa.Column("params", Document, nullable=False),
        sa.Column("unmatched_ids", Document, nullable=False),
    )
    create(
        "backfill_launches",
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("name", sa.String(100), primary_key=True),
        sa.Column("tenant", sa.String(200), primary_key=True),
        sa.Column("run_id", sa.String(16), nullable=False),
        sa.Index("backfill_launches_run", "run_id"),
    )
    create(
        "backfill_rosters",
        sa.Column("name", sa.String(100), primary_key=True),
        sa.Column("tenants", Document, nullable=False),
    )
    create(
        "backfill_shards",
        sa.Column("run_id", sa.String(16), primary_key=True),
        sa.Column("shard", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("cursor_key", LongText),
        sa.Column("last_key", LongText),
        sa.Column("finished", sa.Boolean, nullable=False),
        sa.Column("epoch", sa.BigInteger, nullable=False),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("worker", sa.String(16)),
        sa.Column("worker_name", LongText),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("performing", sa.String(32)),
        sa.Column("batches", sa.BigInteger, nullable=False),
        sa.Column("processed", sa.BigInteger, nullable=False),
        sa.Column("changed", sa.BigInteger, nullable=False),
        sa.Column("failed", sa.BigInteger, nullable=False),
        sa.Column("skipped", sa.BigInteger, nullable=False),
        sa.Column("in_doubt", sa.BigInteger, nullable=False),
        sa.Column("rows_per_second", sa.Double),
        sa.Column("lag_seconds", sa.Double),
        sa.Column("throttle", LongText),
    )
    create(
        "backfill_heartbeats",
        sa.Column("worker", sa.String(16), primary_key=True),
        sa.Column("expires", sa.Double, nullable=False),
    )
    create(
        "backfill_failures",
        sa.Column("run_id", sa.String(16), primary_key=True),
        sa.Column("key_digest", sa.String(32), primary_key=True),
        sa.Column("row_key", LongText, nullable=False),
        sa.Column("label", LongText, nullable=False),
        sa.Column("in_doubt", sa.Boolean, nullable=False),
        sa.Column("error", LongText, nullable=False),
        sa.Column("trace", LongText, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("failed_at", Moment, nullable=False),
        sa.Index("backfill_failures_listing", "run_id", "in_doubt", "failed_at"),
    )
    create(
        "backfill_ledger",
        sa.Column("scope_digest", sa.String(32), primary_key=True),
        sa.Column("key_digest", sa.String(32), primary_key=True),
        sa.Column("confirmed", sa.Boolean, nullable=False),
        sa.Column("run_id", sa.String(16), nullable=False),
        sa.Column("claimed_at", Moment, nullable=False),
    )
    create(
        "backfill_events",
        sa.Column("position", Serial, primary_key=True),
        sa.Column("id", sa.String(32), nullable=False),
        sa.Column("name", sa.String(100), nullable=False),
        sa.Column("tenant", sa.String(200), nullable=False),
        sa.Column("run_id", sa.String(16)),
        sa.Column("kind", sa.String(20), nullable=False),
        sa.Column("message", LongText, nullable=False),
        sa.Column("data", Document, nullable=False),
        sa.Column("actor", LongText),
        sa.Column("happened_at", Moment, nullable=False),
        sa.Column("emitted", sa.Boolean, nullable=False),
        sa.Index("backfill_events_run", "run_id", "position"),
        sa.Index("backfill_events_unemitted", "emitted", "position"),
    )
    create(
        "backfill_requests",
        sa.Column("id", sa.String(16), primary_key=True),
        sa.Column("name", sa.String(100), nullable=False),
        sa.Column("tenant", sa.String(200), nullable=False),
        sa.Column("action", sa.String(20), nullable=False),
        sa.Column("params", Document, nullable=False),
        sa.Column("settings", Document, nullable=False),
        sa.Column("requested_by", LongText, nullable=False),
        sa.Column("requested_at", Moment, nullable=False),
        sa.Column("automatic", sa.Boolean, nullable=False),
        sa.Column("launches", sa.Integer, nullable=False),
        sa.Column("launch_id", sa.String(64)),
        sa.Column("run_id", sa.String(16)),
        sa.Column("closed_at", Moment),
        sa.Column("refusal", LongText),
        sa.Column("report", Document),
        sa.Index("backfill_requests_open", "closed_at"),
        sa.Index("backfill_requests_scope", "name", "tenant", "requested_at"),
    )
