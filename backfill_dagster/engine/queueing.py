"""Asks the sensor for a launch, after checking all that can be checked now."""

from __future__ import annotations

from dataclasses import dataclass, field

from backfill_dagster.engine.admission import Start
from backfill_dagster.engine.journal import journal
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.plan import backfill_for, decide, refuse_objections, take_up_request
from backfill_dagster.engine.survey import Objection, read_collection, standing_objections, survey
from backfill_dagster.errors import Refused
from backfill_dagster.events import EventKind
from backfill_dagster.params import validate
from backfill_dagster.policy.guards import RowCount
from backfill_dagster.state import migrations, queue
from backfill_dagster.state.queue import Action, Request


@dataclass(frozen=True)
class Preview:
    """What a launch would do: "start", "continue", or "report" a completed run."""

    action: str
    objections: list[Objection] = field(default_factory=list)
    count: RowCount | None = None  # of a new run
    unmatched_ids: dict[str, list[str]] = field(default_factory=dict)


def preview(launch: Launch) -> Preview:
    """Writes nothing. Raises where the stored runs or the input forbid the launch."""
    target, decision = launch.target, decide(launch)
    if not isinstance(decision, Start) and decision.action == "report":
        return Preview("report")
    backfill = backfill_for(target, decision, need_secrets=False)
    objections = standing_objections(target, backfill)
    if not isinstance(decision, Start):
        return Preview("continue", objections)
    found = survey(target, backfill, read_collection(target, backfill), launch.settings_for(backfill))
    return Preview("start", objections + found.objections, found.count, found.unmatched_ids)


def enqueue(launch: Launch, action: Action = "run") -> Request:
    """Store a request. Asking again while it is open gives the same one, so a double click starts one run.

    With `launch.request_id` the request takes that id, and asking again gives it even after it has closed.
    """
    target, scope = launch.target, launch.target.scope
    if launch.request_id and migrations.has_state(target.database):
        with target.database.reading() as connection:
            if earlier := queue.find(connection, launch.request_id):
                return earlier
    uses_stored = action == "retry_failed" or launch.choices.resume
    values = {} if uses_stored else validate(target.cls.Params, launch.params).values
    wanted = {
        "params": {name: value for name, value in values.items() if name in launch.params},
        "settings": launch.choices.model_dump(mode="json", include=set(launch.overrides)),
    }
    if action == "run" and not _is_waiting(launch):
        refuse_objections(preview(launch).objections, force=launch.choices.force)
    migrations.migrate(target.database)
    with journal(target) as entries:
        if launch.request_id and (earlier := queue.find(entries.connection, launch.request_id)):
            return earlier
        for request in queue.open_requests(entries.connection, scope):
            if (request.action, request.params, request.settings) == (
                action,
                wanted["params"],
                wanted["settings"],
            ):
                return request
            if "dry_run" not in {action, request.action}:
                raise Refused(
                    f"{scope} already has a request by {request.requested_by} under way. Wait for it, or "
                    f"withdraw it with {scope.command('cancel')}."
                )
        entries.say(
            EventKind.REQUESTED, None, f"{launch.actor} queued a {action.replace('_', ' ')}.", launch.actor
        )
        asker = {"requested_by": launch.actor, "automatic": launch.automatic}
        return queue.add(entries.connection, scope, action, launch.request_id, **asker, **wanted)


def acknowledge(launch: Launch) -> None:
    """Record that the launch serves its request, where it does not `plan`."""
    if launch.request_id:
        with journal(launch.target) as entries:
            take_up_request(launch, entries, None)


def _is_waiting(launch: Launch) -> bool:
    database = launch.target.database
    if not migrations.has_state(database):
        return False
    with database.reading() as connection:
        return any(
            request.action == "run" for request in queue.open_requests(connection, launch.target.scope)
        )
