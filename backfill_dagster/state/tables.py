"""The state schema as it is today. There are no foreign keys, whose locks would slow the batch loop.

A column that a later version added says so in `since`, and reads as NULL until the tables are migrated.
"""

import sqlalchemy as sa

from backfill_dagster.database.connect import STATE_TABLES
from backfill_dagster.state.columns import TABLE_OPTIONS, Document, LongText, Moment, Serial

metadata = STATE_TABLES

schema_version = sa.Table(
    "backfill_schema",
    metadata,
    sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
    **TABLE_OPTIONS,
)

runs = sa.Table(
    "backfill_runs",
    metadata,
    sa.Column("id", sa.String(16), primary_key=True),
    sa.Column("name", sa.String(100), nullable=False),
    sa.Column("tenant", sa.String(200), nullable=False),  # empty where there are no tenants
    sa.Column("number", sa.Integer, nullable=False),  # counts up within a name and tenant
    sa.Column("supplied_digest", sa.String(64), nullable=False),
    sa.Column("essential_digest", sa.String(64), nullable=False),
    sa.Column("signature", LongText, nullable=False),  # the table and key that the cursors refer to
    sa.Column("settings", Document, nullable=False),  # the latest launch's own, for automatic relaunches
    sa.Column("status", sa.String(20), nullable=False),
    sa.Column("stop_code", sa.String(20)),
    sa.Column("stop_reason", LongText),
    sa.Column("stopped_by", LongText),
    sa.Column("request_code", sa.String(20)),  # a stop that was asked for and has not yet happened
    sa.Column("request_reason", LongText),
    sa.Column("requested_by", LongText),
    sa.Column("total", sa.BigInteger, nullable=False),
    sa.Column("total_is_estimate", sa.Boolean, nullable=False),
    sa.Column("tried_before_launch", sa.BigInteger, nullable=False),  # where the breaker counts from
    sa.Column("failed_before_launch", sa.BigInteger, nullable=False),
    sa.Column("exceptions", sa.Integer, nullable=False),
    sa.Column("retry_until", Moment),
    sa.Column("retry_at", Moment),
    sa.Column("verified", sa.Boolean, nullable=False),
    sa.Column("verify_problem", LongText),
    sa.Column("forgotten", sa.Boolean, nullable=False),
    sa.Column("superseded", sa.Boolean, nullable=False),  # a later run has the same parameters
    sa.Column("launch_id", sa.String(64), nullable=False),
    sa.Column("started_by", LongText, nullable=False),
    sa.Column("started_at", Moment, nullable=False),
    sa.Column("touched_at", Moment, nullable=False),
    sa.Column("finished_at", Moment),
    sa.Column("next_call_at", sa.Double, info={"since": 2}),  # seconds, by the server's clock
    sa.Column("calls_held_until", sa.Double, info={"since": 2}),
    sa.Column("code", sa.String(16), info={"since": 2}),  # a digest of the class that last worked on it
    sa.Column("passes", Document, info={"since": 2}),  # the rows that each catch-up pass set out to handle
    sa.Column("reopened", sa.Boolean, info={"since": 2}),  # it has completed before, so `after_run` has run
    sa.UniqueConstraint("name", "tenant", "number", name="backfill_runs_number"),
    sa.Index("backfill_runs_status", "status"),
    **TABLE_OPTIONS,
)

# Apart from the run, because an id list can be megabytes long.
parameters = sa.Table(
    "backfill_parameters",
    metadata,
    sa.Column("run_id", sa.String(16), primary_key=True),
    sa.Column("params", Document, nullable=False),
    sa.Column("unmatched_ids", Document, nullable=False),
    **TABLE_OPTIONS,
)

launches = sa.Table(
    "backfill_launches",
    metadata,
    sa.Column("id", sa.String(64), primary_key=True),
    sa.Column("name", sa.String(100), primary_key=True),
    sa.Column("tenant", sa.String(200), primary_key=True),
    sa.Column("run_id", sa.String(16), nullable=False),
    sa.Index("backfill_launches_run", "run_id"),
    **TABLE_OPTIONS,
)

# The tenants that live here, so that `require_done` can miss one that has never run.
rosters = sa.Table(
    "backfill_rosters",
    metadata,
    sa.Column("name", sa.String(100), primary_key=True),
    sa.Column("tenants", Document, nullable=False),
    **TABLE_OPTIONS,
)

shards = sa.Table(
    "backfill_shards",
    metadata,
    sa.Column("run_id", sa.String(16), primary_key=True),
    sa.Column("shard", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("cursor_key", LongText),  # NULL is before the first row
    sa.Column("last_key", LongText),
    sa.Column("finished", sa.Boolean, nullable=False),
    sa.Column("epoch", sa.BigInteger, nullable=False),  # counts workers
    sa.Column("sequence", sa.BigInteger, nullable=False),  # counts commits
    sa.Column("worker", sa.String(16)),
    sa.Column("worker_name", LongText),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("performing", sa.String(32)),  # only version 1 uses it
    sa.Column("batches", sa.BigInteger, nullable=False),
    sa.Column("processed", sa.BigInteger, nullable=False),
    sa.Column("changed", sa.BigInteger, nullable=False),
    sa.Column("failed", sa.BigInteger, nullable=False),
    sa.Column("skipped", sa.BigInteger, nullable=False),
    sa.Column("in_doubt", sa.BigInteger, nullable=False),
    sa.Column("rows_per_second", sa.Double),
    sa.Column("lag_seconds", sa.Double),
    sa.Column("throttle", LongText),
    sa.Column("batch_open", sa.Boolean, info={"since": 2}),  # effects have yet to commit `after_batch`
    sa.Column("pass_total", sa.BigInteger, info={"since": 2}),  # the rows of a pass other than the walk
    sa.Column("pass_handled", sa.BigInteger, info={"since": 2}),
    sa.Column("in_flight", sa.Integer, info={"since": 2}),  # rows that its worker has claimed and not settled
    **TABLE_OPTIONS,
)

# Apart from the shard, whose row is locked for the length of each batch.
heartbeats = sa.Table(
    "backfill_heartbeats",
    metadata,
    sa.Column("worker", sa.String(16), primary_key=True),
    sa.Column("expires", sa.Double, nullable=False),  # seconds, by the server's clock
    **TABLE_OPTIONS,
)

failures = sa.Table(
    "backfill_failures",
    metadata,
    sa.Column("run_id", sa.String(16), primary_key=True),
    sa.Column("key_digest", sa.String(32), primary_key=True),
    sa.Column("row_key", LongText, nullable=False),
    sa.Column("label", LongText, nullable=False),
    sa.Column("in_doubt", sa.Boolean, nullable=False),
    sa.Column("error", LongText, nullable=False),
    sa.Column("trace", LongText, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("failed_at", Moment, nullable=False),
    # True lists the row even if its run is abandoned. It is False once the latest run has taken the row over.
    sa.Column("released", sa.Boolean, info={"since": 2}),
    sa.Column("claimed_by", sa.String(16), info={"since": 2}),  # the worker that has yet to settle it
    sa.Index("backfill_failures_listing", "run_id", "in_doubt", "failed_at"),
    **TABLE_OPTIONS,
)

ledger = sa.Table(
    "backfill_ledger",
    metadata,
    sa.Column("scope_digest", sa.String(32), primary_key=True),
    sa.Column("key_digest", sa.String(32), primary_key=True),
    sa.Column("confirmed", sa.Boolean, nullable=False),
    sa.Column("run_id", sa.String(16), nullable=False),
    sa.Column("claimed_at", Moment, nullable=False),
    **TABLE_OPTIONS,
)

events = sa.Table(
    "backfill_events",
    metadata,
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
    # A flag, not a reader's cursor: positions are handed out before commits, which can come in any order.
    sa.Column("emitted", sa.Boolean, nullable=False),
    sa.Index("backfill_events_run", "run_id", "position"),
    sa.Index("backfill_events_unemitted", "emitted", "position"),
    **TABLE_OPTIONS,
)

requests = sa.Table(
    "backfill_requests",
    metadata,
    sa.Column("id", sa.String(16), primary_key=True),
    sa.Column("name", sa.String(100), nullable=False),
    sa.Column("tenant", sa.String(200), nullable=False),
    sa.Column("action", sa.String(20), nullable=False),
    sa.Column("params", Document, nullable=False),
    sa.Column("settings", Document, nullable=False),
    sa.Column("requested_by", LongText, nullable=False),
    sa.Column("requested_at", Moment, nullable=False),
    sa.Column("automatic", sa.Boolean, nullable=False, default=False),  # an operator asked for it
    sa.Column("launches", sa.Integer, nullable=False),
    sa.Column("launch_id", sa.String(64)),
    sa.Column("run_id", sa.String(16)),
    sa.Column("closed_at", Moment),
    sa.Column("refusal", LongText),
    sa.Column("report", Document),
    sa.Column("retry", Document, info={"since": 2}),  # which failed rows, where not all
    sa.Column("advice", Document, info={"since": 2}),  # the next steps after the refusal
    sa.Index("backfill_requests_open", "closed_at"),
    sa.Index("backfill_requests_scope", "name", "tenant", "requested_at"),
    **TABLE_OPTIONS,
)
