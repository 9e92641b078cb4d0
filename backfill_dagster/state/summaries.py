"""Reads runs as people should see them: a dead worker looks dead, and a standing request counts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

import sqlalchemy as sa

from backfill_dagster.database.connect import Database
from backfill_dagster.state import liveness
from backfill_dagster.state.columns import now
from backfill_dagster.state.liveness import Shard
from backfill_dagster.state.runs import Run, standing_request
from backfill_dagster.state.tables import parameters, runs
from backfill_dagster.state.tally import Tally
from backfill_dagster.status import AUTOMATIC_PAUSES, Status, Stop, StopCode, Summary

HANDOVER = timedelta(seconds=60)  # allowed between one step of a launch and the next

_later = runs.alias("later")
LATEST_OF_SCOPE = ~sa.exists().where(
    _later.c.name == runs.c.name, _later.c.tenant == runs.c.tenant, _later.c.number > runs.c.number
)


def of_run(database: Database, connection: sa.Connection, run_id: str, *, params: bool = True) -> Summary:
    [summary] = matching(database, connection, runs.c.id == run_id)
    if not params:
        return summary
    stored = connection.execute(sa.select(parameters).where(parameters.c.run_id == run_id)).first()
    return summary.model_copy(
        update={"params": stored.params, "unmatched_ids": stored.unmatched_ids} if stored else {}
    )


def matching(
    database: Database,
    connection: sa.Connection,
    *conditions: sa.ColumnElement[bool],
    limit: int | None = None,
) -> list[Summary]:
    """Summaries without their parameters, newest first within each scope."""
    order = [runs.c.name, runs.c.tenant, runs.c.number.desc()]
    found = connection.execute(sa.select(runs).where(*conditions).order_by(*order).limit(limit)).all()
    if not found:
        return []
    by_run = defaultdict(list)
    chosen = [runs.c.id.in_([run.id for run in found])] if limit else conditions
    for shard in liveness.read_shards(database, connection, *chosen):
        by_run[shard.run_id].append(shard)
    return [_summarise(database, run, by_run[run.id]) for run in found]


def _summarise(database: Database, run: Run, parts: Sequence[Shard]) -> Summary:
    live = [shard for shard in parts if liveness.is_alive(database, shard)]
    tally = Tally.of(parts) + Tally(in_doubt=-sum(shard.performing is not None for shard in live))
    status, stop = _status(run, parts, live)
    handled, rate = tally.tried + tally.skipped, sum(shard.rows_per_second or 0 for shard in live)
    percent = 100.0 if status is Status.COMPLETED else min(99.9, 100 * handled / max(run.total, 1))
    return Summary(
        **vars(tally),
        name=run.name,
        tenant=run.tenant or None,
        run_id=run.id,
        status=status,
        done=status is Status.COMPLETED and run.verified and not tally.left_over,
        total=run.total,
        total_is_estimate=run.total_is_estimate,
        percent=round(percent, 1),
        rows_per_second=round(rate, 1) if rate else None,
        eta_seconds=round(max(run.total - handled, 0) / rate, 1) if rate else None,
        stop_code=stop.code if stop else None,
        stop_reason=stop.reason if stop else None,
        stopped_by=stop.actor if stop else None,
        automatic=bool(stop and stop.code in AUTOMATIC_PAUSES),
        requested=run.request_code if live else None,
        verify_problem=run.verify_problem,
        workers=[shard.worker_name for shard in live],
        attempts=max((shard.attempts for shard in parts), default=0),
        retry_at=run.retry_at,
        lag_seconds=max((shard.lag_seconds for shard in live if shard.lag_seconds is not None), default=None),
        throttle=next((shard.throttle for shard in live if shard.throttle), None),
        started_by=run.started_by,
        started_at=run.started_at,
        finished_at=run.finished_at,
        launch_id=run.launch_id,
    )


def _status(run: Run, parts: Sequence[Shard], live: Sequence[Shard]) -> tuple[Status, Stop | None]:
    if not live and (request := standing_request(run)):
        return request.code.status, request
    if run.status != Status.RUNNING or live:
        return Status(run.status), run.stop_code and Stop(
            StopCode(run.stop_code), run.stop_reason, run.stopped_by
        )
    died = any(shard.worker for shard in parts)
    abandoned = now() > (run.retry_at or run.touched_at) + HANDOVER
    return Status.INTERRUPTED if died or abandoned else Status.RUNNING, None
