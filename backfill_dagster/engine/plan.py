"""The first step of a launch: start a run, continue one, or refuse."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from backfill_dagster.backfill import Backfill, overrides
from backfill_dagster.database import counting, windows
from backfill_dagster.database.collection import Collection
from backfill_dagster.database.index_check import index_warning
from backfill_dagster.database.session import run_hook
from backfill_dagster.engine.admission import Existing, Start, admit
from backfill_dagster.engine.journal import HOOK_LIMITS, Journal, journal
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.survey import Objection, read_collection, standing_objections, survey
from backfill_dagster.engine.target import Target, refusing_errors, session_on
from backfill_dagster.errors import Refused
from backfill_dagster.events import Event, EventKind
from backfill_dagster.state import lease, liveness, migrations, queue, roster, runs, tables, tally
from backfill_dagster.state.columns import now
from backfill_dagster.state.runs import Run
from backfill_dagster.status import Status, Stop, StopCode, Summary


@dataclass(frozen=True)
class Plan:
    summary: Summary
    shards: list[int]  # those with rows left to walk


def plan(launch: Launch) -> Plan:
    try:
        with refusing_errors(
            launch.target.database, f"Planning {launch.target.scope}", launch.target.secrets
        ):
            return _plan(launch)
    except Refused as refusal:
        if launch.request_id:
            with suppress(Refused), journal(launch.target) as entries:
                queue.close(entries.connection, launch.request_id, refusal=str(refusal))
        raise


def decide(launch: Launch) -> Start | Existing:
    database = launch.target.database
    if not migrations.has_state(database):
        return admit(launch, None)
    liveness.await_verdict(database, launch.target.scope)
    with database.reading() as connection:
        return admit(launch, connection)


def backfill_for(target: Target, decision: Start | Existing, *, need_secrets: bool = True) -> Backfill:
    if isinstance(decision, Start):
        return target.instance(decision.given.values, need_secrets=need_secrets)
    with target.database.reading() as connection:
        return target.instance(runs.stored_params(connection, decision.run.id), need_secrets=need_secrets)


def refuse_changed_walk(target: Target, run: Run, collection: Collection) -> None:
    if run.signature != collection.signature:
        raise Refused(
            f"Run {run.id} of {target.scope} was walking {run.signature}, and the class now walks "
            f"{collection.signature}, so its cursor has no meaning. Restore those, or start again "
            f"from the first row with {target.scope.command('run', '--fresh')}."
        )


def refuse_objections(objections: list[Objection], *, force: bool) -> None:
    if standing := [objection for objection in objections if not (force and objection.forceable)]:
        raise Refused(" ".join(map(str, standing)))


def _plan(launch: Launch) -> Plan:
    """Do the slow reading first, and decide again under the lock. A lost race starts over."""
    while True:
        decision = decide(launch)
        planned = _start(launch, decision) if isinstance(decision, Start) else _take_up(launch, decision)
        if planned:
            return planned


def _start(launch: Launch, start: Start) -> Plan | None:
    target, database = launch.target, launch.target.database
    backfill = backfill_for(target, start)
    settings = launch.settings_for(backfill)
    refuse_objections(standing_objections(target, backfill), force=False)
    collection = read_collection(target, backfill)
    found = survey(target, backfill, collection, settings)
    refuse_objections(found.objections, force=settings.force)
    cuts = counting.split(database, collection, found.count.rows, settings.shards)
    slow_walk = index_warning(database, collection, found.count.rows)
    migrations.migrate(database)
    if target.siblings:
        here = {sibling.scope.tenant for sibling in target.siblings if _lives_with(sibling, target)}
        roster.write(database, target.scope.name, here)

    with journal(target, HOOK_LIMITS) as entries:
        connection = entries.connection
        again = admit(launch, connection)
        if not isinstance(again, Start):
            return None
        entries.revoke_dead_workers()
        if again.replaces:
            entries.stop(again.replaces, Stop(StopCode.CANCELLED, "A fresh run replaced it.", launch.actor))
        if overrides(backfill, "before_run"):
            with session_on(backfill, database, connection, ddl=True) as session:
                run_hook(session, backfill.before_run)
        last = windows.last_key(connection, collection)
        run = runs.create(
            connection,
            target.scope,
            start.given,
            count=found.count,
            ends=[*(cut for cut in cuts if cut != last), last] if last else [None],
            unmatched_ids=found.unmatched_ids,
            signature=collection.signature,
            settings=launch.lasting_overrides(),
            retry_until=settings.retry_until,
            launch_id=launch.id,
            started_by=launch.actor,
        )
        about, forced = "" if found.count.exact else "about ", " (forced)" if found.objections else ""
        message = f"Started run {run.id} over {about}{found.count.rows:,} rows{forced}."
        entries.say(EventKind.STARTED, run.id, message, launch.actor, total=found.count.rows)
        if slow_walk:
            entries.say(EventKind.NOTE, run.id, slow_walk)
        for name, ids in found.unmatched_ids.items():
            listed = ", ".join(ids[:20]) + (", …" if len(ids) > 20 else "")
            entries.say(EventKind.NOTE, run.id, f"{len(ids):,} of `{name}` matched no row: {listed}.")
        return _planned(launch, entries, run)


def _take_up(launch: Launch, existing: Existing) -> Plan | None:
    target, run = launch.target, existing.run
    settings = None
    if existing.action == "continue":
        backfill = backfill_for(target, existing)
        settings = launch.settings_for(backfill, run)
        refuse_objections(standing_objections(target, backfill), force=False)
        refuse_changed_walk(target, run, read_collection(target, backfill))

    elif run.verified and not launch.origin:
        again_from_the_start = target.scope.command("run", "--fresh")
        message = f"Run {run.id} completed at {run.finished_at:%Y-%m-%d %H:%M %Z}, so nothing runs now."
        message += f" To do it again, use {again_from_the_start}."
        target.announce(Event(EventKind.NOTE, run.name, run.tenant or None, run.id, message))

    with journal(target) as entries:
        connection = entries.connection
        again = admit(launch, connection)
        if not isinstance(again, Existing) or (again.run.id, again.action) != (run.id, existing.action):
            return None
        if settings:
            entries.revoke_dead_workers()
            run, counts = entries.settle(run.id), tally.total(connection, run.id)
            renewed: dict[str, Any] = {}
            if not launch.automatic:  # a person's launch gives the breaker and the retries a new start
                renewed = {"tried_before_launch": counts.tried, "failed_before_launch": counts.left_over}
                renewed |= {"settings": launch.lasting_overrides(run)}
                lease.reset_attempts(connection, run.id, 0 if run.status == Status.FAILED else settings.tries)
                if run.status == Status.FAILED or not run.retry_until or run.retry_until < now():
                    renewed |= {"exceptions": 0, "retry_until": settings.retry_until}
            run = runs.change_status(connection, run, Status.RUNNING, launch_id=launch.id, **renewed)
            message = f"Resumed run {run.id} after {counts.processed:,} rows."
            entries.say(EventKind.RESUMED, run.id, message, launch.actor)
        return _planned(launch, entries, run)


def take_up_request(launch: Launch, entries: Journal, run_id: str | None) -> None:
    if launch.request_id:
        request = queue.find(entries.connection, launch.request_id)
        if request is None or request.closed_at:
            raise Refused(f"The queued request for {launch.target.scope} was withdrawn, so nothing runs.")
        queue.picked_up(entries.connection, launch.request_id, launch.id, run_id)


def _planned(launch: Launch, entries: Journal, run: Run) -> Plan:
    connection = entries.connection
    take_up_request(launch, entries, run.id)
    runs.remember_launch(connection, run, launch.id, launch.origin or launch.id)
    parts = liveness.read_shards(launch.target.database, connection, tables.runs.c.id == run.id)
    return Plan(entries.summary(run.id), [part.shard for part in parts if not part.finished])


def _lives_with(sibling: Target, target: Target) -> bool:
    with suppress(Refused):  # one tenant's broken address must not stop another
        return sibling.address == target.address
    return False
