"""The commands that execute a backfill's Dagster job: run, resume, retry and retry-failed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from backfill_dagster.cli import flags
from backfill_dagster.cli.jobs import Job, launch_all
from backfill_dagster.cli.leftovers import chosen_failed_runs, refuse_keys_across_tenants
from backfill_dagster.cli.location import Location
from backfill_dagster.cli.reporting import Report, reports
from backfill_dagster.params import validate
from backfill_dagster.status import Status

RESUMABLE = {Status.PAUSED, Status.FAILED, Status.INTERRUPTED}


@click.command()
@click.argument("name")
@click.option(
    "--param", "pairs", metavar="KEY=VALUE", multiple=True, help="A parameter; @FILE reads the value."
)
@flags.tenant
@flags.all_tenants
@flags.queue
@flags.yes
@flags.settings()
@reports
def run(
    name: str,
    pairs: Sequence[str],
    tenant: str | None,
    all_tenants: bool,
    queue: bool,
    yes: bool,
    **given: Any,
) -> Report:
    """Start a backfill, or continue its unfinished run."""
    settings, params, location = flags.read_settings(given), flags.read_params(pairs), Location()
    targets = location.chosen(name, tenant, all_tenants)
    if not settings.get("resume"):  # once, and not for each tenant
        validate(location.catalog.get(name).Params, params)
    jobs = [Job(target, settings, params, queue=queue) for target in targets]
    return launch_all(location, jobs, several=all_tenants, yes=yes)


@click.command()
@click.argument("name")
@flags.tenant
@flags.all_tenants
@flags.queue
@flags.yes
@flags.settings(without=flags.NEW_RUN_ONLY)
@reports
def resume(name: str, tenant: str | None, all_tenants: bool, queue: bool, yes: bool, **given: Any) -> Report:
    """Continue a paused run with its stored parameters."""
    settings, location = flags.read_settings(given) | {"resume": True}, Location()
    targets = location.chosen(name, tenant, all_tenants)
    if all_tenants:
        targets = location.narrowed(targets, lambda summary: summary.status in RESUMABLE)
    jobs = [Job(target, settings, queue=queue) for target in targets]
    return launch_all(location, jobs, several=all_tenants, yes=yes)


@click.command()
@click.argument("run_id", required=False)
@click.option("--all", "everything", is_flag=True, help="Every failed run.")
@flags.tenant
@flags.yes
@flags.settings(without=flags.NEW_RUN_ONLY)
@reports
def retry(run_id: str | None, everything: bool, tenant: str | None, yes: bool, **given: Any) -> Report:
    """Continue a run that is out of attempts."""
    settings, location = flags.read_settings(given), Location()
    jobs = [
        Job(target, settings | {"run_id": summary.run_id})
        for target, summary in chosen_failed_runs(location, run_id, everything, tenant)
    ]
    return launch_all(location, jobs, several=everything, yes=yes)


@click.command("retry-failed")
@click.argument("name")
@flags.keys
@click.option("--limit", type=click.IntRange(1), metavar="N", help="At most this many rows for each tenant.")
@flags.tenant
@flags.all_tenants
@flags.yes
@flags.settings(without=flags.NEW_RUN_ONLY)
@reports
def retry_failed(
    name: str,
    keys: tuple[str, ...],
    limit: int | None,
    tenant: str | None,
    all_tenants: bool,
    yes: bool,
    **given: Any,
) -> Report:
    """Process a backfill's failed rows again, and no others."""
    settings, location = flags.read_settings(given), Location()
    refuse_keys_across_tenants(keys, all_tenants)
    targets = location.chosen(name, tenant, all_tenants)
    if all_tenants:
        targets = location.having_failed_rows(targets)
    jobs = [Job(target, settings, retry=(keys, limit)) for target in targets]
    return launch_all(location, jobs, several=all_tenants, yes=yes)
