"""Executes a backfill's Dagster job from this process."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import dagster as dg
import yaml

from backfill_dagster import errors
from backfill_dagster.engine import control
from backfill_dagster.engine.attempts import summary_of
from backfill_dagster.engine.launch import Launch, local_user
from backfill_dagster.engine.target import open_target
from backfill_dagster.errors import BackfillError, Refused
from backfill_dagster.events import Subscriber
from backfill_dagster.orchestration import config, names, relay
from backfill_dagster.orchestration.catalog import Catalog, load_catalog
from backfill_dagster.orchestration.config import LaunchConfig, RetryChoice
from backfill_dagster.orchestration.endings import REFUSAL
from backfill_dagster.orchestration.executor import is_parallel
from backfill_dagster.orchestration.ops import REPORT
from backfill_dagster.params import validate
from backfill_dagster.privacy import scrub
from backfill_dagster.state import migrations, runs
from backfill_dagster.status import Summary

__all__ = ["RetryChoice", "execute_job"]

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
# Capturing a step's output would take the terminal away from the progress bar.
UNCAPTURED: dict[str, Any] = {
    "compute_logs": {
        "module": "dagster._core.storage.noop_compute_log_manager",
        "class": "NoOpComputeLogManager",
    }
}


def execute_job(
    catalog: Catalog,
    name: str,
    *,
    params: Mapping[str, Any] | None = None,
    tenant: Any = None,
    settings: Mapping[str, Any] | None = None,
    actor: str | None = None,
    subscribers: Sequence[Subscriber] = (),
    retry_failed: RetryChoice | None = None,
) -> Summary:
    """A refusal raises, and any other ending returns the summary.

    `settings` may hold a `run_id` to continue. Shards get processes of their own where the catalog came
    from `load_catalog`, since each must import it.
    """
    cls, overrides = catalog.get(name), dict(settings or {})
    run_id = overrides.pop("run_id", None)
    run_config = config.write(cls, LaunchConfig(params or {}, overrides, run_id, retry_failed)) | QUIET
    if not (run_id or retry_failed or overrides.get("resume")):
        validate(cls.Params, params)
    with catalog.deployment() as deployment:
        target = open_target(cls, replace(deployment, subscribers=subscribers), tenant)
        tenant = target.scope.tenant or None
        tags = {names.ACTOR_TAG: actor or local_user()} | ({names.PARTITION_TAG: tenant} if tenant else {})
        apart = bool(catalog.module and (catalog.executor or is_parallel(catalog, cls, tenant, run_config)))
        with _instance(shared=apart) as instance:
            if tenant:
                instance.add_dynamic_partitions(names.partitions_name(cls), [tenant])
            options: dict[str, Any] = {"instance": instance, "run_config": run_config, "tags": tags}
            result: dg.ExecuteInProcessResult | dg.JobExecutionResult
            try:
                if apart:
                    which = {"module": catalog.module, "name": name}
                    job = dg.build_reconstructable_job(__name__, "load_job", None, which, str(Path.cwd()))
                    with relay.from_child_processes(target.announce):
                        result = dg.execute_job(job, **options)
                else:
                    with relay.from_this_process(target.announce):
                        local = catalog.definitions.resolve_job_def(name)
                        result = local.execute_in_process(raise_on_error=False, **options)
            except (dg.DagsterInvalidConfigError, dg.DagsterInvalidDefinitionError) as error:
                raise Refused(f"Dagster cannot run {name}: {scrub(str(error))}") from None
        return _outcome(Launch(target, id=result.run_id), result.all_events)


def load_job(module: str, name: str) -> dg.JobDefinition:
    return load_catalog(module).definitions.resolve_job_def(name)


@contextmanager
def _instance(*, shared: bool) -> Iterator[dg.DagsterInstance]:
    """The instance at DAGSTER_HOME, or else one that lasts as long as the job."""
    home = os.environ.get("DAGSTER_HOME")
    if home and not Path(home).is_dir():
        raise Refused(f"DAGSTER_HOME is {home}, which is not a folder. Create it, or unset the variable.")
    if not (home or shared):
        with dg.DagsterInstance.ephemeral() as instance:
            yield instance
        return
    with tempfile.TemporaryDirectory(prefix="backfill-dagster-") as scratch:
        file = Path(home or scratch, "dagster.yaml")
        configured = (file.exists() and yaml.safe_load(file.read_text())) or {}
        # A step's own process logs to the terminal at this level until it has read the run's config.
        logs = {"python_log_level": "INFO"} | configured.get("python_logs", {})
        overrides = UNCAPTURED | {"python_logs": logs} | ({} if home else {"telemetry": {"enabled": False}})
        with dg.DagsterInstance.local_temp(str(file.parent), overrides=overrides) as instance:
            yield instance


def _outcome(launch: Launch, events: Sequence[dg.DagsterEvent]) -> Summary:
    target, run_id, problem = launch.target, None, None
    for event in events:
        if event.event_type is dg.DagsterEventType.ASSET_OBSERVATION:
            if report := event.asset_observation_data.asset_observation.metadata.get(REPORT):
                from backfill_dagster.dry_run import DryRunReport  # a real run does not pay for this import

                dry_run = DryRunReport.model_validate(report.value)
                return control.not_started(target.scope).model_copy(update={"dry_run": dry_run})
        elif event.is_step_failure and (failed := event.step_failure_data.user_failure_data):
            known = {name: entry.value for name, entry in failed.metadata.items()}
            run_id, problem = str(known.get("run_id") or "") or run_id, failed.description
            if REFUSAL in known:
                summary = summary_of(launch, run_id) if run_id else None
                refusal: BackfillError = getattr(errors, str(known[REFUSAL]), Refused)(str(problem))
                refusal.summary = summary
                raise refusal
        elif event.event_type is dg.DagsterEventType.RESOURCE_INIT_FAILURE:
            raise Refused(f"{event.message} Check their configuration.")
        elif event.event_type in {dg.DagsterEventType.RUN_FAILURE, dg.DagsterEventType.RUN_CANCELED}:
            problem = problem or event.message
    if not run_id and migrations.has_state(target.database):
        with target.database.reading() as connection:
            run = runs.of_launch(connection, target.scope, launch.id)
        run_id = run and run.id
    summary = summary_of(launch, run_id) if run_id else control.status(target)
    if problem and not run_id:
        raise Refused(problem, summary)
    explained = summary.done or summary.stop_code or summary.finished_at
    return summary.model_copy(update={"stop_reason": problem}) if problem and not explained else summary
