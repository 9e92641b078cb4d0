"""Launches that were asked for, and that the sensor carries out."""

from __future__ import annotations

import secrets
from typing import Any, Literal, TypeAlias

import sqlalchemy as sa

from backfill_dagster.state.columns import now
from backfill_dagster.state.runs import in_scope
from backfill_dagster.state.tables import requests
from backfill_dagster.status import Scope

Action = Literal["run", "dry_run", "retry_failed"]
Request: TypeAlias = sa.Row[Any]  # a row of `backfill_requests`


def add(
    connection: sa.Connection, scope: Scope, action: Action, request_id: str | None = None, **columns: Any
) -> Request:
    request_id = request_id or secrets.token_hex(8)
    identity = {"id": request_id, "name": scope.name, "tenant": scope.tenant, "action": action}
    connection.execute(requests.insert().values(**identity, requested_at=now(), launches=0, **columns))
    return connection.execute(sa.select(requests).where(requests.c.id == request_id)).one()


def find(connection: sa.Connection, request_id: str) -> Request | None:
    return connection.execute(sa.select(requests).where(requests.c.id == request_id)).first()


def open_requests(connection: sa.Connection, scope: Scope | None = None) -> list[Request]:
    select = sa.select(requests).where(
        requests.c.closed_at.is_(None), in_scope(requests, scope) if scope else sa.true()
    )
    return list(connection.execute(select.order_by(requests.c.requested_at)))


def recent(connection: sa.Connection, scope: Scope, limit: int, by: str | None = None) -> list[Request]:
    select = sa.select(requests).where(in_scope(requests, scope)).order_by(requests.c.requested_at.desc())
    select = select.where(requests.c.requested_by == by) if by else select
    return list(connection.execute(select.limit(limit)))


def picked_up(connection: sa.Connection, request_id: str, launch_id: str, run_id: str | None) -> None:
    launched = {"launches": requests.c.launches + 1, "launch_id": launch_id, "run_id": run_id}
    connection.execute(requests.update().where(requests.c.id == request_id).values(launched))


def close(
    connection: sa.Connection, request_id: str, *, refusal: str | None = None, report: Any = None
) -> None:
    still_open = sa.and_(requests.c.id == request_id, requests.c.closed_at.is_(None))
    connection.execute(
        requests.update().where(still_open).values(closed_at=now(), refusal=refusal, report=report)
    )


def close_chain(connection: sa.Connection, run_id: str) -> None:
    """The run has stopped for good or for a person, so the request that drove it has been answered."""
    driving = sa.and_(requests.c.run_id == run_id, requests.c.action == "run", requests.c.closed_at.is_(None))
    connection.execute(requests.update().where(driving).values(closed_at=now()))
