"""Whether a backfill is done, for whatever must wait for it."""

from typing import Any

import sqlalchemy as sa

from backfill_dagster.backfill import Backfill
from backfill_dagster.database.access import Access
from backfill_dagster.database.connect import Database, Databases, dialect_for
from backfill_dagster.engine.target import Deployment, all_targets, has_tenants
from backfill_dagster.errors import Refused, Unreachable
from backfill_dagster.state.store import State, Store
from backfill_dagster.status import Scope, Status, Summary, counted

RunsByTenant = dict[str, list[Summary]]


def not_done(cls: type[Backfill], deployment: Deployment, tenant: Any = None) -> list[Summary]:
    """A summary for each tenant that is not done. Only `tenant` counts, if the backfill has it."""
    targets = all_targets(cls, deployment)
    if tenant is not None and has_tenants(cls):
        targets = [target for target in targets if target.scope.tenant == str(tenant)] or targets
    found: dict[Store, RunsByTenant] = {}
    summaries = []
    for target in targets:
        try:
            if target.store not in found:
                with target.store.reading() as state:
                    found[target.store] = _runs_by_tenant(state, cls.name)
            summaries += _first_not_done(target.scope, found[target.store])
        except Unreachable as error:
            summaries.append(Summary.not_started(target.scope, str(error)))
    return summaries


def require_done(
    connection: sa.Connection, backfill: str | type[Backfill], *, state_schema: str | None = None
) -> None:
    """Raise unless the backfill is done for every tenant. For a migration that depends on it.

    A name is checked in this database or schema, for the tenants that it held at the latest launch.
    A class is asked for today's tenants, wherever they live.
    """
    engine, url = connection.engine, connection.engine.url
    if isinstance(backfill, str):
        state = Store(Database(dialect_for(url.set(query={})), engine, state_schema)).on(connection)
        runs = _runs_by_tenant(state, backfill)
        tenants = (runs and state.tenants(backfill)) or set(runs) or {""}
        summaries = [s for tenant in sorted(tenants) for s in _first_not_done(Scope(backfill, tenant), runs)]
    else:
        address, access = Access.to(url if engine.dialect.is_async else engine)
        deployment = Deployment(address, state_schema=state_schema, databases=Databases(access))
        with deployment.databases:
            summaries = not_done(backfill, deployment)
    if summaries:
        facts = " ".join(summary.facts() for summary in summaries[:5])
        others = counted(len(summaries) - 5, "more tenant is", "more tenants are")
        more = f" {others} not done." if len(summaries) > 5 else ""
        advice = [advice for summary in summaries[:5] for advice in summary.advice()]
        raise Refused(f"A backfill that this depends on is not done. {facts}{more}", advice=advice)


def _runs_by_tenant(state: State, name: str) -> RunsByTenant:
    by_tenant: RunsByTenant = {}
    for summary in state.summaries.not_superseded(name):
        by_tenant.setdefault(summary.tenant or "", []).append(summary)
    return by_tenant


def _first_not_done(scope: Scope, runs: RunsByTenant) -> list[Summary]:
    """The latest run must be done, and no earlier one with other parameters may have rows left over."""
    latest, *earlier = runs.get(scope.tenant) or [Summary.not_started(scope)]
    with_rows_left = [
        summary for summary in earlier if summary.status is Status.COMPLETED and summary.left_over
    ]
    return [summary for summary in (latest, *with_rows_left) if not summary.done][:1]
