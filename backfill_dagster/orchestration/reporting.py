"""Events and summaries in Dagster's terms. Whatever a user wrote goes in as text."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import dagster as dg

from backfill_dagster.events import Event, EventKind
from backfill_dagster.status import Summary

EVENT_ID = "event_id"
WARNINGS = {EventKind.THROTTLE, EventKind.RETRYING, EventKind.PAUSED, EventKind.FAILED}
COUNTS = {"run_id", "processed", "changed", "failed", "skipped", "in_doubt", "batches"}


def observation(event: Event) -> dg.AssetObservation:
    """It has no description, which the UI would render as Markdown."""
    about: dict[str, Any] = {"message": event.message, "event": event.kind.value}
    if event.kind is not EventKind.PROGRESS:
        when = dg.MetadataValue.timestamp(event.at)
        about |= {"run_id": event.run_id, "actor": event.actor, "at": when, EVENT_ID: event.id}
    return dg.AssetObservation(event.name, partition=event.tenant, metadata=_present(about | event.data))


def figures(summary: Summary) -> dict[str, Any]:
    return _present(summary.model_dump(include=COUNTS))


def report_to(context: dg.OpExecutionContext, event: Event) -> None:
    """A log line takes longer than a batch should, so batches and rows get none."""
    if event.kind is EventKind.PROGRESS:
        context.log_event(observation(event))
    if event.kind not in {EventKind.BATCH, EventKind.ROW_FAILED}:
        context.log.log(logging.WARNING if event.kind in WARNINGS else logging.INFO, event.message)


def _present(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
