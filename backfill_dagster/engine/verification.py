"""Asks the data itself whether a backfill is done. The end of a run and every gate ask here."""

import sqlalchemy as sa

from backfill_dagster.backfill import Backfill, overrides
from backfill_dagster.database import faults
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading import counting
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.writing.session import run_hook
from backfill_dagster.engine.target import HOOK_LIMITS, Target, objection_in, read_collection, session_on
from backfill_dagster.privacy import scrub
from backfill_dagster.status import counted

_CATCH_UP = "If rows change behind the run, set `catch_up = True`, and it passes over them again."


def can_be_asked(cls: type[Backfill]) -> bool:
    return cls.catch_up or overrides(cls, "verify")


def problem_with(target: Target, backfill: Backfill) -> str | None:
    """Why a completed run is not done. An error that may pass is raised."""
    if backfill.catch_up and (rows := matching_rows(target, read_collection(target, backfill))):
        return (
            f"The collection still has {counted(rows, 'row')}. Make the application stop leaving such rows, "
            "and launch it again to catch up."
        )
    with target.database.reading(HOOK_LIMITS) as connection:
        try:
            with session_on(backfill, target.database, connection) as session:
                problem = objection_in(run_hook(session, backfill.verify))
        except Exception as error:
            if faults.classify(target.database.dialect, error) in faults.PASSING:
                raise
            problem = target.describe(error)
    if not problem:
        return None
    facts = f"`verify` did not pass: {scrub(problem, target.secrets).rstrip('.')}."
    return facts if backfill.catch_up else f"{facts} {_CATCH_UP}"


def matching_rows(target: Target, collection: Collection, without: list[KeyValue] | None = None) -> int:
    with collection.reading(target.database, HOOK_LIMITS) as connection:

        def count(bounds: sa.ColumnElement[bool]) -> int:
            return connection.scalar(counting.count_of(collection, bounds)) or 0

        left_out = sum(map(count, collection.identity.among(without or [])))
        return max(0, count(sa.true()) - left_out)
