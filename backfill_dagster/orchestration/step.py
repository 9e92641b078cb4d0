"""What every op does around its call to the engine: build the launch, and end in Dagster's terms."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import dagster as dg
import sqlalchemy as sa

from backfill_dagster.advice import NextStep, Wording, for_terminal
from backfill_dagster.backfill import Backfill
from backfill_dagster.engine import control
from backfill_dagster.engine.execute import back_off, stop_run
from backfill_dagster.engine.launch import Launch, local_user
from backfill_dagster.engine.shard import AttemptFailed
from backfill_dagster.engine.signals import stop_signals
from backfill_dagster.engine.target import Deployment, has_tenants, open_target
from backfill_dagster.engine.verification import can_be_asked
from backfill_dagster.errors import BackfillError, InvalidBackfill, InvalidInput, Refused
from backfill_dagster.orchestration import compat, config, names, reporting, selection
from backfill_dagster.orchestration.catalog import Catalog
from backfill_dagster.orchestration.row_errors import report_row_errors
from backfill_dagster.privacy import scrub
from backfill_dagster.status import Launcher, Stop, StopCode, Summary

TERMINATED = Stop(StopCode.TERMINATED, "Terminated in Dagster.")
CANCELED = {dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED}
POLL_SECONDS = 1
REFUSAL = "refusal"  # the key, in a failure's metadata, of the refusal's class
PAUSED, CANCELLED, ALREADY_RUNNING = "Paused", "Cancelled", "Already running"


def resource_keys(cls: type[Backfill]) -> set[str]:
    verified = [earlier for earlier in cls.after if can_be_asked(earlier)]  # `after` runs their code too.
    wanted = {key for each in (cls, *verified) for key in each.required_resource_keys}
    return {names.CATALOG, *names.resources_of(cls.database), *wanted}


def run_step[Result](
    context: dg.OpExecutionContext, cls: type[Backfill], body: Callable[[Launch], Result]
) -> Result:
    """Errors are raised outside the handlers, so that Dagster stores no cause that could quote a row."""
    deployment, launch = deployment_of(context, cls), None
    ending: Exception
    with deployment.databases, stop_signals() as signalled:
        try:
            launch = _launch(context, cls, deployment, _interruption(context, signalled))
            _tag(context, launch)
            try:
                return body(launch)
            except AttemptFailed as failed:
                # Dagster's own wait is deaf to Ctrl-C, Terminate, pause and cancel, so the step waits here.
                back_off(launch, failed.delay)
                if launch.interruption():
                    return body(launch)
                # The engine counts the attempts, so Dagster is always allowed one more.
                again = dg.RetryRequested(context.retry_number + 1)
                ending = compat.without_traceback(again, failed.facts, type(failed).__name__)
        except BackfillError as error:
            if launch and isinstance(error, InvalidInput | InvalidBackfill):
                stop_own_run(launch, Stop(StopCode.ERROR, error.facts))
            errors = row_errors(context, launch, error.summary) if launch else {}
            ending = failure(context, error, errors)
        except KeyboardInterrupt:
            ending = failure(context, BackfillError("Interrupted. The batch in flight was rolled back."))
        except Exception as error:
            problem = launch.target.describe(error) if launch else scrub(repr(error))
            ending = failure(context, BackfillError(f"{problem.rstrip('.')}. Launch it again to resume."))
    raise ending


def failure(
    context: dg.OpExecutionContext, error: BackfillError, details: dict[str, Any] | None = None
) -> Exception:
    """An ending that Dagster must not retry, as a step or as a run."""
    compat.forbid_run_retry(context.instance, context.run_id)
    message, kind = error.worded(wording_of(context.run)), type(error).__name__
    metadata = (reporting.figures(error.summary) if error.summary else {}) | (details or {})
    if isinstance(error, Refused):
        metadata[REFUSAL] = kind
    if context.has_assets_def and (harmless := _harmless_stop(error)) and selection.is_alone(context):
        kind = harmless
        if harmless == PAUSED and wording_of(context.run) is reporting.for_dagster:
            message = f"{message} Pressing Re-execute on this run continues it too."
        _cancel(context, harmless, message)
    return compat.without_traceback(dg.Failure(message, metadata, allow_retries=False), message, kind)


def row_errors(context: dg.OpExecutionContext, launch: Launch, summary: Summary | None) -> dict[str, Any]:
    with suppress(BackfillError, sa.exc.DBAPIError):  # The ending matters more than its details.
        if summary and summary.left_over and not summary.workers:
            return report_row_errors(context, launch.target)
    return {}


def stop_own_run(launch: Launch, stop: Stop) -> None:
    """For an ending that no worker recorded. Left running, the run would be healed as if it had died."""
    with suppress(BackfillError, sa.exc.DBAPIError):
        summary = control.status(launch.target)
        if summary.launch_id == launch.id and not (summary.stop_code or summary.requested):
            stop_run(launch, stop)


def actor_of(run: dg.DagsterRun) -> str:
    if actor := _own_tags(run).get(names.ACTOR_TAG) or run.tags.get("user"):
        return actor
    for kind in ("schedule", "sensor"):
        if name := _own_tags(run).get(f"dagster/{kind}_name"):
            return f"the {kind} {name}"
    return "a Dagster user" if compat.came_through_dagsters_servers(run) else local_user()


def wording_of(run: dg.DagsterRun) -> Wording:
    """Advice is worded for where the person is: at the `backfill` command, or else in Dagster."""
    return for_terminal if names.TERMINAL_TAG in _own_tags(run) else reporting.for_dagster


def is_terminated(instance: dg.DagsterInstance, run_id: str) -> bool:
    with suppress(Exception):  # an outage of Dagster's storage is no reason to stop
        return was_terminated(instance.get_run_by_id(run_id))
    return False


def was_terminated(run: dg.DagsterRun | None) -> bool:
    return bool(run and run.status in CANCELED and run.tags.get(names.CANCELED_ITSELF_TAG) != run.run_id)


def deployment_of(context: dg.OpExecutionContext, cls: type[Backfill]) -> Deployment:
    resources = {key: getattr(context.resources, key) for key in resource_keys(cls)}
    catalog: Catalog = resources[names.CATALOG]
    database, lag_monitor = (resources[key] for key in names.resources_of(cls.database))
    deployment = catalog.deployment_on(cls.database, database, lag_monitor, resources, context.log)
    to_dagster = partial(reporting.report_to, context, wording_of(context.run))
    return replace(deployment, subscribers=[to_dagster, *catalog.subscribers])


def _launch(
    context: dg.OpExecutionContext,
    cls: type[Backfill],
    deployment: Deployment,
    interruption: Callable[[], Stop | None],
) -> Launch:
    run, tags = context.run, _own_tags(context.run)
    written = config.as_written(cls, deployment.defaults, run.run_config, context.op_config)
    spec = config.read(cls, deployment.defaults, written, typed=names.TERMINAL_TAG in tags)
    # In a job of several assets, the partition may be that of the others.
    tenant = run.tags.get(compat.PARTITION_TAG) if has_tenants(cls) or run.job_name == cls.name else None
    return Launch(
        open_target(cls, deployment, tenant),
        spec,
        actor_of(run),
        _launcher(context),
        id=run.run_id,
        origin=compat.first_run_id(run),
        request_id=tags.get(names.REQUEST_TAG),
        interruption=interruption,
    )


def _launcher(context: dg.OpExecutionContext) -> Launcher:
    run = context.run
    if compat.is_re_execution(run):
        # Whoever re-executes the very run that says "Paused" means to continue it.
        parent = context.instance.get_run_by_id(compat.parent_run_id(run))
        paused = parent and parent.tags.get(names.STOPPED_TAG) == PAUSED
        return Launcher.PERSON_WITH_RESUME if paused else Launcher.PERSON
    if names.AUTOMATIC_TAG in run.tags or compat.RETRY_NUMBER_TAG in run.tags:
        return Launcher.AUTOMATIC
    return Launcher.SCHEDULE if compat.is_from_automation(run) else Launcher.PERSON


def _tag(context: dg.OpExecutionContext, launch: Launch) -> None:
    """Mark a dry run, and correct the tags that were copied from another Dagster run."""
    found, tags = context.run.tags, {}
    dry_run = str(launch.spec.choices.dry_run).lower()
    if found.get(names.DRY_RUN_TAG, "false") != dry_run and selection.is_alone(context):
        tags[names.DRY_RUN_TAG] = dry_run
    if names.STOPPED_TAG in found and found.get(names.CANCELED_ITSELF_TAG) != context.run_id:
        tags[names.STOPPED_TAG] = "no"
    if tags:
        context.instance.add_run_tags(context.run_id, tags)


def _harmless_stop(error: BackfillError) -> str | None:
    """The name of an ending that is not green, and yet needs no mending."""
    if any(advice.step is NextStep.WAIT_OR_PAUSE for advice in error.advice):
        return ALREADY_RUNNING
    code = error.summary and (error.summary.requested or error.summary.stop_code)
    if any(advice.step is NextStep.FINISH_OR_CANCEL for advice in error.advice):
        return None  # The summary is that of a run with other parameters.
    return {StopCode.PAUSED: PAUSED, StopCode.CANCELLED: CANCELLED}.get(code) if code else None


def _cancel(context: dg.OpExecutionContext, why: str, message: str) -> None:
    """Dagster has no paused status. Canceled is the one that is neither green nor a failure."""
    if not is_terminated(context.instance, context.run_id):
        tags = {names.STOPPED_TAG: why, names.CANCELED_ITSELF_TAG: context.run_id}
        context.instance.add_run_tags(context.run_id, tags)
        compat.cancel_on_failure(context.instance, context.run, message)


def _own_tags(run: dg.DagsterRun) -> dict[str, str]:
    """A person's re-execution inherits the tags of its parent, and they are not true of it."""
    return {} if compat.is_re_execution(run) else dict(run.tags)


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
            stop = TERMINATED if is_terminated(context.instance, context.run_id) else signal
            asked_at = time.monotonic()
        return stop

    return ask
