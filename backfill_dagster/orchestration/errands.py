"""What the sensor launches: the next slice of a queued request, or a run whose worker died."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

import dagster as dg

from backfill_dagster.engine.journal import journal
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.target import Target
from backfill_dagster.errors import Refused
from backfill_dagster.events import EventKind
from backfill_dagster.orchestration import names
from backfill_dagster.orchestration.config import LaunchConfig, RetryChoice
from backfill_dagster.orchestration.reaping import PATIENCE, declare_dead
from backfill_dagster.orchestration.requests import request_for
from backfill_dagster.orchestration.step import CANCELED, TERMINATED
from backfill_dagster.settings import GUARD_SETTINGS
from backfill_dagster.state import liveness, queue, runs
from backfill_dagster.state.queue import Request
from backfill_dagster.state.runs import Run
from backfill_dagster.status import Status, Stop, StopCode, Summary

LEASES_OF_SILENCE = 20  # before a dead worker's Dagster run, which may yet retry the step, is given up
MISFIRES = 3
FIRST_SLICE_ONLY = {"fresh", "resume", "force"}


@dataclass(frozen=True)
class Errand:
    target: Target
    run: Run | None  # the scope's run whose status is `running`
    summary: Summary | None  # of that run
    request: Request | None

    @property
    def key(self) -> str:
        """It changes whenever a Dagster run takes the errand up."""
        if self.request:
            return f"request/{self.request.id}"
        assert self.run
        return f"heal/{self.run.id}/{self.run.launch_id}"


class Dispatcher:
    """`silent_since` is the sensor's memory of when it first saw each Dagster run with no sign of life."""

    def __init__(self, instance: dg.DagsterInstance, silent_since: dict[str, float]) -> None:
        self._instance, self._silent_since = instance, silent_since

    def dispatch(self, errand: Errand) -> dg.RunRequest | None:
        decision = self._decide(errand)
        if decision is None or not _still_stands(errand):
            return None
        if isinstance(decision, Stop):
            _give_up(errand, decision)
            return None
        return decision

    def _decide(self, errand: Errand) -> dg.RunRequest | Stop | None:
        """Launch, give up, or wait."""
        request, summary = errand.request, errand.summary
        walks = request is None or request.action == "run"
        if summary and summary.workers and not (request and request.action == "dry_run"):
            return None
        latest = self._instance.get_runs(dg.RunsFilter(tags={names.ERRAND_TAG: errand.key}), limit=1)
        last = latest[0] if latest else None
        if last and last.status in CANCELED:
            return TERMINATED
        if last and not self._is_over(last, errand):
            return None
        if walks and errand.run and not (last and last.run_id == errand.run.launch_id):
            holder = self._instance.get_run_by_id(errand.run.launch_id)
            if holder and holder.status in CANCELED and not request:
                return TERMINATED
            if not self._has_let_go(holder, errand):
                return None
        took_it_up = last is None or (walks and request is not None and request.launch_id == last.run_id)
        misfires = 0 if last is None or took_it_up else int(last.tags.get(names.MISFIRES_TAG, 0)) + 1
        if last and misfires >= MISFIRES:
            reason = f"Dagster could not start it in {misfires} runs. See the log of run {last.run_id}."
            return Stop(StopCode.ERROR, reason)
        tags = {names.ERRAND_TAG: errand.key, names.MISFIRES_TAG: str(misfires)}
        try:
            return _run_request(errand, f"{errand.key}/{last.run_id if last else ''}", tags)
        except Refused as refusal:  # the class has changed since
            return Stop(StopCode.ERROR, str(refusal))

    def _has_let_go(self, holder: dg.DagsterRun | None, errand: Errand) -> bool:
        """Whether the launch that last took the run up will do no more."""
        assert errand.run
        assert errand.summary
        if errand.summary.status is Status.RUNNING:
            return False  # between two steps, or waiting to retry
        if holder:
            return self._is_over(holder, errand)
        return self._silent_for(errand.run.launch_id, errand) > self._margin(errand)  # it ran elsewhere

    def _is_over(self, run: dg.DagsterRun, errand: Errand) -> bool:
        if run.is_finished:
            if run.tags.get(names.WILL_RETRY_TAG) != "true":
                return True
            if retry := self._instance.get_run_by_id(run.tags.get(names.RETRIED_BY_TAG, "")):
                return self._is_over(retry, errand)
            return self._silent_for(run.run_id, errand) > PATIENCE
        if run.status is dg.DagsterRunStatus.QUEUED:
            return False
        died = bool(errand.run and errand.run.launch_id == run.run_id and _has_dead_worker(errand))
        if self._silent_for(run.run_id, errand) <= (self._margin(errand) if died else PATIENCE):
            return False
        declare_dead(self._instance, run)
        return True

    def _silent_for(self, launch_id: str, errand: Errand) -> float:
        """Any batch, attempt or Dagster event starts the wait again."""
        events = self._instance.get_records_for_run(launch_id, limit=1, ascending=False).records
        signs = [errand.summary and (errand.summary.batches, errand.summary.attempts)]
        key = f"{launch_id} {signs} {[event.storage_id for event in events]}"
        return time.time() - self._silent_since.setdefault(key, time.time())

    def _margin(self, errand: Errand) -> float:
        assert errand.run
        launch = Launch(errand.target, overrides=errand.run.settings)
        try:
            return LEASES_OF_SILENCE * launch.settings_for(errand.target.instance()).lease_seconds
        except Refused:  # a setting's method needs the run's parameters
            return LEASES_OF_SILENCE * launch.choices.lease_seconds


def _give_up(errand: Errand, stop: Stop) -> None:
    request, run = errand.request, errand.run
    run_id = request.run_id if request else run and run.id
    with journal(errand.target) as entries:
        if request:
            queue.close(entries.connection, request.id, refusal=stop.reason)
        if not run_id:
            entries.say(EventKind.NOTE, None, f"The queued request was dropped. {stop.reason}")
        elif not entries.live_shards():
            current = runs.get(entries.connection, run_id)
            if request or (run and current.launch_id == run.launch_id):
                entries.stop(current, stop)


def _still_stands(errand: Errand) -> bool:
    """A Dagster run may have moved it on and ended since the state was read."""
    request, run = errand.request, errand.run
    with errand.target.database.reading() as connection:
        if request:
            return queue.find(connection, request.id) == request
        return run is not None and runs.find(connection, run.id) == run


def _has_dead_worker(errand: Errand) -> bool:
    database = errand.target.database
    with database.reading() as connection:
        held = liveness.held_shards(database, connection, errand.target.scope)
    return bool(held) and not any(liveness.is_alive(database, shard) for shard in held)


def _run_request(errand: Errand, run_key: str, tags: dict[str, str]) -> dg.RunRequest:
    request, run, automatic = errand.request, errand.run, {names.AUTOMATIC_TAG: "true"}
    if request is None:
        assert run
        launch = LaunchConfig(settings=run.settings, run_id=run.id)
        tags |= automatic
    else:
        launch = LaunchConfig(request.params, request.settings)
        tags |= {names.REQUEST_TAG: request.id, names.ACTOR_TAG: request.requested_by[:200]}
        if request.action == "dry_run":
            launch = replace(launch, settings={**request.settings, "dry_run": True})
        elif request.action == "retry_failed":
            launch = replace(launch, retry_failed=RetryChoice())
        elif request.run_id:
            lasting = {name: v for name, v in request.settings.items() if name not in FIRST_SLICE_ONLY}
            launch = LaunchConfig(settings=lasting, run_id=request.run_id)
            tags |= automatic
    # A run begun by `run_backfill` may have stored these, and they have no say once it has started.
    settings = {name: value for name, value in launch.settings.items() if name not in GUARD_SETTINGS}
    return request_for(
        errand.target.cls, replace(launch, settings=settings), errand.target.tenant, run_key, tags
    )
