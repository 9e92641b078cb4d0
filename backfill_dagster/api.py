"""Runs a backfill without a Dagster instance, for tests and scripts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import sqlalchemy as sa

from backfill_dagster.backfill import Backfill, check_class
from backfill_dagster.database.access import Access
from backfill_dagster.database.health import HealthCheck
from backfill_dagster.engine import failed_rows
from backfill_dagster.engine.execute import execute
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.signals import pass_on, stop_signals
from backfill_dagster.engine.target import Deployment, LagSource, open_target
from backfill_dagster.errors import BackfillError, InvalidInput
from backfill_dagster.events import Subscriber
from backfill_dagster.spec import Action, LaunchSpec
from backfill_dagster.status import Summary


def run_backfill(
    cls: type[Backfill],
    url: str | sa.URL | sa.Engine,
    *,
    params: Mapping[str, Any] | None = None,
    tenant: Any = None,
    state_schema: str | None = None,
    lag_monitor: LagSource | None = None,
    raise_on_error: bool = True,
    resources: Mapping[str, Any] | None = None,
    health_checks: Sequence[HealthCheck] = (),
    subscribers: Sequence[Subscriber] = (),
    **settings: Any,
) -> Summary:
    """Launch a backfill and return its run's summary.

    A launch that is not green raises a `BackfillError` with `.summary`, or returns the summary under
    `raise_on_error=False`. A refusal always raises. Ctrl-C or SIGTERM pauses the run after the batch in
    flight. One that comes too late for that, or during a dry run, is delivered to the caller afterwards.
    """
    address, access = Access.to(url)
    deployment = Deployment(
        address,
        access=access,
        state_schema=state_schema,
        lag_monitor=getattr(lag_monitor, "resolved", lambda: lag_monitor)(),  # it may hold EnvVars
        health_checks=health_checks,
        subscribers=subscribers,
    )
    check_class(cls)
    spec, summary = LaunchSpec(params or {}, settings), None
    with ExitStack() as stack:
        # This comes first so that it runs last, when the caller's own signal handlers are back.
        stack.callback(lambda: pass_on(interruption(), summary.stop_code if summary else None))
        interruption = stack.enter_context(stop_signals())
        stack.enter_context(deployment.databases)
        deployment.resources = stack.enter_context(_set_up(cls, resources or {}))
        launch = Launch(open_target(cls, deployment, tenant), spec, interruption=interruption)
        if spec.action is Action.DRY_RUN:
            from backfill_dagster.dry_run import dry_run  # slow to import, and seldom needed

            return dry_run(launch)
        summary = execute(launch)
        if raise_on_error and not summary.green:
            rows = failed_rows.listed_rows(launch.target, in_doubt=not summary.failed, limit=1)
            examples = [f"Row {row.key}: {row.error.rstrip('.')}." for row in rows]
            raise BackfillError(" ".join([summary.facts(), *examples]), summary, advice=summary.advice())
    return summary


@contextmanager
def _set_up(cls: type[Backfill], given: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The resources that the class asks for. Dagster's own kinds are set up as in a job."""
    if missing := set(cls.required_resource_keys) - set(given):
        raise InvalidInput(f"{cls.name} needs the resource {min(missing)!r}. Pass it in `resources`.")
    keys = {key for each in (cls, *cls.after) for key in each.required_resource_keys}
    wanted = {key: given[key] for key in keys & given.keys()}
    if not any(
        kind.__module__.startswith("dagster.") for value in wanted.values() for kind in type(value).__mro__
    ):
        yield wanted
        return
    import dagster as dg

    with dg.build_resources(given) as built:
        yield {key: getattr(built, key) for key in wanted}
