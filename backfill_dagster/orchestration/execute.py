"""Executes a backfill's Dagster job from this process."""

import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import dagster as dg
import sqlalchemy as sa
import yaml

from backfill_dagster import errors
from backfill_dagster.engine import control
from backfill_dagster.engine.launch import Launch, local_user
from backfill_dagster.engine.target import Target, open_target
from backfill_dagster.errors import BackfillError, Refused
from backfill_dagster.events import Subscriber
from backfill_dagster.orchestration import compat, config, names
from backfill_dagster.orchestration.catalog import Catalog, load_catalog
from backfill_dagster.orchestration.executor import is_parallel
from backfill_dagster.orchestration.ops import REPORT, RETRIED
from backfill_dagster.orchestration.reporting import COUNTS
from backfill_dagster.orchestration.step import REFUSAL
from backfill_dagster.privacy import scrub
from backfill_dagster.spec import LaunchSpec
from backfill_dagster.status import Summary

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
FOLLOW_SECONDS = 0.5
LATE_EVENTS = 200  # positions that are read again, since events can commit out of order


def execute_job(
    catalog: Catalog,
    name: str,
    spec: LaunchSpec,
    *,
    tenant: Any = None,
    actor: str | None = None,
    subscribers: Sequence[Subscriber] = (),
) -> Summary:
    """A refusal raises, and any other ending returns the summary.

    Shards get processes of their own where the catalog came from `load_catalog`, since each must import it.
    `subscribers` then hear only the events that are stored.
    """
    cls = catalog.get(name)
    run_config = config.write(cls, spec) | QUIET
    with catalog.deployment() as deployment:
        target = open_target(cls, replace(deployment, subscribers=subscribers), tenant)
        tenant = target.scope.tenant or None
        tags = {names.ACTOR_TAG: actor or local_user(), names.TERMINAL_TAG: "true"}
        tags |= {compat.PARTITION_TAG: tenant} if tenant else {}
        in_children = bool(
            catalog.module and (catalog.executor or is_parallel(catalog, cls, tenant, run_config))
        )
        with _instance(shared=in_children) as instance:
            if tenant:
                instance.add_dynamic_partitions(names.partitions_name(cls), [tenant])
            options: dict[str, Any] = {"instance": instance, "run_config": run_config, "tags": tags}
            result: dg.ExecuteInProcessResult | dg.JobExecutionResult
            try:
                if in_children:
                    which = {"module": catalog.module, "name": name, "folder": catalog.folder}
                    job = dg.build_reconstructable_job(__name__, "load_job", None, which, str(Path.cwd()))
                    with _following_stored_events(target):
                        result = dg.execute_job(job, **options)
                else:
                    heard = {
                        names.CATALOG: replace(catalog, subscribers=[*subscribers, *catalog.subscribers])
                    }
                    local = compat.job_named(catalog.definitions, name)
                    result = local.execute_in_process(raise_on_error=False, resources=heard, **options)
            except (dg.DagsterInvalidConfigError, dg.DagsterInvalidDefinitionError) as error:
                raise Refused(f"Dagster cannot run {name}: {scrub(str(error))}") from None
        return _outcome(Launch(target, spec, id=result.run_id), result.all_events)


def load_job(module: str, name: str, folder: str = ".") -> dg.JobDefinition:
    return compat.job_named(load_catalog(module, Path(folder)).definitions, name)


@contextmanager
def _following_stored_events(target: Target) -> Iterator[None]:
    """Announce in this process the events that other processes store."""
    finished = threading.Event()
    with target.store.reading() as state:
        first = state.events.last_position()

    def follow() -> None:
        seen: set[int] = set()
        newest, is_last = first, False
        while not is_last:
            is_last, found = finished.wait(FOLLOW_SECONDS), {}
            with suppress(Refused, sa.exc.DBAPIError), target.store.reading() as state:  # the job reports it
                found = state.events.after(target.scope, max(first, newest - LATE_EVENTS))
            for position, event in found.items():
                if position not in seen:
                    target.announce(event)
            seen.update(found)
            newest = max([newest, *found])

    follower = threading.Thread(target=follow, daemon=True)
    follower.start()
    try:
        yield
    finally:
        finished.set()
        follower.join()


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
        # Capturing a step's output would take the terminal away from the progress bar.
        overrides = (
            compat.uncaptured_output()
            | {"python_logs": logs}
            | ({} if home else {"telemetry": {"enabled": False}})
        )
        with dg.DagsterInstance.local_temp(str(file.parent), overrides=overrides) as instance:
            yield instance


def _outcome(launch: Launch, events: Sequence[dg.DagsterEvent]) -> Summary:
    target, run_id, problem = launch.target, None, None
    retried: dict[str, Any] = {}
    for event in events:
        if event.event_type is dg.DagsterEventType.ASSET_OBSERVATION:
            observed = compat.observed_metadata(event)
            retried = observed.get(RETRIED, retried)
            if report := observed.get(REPORT):
                from backfill_dagster.dry_run import DryRunReport  # a real run does not pay for this import

                dry_run = DryRunReport.model_validate(report)
                return Summary.not_started(target.scope).model_copy(update={"dry_run": dry_run})
        elif event.is_step_failure and (failed := compat.raised_failure(event)):
            problem, known = failed
            run_id = known.get("run_id") or run_id
            # A step that fails drops its observations from `events`.
            retried = {name: known[name] for name in COUNTS & known.keys() if launch.spec.retry_failed}
            if REFUSAL in known:
                summary = launch.summary_of(run_id) if run_id else None
                refusal: BackfillError = getattr(errors, str(known[REFUSAL]), Refused)(problem)
                refusal.summary = summary
                raise refusal
        elif event.event_type is dg.DagsterEventType.RESOURCE_INIT_FAILURE:
            raise Refused(f"{event.message} Check their configuration.")
        elif event.event_type in {dg.DagsterEventType.RUN_FAILURE, dg.DagsterEventType.RUN_CANCELED}:
            problem = problem or event.message
    run_id = run_id or retried.get("run_id")
    if not run_id:
        with target.store.reading() as state:
            run = state.runs.of_launch(target.scope, launch.id)
        run_id = run.id if run else None
    summary = launch.summary_of(run_id).model_copy(update=retried) if run_id else control.status(target)
    if problem and not run_id:
        raise Refused(problem, summary)
    explained = summary.done or summary.stop_code or summary.finished_at
    return summary.model_copy(update={"stop_reason": problem}) if problem and not explained else summary
