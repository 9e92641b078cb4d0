"""Stored runs. Every change of status goes through `change_status`, under the scope's lock."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypedDict, Unpack

import sqlalchemy as sa

from backfill_dagster.params import Parameters
from backfill_dagster.policy.guards import RowCount
from backfill_dagster.state.columns import now
from backfill_dagster.state.connection import Condition, StateConnection, in_scope
from backfill_dagster.state.tables import failures, launches, parameters, runs
from backfill_dagster.status import Scope, Status, Stop, StopCode

_later = runs.alias("later")
IS_LATEST = ~sa.exists().where(
    _later.c.name == runs.c.name, _later.c.tenant == runs.c.tenant, _later.c.number > runs.c.number
)


@dataclass(frozen=True)
class Run:
    """A row of `backfill_runs`, whose columns `tables.py` explains."""

    id: str
    name: str
    tenant: str
    number: int
    supplied_digest: str
    essential_digest: str
    signature: str
    settings: dict[str, Any]
    status: Status
    stop: Stop | None
    stop_request: Stop | None  # asked for, and not yet obeyed by every worker
    total: int
    total_is_estimate: bool
    tried_before_launch: int
    failed_before_launch: int
    exceptions: int
    retry_until: datetime | None
    retry_at: datetime | None
    verified: bool
    verify_problem: str | None
    forgotten: bool
    superseded: bool
    launch_id: str
    started_by: str
    started_at: datetime
    touched_at: datetime
    finished_at: datetime | None
    next_call_at: float | None
    calls_held_until: float | None
    code: str | None
    passes: list[int] | None
    reopened: bool | None

    @property
    def scope(self) -> Scope:
        return Scope(self.name, self.tenant)

    @property
    def abandoned(self) -> bool:
        """Whether nobody wants its failed rows: it was cancelled, or a later run has met them again."""
        return self.superseded or self.status is Status.CANCELLED

    def is_changed_by(self, stop: Stop) -> bool:
        """False if the run has ended, or is paused for a weightier reason."""
        standing = self.stop.code if self.stop and self.status is Status.PAUSED else None
        return self.status.rule.unfinished and stop.code.outranks(standing)


class RunChanges(TypedDict, total=False):
    settings: dict[str, Any]
    tried_before_launch: int
    failed_before_launch: int
    exceptions: int
    retry_until: datetime | None
    retry_at: datetime | None
    verified: bool
    verify_problem: str | None
    forgotten: bool
    launch_id: str
    total: int
    code: str
    passes: list[int] | None


class Runs:
    def __init__(self, state: StateConnection) -> None:
        self._state = state

    def where(self, *conditions: Condition, limit: int | None = None) -> list[Run]:
        """Newest first within each scope."""
        order = [runs.c.name, runs.c.tenant, runs.c.number.desc()]
        select = self._state.select(runs, *conditions).order_by(*order).limit(limit)
        return list(map(_run, self._state.rows(select)))

    def find(self, run_id: str) -> Run | None:
        return self._newest(runs.c.id == run_id)

    def get(self, run_id: str) -> Run:
        [run] = self.where(runs.c.id == run_id)
        return run

    def of(self, scope: Scope) -> list[Run]:
        return self.where(in_scope(runs, scope))

    def latest(self, scope: Scope) -> Run | None:
        return self._newest(in_scope(runs, scope))

    def unfinished(self, scope: Scope) -> Run | None:
        statuses = [status.value for status in Status if status.rule.unfinished]
        return self._newest(in_scope(runs, scope), runs.c.status.in_(statuses))

    def running(self) -> list[Run]:
        """The runs that should have a worker, in every scope."""
        return self.where(runs.c.status == Status.RUNNING.value)

    def not_superseded(self, name: str) -> list[Run]:
        return self.where(runs.c.name == name, sa.not_(runs.c.superseded))

    def of_launch(self, scope: Scope, launch_id: str) -> Run | None:
        known = sa.select(launches.c.run_id).where(launches.c.id == launch_id, in_scope(launches, scope))
        return self._newest(runs.c.id == known.scalar_subquery())

    def latest_with(self, scope: Scope, given: Parameters) -> Run | None:
        run_id = next(self._ids_with(scope, given), None)
        return self.get(run_id) if run_id else None

    def was_started_with(self, run: Run, given: Parameters) -> bool:
        return any(self._ids_with(run.scope, given, runs.c.id == run.id))

    def params(self, run_id: str) -> dict[str, Any]:
        found = self._state.rows(sa.select(parameters.c.params).where(parameters.c.run_id == run_id))
        return dict(found[0].params) if found else {}

    def create(
        self,
        scope: Scope,
        given: Parameters,
        *,
        signature: str,
        count: RowCount,
        unmatched_ids: dict[str, list[str]],
        started_by: str,
        **columns: Unpack[RunChanges],
    ) -> Run:
        previous, run_id = self.latest(scope), secrets.token_hex(6)
        self._supersede(scope, given)
        row = {
            "id": run_id,
            "name": scope.name,
            "tenant": scope.tenant,
            "number": previous.number + 1 if previous else 1,
            "supplied_digest": given.supplied_digest,
            "essential_digest": given.essential_digest,
            "signature": signature,
            "status": Status.RUNNING.value,
            "total": count.rows,
            "total_is_estimate": not count.exact,
            "started_by": started_by,
            **dict.fromkeys(["started_at", "touched_at"], now()),
            **dict.fromkeys(["tried_before_launch", "failed_before_launch", "exceptions"], 0),
            **dict.fromkeys(["verified", "forgotten", "superseded"], False),
            **columns,
        }
        self._state.write(runs.insert(), [row])
        stored = {"run_id": run_id, "params": given.values, "unmatched_ids": unmatched_ids}
        self._state.write(parameters.insert(), [stored])
        return self.get(run_id)

    def remember_launch(self, run: Run, *launch_ids: str) -> None:
        for launch_id in set(launch_ids):
            if self.of_launch(run.scope, launch_id) is None:
                row = {"id": launch_id, "name": run.name, "tenant": run.tenant, "run_id": run.id}
                self._state.write(launches.insert(), [row])

    def update(self, run: Run, **changes: Unpack[RunChanges]) -> Run:
        return self._set(run, dict(changes))

    def change_status(
        self, run: Run, status: Status, stop: Stop | None = None, **changes: Unpack[RunChanges]
    ) -> Run:
        """Move to a status, which also answers any stop request."""
        if status not in run.status.rule.becomes:
            raise AssertionError(f"a {run.status} run cannot become {status}")
        columns = {
            "status": status.value,
            "stop_code": stop and stop.code.value,
            "stop_reason": stop and stop.reason,
            "stopped_by": stop and stop.actor,
            "finished_at": None if status.rule.unfinished else now(),
            "forgotten": False,
            **dict.fromkeys(["request_code", "request_reason", "requested_by", "retry_at"]),
        }
        return self._set(run, {**columns, **changes})

    def reopen(self, run: Run) -> Run:
        """Let a completed run catch up. It becomes the latest, as an unfinished run always is."""
        latest = self.latest(run.scope) or run
        number = latest.number + (latest.id != run.id)
        undone = {"status": Status.RUNNING.value, "verified": False, "verify_problem": None}
        return self._set(run, {**undone, "number": number, "passes": [], "reopened": True})

    def request_stop(self, run: Run, stop: Stop) -> bool:
        """Store the request unless a weightier one stands already."""
        if not stop.code.outranks(run.stop_request.code if run.stop_request else None):
            return False
        columns = {"request_code": stop.code.value, "request_reason": stop.reason, "requested_by": stop.actor}
        self._set(run, columns)
        return True

    def drop_stop_request(self, run: Run) -> Run:
        return self._set(run, dict.fromkeys(["request_code", "request_reason", "requested_by"]))

    def _supersede(self, scope: Scope, given: Parameters) -> None:
        """A new run takes over the rows of those with its parameters. A cancel gives released rows back."""
        # What the previous run took over and did not give back, it has dealt with.
        of_scope = failures.c.run_id.in_(sa.select(runs.c.id).where(in_scope(runs, scope)))
        taken, owed = failures.c.released == sa.false(), failures.c.released == sa.true()
        self._state.write(failures.update().where(of_scope, taken).values(released=None))
        owes = sa.exists().where(failures.c.run_id == runs.c.id, owed)
        if same := list(self._ids_with(scope, given, sa.or_(runs.c.superseded == sa.false(), owes))):
            self._state.write(runs.update().where(runs.c.id.in_(same)).values(superseded=True))
            self._state.write(
                failures.update().where(failures.c.run_id.in_(same), owed).values(released=False)
            )

    def _set(self, run: Run, columns: dict[str, Any]) -> Run:
        self._state.write(runs.update().where(runs.c.id == run.id).values(touched_at=now(), **columns))
        return self.get(run.id)

    def _newest(self, *conditions: Condition) -> Run | None:
        return next(iter(self.where(*conditions, limit=1)), None)

    def _ids_with(self, scope: Scope, given: Parameters, *conditions: Condition) -> Iterator[str]:
        """The runs that have these parameters, newest first."""
        supplied_alike = runs.c.supplied_digest == given.supplied_digest
        candidate = runs.c.essential_digest.in_(sorted(given.candidate_digests()))
        # An id list can be megabytes long, so values are read only where the digest does not decide.
        joined = runs.outerjoin(parameters, sa.and_(parameters.c.run_id == runs.c.id, ~supplied_alike))
        select = sa.select(runs.c.id, runs.c.supplied_digest, parameters.c.params).select_from(joined)
        select = select.where(in_scope(runs, scope), sa.or_(supplied_alike, candidate), *conditions)
        for run_id, digest, stored in self._state.rows(select.order_by(runs.c.number.desc())):
            if digest == given.supplied_digest or given.agrees_with(stored or {}):
                yield run_id


def _run(row: sa.Row[Any]) -> Run:
    columns = row._asdict()

    def stop(*names: str) -> Stop | None:
        code, reason, actor = map(columns.pop, names)
        return Stop(StopCode(code), reason, actor) if code else None

    columns["status"] = Status(columns["status"])
    columns["stop"] = stop("stop_code", "stop_reason", "stopped_by")
    columns["stop_request"] = stop("request_code", "request_reason", "requested_by")
    return Run(**columns)
