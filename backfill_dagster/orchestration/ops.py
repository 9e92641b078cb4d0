"""A backfill as a graph asset: plan → batches[shard] → finish."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import dagster as dg

from backfill_dagster.advice import Wording
from backfill_dagster.backfill import Backfill, description
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.execute import stop_run
from backfill_dagster.engine.finish import finish
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.shard import walk
from backfill_dagster.engine.start import start
from backfill_dagster.errors import BackfillError
from backfill_dagster.orchestration import config, names, reporting
from backfill_dagster.orchestration.step import resource_keys, run_step, wording_of
from backfill_dagster.spec import Action
from backfill_dagster.status import Status, Summary

# Only a step whose process died gets this far. The engine counts the attempts, and gives up first.
AFTER_A_CRASH = dg.RetryPolicy(max_retries=25, delay=1)
REPORT, RETRIED = "report_json", "retried"  # keys of the observations that the `backfill` command reads


def backfill_asset(cls: type[Backfill], defaults: Mapping[str, Any]) -> dg.AssetsDefinition:
    graph, upstream = names.graph_name(cls), {f"after_{other.name}": other.name for other in cls.after}

    def op(name: str, **options: Any) -> Any:
        return dg.op(
            name=f"{graph}__{name}",
            required_resource_keys=resource_keys(cls),
            config_schema=dg.Any,
            retry_policy=AFTER_A_CRASH,
            **options,
        )

    @op("plan", ins={name: dg.In(dg.Nothing) for name in upstream}, out=dg.DynamicOut(dg.Nothing))  # type: ignore[untyped-decorator]
    def plan_op(context) -> Iterator[dg.DynamicOutput[None]]:  # type: ignore[no-untyped-def]
        """Check the guards, then start a run or continue one."""
        for shard in run_step(context, cls, partial(_start, context)):
            yield dg.DynamicOutput(None, mapping_key=str(shard))

    @op("batches", ins={"planned": dg.In(dg.Nothing)}, out=dg.Out(dg.Nothing))
    def batches_op(context):  # type: ignore[no-untyped-def]
        """Walk one range of keys from its cursor."""
        run_step(context, cls, partial(_walk, shard=int(context.get_mapping_key())))

    @op("finish", ins={"walked": dg.In(dg.Nothing)}, out=dg.Out(dg.Nothing, is_required=False))  # type: ignore[untyped-decorator]
    def finish_op(context) -> Iterator[dg.Output[None]]:  # type: ignore[no-untyped-def]
        """Complete and verify the run. The asset is materialized only when it is done."""
        summary = run_step(context, cls, partial(_finish, context))
        if summary.done and summary.dry_run is None:
            yield dg.Output(None, metadata=reporting.figures(summary))

    def compose(**inputs: Any) -> Any:
        shards = plan_op.alias("plan")(**inputs)
        return finish_op.alias("finish")(shards.map(batches_op.alias("batches")).collect())

    return dg.AssetsDefinition.from_graph(
        dg.graph(
            name=graph,
            ins={name: dg.GraphIn() for name in upstream},
            config=dg.ConfigMapping(
                lambda resolved: {name: {"config": resolved} for name in ("plan", "batches", "finish")},
                config.launchpad_schema(cls, defaults),
            ),
        )(compose),
        keys_by_input_name={name: dg.AssetKey(key) for name, key in upstream.items()},
        keys_by_output_name={"result": dg.AssetKey(cls.name)},
        descriptions_by_output_name={"result": description(cls)},
        partitions_def=names.partitions(cls),
        group_name="backfills",
    )


def _start(context: dg.OpExecutionContext, launch: Launch) -> list[int]:
    """The shards to walk. A dry run and a retry have none, and do their work in the last op."""
    action, tenant = launch.spec.action, launch.target.scope.tenant
    if tenant and action is not Action.DRY_RUN:  # no sensor has added it on an instance without a daemon
        context.instance.add_dynamic_partitions(names.partitions_name(launch.target.cls), [tenant])
    if action is not Action.RUN:
        return []
    started = start(launch)
    _fail_if_stopped(launch, started.summary)
    return started.shards


def _walk(launch: Launch, shard: int) -> None:
    _fail_if_stopped(launch, walk(launch, shard))


def _finish(context: dg.OpExecutionContext, launch: Launch) -> Summary:
    if launch.spec.action is Action.DRY_RUN:
        return _dry_run(context, launch)
    if launch.spec.action is Action.RETRY_FAILED:
        summary = failed_rows.retry_failed(launch)
        # These may span several runs, so no stored run has them. A failure carries them too.
        counts = {RETRIED: dg.MetadataValue.json(reporting.figures(summary))}
        context.log_event(dg.AssetObservation(summary.name, metadata=counts, partition=summary.tenant))
    else:
        summary = finish(launch)
        if summary.status is Status.RUNNING and not summary.workers:
            # A re-execution skips the shards that had stopped at a slice's end.
            for shard in start(launch).shards:
                _walk(launch, shard)
            summary = finish(launch)
    if not summary.green:
        raise BackfillError.about(summary)
    return summary


def _fail_if_stopped(launch: Launch, summary: Summary) -> None:
    """Fail this very op, since re-executing it is what resumes the work."""
    if summary.status is Status.RUNNING and (stop := launch.interruption()):
        stop_run(launch, stop)
        summary = control.status(launch.target)
    if (code := summary.requested or summary.stop_code) and not code.rule.green:
        stopping = f"{summary.scope} is stopping ({code}) once its other shards finish their batches."
        raise BackfillError(stopping, summary) if summary.requested else BackfillError.about(summary)


def _dry_run(context: dg.OpExecutionContext, launch: Launch) -> Summary:
    from backfill_dagster.dry_run import dry_run  # a real run does not pay for this import

    # The console shows a queued report, and gives its own advice when the person goes on to a real run.
    wording: Wording = (lambda _: "") if launch.request_id else wording_of(context.run)
    summary = dry_run(launch, wording)
    report = {
        "report": dg.MetadataValue.md(summary.dry_run.markdown()),
        REPORT: dg.MetadataValue.json(summary.dry_run.model_dump(mode="json")),
    }
    context.log_event(
        dg.AssetObservation(
            summary.name, "A dry run, which changed nothing.", report, partition=summary.tenant
        )
    )
    return summary
