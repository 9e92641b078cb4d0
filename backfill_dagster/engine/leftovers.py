"""Failed rows, rows in doubt and failed runs: listing, retrying and settling them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

import sqlalchemy as sa

from backfill_dagster.backfill import overrides
from backfill_dagster.database import keys
from backfill_dagster.database.connect import Database
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.engine import control
from backfill_dagster.engine.attempts import AttemptFailed, attempt, summary_of
from backfill_dagster.engine.journal import Journal, journal
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.plan import refuse_objections
from backfill_dagster.engine.steps import retry_rows, verify
from backfill_dagster.engine.survey import standing_objections
from backfill_dagster.engine.target import Target
from backfill_dagster.engine.worker import Hold
from backfill_dagster.errors import BackfillError, InvalidInput, Refused
from backfill_dagster.events import EventKind
from backfill_dagster.privacy import scrub
from backfill_dagster.state import failures, liveness, migrations, queue, runs, summaries, tables, tally
from backfill_dagster.state.failures import FailedRow, Failure
from backfill_dagster.state.ledger import Ledger
from backfill_dagster.state.runs import Run
from backfill_dagster.state.tally import Tally
from backfill_dagster.status import Scope, Status, Stop, Summary

Due = list[tuple[Run, dict[KeyValue, int]]]

# A later run with the same parameters has met these rows again, and a cancelled run is over.
_CURRENT = sa.and_(sa.not_(tables.runs.c.superseded), tables.runs.c.status != Status.CANCELLED.value)


def listed_rows(
    target: Target, *, in_doubt: bool, limit: int | None = None, offset: int = 0
) -> list[FailedRow]:
    if not migrations.has_state(target.database):
        return []
    with target.database.reading() as connection:
        run_ids = [run.id for run in _runs_with_leftovers(target, connection, in_doubt=in_doubt)]
        listed = sa.and_(tables.failures.c.run_id.in_(run_ids), tables.failures.c.in_doubt == in_doubt)
        return failures.page(connection, sa.and_(listed, _settled_down(target, connection)), limit, offset)


def counts(target: Target) -> Tally:
    """How many rows `listed_rows` has of each kind, from the counters of their runs."""
    if not migrations.has_state(target.database):
        return Tally()
    with target.database.reading() as connection:
        found = {
            in_doubt: [
                summaries.of_run(target.database, connection, run.id, params=False)
                for run in _runs_with_leftovers(target, connection, in_doubt=in_doubt)
            ]
            for in_doubt in (False, True)
        }
    return Tally(failed=Tally.of(found[False]).failed, in_doubt=Tally.of(found[True]).in_doubt)


def left_by_earlier_runs(database: Database) -> dict[Scope, int]:
    """The listed rows of runs that are not their scope's latest, which its summary does not count."""
    if not migrations.has_state(database):
        return {}
    stored, shards = tables.runs, tables.shards
    left = sa.func.sum(shards.c.in_doubt + sa.case((_CURRENT, shards.c.failed), else_=0))
    select = (
        sa.select(stored.c.name, stored.c.tenant, left)
        .join_from(stored, shards, shards.c.run_id == stored.c.id)
        .where(sa.or_(shards.c.failed != 0, shards.c.in_doubt != 0), ~summaries.LATEST_OF_SCOPE)
        .group_by(stored.c.name, stored.c.tenant)
    )
    with database.reading() as connection:
        return {Scope(name, tenant): int(rows) for name, tenant, rows in connection.execute(select) if rows}


def failed_runs(targets: Sequence[Target]) -> list[Summary]:
    """Runs that are out of attempts and have not been forgotten."""
    found, scopes = [], {target.scope for target in targets}
    for database in {target.database for target in targets}:
        if migrations.has_state(database):
            with database.reading() as connection:
                failed = [tables.runs.c.status == Status.FAILED.value, sa.not_(tables.runs.c.forgotten)]
                found += summaries.matching(database, connection, *failed)
    return sorted(
        (summary for summary in found if summary.scope in scopes), key=lambda summary: str(summary.scope)
    )


def retry_failed(launch: Launch, labels: Sequence[str] = (), limit: int | None = None) -> Summary:
    """Process only the failed rows, each with its own run's parameters. Returns the run that fared worst."""
    target, results = launch.target, []
    try:
        due: Due = []
        if migrations.has_state(target.database):
            with target.database.reading() as connection:
                due = _choose(target, connection, labels, in_doubt=False)
        for run, rows in due:
            chosen = dict(islice(rows.items(), limit))
            limit = limit and limit - len(chosen)
            if chosen and not launch.interruption():
                attempt(launch, run, 0, lambda hold, chosen=chosen: _retry(hold, chosen), any_status=True)  # type: ignore[misc]
            results.append(summary_of(launch, run.id))
    except BackfillError as error:
        if not isinstance(error, AttemptFailed):  # which is tried again
            _answer_request(launch, str(error))
        raise
    _answer_request(launch, None)
    return min(results, key=lambda summary: summary.done) if results else control.status(target)


def forget_rows(target: Target, actor: str, labels: Sequence[str] = ()) -> int:
    """Accept failed rows as they are: those with these keys, or all."""
    return _settle(target, actor, labels, "forgot")


def confirm_doubts(target: Target, actor: str, labels: Sequence[str] = ()) -> int:
    """Record that these rows' effects did happen."""
    return _settle(target, actor, labels, "confirmed")


def release_doubts(target: Target, actor: str, labels: Sequence[str] = ()) -> int:
    """Record that they did not. The rows become failed rows, which `retry_failed` performs."""
    return _settle(target, actor, labels, "released")


def forget_run(target: Target, actor: str, run_id: str) -> None:
    """Drop a failed run from the list. It keeps its cursor, so a launch still continues it."""
    with journal(target) as entries:
        runs.update(entries.connection, runs.get(entries.connection, run_id), forgotten=True)
        entries.say(
            EventKind.REQUESTED, run_id, f"{actor} dropped the run from the list of failed runs.", actor
        )


def _retry(hold: Hold, rows: dict[KeyValue, int]) -> Stop | None:
    target = hold.launch.target
    refuse_objections(standing_objections(target, hold.backfill), force=False)
    with journal(target) as entries:
        message = f"{hold.launch.actor} is retrying {len(rows):,} failed row(s)."
        entries.say(EventKind.REQUESTED, hold.run.id, message, hold.launch.actor)
    return retry_rows(hold, rows) or verify(hold)  # type: ignore[func-returns-value]


def _answer_request(launch: Launch, refusal: str | None) -> None:
    if launch.request_id:
        with journal(launch.target) as entries:
            queue.close(entries.connection, launch.request_id, refusal=refusal)


def _settle(target: Target, actor: str, labels: Sequence[str], verb: str) -> int:
    if not migrations.has_state(target.database):
        return 0
    with journal(target) as entries:
        due = _choose(target, entries.connection, labels, in_doubt=verb != "forgot")
        if due and verb != "forgot" and entries.live_shards():
            raise Refused(f"{target.scope} is running. Stop it with {target.scope.command('pause')} first.")
        entries.revoke_dead_workers()
        for run, rows in due:
            _settle_rows(entries, run, rows, actor, verb)
        quiet = not entries.live_shards()
    for run, _ in due:
        if quiet and run.status == Status.COMPLETED:
            with target.harmless(f"Verifying run {run.id}"):  # the rows are settled all the same
                needed = overrides(target.cls, "verify")
                attempt(Launch(target, actor=actor), run, 0, verify, any_status=True, need_secrets=needed)
    return len({identity for _, rows in due for identity in rows})


def _settle_rows(entries: Journal, run: Run, rows: dict[KeyValue, int], actor: str, verb: str) -> None:
    connection, ledger = entries.connection, Ledger(run, getattr(entries.target.cls, "ledger_scope", ""))
    tally.adjust(connection, run.id, Tally())  # waits for a batch that may be retrying these rows
    listed = list(failures.attempts_of(connection, run.id, list(rows)))
    if verb == "released":
        released = [
            Failure(identity, f"Released by {actor}: the effect did not happen.") for identity in listed
        ]
        moved = failures.record(connection, run.id, released, new_attempt=False)
    else:
        moved = failures.clear(connection, run.id, listed) + Tally(
            processed=len(listed) * (verb == "confirmed")
        )
    for identity in listed if verb != "forgot" else ():
        (ledger.confirm if verb == "confirmed" else ledger.release)(connection, identity)
    tally.adjust(connection, run.id, moved)
    shown = ", ".join(map(keys.label, islice(rows, 10))) + (", …" if len(rows) > 10 else "")
    entries.say(EventKind.REQUESTED, run.id, scrub(f"{actor} {verb} {len(rows):,} row(s): {shown}."), actor)


def _choose(target: Target, connection: sa.Connection, labels: Sequence[str], *, in_doubt: bool) -> Due:
    due = []
    for run in _runs_with_leftovers(target, connection, in_doubt=in_doubt):
        where = sa.and_(failures.matching(run.id, in_doubt=in_doubt), _settled_down(target, connection))
        if rows := failures.chosen(connection, where, labels):
            due.append((run, rows))
    if unknown := set(labels) - {scrub(keys.label(identity)) for _, rows in due for identity in rows}:
        state, command = ("in doubt", "doubts") if in_doubt else ("failed", "failed")
        raise InvalidInput(
            f"{target.scope} has no row {state} with the key {min(unknown)}. "
            f"See {target.scope.command(command)}."
        )
    return due


def _runs_with_leftovers(target: Target, connection: sa.Connection, *, in_doubt: bool) -> list[Run]:
    listed = sa.exists().where(
        tables.failures.c.run_id == tables.runs.c.id, tables.failures.c.in_doubt == in_doubt
    )
    select = sa.select(tables.runs).where(runs.in_scope(tables.runs, target.scope), listed)
    return list(
        connection.execute(select.where(sa.true() if in_doubt else _CURRENT).order_by(tables.runs.c.number))
    )


def _settled_down(target: Target, connection: sa.Connection) -> sa.ColumnElement[bool]:
    held = liveness.held_shards(target.database, connection, target.scope)
    under_way = [s.performing for s in held if s.performing and liveness.is_alive(target.database, s)]
    return tables.failures.c.key_digest.not_in(under_way) if under_way else sa.true()
