"""Every Dagster name that the package uses and that Dagster does not mark as public.

Importing this module checks that the needed ones exist, so an untested Dagster is named at once and nothing
goes wrong in silence. What only improves the looks of a run is left out where Dagster no longer offers it.
"""

import importlib
import importlib.util
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import dagster as dg

from backfill_dagster.errors import Refused

PARTITION_TAG = "dagster/partition"
BACKFILL_TAG = "dagster/backfill"
RETRY_NUMBER_TAG = "dagster/retry_number"
WILL_RETRY_TAG = "dagster/will_retry"
RETRIED_BY_TAG = "dagster/auto_retry_run_id"
_ROOT_BACKFILL_TAG = "dagster/root_backfill_id"
_AUTOMATION_TAGS = ("dagster/auto_materialize", "dagster/from_automation_condition")
_SCHEDULE_TAG, _SENSOR_TAG = "dagster/schedule_name", "dagster/sensor_name"
_JOB_OF_ALL_ASSETS = "__ASSET_JOB"
_MAX_RETRIES_TAG = "dagster/max_retries"
_RETRY_ON_FAILURE_TAG = "dagster/retry_on_asset_or_op_failure"
_TAGS_MODULE = "dagster._core.storage.tags"
_NO_COMPUTE_LOGS_MODULE = "dagster._core.storage.noop_compute_log_manager"

_NEEDED = {
    "ComponentLoadContext": ("defs_relative_module_name",),
    "AssetCheckSpec": ("get_python_identifier",),
    "AssetsDefinition": ("node_keys_by_output_name",),
    "DagsterInstance": (
        "add_run_tags",
        "get_backfill",
        "get_records_for_run",
        "is_ephemeral",
        "report_run_canceled",
        "report_run_canceling",
        "report_run_failed",
    ),
    "DagsterEvent": ("asset_observation_data", "step_failure_data"),
    "DagsterRun": ("asset_selection", "parent_run_id", "remote_job_origin", "root_run_id"),
    "Definitions": ("resolve_job_def",),
    "EnvVar": ("env_var_name",),
    "ExecutorDefinition": ("executor_creation_fn",),
    "JobDefinition": ("asset_layer", "asset_selection_data"),
    "RepositoryDefinition": ("asset_graph", "get_top_level_resources"),
    "ScheduleEvaluationContext": ("repository_def",),
    "SensorDefinition": ("asset_selection",),
    "SensorEvaluationContext": ("code_location_origin",),
}


def _missing_names() -> list[str]:
    missing = [
        f"{owner}.{name}"
        for owner, names in _NEEDED.items()
        for name in names
        if not hasattr(getattr(dg, owner, None), name)
    ]
    known: list[object] = []
    with suppress(ImportError):
        known += vars(importlib.import_module(_TAGS_MODULE)).values()
    tags = [PARTITION_TAG, RETRY_NUMBER_TAG, WILL_RETRY_TAG, RETRIED_BY_TAG]
    tags += [BACKFILL_TAG, _ROOT_BACKFILL_TAG, _SCHEDULE_TAG, _SENSOR_TAG, *_AUTOMATION_TAGS]
    return missing + [
        f"the tag {t}" for t in (*tags, _MAX_RETRIES_TAG, _RETRY_ON_FAILURE_TAG) if t not in known
    ]


if _missing := _missing_names():
    raise Refused(
        f"Dagster {dg.__version__} lacks {', '.join(_missing)}, which backfill-dagster needs. Install a "
        "version of Dagster that backfill-dagster's requirements allow, or upgrade backfill-dagster."
    )


def without_traceback(error: Exception, message: str, kind: str) -> Exception:
    """The same `Failure` or `RetryRequested`, which Dagster shows as one sentence if it still can.

    Dagster prints a stack of its own frames with any error, except one that brings its record ready made.
    """
    with suppress(Exception):
        from dagster._core.errors import DagsterUserCodeProcessError
        from dagster._utils.error import SerializableErrorInfo  # type: ignore[attr-defined]

        both: type[Exception] = type(type(error).__name__, (type(error), DagsterUserCodeProcessError), {})
        ready = both.__new__(both)
        record = SerializableErrorInfo(f"{message}\n", [], kind)
        vars(ready).update(vars(error), user_code_process_error_infos=[record])
        ready.args = (message,)
        return ready
    return error


def uncaptured_output() -> dict[str, Any]:
    """Instance settings that leave a step's output on the terminal."""
    if importlib.util.find_spec(_NO_COMPUTE_LOGS_MODULE) is None:
        return {}
    return {"compute_logs": {"module": _NO_COMPUTE_LOGS_MODULE, "class": "NoOpComputeLogManager"}}


def forbid_run_retry(instance: dg.DagsterInstance, run_id: str) -> None:
    instance.add_run_tags(run_id, {_RETRY_ON_FAILURE_TAG: "false"})


def cancel_on_failure(instance: dg.DagsterInstance, run: dg.DagsterRun, message: str) -> None:
    """Make the run end as canceled once a step of it fails."""
    instance.report_run_canceling(run, message)


def end_dead_run(instance: dg.DagsterInstance, run: dg.DagsterRun, message: str) -> None:
    if run.status is dg.DagsterRunStatus.CANCELING:
        instance.report_run_canceled(run)
    else:
        instance.add_run_tags(run.run_id, {_MAX_RETRIES_TAG: "0"})
        instance.report_run_failed(run, message)


def latest_record(instance: dg.DagsterInstance, run_id: str) -> dg.EventLogRecord | None:
    return next(iter(instance.get_records_for_run(run_id, limit=1, ascending=False).records), None)


def location_of_sensor(context: dg.SensorEvaluationContext) -> str | None:
    origin = context.code_location_origin
    return origin.location_name if origin else None


def location_of_run(run: dg.DagsterRun) -> str | None:
    """A run from a command line has none."""
    return run.remote_job_origin.location_name if run.remote_job_origin else None


def may_be_preview(context: dg.SensorEvaluationContext) -> bool:
    """The UI can commit a preview's cursor without its events. A sensor's very first tick looks the same."""
    return context.code_location_origin is not None and context.last_tick_completion_time is None


def component_module(context: dg.ComponentLoadContext) -> str:
    """The name of the package that holds a component's `defs.yaml`."""
    return context.defs_relative_module_name(context.path)


def is_ephemeral(instance: dg.DagsterInstance) -> bool:
    return instance.is_ephemeral


def location_resources(
    context: dg.SensorEvaluationContext | dg.ScheduleEvaluationContext,
) -> Mapping[str, Any] | None:
    """Every resource of the code location, unbuilt. Asking for them by key would build each at every tick."""
    repository = context.repository_def
    return repository.get_top_level_resources() if repository else None


def job_named(definitions: dg.Definitions, name: str) -> dg.JobDefinition:
    return definitions.resolve_job_def(name)


def build_executor(
    definition: dg.ExecutorDefinition, config: Mapping[str, Any], context: dg.InitExecutorContext
) -> dg.Executor:
    """One of Dagster's own executors, for the job and the instance of `context`."""
    create = definition.executor_creation_fn
    assert create is not None
    return create(dg.InitExecutorContext(context.job, definition, config, context.instance))


def observed_metadata(event: dg.DagsterEvent) -> dict[str, Any]:
    return {
        name: entry.value for name, entry in event.asset_observation_data.asset_observation.metadata.items()
    }


def raised_failure(event: dg.DagsterEvent) -> tuple[str, dict[str, Any]] | None:
    """The description and metadata of the `Failure` that ended a step, if one did."""
    if (failed := event.step_failure_data.user_failure_data) is None:
        return None
    return str(failed.description), {name: entry.value for name, entry in failed.metadata.items()}


def is_re_execution(run: dg.DagsterRun) -> bool:
    """Whether a person made the run from another. Dagster's own retries do not count."""
    return bool(run.parent_run_id) and RETRY_NUMBER_TAG not in run.tags


def parent_run_id(run: dg.DagsterRun) -> str:
    return run.parent_run_id or ""


def first_run_id(run: dg.DagsterRun) -> str | None:
    """The run at the start of a line of retries and re-executions."""
    return run.root_run_id


def is_from_automation(run: dg.DagsterRun) -> bool:
    return any(tag in run.tags for tag in _AUTOMATION_TAGS)


def output_name(check: dg.AssetCheckSpec) -> str:
    return check.get_python_identifier()


def asset_key(context: dg.OpExecutionContext) -> dg.AssetKey:
    """The key of the step's asset, even where only a check of it is selected."""
    return context.assets_def.node_keys_by_output_name["result"]


def selected_assets(context: dg.OpExecutionContext) -> set[dg.AssetKey]:
    return set(context.job_def.asset_layer.selected_asset_keys)


def has_selected_dependents(context: dg.OpExecutionContext) -> bool:
    layer = context.job_def.asset_layer
    return bool(layer.get(asset_key(context)).child_keys & layer.selected_asset_keys)


def selections_behind(instance: dg.DagsterInstance, run: dg.DagsterRun) -> list[set[dg.AssetKey]]:
    """The assets of the Dagster backfill that made the run, and of the one which that re-executes.

    One that cannot be found gives an empty set. One over a whole job gives nothing, as each run has the job.
    """
    selections: list[set[dg.AssetKey]] = []
    for backfill_id in filter(None, map(run.tags.get, (BACKFILL_TAG, _ROOT_BACKFILL_TAG))):
        found = instance.get_backfill(backfill_id)
        if found is None or found.is_asset_backfill or found.asset_selection:
            selections.append(set((found and found.asset_selection) or ()))
    return selections


def target_of_schedule_or_sensor(
    context: dg.OpExecutionContext, run: dg.DagsterRun
) -> set[dg.AssetKey] | None:
    """All the assets of the one that launched the run, which `stale_assets_only` narrows without a trace."""
    if not (run.tags.keys() & {_SCHEDULE_TAG, _SENSOR_TAG}):
        return None
    job = context.job_def
    while job.asset_selection_data:
        job = job.asset_selection_data.parent_job_def
    if job.name == _JOB_OF_ALL_ASSETS:
        with suppress(Exception):  # The sensor may be gone, and then the whole job counts.
            repository = context.repository_def
            if selected := repository.get_sensor_def(run.tags[_SENSOR_TAG]).asset_selection:
                return set(selected.resolve(repository.asset_graph))
    return set(job.asset_layer.selected_asset_keys)


def came_through_dagsters_servers(run: dg.DagsterRun) -> bool:
    return run.remote_job_origin is not None


def variable_name(value: object) -> str | None:
    """The name in an `EnvVar` or an `EnvVar.int`, whose type is not exported."""
    name: str | None = getattr(value, "env_var_name", None)
    return name
