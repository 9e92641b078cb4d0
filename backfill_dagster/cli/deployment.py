"""The commands that look after a deployment: migrate, prune, doctor and console."""

import click

from backfill_dagster.cli import text
from backfill_dagster.cli.location import Location
from backfill_dagster.cli.reporting import Report, explaining_errors, reports
from backfill_dagster.console import serve
from backfill_dagster.database.connect import dialect_for
from backfill_dagster.engine import control
from backfill_dagster.errors import InvalidInput, Refused
from backfill_dagster.state import migrations
from backfill_dagster.state.store import Store
from backfill_dagster.status import counted

KEPT_HOURS = 90 * 24
CENTURY_HOURS = 100 * 365 * 24


@click.command()
@click.option("--sql", is_flag=True, help="Print the statements, without connecting, for someone to apply.")
@click.option(
    "--since",
    type=click.IntRange(0, migrations.VERSION),
    default=0,
    metavar="VERSION",
    help="With --sql: the version that the tables have now. Default: there are none.",
)
@click.option("--database", metavar="NAME", help="With --sql: a key of `databases`. Default: `database`.")
@reports
def migrate(sql: bool, since: int, database: str | None) -> Report:
    """Create or upgrade the state tables."""
    location = Location()
    if since and not sql:
        raise InvalidInput("--since goes with --sql. Without both, the tables' own version is used.")
    if database is not None and not sql:
        raise InvalidInput("--database goes with --sql. Without both, every database is migrated.")
    if sql:
        if database not in (known := location.catalog.databases):
            named = ", ".join(filter(None, known))
            raise InvalidInput(f"Give --database one of: {named}." if named else "Leave out --database.")
        chosen = location.deployment.of(database)
        script = migrations.as_sql(dialect_for(chosen.url), since, chosen.state_schema)
        return Report({"sql": script}, script.rstrip())
    deployment, results = location.deployment, []
    groups = control.by_store(location.matching(None, None))
    subjects: dict[Store | Refused, object] = {store: targets[0].scope for store, targets in groups.items()}
    # A database that no backfill names yet gets its tables too, while a role with the rights is at hand.
    in_use = {cls.database for cls in location.catalog.backfills.values()}
    for name in (name for name in location.catalog.databases if name not in in_use):
        try:
            subjects[deployment.store_of(deployment.of(name).database)] = name or "database"
        except Refused as refusal:
            location.leave_out(name or "database", refusal)
    for store, subject in subjects.items():
        try:
            if isinstance(store, Refused):
                raise store
            results.append({"database": str(store.database), "applied": store.migrate()})
        except Refused as refusal:
            location.leave_out(subject, refusal)
    shown = (
        f"{result['database']} is {'now' if result['applied'] else 'already'} up to date."
        for result in results
    )
    return Report(results, text.lines(shown), not location.problems)


@click.command()
@click.option(
    "--hours",
    type=click.IntRange(0, CENTURY_HOURS),
    default=KEPT_HOURS,
    metavar="N",
    help=f"Keep this many hours. Default: {KEPT_HOURS}, which is 90 days.",
)
@reports
def prune(hours: int) -> Report:
    """Delete old events and answered requests."""
    location = Location()
    deleted = control.prune(location.narrowed(location.matching(None, None), lambda _: True), hours)
    sentence = f"Deleted {counted(deleted, 'record')} older than {counted(hours, 'hour')}."
    return Report({"deleted": deleted}, sentence, not location.problems)


@click.command()
@click.argument("name", required=False)
@reports
def doctor(name: str | None) -> Report:
    """Check connections, rights, keys, plans and replicas."""
    from backfill_dagster.doctor import examine

    location = Location()
    classes = [location.catalog.get(name)] if name is not None else list(location.catalog.backfills.values())
    findings = examine(classes, location.deployment, location.catalog.databases if name is None else ())
    return Report(
        findings,
        text.table(["Result", "Subject", "Finding"], [(f.level, f.subject, f.message) for f in findings]),
        all(finding.level != "problem" for finding in findings),
    )


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8400, show_default=True, help="Its port.")
@click.option("--dagster-url", default="http://127.0.0.1:3000", show_default=True, help="For links to runs.")
def console(host: str, port: int, dagster_url: str) -> None:
    """Serve the dashboard and the operator panel."""
    with explaining_errors():
        serve(Location().catalog, host, port, dagster_url)
