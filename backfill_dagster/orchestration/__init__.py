"""Backfills as Dagster assets, jobs, schedules and one sensor."""

from backfill_dagster.orchestration.component import BackfillsComponent
from backfill_dagster.orchestration.config import run_request
from backfill_dagster.orchestration.definitions import build_definitions
from backfill_dagster.orchestration.resources import DatabaseResource, LagMonitor

__all__ = ["BackfillsComponent", "DatabaseResource", "LagMonitor", "build_definitions", "run_request"]
