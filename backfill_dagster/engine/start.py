"""The first step of a launch: carry out its plan by starting a run or continuing one.

The plan's slow reading holds no lock. So the stored runs are read again under the scope's lock, and if
another launch has changed them meanwhile, this one plans again.
"""

from contextlib import suppress
from dataclasses import dataclass

from backfill_dagster.advice import NextStep
from backfill_dagster.backfill import overrides
from backfill_dagster.database.reading import counting, windows
from backfill_dagster.database.reading.index_check import index_warning
from backfill_dagster.database.writing.session import run_hook
from backfill_dagster.engine.launch import SLICE_LIMITS, Launch
from backfill_dagster.engine.plan import LaunchPlan, plan, plan_in, refuse
from backfill_dagster.engine.target import HOOK_LIMITS, Target, refusing_errors, session_on
from backfill_dagster.errors import Refused
from backfill_dagster.events import Event, EventKind
from backfill_dagster.params import Parameters
from backfill_dagster.state.columns import now
from backfill_dagster.state.runs import Run, RunChanges
from backfill_dagster.state.store import StateTransaction
from backfill_dagster.status import Status, Stop, StopCode, Summary, counted


@dataclass(frozen=True)
class Started:
    summary: Summary
    shards: list[int]  # those with rows left to walk


class _PlanOutdated(Exception):
    pass


def start(launch: Launch) -> Started:
    target = launch.target
    with (
        launch.answering_errors(),
        refusing_errors(target.database, f"Planning {target.scope}", target.secrets),
    ):
        while True:
            planned = plan(launch)
            planned.check()
            with suppress(_PlanOutdated):
                if planned.given:
                    return _create_run(planned, planned.given)
                return _take_up_run(planned)


def run_of(launch: Launch) -> Run:
    """The run that this launch works on. A step that is re-executed by itself has to start it first."""

    def known() -> Run | None:
        with launch.target.store.reading() as state:
            return state.runs.of_launch(launch.target.scope, launch.id)

    if run := known():
        return run
    try:
        run_id = str(start(launch).summary.run_id)
    except Refused:
        if run := known():  # Another step of this launch has started it.
            return run
        raise
    with launch.target.store.reading() as state:
        return state.runs.get(run_id)


def _create_run(planned: LaunchPlan, given: Parameters) -> Started:
    launch, backfill, collection, count = planned.launch, planned.backfill, planned.collection, planned.count
    target, database, unmatched_ids = launch.target, launch.target.database, planned.unmatched_ids
    cuts = counting.split(database, collection, count.rows, planned.settings.shards)
    slow_walk = index_warning(database, collection, count.rows)
    if target.siblings:
        here = {sibling.scope.tenant for sibling in target.siblings if _lives_with(sibling, target)}
        target.store.set_tenants(target.scope.name, here)

    with target.transaction(HOOK_LIMITS) as state:
        replaced = _confirm(state, planned)
        refuse(planned.rival_state_in(state.connection))  # Every role takes the same lock.
        state.revoke_dead_workers()
        if replaced:
            state.stop(replaced, Stop(StopCode.CANCELLED, "A fresh run replaced it.", launch.actor))
        if overrides(backfill, "before_run"):
            with session_on(backfill, database, state.connection, ddl=True) as session:
                run_hook(session, backfill.before_run)
        else:
            collection.on_begin(state.connection)
        run = state.runs.create(
            target.scope,
            given,
            signature=collection.signature,
            count=count,
            unmatched_ids=unmatched_ids,
            started_by=launch.actor,
            settings=launch.lasting_settings(backfill),
            retry_until=planned.settings.retry_until,
            launch_id=launch.id,
        )
        last = windows.last_key(state.connection, collection)
        state.shards.create(run.id, [*(cut for cut in cuts if cut != last), last] if last else [None])

        about, forced = "" if count.exact else "about ", " (forced)" if planned.objections else ""
        message = f"Started run {run.id} over {about}{counted(count.rows, 'row')}{forced}."
        state.record_event(EventKind.STARTED, run.id, message, launch.actor, total=count.rows)
        if slow_walk:
            state.record_event(EventKind.NOTE, run.id, slow_walk)
        for name, ids in unmatched_ids.items():
            listed = ", ".join(ids[:20]) + (", …" if len(ids) > 20 else "")
            state.record_event(EventKind.NOTE, run.id, f"{len(ids):,} of `{name}` matched no row: {listed}.")
        return _started(state, launch, run)


def _take_up_run(planned: LaunchPlan) -> Started:
    launch, target = planned.launch, planned.launch.target
    with target.transaction() as state:
        run = _confirm(state, planned)
        assert run is not None
        if planned.action == "continue":
            run = _continue(state, planned, run)
        started = _started(state, launch, run)
    if planned.action == "report" and run.verified and not launch.origin:
        message = f"Run {run.id} completed at {run.finished_at:%Y-%m-%d %H:%M %Z}, so nothing runs now."
        advice = [run.scope.advice(NextStep.START_FRESH)]
        target.announce(Event(EventKind.NOTE, run.name, run.tenant or None, run.id, message, advice=advice))
    return started


def _continue(state: StateTransaction, planned: LaunchPlan, run: Run) -> Run:
    launch, settings = planned.launch, planned.settings
    interrupted = state.summaries.of_run(run.id, params=False).status is Status.INTERRUPTED
    if run.status is Status.COMPLETED:
        state.runs.reopen(run)
    if not state.revoke_dead_workers() and interrupted:
        state.record_event(EventKind.INTERRUPTED, run.id, "The launch died while no worker held the run.")
    run, counts = state.apply_stop_request(run.id), state.shards.total(run.id)
    changes = RunChanges(launch_id=launch.id)
    if launch.automatic:
        verb = "Restarted" if interrupted else "Continued"
        message = f"{verb} run {run.id} automatically after {counted(counts.processed, 'row')}."
        actor = None
    else:
        # A person's launch gives the breaker and the retries a new start.
        changes["tried_before_launch"], changes["failed_before_launch"] = counts.tried, counts.left_over
        changes["settings"] = launch.lasting_settings(planned.backfill, run)
        state.shards.reset_attempts(run.id, 0 if run.status is Status.FAILED else settings.tries)
        if run.status is Status.FAILED or not run.retry_until or run.retry_until < now():
            changes["exceptions"], changes["retry_until"] = 0, settings.retry_until
        message = f"Resumed run {run.id} after {counted(counts.processed, 'row')}."
        message += _changes_of_pace(planned, run)
        actor = launch.actor
    state.record_event(EventKind.RESUMED, run.id, message, actor)
    return state.runs.change_status(run, Status.RUNNING, **changes)


def _changes_of_pace(planned: LaunchPlan, run: Run) -> str:
    current = planned.settings.model_dump(mode="json", include=set(run.settings) - SLICE_LIMITS - {"shards"})
    return "".join(
        f" `{name}` was {run.settings[name]} and is now {'unset' if value is None else value}."
        for name, value in current.items()
        if value != run.settings[name]
    )


def _confirm(state: StateTransaction, planned: LaunchPlan) -> Run | None:
    """The plan's run as it stands under the lock, provided that the plan still holds."""
    again = plan_in(state, planned.launch)
    if again.refusal:
        raise again.refusal
    run_ids = {found.run and found.run.id for found in (planned, again)}
    if again.action != planned.action or (again.action != "start" and len(run_ids) > 1):
        raise _PlanOutdated
    return again.run


def _started(state: StateTransaction, launch: Launch, run: Run) -> Started:
    if launch.request_id:
        state.queue.take_up(launch.request_id, launch.id, run.id)
    state.runs.remember_launch(run, launch.id, launch.origin or launch.id)
    unfinished = [shard.shard for shard in state.shards.of_run(run.id) if not shard.finished]
    return Started(state.summaries.of_run(run.id), unfinished)


def _lives_with(sibling: Target, target: Target) -> bool:
    with suppress(Refused):  # One tenant's broken address must not stop another.
        return sibling.address == target.address
    return False
