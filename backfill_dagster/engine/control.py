"""What people ask of a run, and ask about it. None of this needs a worker to be alive."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import sqlalchemy as sa

from backfill_dagster.database.connect import Database
from backfill_dagster.engine.journal import journal
from backfill_dagster.engine.target import Target
from backfill_dagster.errors import Refused
from backfill_dagster.events import EventKind
from backfill_dagster.privacy import scrub
from backfill_dagster.state import housekeeping, migrations, queue, runs, summaries, tables
from backfill_dagster.state.columns import now
from backfill_dagster.status import Scope, Stop, StopCode, Summary


def status(target: Target) -> Summary:
    """The latest run, with its parameters and any request that is waiting."""
    database, summary = target.database, not_started(target.scope)
    if not migrations.has_state(database):
        return summary
    with database.reading() as connection:
        if run := runs.latest(connection, target.scope):
            summary = summaries.of_run(database, connection, run.id)
        return _with_queue(summary, queue.open_requests(connection, target.scope))


def statuses(targets: Sequence[Target]) -> list[Summary]:
    """The latest run of each, without parameters, in a few queries for each database.

    A database that cannot be read spoils nothing else: its summaries carry the `problem`.
    """

    def read(database: Database | Refused, group: list[Target]) -> dict[Scope, Summary]:
        found = {target.scope: not_started(target.scope) for target in group}
        try:
            if isinstance(database, Refused):
                raise database
            if not migrations.has_state(database):
                return found
            with database.reading() as connection:
                named = tables.runs.c.name.in_({scope.name for scope in found})
                latest = summaries.matching(database, connection, named, summaries.LATEST_OF_SCOPE)
                waiting = {
                    Scope(request.name, request.tenant): [request]
                    for request in queue.open_requests(connection)
                }
        except (Refused, sa.exc.DBAPIError) as error:
            problem = str(error) if isinstance(error, Refused) else group[0].describe(error)
            return {
                scope: summary.model_copy(update={"problem": problem}) for scope, summary in found.items()
            }
        found |= {summary.scope: summary for summary in latest if summary.scope in found}
        return {scope: _with_queue(summary, waiting.get(scope, [])) for scope, summary in found.items()}

    groups = by_database(targets)
    with ThreadPoolExecutor(8) as pool:
        merged = {scope: s for found in pool.map(read, groups, groups.values()) for scope, s in found.items()}
    return [merged[target.scope] for target in targets]


def by_database(targets: Sequence[Target]) -> dict[Database | Refused, list[Target]]:
    """Targets grouped by where their state lives, or by why that cannot be told."""
    groups: dict[Database | Refused, list[Target]] = {}
    for target in targets:
        try:
            groups.setdefault(target.database, []).append(target)
        except Refused as refusal:
            groups[refusal] = [target]
    return groups


def pause(target: Target, actor: str, why: str | None = None) -> Summary:
    return _stop(target, StopCode.PAUSED, actor, why)


def cancel(target: Target, actor: str, why: str | None = None) -> Summary:
    return _stop(target, StopCode.CANCELLED, actor, why)


def prune(targets: Sequence[Target], hours: float) -> int:
    before, names = now() - timedelta(hours=hours), {target.scope.name for target in targets}
    databases = {target.database for target in targets}
    return sum(
        housekeeping.prune(database, names, before)
        for database in databases
        if migrations.has_state(database)
    )


def not_started(scope: Scope) -> Summary:
    return Summary(name=scope.name, tenant=scope.tenant or None)


def _stop(target: Target, code: StopCode, actor: str, why: str | None) -> Summary:
    scope, verb = target.scope, "pause" if code is StopCode.PAUSED else "cancel"
    reason = scrub(f"{code.value.capitalize()} by {actor}{f': {why}' if why else ''}".rstrip(".") + ".")
    if migrations.has_state(target.database):
        with journal(target) as entries:
            connection = entries.connection
            waiting = [
                request for request in queue.open_requests(connection, scope) if request.action != "dry_run"
            ]
            for request in waiting:
                queue.close(connection, request.id, refusal=None if request.run_id else reason)
            run = runs.latest(connection, scope, runs.UNFINISHED)
            if run or waiting:
                entries.say(EventKind.REQUESTED, run and run.id, f"{actor} asked to {verb} it.", actor)
            if run:
                entries.stop(run, Stop(code, reason, actor))
        if run or waiting:
            return status(target)
    summary = status(target)
    raise Refused(f"There is nothing to {verb}. {summary.sentence()}", summary)


def _with_queue(summary: Summary, waiting: Sequence[queue.Request]) -> Summary:
    if not waiting or summary.workers:
        return summary
    request = waiting[0]
    sentence = f"A request by {request.requested_by} is queued."
    if not request.launches:
        waited = round((now() - request.requested_at).total_seconds())
        sentence += (
            f" No daemon has picked it up in {waited:,} s. It needs `dagster dev` or `dagster-daemon run`."
        )
    return summary.model_copy(update={"queued": sentence})
