"""Whether a backfill is done, for whatever must wait for it."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from backfill_dagster.backfill import Backfill
from backfill_dagster.database.connect import Database, dialect_for
from backfill_dagster.engine.target import Deployment, all_targets, has_tenants
from backfill_dagster.errors import Refused, Unreachable
from backfill_dagster.state import migrations, roster, summaries
from backfill_dagster.state.tables import runs
from backfill_dagster.status import Scope, Status, Summary


def unfinished_work(cls: type[Backfill], deployment: Deployment, tenant: Any = None) -> list[str]:
    """A sentence for each tenant that is not done. Only `tenant` counts, if the backfill has it."""
    targets = all_targets(cls, deployment)
    if tenant is not None and has_tenants(cls):
        targets = [target for target in targets if target.scope.tenant == str(tenant)] or targets
    found: dict[Database, dict[str, list[Summary]]] = {}
    sentences = []
    for target in targets:
        try:
            if target.database not in found:
                with target.database.reading() as connection:
                    found[target.database] = _current_runs(target.database, connection, cls.name)
            sentences += _not_done(target.scope, found[target.database])
        except Unreachable as error:
            sentences.append(f"{target.scope}: {error}")
    return sentences


def require_done(connection: sa.Connection, backfill: str | type[Backfill]) -> None:
    """Raise unless the backfill is done for every tenant. For a migration that depends on it.

    A name is checked in this database or schema, for the tenants that it held at the latest launch.
    A class is asked for today's tenants, wherever they live.
    """
    url = connection.engine.url
    if isinstance(backfill, str):
        database = Database(dialect_for(url), connection.engine)
        current = _current_runs(database, connection, backfill)
        tenants = (current and roster.read(connection, backfill)) or set(current)
        sentences = [
            s for tenant in sorted(tenants or {""}) for s in _not_done(Scope(backfill, tenant), current)
        ]
    else:
        deployment = Deployment(url)
        with deployment.databases:
            sentences = unfinished_work(backfill, deployment)
    if sentences:
        more = f" {len(sentences) - 5:,} more tenants are not done." if len(sentences) > 5 else ""
        raise Refused(f"A backfill that this depends on is not done. {' '.join(sentences[:5])}{more}")


def _current_runs(database: Database, connection: sa.Connection, name: str) -> dict[str, list[Summary]]:
    by_tenant: dict[str, list[Summary]] = {}
    if migrations.stored_version(database, connection):
        for summary in summaries.matching(
            database, connection, runs.c.name == name, sa.not_(runs.c.superseded)
        ):
            by_tenant.setdefault(summary.tenant or "", []).append(summary)
    return by_tenant


def _not_done(scope: Scope, current: dict[str, list[Summary]]) -> list[str]:
    """The latest run must be done, and no earlier one with other parameters may have rows left over."""
    latest, *earlier = current.get(scope.tenant) or [Summary(name=scope.name, tenant=scope.tenant or None)]
    counted = [
        latest,
        *(summary for summary in earlier if summary.status is Status.COMPLETED and summary.left_over),
    ]
    return [summary.sentence() for summary in counted if not summary.done][:1]
