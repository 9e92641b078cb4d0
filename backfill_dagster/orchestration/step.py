"""What every op does around its call to the engine: build the launch, and end in Dagster's terms."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import dagster as dg
import sqlalchemy as sa

from backfill_dagster.backfill import Backfill
from backfill_dagster.engine import control
from backfill_dagster.engine.attempts import AttemptFailed
from backfill_dagster.engine.execute import back_off, stop_run
from backfill_dagster.engine.launch import Launch, local_user
from backfill_dagster.engine.signals import stop_signals
from backfill_dagster.engine.target import Deployment, has_tenants, open_target
from backfill_dagster.errors import BackfillError, InvalidBackfill, InvalidInput
from backfill_dagster.orchestration import config, names, relay, reporting
from backfill_dagster.orchestration.catalog import Catalog
from backfill_dagster.orchestration.config import RetryChoice
from backfill_dagster.orchestration.endings import failure, retry
from backfill_dagster.privacy import scrub
from backfill_dagster.status import Stop, StopCode

Result = TypeVar("Result")

TERMINATED = Stop(StopCode.TERMINATED, "Terminated in Dagster.")
CANCELED = {dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED}
POLL_SECONDS = 1


@dataclass(frozen=True)
class Step:
    context: dg.OpExecutionContext
    launch: Launch
    retry_failed: RetryChoice | None


def resource_keys(cls: type[Backfill]) -> set[str]:
    return {names.DATABASE, names.LAG_MONITOR, *cls.required_resource_keys}


def run_step(
    context: dg.OpExecutionContext, catalog: Catalog, cls: type[Backfill], body: Callable[[Step], Result]
) -> Result:
    """Errors are raised outside the handlers, so that Dagster stores no cause that could quote a row."""
    deployment, launch = deployment_of(context, catalog), None
    ending: BaseException
    with deployment.databases, stop_signals() as signalled:
        try:
            given = config.read(cls, catalog.defaults, context.run.run_config)
            target = open_target(cls, deployment, _tenant(context.run, cls))
            launch = replace(
                _provenance(context.run, Launch(target, given.params, given.settings, run_id=given.run_id)),
                interruption=_interruption(context, signalled),
            )
            try:
                return body(Step(context, launch, given.retry_failed))
            except AttemptFailed as failed:
                # Dagster's own wait is deaf to Ctrl-C, Terminate, pause and cancel, so the step waits here.
                back_off(launch, failed.delay)
                if launch.interruption():
                    return body(Step(context, launch, given.retry_failed))
                ending = retry(context, failed)
        except BackfillError as error:
            if launch and isinstance(error, InvalidInput | InvalidBackfill):
                stop_own_run(launch, Stop(StopCode.ERROR, str(error)))
            ending = failure(context, error)
        except KeyboardInterrupt:
            ending = failure(context, BackfillError("Interrupted. The batch in flight was rolled back."))
        except Exception as error:
            problem = launch.target.describe(error) if launch else scrub(repr(error))
            ending = failure(context, BackfillError(f"{problem.rstrip('.')}. Launch it again to resume."))
    raise ending


def stop_own_run(launch: Launch, stop: Stop) -> None:
    """For an ending that no worker recorded. Left running, the run would be healed as if it had died."""
    with suppress(BackfillError, sa.exc.DBAPIError):
        summary = control.status(launch.target)
        if summary.launch_id == launch.id and not (summary.stop_code or summary.requested):
            stop_run(launch, stop)


def _tenant(run: dg.DagsterRun, cls: type[Backfill]) -> str | None:
    """In a job of several assets, the partition may be that of the others."""
    return run.tags.get(names.PARTITION_TAG) if has_tenants(cls) or run.job_name == cls.name else None


def deployment_of(context: dg.OpExecutionContext, catalog: Catalog) -> Deployment:
    resources = context.resources.original_resource_dict
    deployment = catalog.deployment_on(
        resources[names.DATABASE], resources[names.LAG_MONITOR], resources, context.log
    )
    deployment.subscribers = [partial(reporting.report_to, context), *relay.listeners(), *catalog.subscribers]
    return deployment


def actor_of(run: dg.DagsterRun) -> str:
    if actor := _own_tags(run).get(names.ACTOR_TAG) or run.tags.get("user"):
        return actor
    for kind in ("schedule", "sensor"):
        if name := _own_tags(run).get(f"dagster/{kind}_name"):
            return f"the {kind} {name}"
    return "a Dagster user" if run.remote_job_origin else local_user()


def _own_tags(run: dg.DagsterRun) -> dict[str, str]:
    """A person's re-execution inherits the tags of its parent, and they are not true of it."""
    by_hand = run.parent_run_id and names.RETRY_NUMBER_TAG not in run.tags
    return {} if by_hand else dict(run.tags)


def _provenance(run: dg.DagsterRun, launch: Launch) -> Launch:
    tags = _own_tags(run)
    return replace(
        launch,
        actor=actor_of(run),
        id=run.run_id,
        origin=run.root_run_id,
        request_id=tags.get(names.REQUEST_TAG),
        automatic=names.AUTOMATIC_TAG in tags or names.RETRY_NUMBER_TAG in tags,
    )


def _interruption(
    context: dg.OpExecutionContext, signalled: Callable[[], Stop | None]
) -> Callable[[], Stop | None]:
    """Terminate looks like Ctrl-C, or for a run from the command line sends no signal at all."""
    stop: Stop | None = None
    asked_at = time.monotonic()

    def ask() -> Stop | None:
        nonlocal stop, asked_at
        signal = signalled()
        if stop is None and (signal or time.monotonic() - asked_at > POLL_SECONDS):
            stop, asked_at = (
                TERMINATED if is_terminated(context.instance, context.run_id) else signal,
                time.monotonic(),
            )
        return stop

    return ask


def is_terminated(instance: dg.DagsterInstance, run_id: str) -> bool:
    with suppress(Exception):  # an outage of Dagster's storage is no reason to stop
        run = instance.get_run_by_id(run_id)
        return bool(run and run.status in CANCELED)
    return False
