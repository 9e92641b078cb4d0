"""What every op does around its call to the engine: build the launch, and end in Dagster's terms."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import dagster as dg
import sqlalchemy as sa

from backfill_dagster.advice import Wording, for_terminal
from backfill_dagster.backfill import Backfill
from backfill_dagster.engine import control
from backfill_dagster.engine.execute import back_off, stop_run
from backfill_dagster.engine.launch import Launch, local_user
from backfill_dagster.engine.shard import AttemptFailed
from backfill_dagster.engine.signals import stop_signals
from backfill_dagster.engine.target import Deployment, has_tenants, open_target
from backfill_dagster.errors import BackfillError, InvalidBackfill, InvalidInput, Refused
from backfill_dagster.orchestration import compat, config, names, reporting
from backfill_dagster.orchestration.catalog import Catalog
from backfill_dagster.privacy import scrub
from backfill_dagster.status import Launcher, Stop, StopCode

TERMINATED = Stop(StopCode.TERMINATED, "Terminated in Dagster.")
CANCELED = {dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED}
POLL_SECONDS = 1
REFUSAL = "refusal"  # the key, in a failure's metadata, of the refusal's class


def resource_keys(cls: type[Backfill]) -> set[str]:
    return {names.CATALOG, names.DATABASE, names.LAG_MONITOR, *cls.required_resource_keys}


def run_step[Result](
    context: dg.OpExecutionContext, cls: type[Backfill], body: Callable[[Launch], Result]
) -> Result:
    """Errors are raised outside the handlers, so that Dagster stores no cause that could quote a row."""
    deployment, launch = _deployment(context, cls), None
    ending: Exception
    with deployment.databases, stop_signals() as signalled:
        try:
            launch = _launch(context, cls, deployment, _interruption(context, signalled))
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
            ending = failure(context, error)
        except KeyboardInterrupt:
            ending = failure(context, BackfillError("Interrupted. The batch in flight was rolled back."))
        except Exception as error:
            problem = launch.target.describe(error) if launch else scrub(repr(error))
            ending = failure(context, BackfillError(f"{problem.rstrip('.')}. Launch it again to resume."))
    raise ending


def failure(context: dg.OpExecutionContext, error: BackfillError) -> Exception:
    """An ending that Dagster must not retry, as a step or as a run."""
    compat.forbid_run_retry(context.instance, context.run_id)
    message, kind = error.worded(wording_of(context.run)), type(error).__name__
    metadata = reporting.figures(error.summary) if error.summary else {}
    if isinstance(error, Refused):
        metadata[REFUSAL] = kind
    return compat.without_traceback(dg.Failure(message, metadata, allow_retries=False), message, kind)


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
        run = instance.get_run_by_id(run_id)
        return bool(run and run.status in CANCELED)
    return False


def _deployment(context: dg.OpExecutionContext, cls: type[Backfill]) -> Deployment:
    resources = {key: getattr(context.resources, key) for key in resource_keys(cls)}
    catalog: Catalog = resources[names.CATALOG]
    deployment = catalog.deployment_on(
        resources[names.DATABASE], resources[names.LAG_MONITOR], resources, context.log
    )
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
    automatic = names.AUTOMATIC_TAG in tags or compat.RETRY_NUMBER_TAG in tags
    return Launch(
        open_target(cls, deployment, tenant),
        spec,
        actor_of(run),
        Launcher.AUTOMATIC if automatic else Launcher.PERSON,
        id=run.run_id,
        origin=compat.first_run_id(run),
        request_id=tags.get(names.REQUEST_TAG),
        interruption=interruption,
    )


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
