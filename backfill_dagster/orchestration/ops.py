"""A backfill as a graph asset: plan → batches[shard] → finish."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import dagster as dg

from backfill_dagster.backfill import Backfill, description
from backfill_dagster.engine import control, leftovers, queueing, steps
from backfill_dagster.engine.execute import stop_run
from backfill_dagster.engine.plan import plan
from backfill_dagster.errors import BackfillError
from backfill_dagster.orchestration import config, names, reporting
from backfill_dagster.orchestration.catalog import Catalog
from backfill_dagster.orchestration.step import Step, resource_keys, run_step
from backfill_dagster.status import SLICE_ENDS, Status, Summary

# Only a step whose process died gets this far. The engine counts the attempts, and gives up first.
AFTER_A_CRASH = dg.RetryPolicy(max_retries=25, delay=1)
REPORT = "report_json"


def backfill_asset(catalog: Catalog, cls: type[Backfill]) -> dg.AssetsDefinition:
    graph, upstream = names.graph_name(cls), {f"after_{other.name}": other.name for other in cls.after}

    def op(name: str, **options: Any) -> Any:
        return dg.op(
            name=f"{graph}__{name}",
            required_resource_keys=resource_keys(cls),
            retry_policy=AFTER_A_CRASH,
            **options,
        )

    @op("plan", ins={name: dg.In(dg.Nothing) for name in upstream}, out=dg.DynamicOut(dg.Nothing))  # type: ignore[untyped-decorator]
    def plan_op(context) -> Iterator[dg.DynamicOutput[None]]:  # type: ignore[no-untyped-def]
        """Check the guards, then start a run or continue one."""
        for shard in run_step(context, catalog, cls, _plan):
            yield dg.DynamicOutput(None, mapping_key=str(shard))

    @op("batches", ins={"planned": dg.In(dg.Nothing)}, out=dg.Out(dg.Nothing))
    def batches_op(context):  # type: ignore[no-untyped-def]
        """Walk one range of keys from its cursor."""
        run_step(context, catalog, cls, partial(_walk, shard=int(context.get_mapping_key())))

    @op("finish", ins={"walked": dg.In(dg.Nothing)}, out=dg.Out(dg.Nothing, is_required=False))  # type: ignore[untyped-decorator]
    def finish_op(context) -> Iterator[dg.Output[None]]:  # type: ignore[no-untyped-def]
        """Complete and verify the run. The asset is materialized only when it is done."""
        summary = run_step(context, catalog, cls, _finish)
        if summary.done and summary.dry_run is None:
            yield dg.Output(None, metadata=reporting.figures(summary))

    def compose(**inputs: Any) -> Any:
        shards = plan_op.alias("plan")(**inputs)
        return finish_op.alias("finish")(shards.map(batches_op.alias("batches")).collect())

    return dg.AssetsDefinition.from_graph(
        dg.graph(
            name=graph,
            ins={name: dg.GraphIn() for name in upstream},
            # The ops read the config as it was written, so this only declares and validates it.
            config=dg.ConfigMapping(lambda _: {}, config.launchpad_schema(cls, catalog.defaults)),
        )(compose),
        keys_by_input_name={name: dg.AssetKey(key) for name, key in upstream.items()},
        keys_by_output_name={"result": dg.AssetKey(cls.name)},
        descriptions_by_output_name={"result": description(cls)},
        partitions_def=names.partitions(cls),
        group_name="backfills",
    )


def _plan(step: Step) -> list[int]:
    launch = step.launch
    if launch.choices.dry_run:
        return []
    if tenant := launch.target.scope.tenant:  # no sensor has added it on an instance without a daemon
        step.context.instance.add_dynamic_partitions(names.partitions_name(launch.target.cls), [tenant])
    if step.retry_failed:
        return []
    planned = plan(launch)
    _go_on(step, planned.summary)
    return planned.shards


def _walk(step: Step, shard: int) -> None:
    _go_on(step, steps.work(step.launch, shard))


def _finish(step: Step) -> Summary:
    launch = step.launch
    if launch.choices.dry_run:
        return _dry_run(step)
    if step.retry_failed:
        queueing.acknowledge(launch)
        summary = leftovers.retry_failed(launch, step.retry_failed.keys, step.retry_failed.limit)
    else:
        summary = steps.finish(launch)
        if summary.status is Status.RUNNING and not summary.workers:
            # A re-execution skips the shards that had stopped at a slice's end.
            for shard in plan(launch).shards:
                _walk(step, shard)
            summary = steps.finish(launch)
    if not summary.green:
        raise BackfillError(summary.sentence(), summary)
    return summary


def _go_on(step: Step, summary: Summary) -> None:
    """Fail this very op if the run has stopped, since re-executing it is what resumes the work."""
    if summary.status is Status.RUNNING and (stop := step.launch.interruption()):
        stop_run(step.launch, stop)
        summary = control.status(step.launch.target)
    if (code := summary.requested or summary.stop_code) and code not in SLICE_ENDS:
        stopping = f"{summary.scope} is stopping ({code}) once its other shards finish their batches."
        raise BackfillError(stopping if summary.requested else summary.sentence(), summary)


def _dry_run(step: Step) -> Summary:
    from backfill_dagster.dry_run import dry_run  # a real run does not pay for this import

    queueing.acknowledge(step.launch)
    summary = dry_run(step.launch)
    report = {
        "report": dg.MetadataValue.md(summary.dry_run.markdown()),
        REPORT: dg.MetadataValue.json(summary.dry_run.model_dump(mode="json")),
    }
    step.context.log_event(
        dg.AssetObservation(
            summary.name, "A dry run, which changed nothing.", report, partition=summary.tenant
        )
    )
    return summary
