"""The one sensor: it reports events, keeps partitions in step, serves the queue and heals runs."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import dagster as dg
import sqlalchemy as sa

from backfill_dagster.engine.target import Deployment, Target, all_targets, has_tenants
from backfill_dagster.errors import BackfillError, Unreachable
from backfill_dagster.events import Event
from backfill_dagster.orchestration import compat, names
from backfill_dagster.orchestration.catalog import Catalog
from backfill_dagster.orchestration.outbox import EVENTS_AT_ONCE, Outbox
from backfill_dagster.orchestration.relaunch import (
    WORKERLESS_SECONDS,
    PendingLaunch,
    Relauncher,
    end_if_dead,
    silent_runs,
)
from backfill_dagster.spec import Action
from backfill_dagster.state.queue import QueuedLaunch
from backfill_dagster.state.runs import Run
from backfill_dagster.status import Scope, Status, counted

INTERVAL = 5
BUDGET = 6.0  # seconds of a tick. The next one starts with the databases that this one did not reach.
AT_ONCE = 8


@dataclass(frozen=True)
class Backlog:
    """What one database holds for the sensor."""

    events: list[Event]
    pending: list[PendingLaunch]


def backfill_sensor(
    catalog: Catalog, jobs: Sequence[Any], keys: Mapping[str, dg.AssetKey]
) -> dg.SensorDefinition:
    @dg.sensor(
        name=names.SENSOR,
        description="Reports the events of backfills, launches queued ones, and relaunches dead ones.",
        jobs=jobs,
        minimum_interval_seconds=INTERVAL,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def sensor(context):  # type: ignore[no-untyped-def]
        located = catalog.among(compat.location_resources(context))
        try:
            with located.deployment() as deployment:
                return Tick(context, located, deployment, keys).run()
        except BackfillError as error:
            return dg.SkipReason(str(error))

    return sensor


class Tick:
    def __init__(
        self,
        context: dg.SensorEvaluationContext,
        catalog: Catalog,
        deployment: Deployment,
        keys: Mapping[str, dg.AssetKey],
    ) -> None:
        self._deadline = time.monotonic() + BUDGET
        self._context, self._catalog, self._deployment = context, catalog, deployment
        memory = json.loads(context.cursor or "{}")
        self._start: int = memory.get("start", 0)
        self._silent_since = {
            key: at
            for key, at in memory.get("silent_since", {}).items()
            if time.time() - at < 4 * WORKERLESS_SECONDS
        }
        self._relauncher = Relauncher(context.instance, self._silent_since)
        self._outbox = Outbox(context.instance, keys, memory.get("sent", {}))
        self._location = compat.location_of_sensor(context)
        self._requests: list[dg.RunRequest] = []
        self._problems: list[str] = []

    def run(self) -> dg.SensorResult:
        groups = self._targets_by_address()
        # Listing tenants in databases that do not answer may have taken all the time of those that do.
        self._deadline = max(self._deadline, time.monotonic() + BUDGET / 2)
        start = self._start % max(len(groups), 1)
        targets = {target.scope: target for group in groups for target in group}
        visited = self._visit(groups[start:] + groups[:start], targets)
        self._end_dead_runs(targets)
        trouble = " ".join(list(dict.fromkeys(self._problems))[:3])
        if trouble:
            self._context.log.warning("%s: %s", counted(len(self._problems), "problem"), trouble)
        events = self._outbox.events
        report = f"Reported {counted(len(events), 'event')} "
        report += f"from {visited:,} of {counted(len(groups), 'database')}."
        following = start + visited if visited < len(groups) else 0
        memory = {"start": following, "silent_since": self._silent_since, "sent": self._outbox.sent}
        return dg.SensorResult(
            run_requests=self._requests,
            skip_reason=None if self._requests else f"{report} {trouble}".strip(),
            asset_events=events,
            cursor=json.dumps(memory),
        )

    def _targets_by_address(self) -> list[list[Target]]:
        """Group without opening a database: making a pool for each of a thousand would outlast the tick."""
        groups: dict[object, list[Target]] = {}
        down: set[str | None] = set()  # Each try to connect there may take seconds.
        for cls in self._catalog.backfills.values():
            if has_tenants(cls) and cls.database in down:
                continue
            with self._collecting_problems(Target(cls, self._deployment)):
                try:
                    targets = all_targets(cls, self._deployment)
                except Unreachable:
                    down.add(cls.database)
                    raise
                if has_tenants(cls):
                    self._keep_partitions(names.partitions_name(cls), [t.scope.tenant for t in targets])
                for target in targets:
                    with self._collecting_problems(target):
                        groups.setdefault((cls.database, target.address), []).append(target)
        return list(groups.values())

    def _keep_partitions(self, name: str, tenants: list[str]) -> None:
        """Partitions belong to the whole instance, so a second set records which location has each."""
        instance, claims_name = self._context.instance, f"{name}_claims"
        known = set(instance.get_dynamic_partitions(name))
        claims = {claim: json.loads(claim) for claim in instance.get_dynamic_partitions(claims_name)}
        own = [json.dumps([self._location, tenant]) for tenant in tenants]
        if unclaimed := [claim for claim in own if claim not in claims]:
            instance.add_dynamic_partitions(claims_name, unclaimed)
        if added := [tenant for tenant in tenants if tenant not in known]:
            instance.add_dynamic_partitions(name, added)
        others = {tenant for location, tenant in claims.values() if location != self._location}
        for claim in claims.keys() - own:
            location, tenant = claims[claim]
            if location == self._location:
                if tenant not in others:
                    instance.delete_dynamic_partition(name, tenant)
                instance.delete_dynamic_partition(claims_name, claim)

    def _visit(self, groups: list[list[Target]], targets: dict[Scope, Target]) -> int:
        """Serve the databases in turn until time is up, and say how many had their turn."""
        pool, visited = ThreadPoolExecutor(AT_ONCE), 0
        try:
            readings = [pool.submit(_read, group) for group in groups]
            for group, reading in zip(groups, readings, strict=True):
                if visited and time.monotonic() > self._deadline:
                    break
                visited += 1
                with self._collecting_problems(group[0]):
                    try:
                        backlog = reading.result(max(self._deadline - time.monotonic(), 1))
                    except TimeoutError:
                        raise BackfillError("Its database has not answered.") from None
                    for pending in backlog.pending:
                        self._dispatch(pending)
                    if not compat.may_be_preview(self._context):
                        self._outbox.serve(group, backlog.events, targets)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return visited

    def _dispatch(self, pending: PendingLaunch) -> None:
        if time.monotonic() < self._deadline + 1:
            with self._collecting_problems(pending.target):
                if request := self._relauncher.dispatch(pending):
                    self._requests.append(request)

    def _end_dead_runs(self, targets: dict[Scope, Target]) -> None:
        for scope, run in silent_runs(self._context.instance, self._catalog.backfills):
            if scope in targets and time.monotonic() < self._deadline + 2:
                with self._collecting_problems(targets[scope]):
                    end_if_dead(self._context.instance, targets[scope], run, self._location)

    @contextmanager
    def _collecting_problems(self, target: Target) -> Iterator[None]:
        """An error for one target is reported in the tick's message, and the tick goes on."""
        try:
            yield
        except BackfillError as error:
            self._problems.append(f"{target.scope}: {error}")
        except (sa.exc.SQLAlchemyError, OSError) as error:
            self._problems.append(f"{target.scope}: {target.describe(error)}.")


def _read(group: list[Target]) -> Backlog:
    targets = {target.scope: target for target in group}
    with group[0].store.reading() as state:
        # The last tick's events are among them, still unmarked.
        events = state.events.unemitted({scope.name for scope in targets}, 2 * EVENTS_AT_ONCE)
        requests, runs = state.queue.open(), {run.id: run for run in state.runs.running()}
        summaries = state.summaries.running() if runs else []
    running = {s.scope: (runs[s.run_id], s) for s in summaries if s.run_id in runs}
    driven = {request.scope for request in requests if request.action is Action.RUN}
    dead = [run for run, s in running.values() if s.status is Status.INTERRUPTED and run.scope not in driven]
    sources: list[Run | QueuedLaunch] = [*dead, *requests]
    pending = [
        PendingLaunch(targets[source.scope], source, *running.get(source.scope, (None, None)))
        for source in sources
        if source.scope in targets
    ]
    return Backlog(events, pending)
