"""Launches that wait for the sensor. A request is added, taken up by one or more launches, and closed."""

import secrets
from collections.abc import Collection
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from backfill_dagster.advice import Advice, NextStep
from backfill_dagster.errors import BackfillError, Refused
from backfill_dagster.spec import Action, LaunchSpec
from backfill_dagster.state.columns import now
from backfill_dagster.state.connection import Condition, StateConnection, in_scope
from backfill_dagster.state.tables import requests
from backfill_dagster.status import Scope

_OPEN = requests.c.closed_at.is_(None)


@dataclass(frozen=True)
class QueuedLaunch:
    """A row of `backfill_requests`."""

    id: str
    name: str
    tenant: str
    action: Action
    params: dict[str, Any]
    settings: dict[str, Any]
    retry: dict[str, Any] | None
    requested_by: str
    requested_at: datetime
    automatic: bool
    launches: int
    launch_id: str | None
    run_id: str | None
    closed_at: datetime | None
    refusal: str | None
    advice: list[Advice]
    report: dict[str, Any] | None

    @property
    def scope(self) -> Scope:
        return Scope(self.name, self.tenant)

    def spec(self) -> LaunchSpec:
        settings = self.settings | ({"dry_run": True} if self.action is Action.DRY_RUN else {})
        retries = self.action is Action.RETRY_FAILED
        return LaunchSpec(self.params, settings, retry_failed=retries, **self.retry or {})

    def asks_for(self, spec: LaunchSpec) -> bool:
        return all(getattr(self, name) == value for name, value in _columns_of(spec).items())


class Queue:
    def __init__(self, state: StateConnection) -> None:
        self._state = state

    def find(self, request_id: str) -> QueuedLaunch | None:
        return next(iter(self._read(self._state.select(requests, requests.c.id == request_id))), None)

    def open(self, scope: Scope | None = None) -> list[QueuedLaunch]:
        """Oldest first, in one scope or in all."""
        select = self._state.select(requests, _OPEN, in_scope(requests, scope) if scope else sa.true())
        return self._read(select.order_by(requests.c.requested_at))

    def recent(self, scope: Scope, limit: int, by: str | None = None) -> list[QueuedLaunch]:
        select = self._state.select(requests, in_scope(requests, scope))
        select = select.where(requests.c.requested_by == by) if by else select
        return self._read(select.order_by(requests.c.requested_at.desc()).limit(limit))

    def add(
        self, scope: Scope, spec: LaunchSpec, by: str, *, automatic: bool, request_id: str | None = None
    ) -> QueuedLaunch:
        """The spec's parameters must be JSON values."""
        request_id = request_id or secrets.token_hex(8)
        row = {"id": request_id, "name": scope.name, "tenant": scope.tenant, **_columns_of(spec)}
        row |= {"requested_by": by, "requested_at": now(), "automatic": automatic, "launches": 0}
        self._state.write(requests.insert(), [row | {"action": spec.action.value}])
        [added] = self._read(self._state.select(requests, requests.c.id == request_id))
        return added

    def take_up(self, request_id: str, launch_id: str, run_id: str | None) -> None:
        """Record that a launch serves the request, or refuse that launch if the request has closed."""
        taken = {"launches": requests.c.launches + 1, "launch_id": launch_id, "run_id": run_id}
        if not self._state.write(requests.update().where(requests.c.id == request_id, _OPEN).values(taken)):
            raise Refused("The queued request was withdrawn, so nothing runs.")

    def close(
        self, request_id: str, *, refusal: BackfillError | None = None, report: dict[str, Any] | None = None
    ) -> None:
        """Answer a request. The first answer stands."""
        answer: dict[str, Any] = {"report": report}
        if refusal:
            answer |= {"refusal": refusal.facts, "advice": list(map(asdict, refusal.advice))}
        self._close(requests.c.id == request_id, **answer)

    def close_chain(self, run_id: str) -> None:
        """Answer the request that drove a run, once the run has ended or waits for a person."""
        self._close(sa.and_(requests.c.run_id == run_id, requests.c.action == Action.RUN.value))

    def withdraw(self, scope: Scope, actions: Collection[Action], reason: str) -> int:
        """Close the open requests for these actions, and count them. One that has begun is not a refusal."""
        waiting = [request for request in self.open(scope) if request.action in actions]
        for request in waiting:
            self.close(request.id, refusal=None if request.run_id else Refused(reason))
        return len(waiting)

    def _close(self, which: Condition, **answer: Any) -> None:
        self._state.write(requests.update().where(which, _OPEN).values(closed_at=now(), **answer))

    def _read(self, select: sa.Select[Any]) -> list[QueuedLaunch]:
        return list(map(_queued_launch, self._state.rows(select)))


def _queued_launch(row: sa.Row[Any]) -> QueuedLaunch:
    advice = [Advice(NextStep(item["step"]), item["name"], item["tenant"]) for item in row.advice or ()]
    return QueuedLaunch(**{**row._asdict(), "action": Action(row.action), "advice": advice})


def _columns_of(spec: LaunchSpec) -> dict[str, Any]:
    narrowed = spec.retry_keys or spec.retry_limit
    return {
        "action": spec.action,
        "params": dict(spec.params),
        "settings": {name: value for name, value in spec.settings_as_json().items() if name != "dry_run"},
        "retry": {"retry_keys": list(spec.retry_keys), "retry_limit": spec.retry_limit} if narrowed else None,
    }
