"""What a launch means, given the runs that are stored. This only reads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import sqlalchemy as sa

from backfill_dagster.engine.launch import Launch
from backfill_dagster.errors import InvalidInput, Refused
from backfill_dagster.params import Parameters, validate
from backfill_dagster.state import queue, runs, summaries, tables
from backfill_dagster.state.runs import Run
from backfill_dagster.status import CHAIN_GOES_ON, NEEDS_RESUME, Scope, Status, Summary


@dataclass(frozen=True)
class Start:
    given: Parameters
    replaces: Run | None = None  # an unfinished run that `fresh` cancels


@dataclass(frozen=True)
class Existing:
    run: Run
    action: Literal["continue", "report"]


def admit(launch: Launch, connection: sa.Connection | None) -> Start | Existing:
    """Decide, or refuse. Without a connection there is no stored state."""
    scope, choices = launch.target.scope, launch.choices
    if connection and (known := _run_of_this_launch(launch, connection)):
        return _continue(launch, connection, known)
    if choices.resume:
        run = connection and runs.latest(connection, scope)
        if not connection or not run:
            raise Refused(f"{scope} has no run to resume. Start one with {scope.command('run')}.")
        if launch.params and not _was_started_with(launch, connection, run):
            raise InvalidInput(f"`resume` uses the stored parameters of run {run.id}. Launch it without any.")
        return _continue(launch, connection, run)

    given = validate(launch.target.cls.Params, launch.params)
    if connection is None:
        return Start(given)
    same = runs.latest(connection, scope, runs.same_parameters(given))
    unfinished = runs.latest(connection, scope, runs.UNFINISHED)
    if unfinished and (same is None or same.id != unfinished.id):
        other = _summary(launch, connection, unfinished)
        if other.status is not Status.CANCELLED:
            raise Refused(
                f"{scope} has an unfinished run with other parameters: {other.run_id}, {other.status}. "
                f"Finish it with {scope.command('resume')}, or drop it with {scope.command('cancel')}.",
                other,
            )
    if same is None or (same.status == Status.COMPLETED and launch.target.cls.recurring) or choices.fresh:
        if latest := unfinished or runs.latest(connection, scope):
            _refuse_if_held(_summary(launch, connection, latest))
        return Start(given, unfinished)
    return _continue(launch, connection, same)


def _run_of_this_launch(launch: Launch, connection: sa.Connection) -> Run | None:
    scope = launch.target.scope
    if launch.run_id:
        run = runs.find(connection, launch.run_id)
        if run is None or runs.scope_of(run) != scope:
            raise InvalidInput(f"{scope} has no run {launch.run_id}. See {scope.command('status')}.")
        return run
    run = runs.of_launch(connection, scope, launch.origin or launch.id)
    # A person may re-execute a launch with other parameters, and that is a new launch.
    edited = run and not launch.choices.resume and not _was_started_with(launch, connection, run)
    return None if edited else run


def _was_started_with(launch: Launch, connection: sa.Connection, run: Run) -> bool:
    given = validate(launch.target.cls.Params, launch.params)
    same = runs.same_parameters(given)
    return runs.latest(connection, launch.target.scope, same, tables.runs.c.id == run.id) is not None


def _continue(launch: Launch, connection: sa.Connection, run: Run) -> Existing:
    scope, summary = launch.target.scope, _summary(launch, connection, run)
    if summary.status is Status.COMPLETED:
        return Existing(run, "report")
    if summary.status is Status.CANCELLED:
        raise Refused(
            f"{scope} was cancelled. {summary.stop_reason} To start again from the first row, launch it with "
            f"`fresh`: {scope.command('run', '--fresh')}.",
            summary,
        )
    _refuse_if_held(summary)
    needs_a_person = summary.stop_code is not None and summary.stop_code not in CHAIN_GOES_ON
    request = queue.find(connection, launch.request_id) if launch.request_id else None
    automatic = launch.automatic or bool(request and request.automatic)
    if (automatic and needs_a_person) or (summary.stop_code in NEEDS_RESUME and not launch.choices.resume):
        raise Refused(summary.sentence(), summary)
    return Existing(run, "continue")


def _refuse_if_held(summary: Summary) -> None:
    if summary.workers:
        raise already_running(summary.scope, ", ".join(summary.workers), summary)


def already_running(scope: Scope, holder: str, summary: Summary | None = None) -> Refused:
    return Refused(
        f"{scope} is already running: it is held by {holder}. Wait for it, or stop it with "
        f"{scope.command('pause')}.",
        summary,
    )


def _summary(launch: Launch, connection: sa.Connection, run: Run) -> Summary:
    return summaries.of_run(launch.target.database, connection, run.id, params=False)
