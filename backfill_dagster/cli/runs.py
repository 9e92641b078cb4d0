"""The commands that ask about runs or stop them: list, status, require, pause and cancel."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from backfill_dagster.backfill import Backfill, description
from backfill_dagster.cli import flags, text
from backfill_dagster.cli.location import Location
from backfill_dagster.cli.reporting import Report, reports
from backfill_dagster.engine import control, dependencies
from backfill_dagster.engine.target import Target, all_targets, has_tenants, open_target
from backfill_dagster.errors import Refused
from backfill_dagster.params import describe
from backfill_dagster.status import Status, Summary, counted

reason = click.option("--reason", help="Why, for whoever finds the run stopped.")


@click.command("list")
@reports
def list_backfills() -> Report:
    """List the backfills, and where each stands."""
    location = Location()
    listed = [_entry(location, cls) for _, cls in sorted(location.catalog.backfills.items())]
    rows = [(entry["name"], entry["status"], entry["description"].partition("\n")[0]) for entry in listed]
    for problem in sorted({entry["problem"] for entry in listed} - {None}):
        click.echo(f"Warning: {text.line(problem)}", err=True)
    empty = "There are no backfills yet. Add one with `backfill new NAME`."
    return Report(listed, text.table(["Name", "Status", "Description"], rows) if rows else empty)


def _entry(location: Location, cls: type[Backfill]) -> dict[str, Any]:
    try:
        summaries = control.statuses(all_targets(cls, location.deployment))
    except Refused as refusal:
        summaries, state, problem = [], "unknown", str(refusal)
    else:
        done = sum(summary.done for summary in summaries)
        tenants = f"{done:,} of {counted(len(summaries), 'tenant')} done"
        state = tenants if has_tenants(cls) else _state(summaries[0])
        problem = next((summary.problem for summary in summaries if summary.problem), "")
    return {
        "name": cls.name,
        "description": description(cls),
        "status": state,
        "done": bool(summaries) and all(summary.done for summary in summaries),
        "has_tenants": has_tenants(cls),
        "cron": cls.cron,
        "params": describe(cls.Params),
        "problem": problem or None,
    }


@click.command()
@click.argument("name", required=False)
@flags.tenant
@reports
def status(name: str | None, tenant: str | None) -> Report:
    """Show the latest run of one backfill, or of all."""
    location = Location()
    targets = location.matching(name, tenant)
    if name is not None and (tenant is not None or not has_tenants(location.catalog.get(name))):
        summary = control.status(targets[0])
        return Report(summary, _details(summary))
    summaries = control.statuses(targets)
    rows = [
        (s.name, s.tenant, _state(s), s.progress() if s.run_id else s.problem or s.queued) for s in summaries
    ]
    readable = not location.problems and not any(summary.problem for summary in summaries)
    return Report(summaries, text.table(["Name", "Tenant", "Status", "Progress"], rows), readable)


def _state(summary: Summary) -> str:
    if summary.problem:
        return "unknown"
    return "queued" if summary.queued else "done" if summary.done else summary.status.value


def _details(summary: Summary) -> str:
    started = summary.started_at and f"{summary.started_at:%Y-%m-%d %H:%M:%S %Z} by {summary.started_by}"
    facts = {
        "Run": summary.run_id,
        "Progress": summary.run_id and summary.progress(),
        "Skipped": summary.skipped and f"{summary.skipped:,}, already in the ledger",
        "Started": started,
        "Finished": summary.finished_at and f"{summary.finished_at:%Y-%m-%d %H:%M:%S %Z}",
        "Workers": ", ".join(summary.workers),
        "Stopping": summary.requested and f"{summary.requested}, after the batch in flight",
        "Next try": summary.retry_at and f"{summary.retry_at:%Y-%m-%d %H:%M:%S %Z}",
        "Lag": summary.lag_seconds is not None and f"{summary.lag_seconds:.1f} s",
        "Throttle": summary.throttle,
        "Queue": summary.queued,
        "Params": "; ".join(f"{key}={_brief(value)}" for key, value in summary.params.items()),
        "Unmatched": "; ".join(f"{key}={_brief(ids)}" for key, ids in summary.unmatched_ids.items()),
    }
    return text.lines([summary.sentence(), *(f"  {k:<10} {fact}" for k, fact in facts.items() if fact)])


def _brief(value: object) -> str:
    if not isinstance(value, list):
        return str(value)
    return ", ".join(map(str, value[:10])) + (f", … ({len(value):,} in all)" if len(value) > 10 else "")


@click.command()
@click.argument("name")
@flags.params
@flags.tenant
@reports
def require(name: str, pairs: tuple[str, ...], tenant: str | None) -> Report:
    """Fail unless a backfill is done for every tenant."""
    location = Location()
    cls = location.catalog.get(name)
    subject = name if tenant is None else open_target(cls, location.deployment, tenant).scope
    summaries = dependencies.not_done(cls, location.deployment, tenant, flags.read_params(pairs))
    unfinished = [summary.sentence() for summary in summaries]
    data = {"name": name, "done": not unfinished, "unfinished": unfinished}
    return Report(data, text.lines(unfinished or [f"{subject} is done."]), not unfinished)


@click.command()
@click.argument("name")
@flags.tenant
@flags.all_tenants
@reason
@reports
def pause(name: str, tenant: str | None, all_tenants: bool, reason: str | None) -> Report:
    """Stop a run after the batch in flight, until `resume`."""
    return _stop(control.pause, name, tenant, all_tenants, reason)


@click.command()
@click.argument("name")
@flags.tenant
@flags.all_tenants
@reason
@click.option("--queued", is_flag=True, help="Withdraw only what is queued, and leave the run as it is.")
@reports
def cancel(name: str, tenant: str | None, all_tenants: bool, reason: str | None, queued: bool) -> Report:
    """End a run for good. Rows already changed stay changed."""
    return _stop(control.withdraw if queued else control.cancel, name, tenant, all_tenants, reason)


def _stop(
    stop: Callable[[Target, str, str | None], Summary],
    name: str,
    tenant: str | None,
    all_tenants: bool,
    why: str | None,
) -> Report:
    location = Location()
    targets: Sequence[Target] = location.chosen(name, tenant, all_tenants)
    if all_tenants:
        stops_runs = stop is not control.withdraw
        targets = location.narrowed(
            targets, lambda s: s.queued or (stops_runs and (s.workers or s.status.rule.unfinished))
        )
    summaries = list(location.each(targets, lambda target: stop(target, location.actor, why)))
    return Report(
        summaries if all_tenants else summaries[0],
        text.lines(map(_stopped, summaries)) or f"No tenant of {name} has anything to stop.",
        not location.problems,
    )


def _stopped(summary: Summary) -> str:
    if summary.requested and not summary.status.rule.unfinished:
        return f"The work on {summary.scope} will stop after the batch in flight."
    if summary.requested:
        return f"{summary.scope} will be {summary.requested.status} after the batch in flight."
    if summary.status in {Status.NOT_STARTED, Status.COMPLETED}:
        return f"Nothing more will run. {summary.sentence()}"
    return summary.sentence()
