"""A backfill as a graph asset: plan → batches[shard] → finish."""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import dagster as dg

from backfill_dagster.advice import Wording
from backfill_dagster.backfill import Backfill, description, overrides
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.dependencies import waited_for
from backfill_dagster.engine.execute import stop_run
from backfill_dagster.engine.finish import finish
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.shard import walk
from backfill_dagster.engine.start import start
from backfill_dagster.engine.target import has_tenants, open_target
from backfill_dagster.errors import BackfillError
from backfill_dagster.orchestration import compat, config, names, reporting, selection
from backfill_dagster.orchestration.asset_options import AssetOptions
from backfill_dagster.orchestration.step import deployment_of, resource_keys, row_errors, run_step, wording_of
from backfill_dagster.spec import Action
from backfill_dagster.status import Scope, Status, Summary

# Only a step whose process died gets this far. The engine counts the attempts, and gives up first.
AFTER_A_CRASH = dg.RetryPolicy(max_retries=25, delay=1)
REPORT, RETRIED = "report_json", "retried"  # keys of the observations that the `backfill` command reads


def backfill_asset(
    cls: type[Backfill], defaults: Mapping[str, Any], shared: AssetOptions
) -> dg.AssetsDefinition:
    graph, options = names.graph_name(cls), shared.of(cls)
    key = options.key(cls.name)
    upstream = {f"after_{other.name}": shared.of(other).key(other.name) for other in cls.after}
    checks = [dg.AssetCheckSpec("verify", asset=key)] if overrides(cls, "verify") else []
    outputs = ["result", *map(compat.output_name, checks)]
    is_asked_for = partial(selection.is_asked_for, cls=cls, automated=bool(options.automation_condition))

    def op(name: str, **ports: Any) -> Any:
        return dg.op(
            name=f"{graph}__{name}",
            required_resource_keys=resource_keys(cls),
            # Were it required, Materialize would open the Launchpad for every selection that has this asset.
            config_schema=dg.Field(dg.Any, is_required=False),
            retry_policy=AFTER_A_CRASH,
            pool=options.pool,
            **ports,
        )

    @op("plan", ins={name: dg.In(dg.Nothing) for name in upstream}, out=dg.DynamicOut(dg.Nothing))  # type: ignore[untyped-decorator]
    def plan_op(context) -> Iterator[dg.DynamicOutput[None]]:  # type: ignore[no-untyped-def]
        """Check the guards, then start a run or continue one."""
        for shard in run_step(context, cls, partial(_start, context)) if is_asked_for(context) else []:
            yield dg.DynamicOutput(None, mapping_key=str(shard))

    @op("batches", ins={"planned": dg.In(dg.Nothing)}, out=dg.Out(dg.Nothing))
    def batches_op(context):  # type: ignore[no-untyped-def]
        """Walk one range of keys from its cursor."""
        run_step(context, cls, partial(_walk, shard=int(context.get_mapping_key())))

    optional = {name: dg.Out(dg.Nothing, is_required=False) for name in outputs}

    @op("finish", ins={"walked": dg.In(dg.Nothing)}, out=optional)
    def finish_op(context):  # type: ignore[no-untyped-def]
        """Complete and verify the run. The asset is materialized only when it is done."""
        if not is_asked_for(context):
            yield from _results(context, _stand_by(context, cls))
            return
        finished: list[Summary] = []
        try:
            run_step(context, cls, partial(_finish, context, finished.append))
        except dg.Failure:
            for summary in finished:
                yield from _check_results(context, summary)
            raise
        yield from _results(context, finished[-1])

    def compose(**inputs: Any) -> Any:
        shards = plan_op.alias("plan")(**inputs)
        results = finish_op.alias("finish")(shards.map(batches_op.alias("batches")).collect())
        return dict(zip(outputs, results, strict=True)) if checks else results

    return dg.AssetsDefinition.from_graph(
        dg.graph(
            name=graph,
            ins={name: dg.GraphIn() for name in upstream},
            out={name: dg.GraphOut() for name in outputs},
            config=dg.ConfigMapping(
                lambda resolved: {name: {"config": resolved} for name in ("plan", "batches", "finish")},
                config.launchpad_schema(cls, defaults),
            ),
        )(compose),
        keys_by_input_name=upstream,
        keys_by_output_name={"result": key},
        descriptions_by_output_name={"result": description(cls)},
        partitions_def=names.partitions(cls),
        check_specs=checks,
        can_subset=bool(checks),  # A job may select assets without their checks, or checks alone.
        group_name=options.group_name or "backfills",
        tags_by_output_name={"result": options.tags},
        owners_by_output_name={"result": options.owners or []},
        automation_conditions_by_output_name={"result": options.automation_condition},
    )


def _stand_by(context: dg.OpExecutionContext, cls: type[Backfill]) -> Summary:
    """Say where the backfill stands, and fail for nothing."""
    tenant = context.run.tags.get(compat.PARTITION_TAG) if has_tenants(cls) else None
    deployment, scope = deployment_of(context, cls), Scope(cls.name, tenant or "")
    try:
        with deployment.databases:
            target = open_target(cls, deployment, tenant)
            summary = next(iter(waited_for(cls, target, look_again=True)), None) or control.status(target)
    except Exception as error:
        problem = error.facts if isinstance(error, BackfillError) else type(error).__name__
        summary = Summary.not_started(scope, f"Its state cannot be read. {problem.rstrip('.')}.")
    message = f"{summary.facts()} It was selected with other assets or by automation, so nothing runs now."
    if not summary.done:
        message += f" Assets that depend on it are skipped. To run it, materialize {cls.name} alone."
    context.log.log(logging.INFO if summary.done else logging.WARNING, message)
    state = {"message": message, "status": summary.status.value, "done": summary.done}
    context.log_event(dg.AssetObservation(compat.asset_key(context), metadata=state, partition=tenant))
    return summary


def _results(
    context: dg.OpExecutionContext, summary: Summary
) -> Iterator[dg.Output[None] | dg.AssetCheckResult]:
    """A materialization sets downstream assets off, so a run gets a second only if Dagster waits for it."""
    if summary.dry_run is not None:
        return
    due = summary.done and "result" in context.selected_output_names
    if due and not selection.is_materialized(context.instance, compat.asset_key(context), summary):
        yield dg.Output(None, metadata=reporting.figures(summary))
    elif due and selection.is_awaited(context):
        yield dg.Output(None, metadata={"run_id": summary.run_id, "message": "Done earlier. Nothing ran."})
    yield from _check_results(context, summary)


def _check_results(context: dg.OpExecutionContext, summary: Summary) -> Iterator[dg.AssetCheckResult]:
    """The stored verdict of `verify`, if it has given one."""
    if context.selected_output_names - {"result"} and (summary.done or summary.verify_problem):
        about = {"run_id": summary.run_id, "tenant": summary.tenant, "problem": summary.verify_problem}
        yield dg.AssetCheckResult(passed=summary.done, metadata={k: v for k, v in about.items() if v})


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


def _finish(context: dg.OpExecutionContext, keep: Callable[[Summary], None], launch: Launch) -> None:
    """`keep` is given the summary even if the step then fails."""
    if launch.spec.action is Action.DRY_RUN:
        keep(_dry_run(context, launch))
        return
    if launch.spec.action is Action.RETRY_FAILED:
        summary = failed_rows.retry_failed(launch)
        # These may span several runs, so no stored run has them. A failure carries them too.
        counts = {RETRIED: dg.MetadataValue.json(reporting.figures(summary))}
        context.log_event(
            dg.AssetObservation(compat.asset_key(context), metadata=counts, partition=summary.tenant)
        )
    else:
        summary = finish(launch)
        if summary.status is Status.RUNNING and not summary.workers:
            # A re-execution skips the shards that had stopped at a slice's end.
            for shard in start(launch).shards:
                _walk(launch, shard)
            summary = finish(launch)
    keep(summary)
    if not summary.green:
        raise BackfillError.about(summary)
    row_errors(context, launch, summary)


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
    context.log.info(summary.dry_run.text())
    report = {
        "report": dg.MetadataValue.md(summary.dry_run.markdown()),
        REPORT: dg.MetadataValue.json(summary.dry_run.model_dump(mode="json")),
    }
    context.log_event(
        dg.AssetObservation(
            compat.asset_key(context), "A dry run, which changed nothing.", report, partition=summary.tenant
        )
    )
    return summary
