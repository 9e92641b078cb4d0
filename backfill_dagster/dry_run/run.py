"""A dry run from start to report."""

import time
from collections.abc import Iterator
from dataclasses import replace

from backfill_dagster.advice import Wording, for_terminal
from backfill_dagster.backfill import EffectBackfill
from backfill_dagster.database.reading.index_check import check_index
from backfill_dagster.dry_run.remaining_work import remaining_work
from backfill_dagster.dry_run.report import DryRunReport
from backfill_dagster.dry_run.rollback_only import rollback_only_deployment
from backfill_dagster.dry_run.runner import DryRunner
from backfill_dagster.dry_run.sample_rows import find_sample_rows
from backfill_dagster.dry_run.samples import Sampler
from backfill_dagster.dry_run.side_effects import SideEffects
from backfill_dagster.dry_run.timing import Timer
from backfill_dagster.engine.failed_rows import shares_ledger
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.plan import plan
from backfill_dagster.engine.target import Target, refusing_errors
from backfill_dagster.errors import Refused
from backfill_dagster.privacy import scrub
from backfill_dagster.status import Status, Summary, counted

SECONDS_IN_ALL = 4.2
TIMING_SECONDS = (0.4, 1.5)  # the least and the most


def dry_run(launch: Launch, wording: Wording = for_terminal) -> Summary:
    """Report what the launch would do. The only thing written is the answer to a queued request."""
    launch.take_up_request()
    with launch.answering_errors():
        report = _intercepted(launch, wording)
    launch.answer_request(report.model_dump(mode="json"))
    return Summary(
        name=report.name,
        tenant=report.tenant,
        total=report.rows,
        total_is_estimate=report.rows_is_estimate,
        unmatched_ids=report.unmatched_ids,
        dry_run=report,
    )


def _intercepted(launch: Launch, wording: Wording) -> DryRunReport:
    side_effects, secrets = SideEffects(), launch.target.secrets
    with rollback_only_deployment(launch.target.deployment) as deployment:
        target = Target(launch.target.cls, deployment, launch.target.tenant)
        target.secrets = secrets
        try:
            with (
                side_effects.guard("once"),
                refusing_errors(target.database, f"The dry run of {target.scope}", secrets),
            ):
                report = _run(replace(launch, target=target), side_effects, wording)
        except Refused as refusal:
            if stopped := side_effects.totals(0):  # A stand-in reply may have caused the refusal.
                named = scrub(", ".join(f"{effect.kind} ({effect.target})" for effect in stopped), secrets)
                refusal.facts += f" Before that, the dry run had stopped: {named}."
            raise
    report.side_effects = side_effects.totals(report.rows - report.already_in_ledger)
    for effect in report.side_effects:
        effect.target = scrub(effect.target, secrets)
    report.blind_spots = [scrub(sentence, secrets) for sentence in side_effects.blind_spots()]
    report.warnings += _conclusions(report, target, reaches_outside=side_effects.came_from_rows())
    return report


def _run(launch: Launch, side_effects: SideEffects, wording: Wording) -> DryRunReport:
    started, target = time.monotonic(), launch.target
    planned = plan(launch)
    remaining = remaining_work(planned, wording)
    index = check_index(target.database, planned.collection, remaining.count.rows)
    runner = DryRunner(planned, remaining, side_effects)
    if planned.collection.had_order:
        key = planned.collection.key
        runner.warn(
            f"The collection's ORDER BY is dropped. Rows are walked by {', '.join(key.names)}, from the "
            f"{'highest down' if key.descending else 'lowest up'}. Only `key` and `descending` set the order."
        )
    if remaining.run is None:
        runner.try_hook("before_run")
    sample_rows = find_sample_rows(runner)
    sampler = Sampler(runner, sample_rows.rows)
    sampler.run()
    least, most = TIMING_SECONDS
    timer = Timer(runner, sample_rows, min(most, max(least, started + SECONDS_IN_ALL - time.monotonic())))
    duration = timer.estimate(remaining.count.rows - sample_rows.in_ledger, sampler.seconds_per_row)
    if timer.failed:
        runner.warn(f"{timer.failed:,} of the {counted(timer.tried, 'timed row')} did not get through.")
    if not (remaining.run and (remaining.run.reopened or remaining.run.status is Status.COMPLETED)):
        runner.try_hook("after_run")
    runner.try_hook("verify")
    return DryRunReport(
        name=target.scope.name,
        tenant=target.scope.tenant or None,
        launch=remaining.sentence,
        refusals=remaining.refusals,
        rows=remaining.count.rows,
        rows_is_estimate=not remaining.count.exact,
        already_in_ledger=sample_rows.in_ledger,
        unmatched_ids=remaining.unmatched_ids,
        index=index,
        duration=duration,
        lane=runner.lane,
        samples=sampler.samples,
        warnings=runner.warnings,
    )


def _conclusions(report: DryRunReport, target: Target, *, reaches_outside: bool) -> Iterator[str]:
    performs = issubclass(target.cls, EffectBackfill)
    if reaches_outside and not performs:
        yield (
            f"{report.name} reaches outside the database, and a batch that rolls back would do so again. "
            "Make it an EffectBackfill."
        )
    if any(not effect.stood_in for effect in report.side_effects):
        yield "Code stops at a blocked side effect, so a real run may change and send more than is shown."
    went_through = [sample for sample in report.samples if sample.error is None]
    changed = [sample for sample in went_through if sample.outcome != "no change" or sample.other_writes]
    if went_through and not changed:
        yield "Nothing changed in any sampled row."
    repeated = went_through if reaches_outside else changed
    if not shares_ledger(target.cls) and any(sample.still_matches for sample in repeated):
        yield "Processed rows still match the collection, so a `fresh` run would process them again."
