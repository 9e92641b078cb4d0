"""The job that pauses or cancels any backfill, since Dagster's UI has no button for it."""

import zlib
from dataclasses import replace

import dagster as dg

from backfill_dagster.engine import control
from backfill_dagster.engine.target import open_target
from backfill_dagster.errors import BackfillError
from backfill_dagster.orchestration import names
from backfill_dagster.orchestration.catalog import Catalog
from backfill_dagster.orchestration.step import actor_of, failure, wording_of

ACTIONS = {"pause": control.pause, "cancel": control.cancel, "withdraw": control.withdraw}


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
            "backfill": dg.Field(known, description="The backfill to stop."),
            "action": dg.Field(
                actions,
                default_value="pause",
                description="A pause can be resumed. `withdraw` drops only what is queued.",
            ),
            "tenant": dg.Field(dg.Noneable(str), default_value=None, description="Where it has tenants."),
            "reason": dg.Field(str, default_value="", description="Stored with the run."),
        },
        required_resource_keys={names.DATABASE},
        out={},
    )
    def stop(context):  # type: ignore[no-untyped-def]
        given, database = context.op_config, getattr(context.resources, names.DATABASE)
        located = replace(catalog.among(_resources_of(context)), database=database)
        try:
            with located.deployment() as deployment:
                target = open_target(catalog.get(given["backfill"]), deployment, given["tenant"])
                summary = ACTIONS[given["action"]](target, actor_of(context.run), given["reason"])
        except BackfillError as error:
            refusal = failure(context, error)
        else:
            waiting = f"{summary.scope} will stop after the batch in flight."
            context.log.info(waiting if summary.requested else summary.sentence(wording_of(context.run)))
            return
        raise refusal

    @dg.job(
        name=names.CONTROL_JOB,
        description="Pause or cancel a backfill, after its batch in flight.",
        executor_def=dg.in_process_executor,
        tags={"dagster/priority": "10"},
    )
    def job() -> None:
        stop.alias("stop")()

    return job


def _resources_of(context: dg.OpExecutionContext) -> dict[str, dg.ResourceDefinition]:
    """The resources are left unbuilt, so that a broken one cannot stand in the way of a pause."""
    return dict(context.job_def.resource_defs)
