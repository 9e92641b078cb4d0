"""What the sensor does about Dagster runs: it launches queued work and dead runs, and ends killed ones.

A pending launch is a queued request, or a run whose worker died. The Dagster runs made for it carry its key
in a tag. Another is launched only when the last of them is over, and so is the launch that held the run.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass

import dagster as dg

from backfill_dagster.engine import control
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.target import Target
from backfill_dagster.errors import Refused
from backfill_dagster.events import EventKind
from backfill_dagster.orchestration import compat, names
from backfill_dagster.orchestration.config import request_for
from backfill_dagster.orchestration.step import TERMINATED, was_terminated
from backfill_dagster.settings import GUARD_SETTINGS
from backfill_dagster.spec import Action, LaunchSpec
from backfill_dagster.state.queue import QueuedLaunch
from backfill_dagster.state.runs import Run
from backfill_dagster.status import Scope, Status, Stop, StopCode, Summary, counted

LEASES_OF_SILENCE = 20  # before a dead worker's Dagster run, which may yet retry the step, is given up
SILENT_SECONDS = 120  # without an event; a working step has one every few seconds
WORKERLESS_SECONDS = 900  # for a Dagster run with no worker, which may be in a hook or waiting for a slot
MISFIRES = 3  # Dagster runs in a row that may end without taking a pending launch up
FIRST_SLICE_ONLY = {"fresh", "resume", "force"}


@dataclass(frozen=True)
class PendingLaunch:
    target: Target
    source: QueuedLaunch | Run
    run: Run | None  # the scope's run whose status is `running`
    summary: Summary | None  # of that run

    @property
    def request(self) -> QueuedLaunch | None:
        return self.source if isinstance(self.source, QueuedLaunch) else None

    @property
    def key(self) -> str:
        if isinstance(self.source, QueuedLaunch):
            return f"request/{self.source.id}"
        return f"heal/{self.source.id}/{self.source.launch_id}"


class Relauncher:
    """`silent_since` is the sensor's memory of when it first saw each Dagster run with no sign of life."""

    def __init__(self, instance: dg.DagsterInstance, silent_since: dict[str, float]) -> None:
        self._instance, self._silent_since = instance, silent_since

    def dispatch(self, pending: PendingLaunch) -> dg.RunRequest | None:
        decision = self._decide(pending)
        if decision is None or not _still_stands(pending):
            return None
        if isinstance(decision, Stop):
            _give_up(pending, decision)
            return None
        return decision

    def _decide(self, pending: PendingLaunch) -> dg.RunRequest | Stop | None:
        """Launch, give up, or wait."""
        request, run, summary = pending.request, pending.run, pending.summary
        action = request.action if request else Action.RUN
        if summary and summary.workers and action is not Action.DRY_RUN:
            return None
        records = self._instance.get_run_records(
            dg.RunsFilter(tags={names.PENDING_TAG: pending.key}), limit=1
        )
        last = records[0].dagster_run if records else None
        if was_terminated(last):
            return TERMINATED
        if last and not self._is_over(last, pending):
            return None
        if action is Action.RUN and run and not (last and last.run_id == run.launch_id):
            holder = self._instance.get_run_by_id(run.launch_id)
            if was_terminated(holder) and not request:
                return TERMINATED
            if not self._has_let_go(holder, pending, run):
                return None
        misfires = 0
        if last and not (action is Action.RUN and request and request.launch_id == last.run_id):
            misfires = int(last.tags.get(names.MISFIRES_TAG, 0)) + 1
            if misfires >= MISFIRES:
                reason = (
                    f"Dagster could not start it in {counted(misfires, 'run')}. See the log of {last.run_id}."
                )
                return Stop(StopCode.ERROR, reason)
        tags = {names.PENDING_TAG: pending.key, names.MISFIRES_TAG: str(misfires)}
        try:
            return _run_request(pending, f"{pending.key}/{last.run_id if last else ''}", tags)
        except Refused as refusal:  # the class has changed since
            return Stop(StopCode.ERROR, refusal.facts)

    def _has_let_go(self, holder: dg.DagsterRun | None, pending: PendingLaunch, run: Run) -> bool:
        """Whether the launch that last took the run up will do no more."""
        if pending.summary and pending.summary.status is Status.RUNNING:
            return False  # it is between two steps, or waiting to retry
        if holder:
            return self._is_over(holder, pending)
        # It ran outside this Dagster instance, so only its silence can tell.
        return self._silent_for(run.launch_id, pending) > _silence_allowed(pending.target, run)

    def _is_over(self, dagster_run: dg.DagsterRun, pending: PendingLaunch) -> bool:
        if dagster_run.is_finished:
            if dagster_run.tags.get(compat.WILL_RETRY_TAG) != "true":
                return True
            if retry := self._instance.get_run_by_id(dagster_run.tags.get(compat.RETRIED_BY_TAG, "")):
                return self._is_over(retry, pending)
            return self._silent_for(dagster_run.run_id, pending) > WORKERLESS_SECONDS
        if dagster_run.status is dg.DagsterRunStatus.QUEUED:
            return False
        run, allowed = pending.run, float(WORKERLESS_SECONDS)
        if run and run.launch_id == dagster_run.run_id and _has_only_dead_workers(pending.target):
            allowed = _silence_allowed(pending.target, run)
        if self._silent_for(dagster_run.run_id, pending) <= allowed:
            return False
        _declare_dead(self._instance, dagster_run)
        return True

    def _silent_for(self, launch_id: str, pending: PendingLaunch) -> float:
        """Any batch, attempt or Dagster event starts the wait again."""
        record, summary = compat.latest_record(self._instance, launch_id), pending.summary
        key = f"{launch_id} {summary and (summary.batches, summary.attempts)} {record and record.storage_id}"
        return time.time() - self._silent_since.setdefault(key, time.time())


def silent_runs(instance: dg.DagsterInstance, jobs: Collection[str]) -> list[tuple[Scope, dg.DagsterRun]]:
    """Dagster runs that may have been killed. Left as started, each would hold a place in the run queue."""
    started = dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING])
    return [
        (Scope(run.job_name, run.tags.get(compat.PARTITION_TAG, "")), run)
        for run in (record.dagster_run for record in instance.get_run_records(started))
        if run.job_name in jobs and _silence(instance, run) > SILENT_SECONDS
    ]


def end_if_dead(
    instance: dg.DagsterInstance, target: Target, silent: dg.DagsterRun, location: str | None
) -> None:
    """A job's name proves nothing: the run is ours if our state knows it, or if our location launched it.

    A Dagster run that still holds a running run is left to `Relauncher`, which replaces it as well.
    """
    with target.store.reading() as state:
        run = state.runs.of_launch(target.scope, silent.run_id)
    is_ours = location is not None and compat.location_of_run(silent) == location
    holds_the_run = run and run.status is Status.RUNNING and run.launch_id == silent.run_id
    overdue = run or (is_ours and _silence(instance, silent) > WORKERLESS_SECONDS)
    if overdue and not (holds_the_run or control.status(target).workers):
        _declare_dead(instance, silent)


def _declare_dead(instance: dg.DagsterInstance, run: dg.DagsterRun) -> None:
    compat.end_dead_run(instance, run, "The process of this run died. Its committed batches stand.")


def _silence(instance: dg.DagsterInstance, run: dg.DagsterRun) -> float:
    record = compat.latest_record(instance, run.run_id)
    return time.time() - record.timestamp if record else 0


def _silence_allowed(target: Target, run: Run) -> float:
    launch = Launch(target, LaunchSpec(settings=run.settings))
    try:
        return LEASES_OF_SILENCE * launch.settings_for(target.instance()).lease_seconds
    except Refused:  # a setting's method needs the run's parameters
        return LEASES_OF_SILENCE * launch.spec.choices.lease_seconds


def _has_only_dead_workers(target: Target) -> bool:
    with target.store.reading() as state:
        held = state.shards.held(target.scope)
    return bool(held) and not any(shard.alive for shard in held)


def _still_stands(pending: PendingLaunch) -> bool:
    """A Dagster run may have moved it on and ended since the state was read."""
    with pending.target.store.reading() as state:
        find = state.queue.find if pending.request else state.runs.find
        return find(pending.source.id) == pending.source


def _give_up(pending: PendingLaunch, stop: Stop) -> None:
    request = pending.request
    run_id = request.run_id if request else pending.source.id
    with pending.target.transaction() as state:
        if request:
            state.queue.close(request.id, refusal=Refused(stop.reason))
        if not run_id:
            state.record_event(EventKind.NOTE, None, f"The queued request was dropped. {stop.reason}")
        elif not state.shards.live(state.scope):
            run = state.runs.get(run_id)
            if request or run.launch_id == pending.source.launch_id:
                state.stop(run, stop)


def _run_request(pending: PendingLaunch, run_key: str, tags: dict[str, str]) -> dg.RunRequest:
    source, target = pending.source, pending.target
    run_id = source.run_id if isinstance(source, QueuedLaunch) else source.id
    if isinstance(source, QueuedLaunch):
        tags |= {names.REQUEST_TAG: source.id}
        if run_id is None:
            tags |= {names.ACTOR_TAG: source.requested_by[:200]}
            return request_for(target.cls, source.spec(), target.tenant, run_key, tags)
    # These have no say once the run has started. `run_backfill` may have stored the guards' settings.
    spent = FIRST_SLICE_ONLY | GUARD_SETTINGS
    spec = LaunchSpec(settings={k: v for k, v in source.settings.items() if k not in spent}, run_id=run_id)
    tags |= {names.AUTOMATIC_TAG: "true", names.ACTOR_TAG: f"the sensor {names.SENSOR}"}
    return request_for(target.cls, spec, target.tenant, run_key, tags)
