"""Runs a backfill without a Dagster instance, for tests and scripts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from backfill_dagster.backfill import Backfill
from backfill_dagster.database.health import HealthCheck
from backfill_dagster.engine.execute import execute
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.signals import stop_signals
from backfill_dagster.engine.target import Deployment, LagSource, open_target
from backfill_dagster.errors import BackfillError, InvalidInput
from backfill_dagster.events import Subscriber
from backfill_dagster.status import Summary


def run_backfill(
    cls: type[Backfill],
    url: str | sa.URL,
    *,
    params: Mapping[str, Any] | None = None,
    tenant: Any = None,
    lag_monitor: LagSource | None = None,
    raise_on_error: bool = True,
    resources: Mapping[str, Any] | None = None,
    health_checks: Sequence[HealthCheck] = (),
    subscribers: Sequence[Subscriber] = (),
    **settings: Any,
) -> Summary:
    """Launch a backfill and return its run's summary.

    A launch that is not green raises a `BackfillError` with `.summary`, or returns the summary under
    `raise_on_error=False`. A refusal always raises.
    """
    deployment = Deployment(
        url,
        lag_monitor=getattr(lag_monitor, "resolved", lambda: lag_monitor)(),  # it may hold EnvVars
        health_checks=health_checks,
        subscribers=subscribers,
        resources=resources or {},
    )
    with deployment.databases, stop_signals() as interruption:
        target = open_target(cls, deployment, tenant)
        if missing := set(cls.required_resource_keys) - set(deployment.resources):
            raise InvalidInput(f"{cls.name} needs the resource {min(missing)!r}. Pass it in `resources`.")
        launch = Launch(target, params or {}, settings, interruption=interruption)
        if launch.choices.dry_run:
            from backfill_dagster.dry_run import dry_run  # slow to import, and seldom needed

            return dry_run(launch)
        summary = execute(launch)
    if raise_on_error and not summary.green:
        raise BackfillError(summary.sentence(), summary)
    return summary
