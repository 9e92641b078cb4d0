"""Stored runs. Every change of status goes through `change_status`, under the scope's lock."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any, TypeAlias

import sqlalchemy as sa

from backfill_dagster.database import keys
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.params import Parameters
from backfill_dagster.policy.guards import RowCount
from backfill_dagster.state.columns import now
from backfill_dagster.state.tables import launches, parameters, runs, shards
from backfill_dagster.state.tally import Tally
from backfill_dagster.status import LEGAL_CHANGES, Scope, Status, Stop, StopCode

Run: TypeAlias = sa.Row[Any]  # a row of `backfill_runs`

UNFINISHED = runs.c.status.in_([Status.RUNNING.value, Status.PAUSED.value, Status.FAILED.value])
RUNNING = runs.c.status == Status.RUNNING.value


def running(connection: sa.Connection) -> list[Run]:
    """The runs that should have a worker, in every scope."""
    return list(connection.execute(sa.select(runs).where(RUNNING)))


def scope_of(run: Run) -> Scope:
    return Scope(run.name, run.tenant)


def in_scope(table: sa.Table, scope: Scope) -> sa.ColumnElement[bool]:
    return sa.and_(table.c.name == scope.name, table.c.tenant == scope.tenant)


def find(connection: sa.Connection, run_id: str) -> Run | None:
    return connection.execute(sa.select(runs).where(runs.c.id == run_id)).first()


def get(connection: sa.Connection, run_id: str) -> Run:
    return connection.execute(sa.select(runs).where(runs.c.id == run_id)).one()


def latest(connection: sa.Connection, scope: Scope, *conditions: sa.ColumnElement[bool]) -> Run | None:
    select = sa.select(runs).where(in_scope(runs, scope), *conditions)
    return connection.execute(select.order_by(runs.c.number.desc()).limit(1)).first()


def same_parameters(given: Parameters) -> sa.ColumnElement[bool]:
    return sa.or_(
        runs.c.supplied_digest == given.supplied_digest, runs.c.essential_digest == given.essential_digest
    )


def of_launch(connection: sa.Connection, scope: Scope, launch_id: str) -> Run | None:
    known = sa.select(launches.c.run_id).where(launches.c.id == launch_id, in_scope(launches, scope))
    return connection.execute(sa.select(runs).where(runs.c.id == known.scalar_subquery())).first()


def stored_params(connection: sa.Connection, run_id: str) -> dict[str, Any]:
    return dict(connection.scalar(sa.select(parameters.c.params).where(parameters.c.run_id == run_id)) or {})


def create(
    connection: sa.Connection,
    scope: Scope,
    given: Parameters,
    *,
    count: RowCount,
    ends: Sequence[KeyValue | None],
    unmatched_ids: dict[str, list[str]],
    **columns: Any,
) -> Run:
    """Store a run with one shard for each of `ends`. An empty table has the single end None."""
    previous, run_id = latest(connection, scope), secrets.token_hex(6)
    connection.execute(
        runs.update().where(in_scope(runs, scope), same_parameters(given)).values(superseded=True)
    )
    connection.execute(
        runs.insert().values(
            id=run_id,
            name=scope.name,
            tenant=scope.tenant,
            number=previous.number + 1 if previous else 1,
            supplied_digest=given.supplied_digest,
            essential_digest=given.essential_digest,
            status=Status.RUNNING.value,
            total=count.rows,
            total_is_estimate=not count.exact,
            started_at=now(),
            touched_at=now(),
            **dict.fromkeys(["tried_before_launch", "failed_before_launch", "exceptions"], 0),
            **dict.fromkeys(["verified", "forgotten", "superseded"], False),
            **columns,
        )
    )
    connection.execute(
        parameters.insert().values(run_id=run_id, params=given.values, unmatched_ids=unmatched_ids)
    )
    bounds = [None, *(end and keys.encode(end) for end in ends)]
    blank = {"run_id": run_id, "epoch": 0, "sequence": 0, "attempts": 0, **vars(Tally())}
    connection.execute(
        shards.insert(),
        [
            {**blank, "shard": i, "cursor_key": bounds[i], "last_key": bounds[i + 1], "finished": end is None}
            for i, end in enumerate(ends)
        ],
    )
    return get(connection, run_id)


def remember_launch(connection: sa.Connection, run: Run, *launch_ids: str) -> None:
    for launch_id in set(launch_ids):
        if of_launch(connection, scope_of(run), launch_id) is None:
            connection.execute(
                launches.insert().values(id=launch_id, name=run.name, tenant=run.tenant, run_id=run.id)
            )


def update(connection: sa.Connection, run: Run, **columns: Any) -> Run:
    connection.execute(runs.update().where(runs.c.id == run.id).values(touched_at=now(), **columns))
    return get(connection, run.id)


def change_status(
    connection: sa.Connection, run: Run, status: Status, stop: Stop | None = None, **columns: Any
) -> Run:
    """Move to a status, which also answers any standing request."""
    if status not in LEGAL_CHANGES[Status(run.status)]:
        raise AssertionError(f"a {run.status} run cannot become {status}")
    return update(
        connection,
        run,
        status=status.value,
        stop_code=stop and stop.code.value,
        stop_reason=stop and stop.reason,
        stopped_by=stop and stop.actor,
        finished_at=None if LEGAL_CHANGES[status] else now(),
        forgotten=False,
        **dict.fromkeys(["request_code", "request_reason", "requested_by", "retry_at"]),
        **columns,
    )


def standing_request(run: Run) -> Stop | None:
    return (
        Stop(StopCode(run.request_code), run.request_reason, run.requested_by) if run.request_code else None
    )


def request_stop(connection: sa.Connection, run: Run, stop: Stop) -> bool:
    """Store the request unless a weightier reason stands already."""
    standing = run.request_code or (run.stop_code if run.status == Status.PAUSED else None)
    if not LEGAL_CHANGES[Status(run.status)] or not stop.code.outranks(standing and StopCode(standing)):
        return False
    update(connection, run, request_code=stop.code.value, request_reason=stop.reason, requested_by=stop.actor)
    return True
