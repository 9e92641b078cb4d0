"""Looks a collection over before any row changes, and asks the guards. This only reads."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from backfill_dagster.backfill import Backfill, overrides
from backfill_dagster.database import counting
from backfill_dagster.database.collection import Collection
from backfill_dagster.database.session import run_hook
from backfill_dagster.engine.gates import unfinished_work
from backfill_dagster.engine.target import Target, ask, refusing_errors, session_on
from backfill_dagster.params import id_lists
from backfill_dagster.policy import guards
from backfill_dagster.policy.guards import RowCount
from backfill_dagster.privacy import scrub
from backfill_dagster.settings import LaunchSettings
from backfill_dagster.state.columns import now


@dataclass(frozen=True)
class Objection:
    """A guard's reason to refuse a launch."""

    reason: str
    forceable: bool = False

    def __str__(self) -> str:
        return (
            f"{self.reason} To go ahead anyway, launch with `force` (--force)."
            if self.forceable
            else self.reason
        )


@dataclass(frozen=True)
class Survey:
    count: RowCount
    unmatched_ids: dict[str, list[str]]
    objections: list[Objection]  # to a new run, whether or not the launch has `force`


def read_collection(target: Target, backfill: Backfill) -> Collection:
    database = target.database
    with (
        refusing_errors(database, f"Reading the collection of {target.scope}", target.secrets),
        database.reading() as connection,
        session_on(backfill, database, connection) as session,
    ):
        collection = Collection(
            connection, database.dialect, run_hook(session, backfill.collection), backfill.key
        )
        collection.check_statement(connection)
        return collection


def standing_objections(target: Target, backfill: Backfill) -> list[Objection]:
    """The guards that hold for every launch, and that `force` does not pass."""
    reasons = []
    if _inside_migration():
        reasons.append(
            "A backfill cannot run inside an Alembic migration, whose transaction and locks would last "
            "until it ends. Run it between two deploys, and call `require_done` in the later migration."
        )
    for earlier in target.cls.after:
        if unfinished := unfinished_work(earlier, target.deployment, target.tenant):
            reasons += [f"{target.scope} runs after {earlier.name}, which is not done. {unfinished[0]}"]
    if overrides(backfill, "guard"):
        with refusing_errors(target.database, f"The guard of {target.scope}", target.secrets):
            answer = ask(backfill, target.database, "guard")
        if reason := objection_in(answer, "it returned a false value"):
            reasons.append(f"The guard of {target.scope} refused: {scrub(reason, target.secrets)}")
    return [Objection(reason) for reason in reasons]


def objection_in(answer: object, fallback: str) -> str | None:
    """What `guard` or `verify` holds against the run, if anything."""
    if isinstance(answer, str):
        return answer or None
    return None if answer is None or answer else fallback


def survey(target: Target, backfill: Backfill, collection: Collection, settings: LaunchSettings) -> Survey:
    database = target.database
    with refusing_errors(database, f"Counting the rows of {target.scope}", target.secrets):
        count = counting.count(database, collection, settings.count_timeout, settings.max_rows)
        with database.reading() as connection:
            unmatched = counting.unmatched_ids(connection, collection, id_lists(backfill.params))
    reasons = [guards.frozen(settings.freeze_windows, now()), guards.over_ceiling(count, settings.max_rows)]
    return Survey(count, unmatched, [Objection(reason, forceable=True) for reason in reasons if reason])


def _inside_migration() -> bool:
    """Alembic points its `op` module at a migration for as long as one runs."""
    return getattr(sys.modules.get("alembic.op"), "_proxy", None) is not None
