"""Reads runs as people should see them: a dead worker looks dead, and a stop request counts."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import timedelta

import sqlalchemy as sa

from backfill_dagster.state.columns import now
from backfill_dagster.state.connection import Condition, StateConnection, in_scope
from backfill_dagster.state.counters import Counters
from backfill_dagster.state.runs import IS_LATEST, Run, Runs
from backfill_dagster.state.shards import Shard, Shards
from backfill_dagster.state.tables import parameters, runs
from backfill_dagster.status import Scope, Status, Stop, Summary

HANDOVER = timedelta(seconds=60)  # allowed between one step of a launch and the next


class Summaries:
    """Lists of summaries leave out the parameters, and have the newest run of each scope first."""

    def __init__(self, state: StateConnection) -> None:
        self._state = state

    def of_run(self, run_id: str, *, params: bool = True) -> Summary:
        [summary] = self._where(runs.c.id == run_id)
        if params:
            for stored in self._state.rows(self._state.select(parameters, parameters.c.run_id == run_id)):
                given = {"params": stored.params, "unmatched_ids": stored.unmatched_ids}
                summary = summary.model_copy(update=given)
        return summary

    def latest(self, names: Collection[str]) -> list[Summary]:
        return self._where(runs.c.name.in_(names), IS_LATEST)

    def recent(self, scope: Scope, limit: int) -> list[Summary]:
        return self._where(in_scope(runs, scope), limit=limit)

    def not_superseded(self, name: str) -> list[Summary]:
        return self._where(runs.c.name == name, sa.not_(runs.c.superseded))

    def running(self) -> list[Summary]:
        return self._where(runs.c.status == Status.RUNNING.value)

    def failed(self) -> list[Summary]:
        """Runs that are out of attempts and have not been forgotten."""
        return self._where(runs.c.status == Status.FAILED.value, sa.not_(runs.c.forgotten))

    def _where(self, *conditions: Condition, limit: int | None = None) -> list[Summary]:
        if not (found := Runs(self._state).where(*conditions, limit=limit)):
            return []
        by_run = defaultdict(list)
        chosen = [runs.c.id.in_([run.id for run in found])] if limit else conditions
        for shard in Shards(self._state).where(*chosen):
            by_run[shard.run_id].append(shard)
        return [_summarise(run, by_run[run.id]) for run in found]


def _summarise(run: Run, parts: Sequence[Shard]) -> Summary:
    live = [shard for shard in parts if shard.alive]
    being_performed = Counters(in_doubt=-sum(shard.in_flight or 0 for shard in live))
    counters = sum((shard.counters for shard in parts), being_performed)
    status, stop = _status(run, parts, live)
    handled, rate = counters.tried + counters.skipped, sum(shard.rows_per_second or 0 for shard in live)
    # A worker notes a rate of zero only while the throttle holds it, and the others see the same lag.
    hold = next((shard.throttle for shard in live if shard.rows_per_second == 0), None)
    rate = 0 if hold else rate
    total, in_pass = run.total, next((shard for shard in live if shard.pass_total), None)
    if in_pass:
        handled, total = (in_pass.pass_handled or 0) - (in_pass.in_flight or 0), in_pass.pass_total or 0
    percent = (
        100.0 if status is Status.COMPLETED and not in_pass else min(99.9, 100 * handled / max(total, 1))
    )
    return Summary(
        **vars(counters),
        name=run.name,
        tenant=run.tenant or None,
        run_id=run.id,
        status=status,
        done=status is Status.COMPLETED and run.verified and not counters.left_over,
        total=run.total,
        total_is_estimate=run.total_is_estimate,
        pass_total=total if in_pass else None,
        pass_handled=handled if in_pass else None,
        percent=round(percent, 1),
        rows_per_second=round(rate, 1) if rate else None,
        eta_seconds=round(max(total - handled, 0) / rate, 1) if rate else None,
        stop_code=stop.code if stop else None,
        stop_reason=stop.reason if stop else None,
        stopped_by=stop.actor if stop else None,
        automatic=bool(stop and stop.code.rule.paused_itself),
        requested=run.stop_request.code if live and run.stop_request else None,
        verify_problem=run.verify_problem,
        workers=[str(shard.worker_name) for shard in live],
        attempts=max((shard.attempts for shard in parts), default=0),
        retry_at=run.retry_at,
        lag_seconds=max((shard.lag_seconds for shard in live if shard.lag_seconds is not None), default=None),
        throttle=hold or next((shard.throttle for shard in live if shard.throttle), None),
        holding=bool(hold),
        started_by=run.started_by,
        started_at=run.started_at,
        finished_at=run.finished_at,
        launch_id=run.launch_id,
    )


def _status(run: Run, parts: Sequence[Shard], live: Sequence[Shard]) -> tuple[Status, Stop | None]:
    if not live and (request := run.stop_request) and run.is_changed_by(request):
        return request.code.status, request
    if run.status is not Status.RUNNING or live:
        return run.status, run.stop
    died = any(shard.worker for shard in parts)
    abandoned = now() > (run.retry_at or run.touched_at) + HANDOVER
    return Status.INTERRUPTED if died or abandoned else Status.RUNNING, None
