"""A launch's plan as a dry run needs it: in words, and with the key ranges that the launch would walk."""

import copy
from dataclasses import dataclass, field

import sqlalchemy as sa

from backfill_dagster.advice import NextStep, Wording, advised
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading import windows
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.engine.code_changes import earlier_code
from backfill_dagster.engine.plan import LaunchPlan, Objection
from backfill_dagster.errors import Refused
from backfill_dagster.policy.guards import RowCount
from backfill_dagster.state.runs import Run
from backfill_dagster.state.shards import unwalked_ranges
from backfill_dagster.status import counted

Stretch = tuple[KeyValue | None, KeyValue]  # a cursor, and the last key

_LEAP_ROWS = 100_000


@dataclass
class RemainingWork:
    sentence: str = "A real launch would start a new run."
    refusals: list[str] = field(default_factory=list)
    run: Run | None = None  # the unfinished run whose rest is described
    live: bool = False
    stretches: list[Stretch] = field(default_factory=list)
    count: RowCount = field(default_factory=lambda: RowCount(0, exact=True, at_most=0))
    unmatched_ids: dict[str, list[str]] = field(default_factory=dict)


def remaining_work(plan: LaunchPlan, wording: Wording) -> RemainingWork:
    """Unlike a real launch, this goes on past a refusal, and describes what would have been done."""
    remaining = RemainingWork()
    objections = [Objection(plan.refusal.facts, plan.refusal.advice)] if plan.refusal else []
    try:
        objections += plan.guard_objections
    except Refused as refusal:
        objections.append(Objection(refusal.facts, refusal.advice))
    objections += plan.rival_state + plan.changed_walk
    continued = plan.run if plan.action == "continue" and not plan.changed_walk else None
    if not (continued or plan.settings.force):
        objections += plan.forceable_objections
    remaining.refusals = [advised(objection.reason, objection.advice, wording) for objection in objections]
    if continued:
        _rest_of_run(plan, remaining, continued)
    else:
        _new_run(plan, remaining, wording)
    return remaining


def within(collection: Collection, stretches: list[Stretch]) -> sa.ColumnElement[bool]:
    return sa.or_(sa.false(), *(collection.key.between(*stretch) for stretch in stretches))


def _new_run(plan: LaunchPlan, remaining: RemainingWork, wording: Wording) -> None:
    target = plan.launch.target
    remaining.count, remaining.unmatched_ids = plan.count, plan.unmatched_ids
    with plan.collection.reading(target.database) as connection:
        last = windows.last_key(connection, plan.collection)
    remaining.stretches = [(None, last)] if last else []
    if plan.run and plan.action == "report":
        facts = (
            f"Run {plan.run.id} is already completed, so a real launch would change nothing. "
            "This report describes a fresh run."
        )
        remaining.sentence = advised(facts, [target.scope.advice(NextStep.START_FRESH)], wording)
    elif plan.run and plan.action == "repeat doubts":
        remaining.sentence = (
            f"Run {plan.run.id} is completed, so a real launch would only perform its rows in doubt again. "
            "This report describes a fresh run."
        )
    elif remaining.refusals:
        remaining.sentence = "This report describes a new run from the first row."
    elif plan.run:
        remaining.sentence = f"A real launch would cancel run {plan.run.id} and start from the first row."


def _rest_of_run(plan: LaunchPlan, remaining: RemainingWork, run: Run) -> None:
    database, collection = plan.launch.target.database, plan.collection
    with plan.launch.target.store.reading() as state:
        stored = state.summaries.of_run(run.id, params=False)
        remaining.run, remaining.live = run, bool(stored.workers)
        remaining.stretches = unwalked_ranges(state.connection, run.id)
        other_code = earlier_code(state, run, plan.launch.target.cls)
    if plan.backfill.catch_up:  # Whatever matches is left, on either side of the cursor.
        with collection.reading(database) as connection:
            last = windows.last_key(connection, collection)
        remaining.stretches = [(None, last)] if last else []
    rest = copy.copy(collection)
    rest.select, rest.lists = collection.select.where(within(collection, remaining.stretches)), []
    remaining.count = plan.count_rows(rest)
    then = (
        "This report describes" if remaining.refusals else "A real launch would continue from its cursor with"
    )
    rows = counted(stored.processed, "row")
    remaining.sentence = f"Run {run.id} is {stored.status} after {rows}. {then} the rest."
    if other_code:
        remaining.sentence += f" {other_code}"
    if remaining.live and remaining.stretches:
        # Rows at the cursor are locked, and changed a moment later. Start far ahead of it.
        cursor, last = remaining.stretches[-1]
        key = collection.key
        backwards = sa.select(*key.raw).where(key.between(cursor, last)).order_by(*key.reverse_order)
        with collection.reading(database) as connection:
            leap = min(remaining.count.rows // 2, _LEAP_ROWS)
            if middle := windows.fetch_key(connection, backwards.offset(leap).limit(1)):
                remaining.stretches = [(middle, last), *remaining.stretches[:-1], (cursor, middle)]
