"""Hands stored events to Dagster in the sensor's result, and materializes what was finished elsewhere.

The daemon stores a result's events before its cursor. So the cursor lists the events of its result, and the
tick that is given that cursor marks them. If the daemon dies in between, they are handed over again.
"""

from collections.abc import Mapping, Sequence
from datetime import timedelta

import dagster as dg

from backfill_dagster.engine import control
from backfill_dagster.engine.target import Target
from backfill_dagster.events import Event, EventKind
from backfill_dagster.orchestration.reporting import figures, observation
from backfill_dagster.status import Scope

EVENTS_AT_ONCE = 500
CLOCK_SKEW = timedelta(hours=1)


class Outbox:
    """`sent` has, by scope, the ids of the events that were handed over and are not marked yet."""

    def __init__(
        self, instance: dg.DagsterInstance, keys: Mapping[str, dg.AssetKey], sent: dict[str, list[str]]
    ) -> None:
        self._instance, self._keys, self.sent = instance, keys, sent
        self.events: list[dg.AssetObservation | dg.AssetMaterialization] = []

    def serve(self, targets: Mapping[Scope, Target], unmarked: Sequence[Event]) -> None:
        """Mark those of a database's events that have arrived, and hand over the others."""
        scopes = {str(scope) for scope in (*targets, *map(_scope, unmarked))}  # A tenant may be gone.
        if arrived := {event_id for scope in scopes for event_id in self.sent.get(scope, ())}:
            next(iter(targets.values())).store.mark_emitted(list(arrived))
        self.sent = {scope: ids for scope, ids in self.sent.items() if scope not in scopes}
        held = set()
        for event in unmarked:
            scope = _scope(event)
            if event.id in arrived or scope in held or len(self.events) >= EVENTS_AT_ONCE:
                continue
            if self._hand_over(event, targets.get(scope)):
                self.sent.setdefault(str(scope), []).append(event.id)
            else:
                held.add(scope)

    def _hand_over(self, event: Event, target: Target | None) -> bool:
        """False while the Dagster run that finished the work may yet materialize the asset itself."""
        seen, made = observation(event, self._keys[event.name]), None
        if target and event.kind is EventKind.COMPLETED and event.data.get("done"):
            # The launch is read first, since it may materialize the asset and end at any moment.
            launch = (launch_id := event.data.get("launch_id")) and self._instance.get_run_by_id(launch_id)
            if not self._is_materialized(event, seen):
                if launch and not launch.is_finished:
                    return False
                made = _materialization(target, event, seen)
        self.events += [seen, made] if made else [seen]
        return True

    def _is_materialized(self, event: Event, seen: dg.AssetObservation) -> bool:
        """Whether the run was reported already, or the launch that finished it along with other runs."""
        since = dg.AssetRecordsFilter(
            seen.asset_key,
            asset_partitions=[seen.partition] if seen.partition else None,
            after_timestamp=(event.at - CLOCK_SKEW).timestamp(),
        )
        cursor, more = None, True
        while more:
            records, cursor, more = self._instance.fetch_materializations(since, 100, cursor, ascending=True)
            for record in records:
                named = record.asset_materialization and record.asset_materialization.metadata.get("run_id")
                if (named and named.value == event.run_id) or record.run_id == event.data.get("launch_id"):
                    return True
        return False


def _scope(event: Event) -> Scope:
    return Scope(event.name, event.tenant or "")


def _materialization(
    target: Target, event: Event, seen: dg.AssetObservation
) -> dg.AssetMaterialization | None:
    """There is none if a later run is not done, for downstream assets would read its half-changed rows."""
    if not (event.run_id and control.status(target).done):
        return None
    with target.store.reading() as state:
        counts = figures(state.summaries.of_run(event.run_id, params=False))
    return dg.AssetMaterialization(
        seen.asset_key, metadata={**seen.metadata, **counts}, partition=seen.partition
    )
