"""Ends Dagster runs whose process was killed. Left STARTED, each would hold a place in the run queue."""

from __future__ import annotations

import time
from collections.abc import Collection

import dagster as dg

from backfill_dagster.engine import control
from backfill_dagster.engine.target import Target
from backfill_dagster.orchestration import names
from backfill_dagster.state import migrations, runs
from backfill_dagster.status import Scope, Status

SILENCE = 120  # seconds without an event; a working step has one every few
PATIENCE = 900  # for a Dagster run with no worker at all, which may be in a hook or waiting for a slot


def silent_runs(instance: dg.DagsterInstance, jobs: Collection[str]) -> list[tuple[Scope, dg.DagsterRun]]:
    started = dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING])
    return [
        (Scope(run.job_name, run.tags.get(names.PARTITION_TAG, "")), run)
        for run in instance.get_runs(started)
        if run.job_name in jobs and _silence(instance, run) > SILENCE
    ]


def reap(instance: dg.DagsterInstance, target: Target, run: dg.DagsterRun) -> None:
    """A run that its backfill is still waiting for is left to the healing."""
    stored = None
    if migrations.has_state(target.database):
        with target.database.reading() as connection:
            stored = runs.of_launch(connection, target.scope, run.run_id)
    awaited = stored and stored.status == Status.RUNNING and stored.launch_id == run.run_id
    if (stored or _silence(instance, run) > PATIENCE) and not (awaited or control.status(target).workers):
        declare_dead(instance, run)


def declare_dead(instance: dg.DagsterInstance, run: dg.DagsterRun) -> None:
    if run.status is dg.DagsterRunStatus.CANCELING:
        instance.report_run_canceled(run)
    else:
        instance.add_run_tags(run.run_id, {"dagster/max_retries": "0"})
        instance.report_run_failed(run, "The process of this run died. Its committed batches stand.")


def _silence(instance: dg.DagsterInstance, run: dg.DagsterRun) -> float:
    latest = instance.get_records_for_run(run.run_id, limit=1, ascending=False).records
    return time.time() - latest[0].timestamp if latest else 0
