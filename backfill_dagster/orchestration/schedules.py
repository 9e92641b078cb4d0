"""The schedule of a backfill with a `cron`."""

import zlib
from collections.abc import Iterator
from zoneinfo import ZoneInfo

import dagster as dg

from backfill_dagster.backfill import Backfill
from backfill_dagster.engine import control
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.plan import plan
from backfill_dagster.engine.target import Target, all_targets, has_tenants
from backfill_dagster.errors import InvalidBackfill, Refused
from backfill_dagster.orchestration import compat, names
from backfill_dagster.orchestration.catalog import Catalog
from backfill_dagster.orchestration.config import request_for
from backfill_dagster.orchestration.reporting import for_dagster
from backfill_dagster.params import describe
from backfill_dagster.spec import LaunchSpec
from backfill_dagster.status import Launcher, Status, Summary, may_continue

# Not STARTED: a killed run stays so, and only its lease can say whether it is live.
WAITING = [dg.DagsterRunStatus.QUEUED, dg.DagsterRunStatus.STARTING]


def schedule_for(catalog: Catalog, cls: type[Backfill], job: dg.JobDefinition) -> dg.ScheduleDefinition:
    if required := [field.name for field in describe(cls.Params) if field.required]:
        raise InvalidBackfill(f"{cls.name} has a `cron`, so its parameter {required[0]} needs a default.")

    def tick(context: dg.ScheduleEvaluationContext) -> Iterator[dg.SkipReason | dg.RunRequest]:
        try:
            with catalog.among(compat.location_resources(context)).deployment() as deployment:
                due, reasons = _due_and_skipped(context.instance, cls, all_targets(cls, deployment))
        except Refused as refusal:
            due, reasons = [], [refusal.worded(for_dagster)]
        skipped = " ".join(reasons[:5]) + (f" {len(reasons) - 5:,} more skip." if len(reasons) > 5 else "")
        if not due:
            yield dg.SkipReason(skipped or f"{cls.name} has no tenants.")
        elif skipped:
            context.log.info(skipped)
        if due and has_tenants(cls):
            tenants = [target.scope.tenant for target in due]
            context.instance.add_dynamic_partitions(names.partitions_name(cls), tenants)
        for target in due:
            tags = {names.DATABASE_TAG: _checksum(target)}
            yield request_for(cls, LaunchSpec(), target.tenant, target.scope.tenant or None, tags)

    try:
        ZoneInfo(cls.cron_timezone)
        return dg.ScheduleDefinition(
            name=f"{cls.name}_schedule",
            job=job,
            cron_schedule=cls.cron,
            execution_timezone=cls.cron_timezone,
            execution_fn=tick,
            default_status=dg.DefaultScheduleStatus.RUNNING,
        )
    except Exception:
        raise InvalidBackfill(
            f"{cls.name} cannot be scheduled at {cls.cron!r} in {cls.cron_timezone!r}. Give `cron` five "
            'fields, such as "0 3 * * *", and `cron_timezone` a zone such as "Europe/Paris".'
        ) from None


def _due_and_skipped(
    instance: dg.DagsterInstance, cls: type[Backfill], targets: list[Target]
) -> tuple[list[Target], list[str]]:
    """The targets to launch, and a reason for each of the others."""
    ours = dg.RunsFilter(job_name=cls.name, statuses=WAITING, tags={names.NAME_TAG: cls.name})
    under_way = [record.dagster_run.tags for record in instance.get_run_records(ours)]
    launched = {(tags.get(compat.PARTITION_TAG, ""), tags.get(names.DATABASE_TAG)) for tags in under_way}
    due, reasons = [], []
    for target, summary in zip(targets, control.statuses(targets), strict=True):
        if reason := _reason_to_skip(target, summary):
            reasons.append(reason)
        elif launched & {(target.scope.tenant, mark) for mark in (None, _checksum(target))}:
            reasons.append(f"{target.scope} has a Dagster run waiting to start.")
        else:
            due.append(target)
    return due, reasons


def _checksum(target: Target) -> str:
    """Another code location may have a backfill of the same name, and a schedule cannot name its own."""
    return f"{zlib.crc32(f'{target.database} {target.deployment.state_schema}'.encode()):08x}"


def _reason_to_skip(target: Target, summary: Summary) -> str | None:
    if summary.problem or not may_continue(Launcher.SCHEDULE, summary.stop_code):
        return summary.sentence(for_dagster)
    if summary.workers or summary.status is Status.RUNNING:
        return f"{target.scope} is still running."
    if summary.queued:
        return f"{target.scope}: {summary.queued}"
    try:
        planned = plan(Launch(target, launcher=Launcher.SCHEDULE), need_secrets=False)
        if planned.refusal:
            raise planned.refusal
        return planned.freeze and f"{target.scope}: {planned.freeze}"
    except Refused as refusal:
        return refusal.worded(for_dagster)
