"""The job that pauses, resumes or cancels any backfill, since Dagster's UI has no button for it."""

import zlib
from collections.abc import Callable
from dataclasses import replace

import dagster as dg
import sqlalchemy as sa

from backfill_dagster.advice import NextStep, Wording
from backfill_dagster.backfill import Backfill
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.target import Deployment, Target, all_targets, has_tenants, open_target
from backfill_dagster.errors import BackfillError, InvalidInput, NothingToDo, Refused
from backfill_dagster.orchestration import names
from backfill_dagster.orchestration.catalog import Catalog
from backfill_dagster.orchestration.step import actor_of, failure, wording_of
from backfill_dagster.spec import LaunchSpec
from backfill_dagster.status import Summary


def _resume(target: Target, actor: str, _why: str) -> Summary:
    summary = control.status(target)
    if not (summary.status.rule.resumable or summary.scope.advice(NextStep.VERIFY) in summary.advice()):
        raise NothingToDo(f"There is nothing to resume. {summary.facts()}", advice=summary.advice())
    control.enqueue(Launch(target, LaunchSpec(settings={"resume": True}), actor))
    return summary


def _retry_failed(target: Target, actor: str, _why: str) -> Summary:
    if not failed_rows.counts(target).failed:
        raise NothingToDo(f"{target.scope} has no failed rows to retry.")
    control.enqueue(Launch(target, LaunchSpec(retry_failed=True), actor))
    return control.status(target)


ACTIONS: dict[str, Callable[[Target, str, str], Summary]] = {
    "pause": control.pause,
    "resume": _resume,
    "retry_failed": _retry_failed,
    "cancel": control.cancel,
    "withdraw": control.withdraw,
}


def control_job(catalog: Catalog) -> dg.JobDefinition:
    # Dagster caches config types by name, across all the definitions in a process.
    known = dg.Enum(
        f"Backfill_{zlib.crc32(' '.join(catalog.backfills).encode()):08x}",
        [dg.EnumValue(name) for name in catalog.backfills],
    )
    actions = dg.Enum("BackfillAction", [dg.EnumValue(name) for name in ACTIONS])

    @dg.op(
        name=f"{names.CONTROL_JOB}__stop",
        config_schema={
            "backfill": dg.Field(known, description="The backfill to act on."),
            "action": dg.Field(
                actions,
                default_value="pause",
                description="`resume` and `retry_failed` queue a run. `withdraw` drops only what is queued.",
            ),
            "tenant": dg.Field(dg.Noneable(str), default_value=None, description="Where it has tenants."),
            "all_tenants": dg.Field(bool, default_value=False, description="In place of `tenant`."),
            "reason": dg.Field(str, default_value="", description="Stored with a pause or a cancel."),
        },
        # Dagster would fail the job for a database whose URL is not set, whichever backfill is meant.
        required_resource_keys={names.DATABASE} if list(catalog.databases) == [None] else set(),
        out={},
    )
    def stop(context):  # type: ignore[no-untyped-def]
        given, located = context.op_config, catalog.among(_resources_of(context))
        if database := getattr(context.resources, names.DATABASE, None):
            located = replace(located, databases=located.databases | {None: database})
        try:
            with located.deployment() as deployment:
                cls, actor = catalog.get(given["backfill"]), actor_of(context.run)
                targets = _targets(cls, deployment, given["tenant"], all_tenants=given["all_tenants"])
                _apply(context, targets, given["action"], actor, given["reason"])
                return
        except BackfillError as error:
            refusal = failure(context, error)
        raise refusal

    @dg.job(
        name=names.CONTROL_JOB,
        description="Pause, resume or cancel a backfill, or retry its failed rows.",
        executor_def=dg.in_process_executor,
        tags={"dagster/priority": "10"},
    )
    def job() -> None:
        stop.alias("stop")()

    return job


def _targets(
    cls: type[Backfill], deployment: Deployment, tenant: str | None, *, all_tenants: bool
) -> list[Target]:
    if all_tenants and tenant is not None:
        raise InvalidInput("`tenant` does not go with `all_tenants`: choose one.")
    if has_tenants(cls) and tenant is None and not all_tenants:
        raise InvalidInput(f"{cls.name} has tenants. Give a `tenant`, or `all_tenants: true`.")
    return all_targets(cls, deployment) if all_tenants else [open_target(cls, deployment, tenant)]


def _apply(context: dg.OpExecutionContext, targets: list[Target], action: str, actor: str, why: str) -> None:
    """A tenant that refuses or cannot be reached holds up no other."""
    wording, acted = wording_of(context.run), 0
    problems: list[BackfillError] = []
    for target in targets:
        try:
            summary = ACTIONS[action](target, actor, why)
        except BackfillError as error:
            if len(targets) == 1:
                raise
            if not isinstance(error, NothingToDo):
                problems.append(error)
                context.log.error(f"{target.scope}: {error.worded(wording)}")
        except sa.exc.DBAPIError as error:
            problems.append(Refused(target.describe(error)))
            context.log.error(f"{target.scope}: {problems[-1]}")
        else:
            acted += 1
            context.log.info(_outcome(action, summary, wording))
    if problems:
        raise Refused(f"`{action}` failed for {len(problems):,} of {len(targets):,}. The log says why.")
    if not acted:
        raise NothingToDo(f"No tenant has anything to {action.replace('_failed', '')}.")


def _outcome(action: str, summary: Summary, wording: Wording) -> str:
    if action in {"resume", "retry_failed"}:
        return f"{summary.scope} is queued. The sensor {names.SENSOR} launches it in a run of its own."
    waiting = f"{summary.scope} will stop after the batch in flight."
    return waiting if summary.requested else summary.sentence(wording)


def _resources_of(context: dg.OpExecutionContext) -> dict[str, dg.ResourceDefinition]:
    """The resources are left unbuilt, so that a broken one cannot stand in the way of a pause."""
    return dict(context.job_def.resource_defs)
