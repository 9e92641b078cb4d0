"""Whether a backfill is done, for whatever must wait for it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa

from backfill_dagster.backfill import Backfill
from backfill_dagster.database.access import Access
from backfill_dagster.database.connect import STATE_LIMITS, Database, dialect_for
from backfill_dagster.database.dialects.base import Limits
from backfill_dagster.engine import verification
from backfill_dagster.engine.target import Deployment, Target, all_targets, has_tenants, refusing_errors
from backfill_dagster.errors import InvalidInput, Refused, Unreachable
from backfill_dagster.params import describe, validate
from backfill_dagster.params.digests import possible_digests
from backfill_dagster.state.runs import Run
from backfill_dagster.state.store import State, Store
from backfill_dagster.status import Scope, Status, Summary, counted

Params = Mapping[str, Any]
Counts = Callable[[State, Run], bool]  # Whether this is the run that must be done.


@dataclass
class _Runs:
    """Those of one tenant that no later run has replaced."""

    summaries: list[Summary]
    counted: Summary | None = None
    catches_up: bool = False


def not_done(
    cls: type[Backfill], deployment: Deployment, tenant: Any = None, params: Params | None = None
) -> list[Summary]:
    """A summary for each tenant that is not done. Only `tenant` counts, if the backfill has it."""
    return _not_done(_targets(cls, deployment, tenant), _started_with(cls, params or {}), look_again=True)


def waited_for(earlier: type[Backfill], target: Target, *, look_again: bool) -> list[Summary]:
    """`after` cannot name parameters, so the required ones may have any value."""
    required = [field.name for field in describe(earlier.Params) if field.required]

    def counts(state: State, run: Run) -> bool:
        stored = state.runs.params(run.id)
        values = {name: stored[name] for name in required if name in stored}
        try:
            return _started_with(earlier, values)(state, run)
        except InvalidInput:  # The model has changed since, or a value was valid only then.
            return _stored_with(values, state, run)

    try:
        targets = _targets(earlier, target.deployment, target.tenant)
    except Unreachable as error:  # Its tenants may be listed in another database than the target's.
        return [Summary.not_started(Scope(earlier.name, ""), str(error))]
    return _not_done(targets, counts if required else _started_with(earlier, {}), look_again=look_again)


def require_done(
    connection: sa.Connection,
    backfill: str | type[Backfill],
    params: Params | None = None,
    *,
    state_schema: str | None = None,
) -> None:
    """Raise unless the run with these parameters, or the default ones, is done for every tenant.

    A name is checked in this database or schema, for the tenants that it held at the latest launch.
    A class is asked for today's tenants, wherever they live, and whether their data still passes.
    """
    engine, url = connection.engine, connection.engine.url
    if isinstance(backfill, str):
        state = Store(Database(dialect_for(url.set(query={})), engine, state_schema)).on(connection)
        runs = _runs_by_tenant(state, backfill, partial(_stored_with, params or {}))
        tenants = (runs and state.tenants(backfill)) or set(runs) or {""}
        summaries = [s for tenant in sorted(tenants) for s in _first_not_done(Scope(backfill, tenant), runs)]
        if not summaries and any(runs[tenant].catches_up for tenant in tenants):
            raise Refused(
                f"{backfill} has `catch_up`, so it is done only while no row matches, which its name cannot "
                "show. Give `require_done` the class."
            )
    else:
        address, access = Access.to(url if engine.dialect.is_async else engine)
        deployment = Deployment(address, state_schema=state_schema, access=access)
        with deployment.databases:
            targets, counts = all_targets(backfill, deployment), _started_with(backfill, params or {})
            summaries = _not_done(targets, counts, look_again=True, migration=connection)
    if summaries:
        facts = " ".join(summary.facts() for summary in summaries[:5])
        others = counted(len(summaries) - 5, "more tenant is", "more tenants are")
        more = f" {others} not done." if len(summaries) > 5 else ""
        advice = [advice for summary in summaries[:5] for advice in summary.advice()]
        raise Refused(f"A backfill that this depends on is not done. {facts}{more}", advice=advice)


def _targets(cls: type[Backfill], deployment: Deployment, tenant: Any) -> list[Target]:
    targets = all_targets(cls, deployment)
    if tenant is not None and has_tenants(cls):
        return [target for target in targets if target.scope.tenant == str(tenant)] or targets
    return targets


def _not_done(
    targets: list[Target], counts: Counts, *, look_again: bool, migration: sa.Connection | None = None
) -> list[Summary]:
    found: dict[Store, dict[str, _Runs]] = {}
    summaries = []
    for target in targets:
        try:
            if target.store not in found:
                with target.store.reading() as state:
                    found[target.store] = _runs_by_tenant(state, target.cls.name, counts)
            runs = found[target.store]
            unfinished = _first_not_done(target.scope, runs)
            if look_again and not unfinished and (done := runs[target.scope.tenant].counted):
                unfinished = _no_longer_done(target, done, migration)
            summaries += unfinished
        except Unreachable as error:
            summaries.append(Summary.not_started(target.scope, str(error)))
    return summaries


def _started_with(cls: type[Backfill], params: Params) -> Counts:
    """The run that a launch with these parameters would mean."""
    if missing := [
        field.name for field in describe(cls.Params) if field.required and field.name not in params
    ]:
        raise InvalidInput(
            f"{cls.name} has required parameters, so name the run that must be done: give "
            f"{', '.join(missing)} in `params`, or with `--param`."
        )
    given = validate(cls.Params, params)
    return lambda state, run: (
        run.supplied_digest == given.supplied_digest or state.runs.was_started_with(run, given)
    )


def _stored_with(params: Params, state: State, run: Run) -> bool:
    """The same question without the class, whose defaults only the run's digest shows."""
    stored = state.runs.params(run.id) if params else {}
    return run.essential_digest in possible_digests(params, stored)


def _runs_by_tenant(state: State, name: str, counts: Counts) -> dict[str, _Runs]:
    by_tenant: dict[str, _Runs] = {}
    stored = {run.id: run for run in state.runs.not_superseded(name)}
    for summary in state.summaries.not_superseded(name):
        runs = by_tenant.setdefault(summary.tenant or "", _Runs([]))
        runs.summaries.append(summary)
        if not runs.counted and (run := stored.get(str(summary.run_id))) and counts(state, run):
            runs.counted, runs.catches_up = summary, run.passes is not None
    return by_tenant


def _first_not_done(scope: Scope, by_tenant: dict[str, _Runs]) -> list[Summary]:
    """The run that counts must be done, and no run with other parameters may have rows left over."""
    if (runs := by_tenant.get(scope.tenant)) is None:
        return [Summary.not_started(scope)]
    if runs.counted is None:
        problem = (
            "It has run only with other parameters. Launch it with those that are required here, which are "
            "the defaults unless `params` or `--param` names others."
        )
        return [Summary.not_started(scope, problem)]
    with_rows_left = [s for s in runs.summaries if s.status is Status.COMPLETED and s.left_over]
    return [summary for summary in (runs.counted, *with_rows_left) if not summary.done][:1]


def _no_longer_done(target: Target, done: Summary, migration: sa.Connection | None) -> list[Summary]:
    """The application may have left stale rows since the run was verified."""
    if not verification.can_be_asked(target.cls):
        return []
    with target.store.reading() as state:
        params = state.runs.params(str(done.run_id))
    if migration and _InMigration.can_borrow(migration, target):
        target.database = _InMigration(target.database, migration)
    with refusing_errors(target.database, f"Verifying {target.scope}", target.secrets):
        problem = verification.problem_with(target, target.instance(params))
    return [done.model_copy(update={"done": False, "verify_problem": problem})] if problem else []


class _InMigration(Database):
    """Reads in savepoints of the caller's transaction, whose locks would block any other connection."""

    def __init__(self, database: Database, connection: sa.Connection) -> None:
        super().__init__(database.dialect, database.engine, database.state_schema)
        self._connection = connection

    @staticmethod
    def can_borrow(connection: sa.Connection, target: Target) -> bool:
        """Only PostgreSQL keeps readers out until a migration commits."""
        return (
            connection.dialect.driver.startswith("psycopg")
            and target.database.dialect.url == target.deployment.database.dialect.url
            and not connection.connection.autocommit
        )

    @contextmanager
    def reading(self, limits: Limits = STATE_LIMITS) -> Iterator[sa.Connection]:
        savepoint = self._connection.begin_nested()
        try:
            self.dialect.begin(self._connection, limits, write=False)
            yield self._connection
        finally:
            savepoint.close()
