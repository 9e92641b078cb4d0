"""What a Dagster run asks of a backfill that is part of it, and what it needs back."""

from datetime import timedelta

import dagster as dg

from backfill_dagster.backfill import Backfill
from backfill_dagster.orchestration import compat
from backfill_dagster.status import Summary

CLOCK_SKEW = timedelta(hours=1)


def is_asked_for(context: dg.OpExecutionContext, cls: type[Backfill], *, automated: bool) -> bool:
    """Whether the backfill may work. `automated` says that it was given an automation condition itself.

    Dagster splits a selection by partitions and code locations, and narrows it to what failed or is stale.
    So a run that holds this asset alone proves nothing, and the selections behind it are read too.
    """
    if compat.asset_key(context) not in compat.selected_assets(context):  # Only its check is selected.
        return False
    if context.run.job_name == cls.name or cls.starts_in_any_selection:
        return True
    first = context.instance.get_run_by_id(compat.first_run_id(context.run) or context.run_id)
    if first is None:
        return False
    if compat.is_from_automation(first):
        return automated
    selections = [compat.selected_assets(context), *compat.selections_behind(context.instance, first)]
    if (targeted := compat.target_of_schedule_or_sensor(context, first)) is not None:
        selections.append(targeted)
    if first.asset_selection != context.run.asset_selection:
        selections.append(set(first.asset_selection or ()))
    return all(selection == {compat.asset_key(context)} for selection in selections)


def is_alone(context: dg.OpExecutionContext) -> bool:
    """Whether the Dagster run's status and tags speak of this backfill only."""
    return not context.has_assets_def or len(compat.selected_assets(context)) == 1


def is_awaited(context: dg.OpExecutionContext) -> bool:
    """Whether Dagster would skip a selected asset, or fail its own backfill, without a materialization."""
    return compat.BACKFILL_TAG in context.run.tags or compat.has_selected_dependents(context)


def is_materialized(
    instance: dg.DagsterInstance, key: dg.AssetKey, summary: Summary, launch_id: str | None = None
) -> bool:
    """Whether Dagster has heard that this run is done, or from a launch that finished it among others."""
    since = dg.AssetRecordsFilter(
        key,
        asset_partitions=[summary.tenant] if summary.tenant else None,
        after_timestamp=(summary.finished_at - CLOCK_SKEW).timestamp() if summary.finished_at else None,
    )
    cursor, more = None, True
    while more:
        records, cursor, more = instance.fetch_materializations(since, 100, cursor, ascending=True)
        for record in records:
            named = record.asset_materialization and record.asset_materialization.metadata.get("run_id")
            if (named and named.value == summary.run_id) or record.run_id == launch_id:
                return True
    return False
