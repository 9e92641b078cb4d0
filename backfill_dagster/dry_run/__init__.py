"""Try a backfill without changing anything."""

from backfill_dagster.dry_run.report import DryRunReport
from backfill_dagster.dry_run.run import dry_run

__all__ = ["DryRunReport", "dry_run"]
