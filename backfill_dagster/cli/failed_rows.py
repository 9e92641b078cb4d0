"""The commands that list and settle what a run left over: failed, forget and doubts."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from backfill_dagster.cli import flags, text
from backfill_dagster.cli.location import Location
from backfill_dagster.cli.reporting import Report, reports, wants_json
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.target import Target
from backfill_dagster.errors import InvalidInput, Refused
from backfill_dagster.status import Summary, counted

ROWS_SHOWN = 100
limit = click.option(
    "--limit",
    type=click.IntRange(1),
    metavar="N",
    help=f"Rows to list. Default: {ROWS_SHOWN}, or all as JSON.",
)


@click.command()
@click.argument("name", required=False)
@flags.tenant
@limit
@click.option("--trace", is_flag=True, help="Show where each row's error was raised.")
@reports
def failed(name: str | None, tenant: str | None, limit: int | None, trace: bool) -> Report:
    """List failed rows, and runs that are out of attempts."""
    location = Location()
    targets = location.narrowed(location.matching(name, tenant), lambda summary: summary.run_id)
    runs, (rows, more) = failed_rows.failed_runs(targets), _rows(targets, limit, in_doubt=False)
    sections = []
    if runs:
        listed = [(run.run_id, run.scope, run.stop_reason) for run in runs]
        sections += [
            text.table(["Failed run", "Backfill", "Error"], listed),
            "Continue one with `backfill retry RUN_ID`, or drop it with `backfill forget RUN_ID`.",
        ]
    if rows:
        sections.append(_rows_table(rows, more))
        sections += [f"{text.line(row['key'])}:\n{text.paragraph(row['trace'])}" for row in rows if trace]
        sections.append(
            "Retry them with `backfill retry-failed NAME`, or accept them with `backfill forget`."
        )
    nothing = "Nothing has failed in what could be read." if location.problems else "Nothing has failed."
    data = {"runs": runs, "rows": rows, "more": more}
    return Report(data, "\n\n".join(sections) or nothing, not location.problems)


@click.command()
@click.argument("subject", metavar="[NAME | RUN_ID]", required=False)
@flags.keys
@click.option("--all", "everything", is_flag=True, help="Every failed row of NAME, or every failed run.")
@flags.tenant
@flags.all_tenants
@reports
def forget(
    subject: str | None, keys: Sequence[str], everything: bool, tenant: str | None, all_tenants: bool
) -> Report:
    """Accept failed rows as they are, or drop failed runs."""
    location = Location()
    if subject is not None and (keys or everything or all_tenants or subject in location.catalog.backfills):
        targets = _targets_to_settle(location, subject, keys, everything, tenant, all_tenants)
        return _settle(location, targets, keys, failed_rows.forget_rows, "forgotten")
    if keys or all_tenants:
        raise InvalidInput("Name the backfill whose rows to forget: `backfill forget NAME --key KEY`.")
    run_ids = []
    for target, summary in chosen_failed_runs(location, subject, everything, tenant):
        run_ids.append(str(summary.run_id))
        failed_rows.forget_run(target, location.actor, run_ids[-1])
    sentence = f"{counted(len(run_ids), 'failed run')} dropped from the list. A launch still continues one."
    return Report({"runs": run_ids}, sentence, not location.problems)


@click.command()
@click.argument("name")
@click.option("--confirm", is_flag=True, help="It did happen. The row's columns are not written.")
@click.option("--release", is_flag=True, help="It did not happen: make it a failed row, for `retry-failed`.")
@flags.keys
@click.option("--all", "everything", is_flag=True, help="Every row in doubt.")
@flags.tenant
@flags.all_tenants
@limit
@reports
def doubts(
    name: str,
    confirm: bool,
    release: bool,
    keys: Sequence[str],
    everything: bool,
    tenant: str | None,
    all_tenants: bool,
    limit: int | None,
) -> Report:
    """List rows whose effect may have happened, and settle them."""
    location = Location()
    if confirm or release or keys or everything:
        if confirm == release:
            raise InvalidInput("Give one of --confirm (the effect happened) and --release (it did not).")
        if limit:
            raise InvalidInput("--limit only shortens the list. Choose the rows to settle with --key.")
        targets = _targets_to_settle(location, name, keys, everything, tenant, all_tenants)
        if confirm:
            return _settle(location, targets, keys, failed_rows.confirm_doubts, "confirmed")
        return _settle(location, targets, keys, failed_rows.release_doubts, "released")
    targets = location.narrowed(location.matching(name, tenant), lambda summary: summary.run_id)
    rows, more = _rows(targets, limit, in_doubt=True)
    advice = (
        f"Find out whether each effect happened. If so, use `backfill doubts {name} --confirm --key KEY`; "
        "if not, use --release."
    )
    nothing = f"No row of {name} is in doubt{' in what could be read' if location.problems else ''}."
    shown = f"{_rows_table(rows, more)}\n\n{advice}" if rows else nothing
    return Report({"rows": rows, "more": more}, shown, not location.problems)


def chosen_failed_runs(
    location: Location, run_id: str | None, everything: bool, tenant: str | None
) -> list[tuple[Target, Summary]]:
    if (run_id is not None) == everything:
        raise InvalidInput("Give either a run's id or --all. `backfill failed` lists the failed runs.")
    if run_id in location.catalog.backfills:
        raise InvalidInput(
            f"{run_id} is a backfill, not a run's id. Continue its run with `backfill resume {run_id}`, or "
            f"retry its failed rows with `backfill retry-failed {run_id}`."
        )
    started = location.narrowed(location.matching(None, tenant), lambda summary: summary.run_id)
    targets = {target.scope: target for target in started}
    runs = [run for run in failed_rows.failed_runs(started) if everything or run.run_id == run_id]
    if not (runs or everything):
        error = Refused if location.problems else InvalidInput
        raise error(f"No failed run has the id {run_id!r}. `backfill failed` lists them.")
    if not everything:
        location.problems.clear()  # they concern other runs
    return [(targets[run.scope], run) for run in runs]


def refuse_keys_across_tenants(keys: Sequence[str], all_tenants: bool) -> None:
    if keys and all_tenants:
        raise InvalidInput("A key may mean a different row for each tenant. Use --key with --tenant.")


def _targets_to_settle(
    location: Location,
    name: str,
    keys: Sequence[str],
    everything: bool,
    tenant: str | None,
    all_tenants: bool,
) -> list[Target]:
    if bool(keys) == everything:
        raise InvalidInput("Say which rows, with either --key KEY or --all. Nothing was changed.")
    refuse_keys_across_tenants(keys, all_tenants)
    return location.chosen(name, tenant, all_tenants)


def _settle(
    location: Location,
    targets: Sequence[Target],
    keys: Sequence[str],
    settle: Callable[[Target, str, Sequence[str]], int],
    verb: str,
) -> Report:
    def settled(target: Target) -> tuple[int, Summary]:
        return settle(target, location.actor, keys), control.status(target)

    results = list(location.each(targets, settled))
    count, summaries = sum(rows for rows, _ in results), [summary for rows, summary in results if rows]
    shown = [f"{counted(count, 'row')} {verb}.", *(summary.sentence() for summary in summaries)]
    return Report({verb: count, "runs": summaries}, text.lines(shown), not location.problems)


def _rows(
    targets: Sequence[Target], limit: int | None, *, in_doubt: bool
) -> tuple[list[dict[str, Any]], bool]:
    """The listed rows, and whether the limit left some out."""
    limit = limit or (None if wants_json() else ROWS_SHOWN)
    rows: list[dict[str, Any]] = []
    for target in targets:
        scope = {"name": target.scope.name, "tenant": target.scope.tenant or None}
        found = failed_rows.listed_rows(target, in_doubt=in_doubt, limit=limit and limit + 1 - len(rows))
        rows += [scope | vars(row) for row in found]
        if limit and len(rows) > limit:
            return rows[:limit], True
    return rows, False


def _rows_table(rows: Sequence[dict[str, Any]], more: bool) -> str:
    columns = [name for name in ("name", "tenant", "key", "attempts", "error") if any(r[name] for r in rows)]
    listed = text.table([name.capitalize() for name in columns], ([r[c] for c in columns] for r in rows))
    return f"{listed}\nThere are more. List them with --limit N or --json." if more else listed
