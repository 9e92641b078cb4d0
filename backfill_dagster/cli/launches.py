"""The commands that execute a backfill's Dagster job: run, resume, retry and retry-failed."""

import signal
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import click

from backfill_dagster.advice import NextStep, advised
from backfill_dagster.cli import flags, progress, text
from backfill_dagster.cli.failed_rows import chosen_failed_runs, refuse_keys_across_tenants
from backfill_dagster.cli.location import Location
from backfill_dagster.cli.reporting import Report, reports
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.signals import STOPS
from backfill_dagster.engine.target import Target
from backfill_dagster.errors import BackfillError, Refused
from backfill_dagster.params import validate
from backfill_dagster.spec import Action, LaunchSpec
from backfill_dagster.status import Summary, counted


@click.command()
@click.argument("name")
@flags.params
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
    launches = [Launch(target, LaunchSpec(params, settings)) for target in targets]
    return _launch_all(location, launches, several=all_tenants, yes=yes, queue=queue)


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
        targets = location.narrowed(targets, lambda summary: summary.status.rule.resumable)
    launches = [Launch(target, LaunchSpec(settings=settings)) for target in targets]
    return _launch_all(location, launches, several=all_tenants, yes=yes, queue=queue)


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
    launches = [
        Launch(target, LaunchSpec(settings=settings, run_id=summary.run_id))
        for target, summary in chosen_failed_runs(location, run_id, everything, tenant)
    ]
    return _launch_all(location, launches, several=everything, yes=yes)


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
    spec = LaunchSpec(settings=settings, retry_failed=True, retry_keys=keys, retry_limit=limit)
    launches = [Launch(target, spec) for target in targets]
    return _launch_all(location, launches, several=all_tenants, yes=yes)


def _launch_all(
    location: Location, launches: Sequence[Launch], *, several: bool, yes: bool, queue: bool = False
) -> Report:
    if not yes and any(launch.spec.action is not Action.DRY_RUN for launch in launches):
        _confirm_production(launches)
    carry_out = _enqueue if queue else partial(_execute, location)
    summaries = _launch_each(launches, carry_out) if several else [carry_out(launches[0])]
    outcomes = [_outcome(summary, queued=queue) for summary in summaries]
    return Report(
        summaries if several else summaries[0],
        "\n".join(sentence for sentence, _ in outcomes).rstrip() or "There is nothing to launch.",
        all(green for _, green in outcomes) and not location.problems,
    )


def _enqueue(launch: Launch) -> Summary:
    queued = f"Request {control.enqueue(launch).id} is queued for Dagster's daemon."
    return control.status(launch.target).model_copy(update={"queued": queued})


def _execute(location: Location, launch: Launch) -> Summary:
    from backfill_dagster.orchestration.execute import execute_job

    scope, spec, before, rows_to_retry = launch.target.scope, launch.spec, control.status(launch.target), None
    if spec.retry_failed:
        listed = len(spec.retry_keys) or failed_rows.counts(launch.target).failed
        rows_to_retry = min(listed, spec.retry_limit or sys.maxsize)
    with progress.display(before, rows_to_retry) as subscriber:
        tenant = scope.tenant or None
        return execute_job(
            location.catalog, scope.name, spec, tenant=tenant, actor=launch.actor, subscribers=[subscriber]
        )


def _launch_each(launches: Sequence[Launch], carry_out: Callable[[Launch], Summary]) -> list[Summary]:
    """One launch's refusal stops no other. It becomes the `problem` of that launch's summary."""
    summaries: dict[Target, Summary] = {}
    problems: dict[Target, str] = {}
    with _noticing_signals() as signalled:
        for launch in launches:
            try:
                if signalled():
                    raise Refused("Not launched, because the command was interrupted.")
                summaries[launch.target] = carry_out(launch)
            except BackfillError as error:
                problems[launch.target] = str(error)
            except KeyboardInterrupt:
                problems[launch.target] = "Interrupted. Launch it again to continue."
    for target, standing in zip(problems, control.statuses(list(problems)), strict=True):
        summaries[target] = standing.model_copy(update={"problem": problems[target]})
    return [summaries[launch.target] for launch in launches]


@contextmanager
def _noticing_signals() -> Iterator[Callable[[], bool]]:
    """Whether Ctrl-C or SIGTERM came. Dagster swaps the handlers, but a wakeup socket hears all."""
    reader, writer = socket.socketpair()
    heard: set[int] = set()

    def signalled() -> bool:
        with suppress(BlockingIOError):
            heard.update(reader.recv(1 << 20))
        return not heard.isdisjoint(STOPS)

    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield signalled
        finally:
            signal.set_wakeup_fd(previous)


def _outcome(summary: Summary, *, queued: bool) -> tuple[str, bool]:
    if summary.dry_run is not None:
        return text.paragraph(summary.dry_run.text()) + "\n", True
    if queued and not summary.problem:
        follow = [summary.scope.advice(NextStep.SEE_STATUS)]
        return text.line(advised(f"{summary.scope}: {summary.queued}", follow)), True
    return text.line(summary.sentence()), summary.green and not summary.problem


def _confirm_production(launches: Sequence[Launch]) -> None:
    marked = [launch.target for launch in launches if launch.target.deployment.production]
    if marked and sys.stdin.isatty():
        first = marked[0]
        what = first.scope if len(launches) == 1 else counted(len(launches), "run")
        database = first.database if len(launches) == 1 else first.deployment.database
        if not click.confirm(text.line(f"{database} is marked as production. Launch {what}?"), err=True):
            raise Refused("Not confirmed, so nothing was launched.")
