"""Events, summaries and advice in Dagster's terms. Whatever a user wrote goes in as text."""

import logging
from collections.abc import Mapping
from typing import Any

import dagster as dg

from backfill_dagster.advice import Advice, NextStep, Wording, advised
from backfill_dagster.events import Event, EventKind
from backfill_dagster.orchestration import compat, names
from backfill_dagster.status import Summary

EVENT_ID = "event_id"
WARNINGS = {EventKind.INTERRUPTED, EventKind.THROTTLE, EventKind.RETRYING, EventKind.PAUSED, EventKind.FAILED}
COUNTS = {"run_id", "processed", "changed", "failed", "skipped", "in_doubt", "batches", "total"}


def for_dagster(advice: Advice) -> str:
    """The wording for Dagster's UI and `dagster job execute`, where a launch is its run config."""
    job = advice.name + (f" (partition {advice.tenant})" if advice.tenant else "")

    def control(action: str) -> str:
        return f"the job {names.CONTROL_JOB} and `action: {action}`"

    return {
        NextStep.START: f"To start one, launch {job} without `resume`.",
        NextStep.RESUME: f"To continue it, launch {job} with `resume: true`, or use {control('resume')}.",
        NextStep.VERIFY: f"To verify it, launch {job} with `resume: true`.",
        NextStep.START_FRESH: f"To start again from the first row, launch {job} with `fresh: true`.",
        NextStep.FORCE: "To go ahead anyway, launch it with `force: true`.",
        NextStep.RETRY_FAILED_ROWS: (
            f"To retry the failed rows, launch {job} with `retry_failed: true`, "
            f"or use {control('retry_failed')}."
        ),
        NextStep.SETTLE_DOUBTS: f"Settle the rows in doubt of {advice.name} in the backfill console.",
        NextStep.WAIT_OR_PAUSE: f"Wait for it, or stop it with {control('pause')}.",
        NextStep.WAIT_OR_WITHDRAW: f"Wait for it, or withdraw it with {control('withdraw')}.",
        NextStep.FINISH_OR_CANCEL: (
            f"Finish it by launching {job} with `resume: true`, or drop it with {control('cancel')}."
        ),
        NextStep.SEE_STATUS: f"The events of the asset {advice.name} name its runs.",
    }[advice.step]


def observation(event: Event, key: dg.AssetKey) -> dg.AssetObservation:
    """It has no description, which the UI would render as Markdown."""
    about: dict[str, Any] = {"message": event.message, "event": event.kind.value}
    if event.kind is not EventKind.PROGRESS:
        when = dg.MetadataValue.timestamp(event.at)
        about |= {"run_id": event.run_id, "actor": event.actor, "at": when, EVENT_ID: event.id}
    return dg.AssetObservation(key, partition=event.tenant, metadata=_present(about | event.data))


def figures(summary: Summary) -> dict[str, Any]:
    return _present(summary.model_dump(include=COUNTS))


def report_to(context: dg.OpExecutionContext, wording: Wording, event: Event) -> None:
    """A log line takes longer than a batch should, so batches and rows get none."""
    if event.kind is EventKind.PROGRESS:
        context.log_event(observation(event, compat.asset_key(context)))
    if event.kind not in {EventKind.BATCH, EventKind.ROW_FAILED}:
        level = logging.WARNING if event.kind in WARNINGS else logging.INFO
        context.log.log(level, advised(event.message, event.advice, wording))


def _present(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
