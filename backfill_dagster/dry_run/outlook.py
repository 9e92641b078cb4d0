"""What the stored state and the guards would make of a real launch, and which rows it would walk."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field

import sqlalchemy as sa

from backfill_dagster.backfill import Backfill
from backfill_dagster.database import keys, windows
from backfill_dagster.database.collection import Collection
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.engine.admission import Existing, Start
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.plan import backfill_for, decide, refuse_changed_walk
from backfill_dagster.engine.survey import read_collection, standing_objections, survey
from backfill_dagster.errors import Refused
from backfill_dagster.params import validate
from backfill_dagster.policy.guards import RowCount
from backfill_dagster.settings import LaunchSettings
from backfill_dagster.state import runs, summaries
from backfill_dagster.state.runs import Run
from backfill_dagster.state.tables import shards
from backfill_dagster.status import Status

Stretch = tuple[KeyValue | None, KeyValue]  # a cursor, and the last key

_LEAP_ROWS = 100_000


@dataclass
class Outlook:
    backfill: Backfill
    settings: LaunchSettings
    collection: Collection
    sentence: str = "A real launch would start a new run."
    refusals: list[str] = field(default_factory=list)
    run: Run | None = None  # the unfinished run whose rest is described
    live: bool = False
    stretches: list[Stretch] = field(default_factory=list)
    count: RowCount = field(default_factory=lambda: RowCount(0, exact=True, at_most=0))
    unmatched_ids: dict[str, list[str]] = field(default_factory=dict)


def look_ahead(launch: Launch) -> Outlook:
    target = launch.target
    decision, refusals = _decide(launch)
    backfill = backfill_for(target, decision)
    outlook = Outlook(backfill, launch.settings_for(backfill), read_collection(target, backfill))
    outlook.refusals = refusals
    try:
        refusals += map(str, standing_objections(target, backfill))
    except Refused as refusal:
        refusals.append(str(refusal))
    if isinstance(decision, Existing) and decision.action == "continue":
        try:
            refuse_changed_walk(target, decision.run, outlook.collection)
        except Refused as refusal:
            refusals.append(str(refusal))
        else:
            _rest_of_run(launch, outlook, decision.run)
            return outlook
    _new_run(launch, outlook)
    if isinstance(decision, Existing) and decision.action == "report":
        outlook.sentence = (
            f"Run {decision.run.id} is already completed, so a real launch would change nothing. "
            f"This report describes {target.scope.command('run', '--fresh')}."
        )
    elif refusals:
        outlook.sentence = "This report describes a new run from the first row."
    elif isinstance(decision, Start) and decision.replaces:
        outlook.sentence = (
            f"A real launch would cancel run {decision.replaces.id} and start from the first row."
        )
    return outlook


def unwalked(connection: sa.Connection, run: Run) -> list[Stretch]:
    left = sa.select(shards.c.cursor_key, shards.c.last_key).order_by(shards.c.shard)
    found = connection.execute(left.where(shards.c.run_id == run.id, sa.not_(shards.c.finished)))
    return [(cursor and keys.decode(cursor), keys.decode(last)) for cursor, last in found]


def within(collection: Collection, stretches: list[Stretch]) -> sa.ColumnElement[bool]:
    return sa.or_(sa.false(), *(collection.key.between(*stretch) for stretch in stretches))


def _decide(launch: Launch) -> tuple[Start | Existing, list[str]]:
    """A refusal that is about a stored run is part of the answer. Any other ends the dry run too."""
    try:
        return decide(launch), []
    except Refused as refusal:
        if refusal.summary is None:
            raise
        stored, refusals = refusal.summary, [str(refusal)]
    target, named = launch.target, launch.choices.resume or launch.run_id
    with target.database.reading() as connection:
        run = runs.get(connection, str(stored.run_id))
        if stored.status is Status.CANCELLED or launch.choices.fresh:
            given = runs.stored_params(connection, run.id) if named else launch.params
            return Start(validate(target.cls.Params, given)), refusals
        if not named:
            start = Start(validate(target.cls.Params, launch.params))
            same = runs.latest(connection, target.scope, runs.same_parameters(start.given), runs.UNFINISHED)
            if same is None:
                return start, refusals
    return Existing(run, "continue"), refusals


def _new_run(launch: Launch, outlook: Outlook) -> None:
    found = survey(launch.target, outlook.backfill, outlook.collection, outlook.settings)
    outlook.count, outlook.unmatched_ids = found.count, found.unmatched_ids
    if not outlook.settings.force:
        outlook.refusals += map(str, found.objections)
    with launch.target.database.reading() as connection:
        last = windows.last_key(connection, outlook.collection)
    outlook.stretches = [(None, last)] if last else []


def _rest_of_run(launch: Launch, outlook: Outlook, run: Run) -> None:
    database, collection = launch.target.database, outlook.collection
    with database.reading() as connection:
        stored = summaries.of_run(database, connection, run.id, params=False)
        outlook.run, outlook.live, outlook.stretches = run, bool(stored.workers), unwalked(connection, run)
    rest = copy.copy(collection)
    rest.select, rest.lists = collection.select.where(within(collection, outlook.stretches)), []
    outlook.count = survey(launch.target, outlook.backfill, rest, outlook.settings).count
    then = (
        "This report describes" if outlook.refusals else "A real launch would continue from its cursor with"
    )
    outlook.sentence = f"Run {run.id} is {stored.status} after {stored.processed:,} rows. {then} the rest."
    if outlook.live and outlook.stretches:
        # Rows at the cursor are locked, and changed a moment later. Start far ahead of it.
        cursor, last = outlook.stretches[-1]
        key = collection.key
        backwards = sa.select(*key.raw).where(key.between(cursor, last)).order_by(*map(sa.desc, key.columns))
        with database.reading() as connection:
            leap = min(outlook.count.rows // 2, _LEAP_ROWS)
            if middle := windows.fetch_key(connection, backwards.offset(leap).limit(1)):
                outlook.stretches = [(middle, last), *outlook.stretches[:-1], (cursor, middle)]
