"""Hands stored events to Dagster in the sensor's result, and materializes what was finished elsewhere.

The daemon stores a result's events before its cursor. So the cursor lists the events of its result, and the
tick that is given that cursor marks them. If the daemon dies in between, they are handed over again.
"""

import zlib
from collections.abc import Mapping, Sequence

import dagster as dg

from backfill_dagster.backfill import overrides
from backfill_dagster.engine import control
from backfill_dagster.engine.target import Target
from backfill_dagster.events import Event, EventKind
from backfill_dagster.orchestration.reporting import figures, observation
from backfill_dagster.orchestration.selection import is_materialized
from backfill_dagster.state.store import Store
from backfill_dagster.status import Scope

EVENTS_AT_ONCE = 500


class Outbox:
    """`sent` has, by scope and database, the ids of the events that were handed over and not yet marked."""

    def __init__(
        self, instance: dg.DagsterInstance, keys: Mapping[str, dg.AssetKey], sent: dict[str, list[str]]
    ) -> None:
        self._instance, self._keys, self.sent = instance, keys, sent
        # Two addresses may lead to one store, so a tick can meet an event that it has just handed over.
        self._arrived = {event_id for ids in sent.values() for event_id in ids}
        self._handed_over = set(self._arrived)
        self.events: list[dg.AssetObservation | dg.AssetMaterialization | dg.AssetCheckEvaluation] = []

    def serve(
        self, group: Sequence[Target], unmarked: Sequence[Event], targets: Mapping[Scope, Target]
    ) -> None:
        """Mark those of a database's events that have arrived, and hand over the others."""
        store = group[0].store
        # A tenant may be gone, or may have moved and left events behind.
        place = zlib.crc32(str(store.database).encode())
        keys = {scope: f"{scope} {place}" for scope in (*(t.scope for t in group), *map(_scope, unmarked))}
        here = {event_id for key in keys.values() for event_id in self.sent.get(key, ())}
        if arrived := self._arrived & {*here, *(event.id for event in unmarked)}:
            store.mark_emitted(list(arrived))
            left = {key: [each for each in ids if each not in arrived] for key, ids in self.sent.items()}
            self.sent = {key: ids for key, ids in left.items() if ids}
        held = set()
        for event in unmarked:
            scope = _scope(event)
            if event.id in self._handed_over or scope in held or len(self.events) >= EVENTS_AT_ONCE:
                continue
            if self._hand_over(event, store, targets.get(scope)):
                self._handed_over.add(event.id)
                self.sent.setdefault(keys[scope], []).append(event.id)
            else:
                held.add(scope)

    def _hand_over(self, event: Event, store: Store, target: Target | None) -> bool:
        """False while the Dagster run that finished the work may yet materialize the asset itself."""
        seen = observation(event, self._keys[event.name])
        if not (target and event.run_id and event.kind is EventKind.COMPLETED and event.data.get("done")):
            self.events.append(seen)
            return True
        # The launch is read first, since it may materialize the asset and end at any moment.
        launch_id = event.data.get("launch_id")
        launch = launch_id and self._instance.get_run_by_id(launch_id)
        with store.reading() as state:
            summary = state.summaries.of_run(event.run_id, params=False)
        # While a later run is not done, downstream assets would read its half-changed rows.
        if (
            is_materialized(self._instance, seen.asset_key, summary, launch_id)
            or not control.status(target).done
        ):
            self.events.append(seen)
            return True
        if launch and not launch.is_finished:
            return False
        metadata = {**seen.metadata, **figures(summary)}
        self.events += [
            seen,
            dg.AssetMaterialization(seen.asset_key, metadata=metadata, partition=seen.partition),
        ]
        if overrides(target.cls, "verify"):
            self.events.append(
                dg.AssetCheckEvaluation(seen.asset_key, "verify", True, {"run_id": event.run_id})
            )
        return True


def _scope(event: Event) -> Scope:
    return Scope(event.name, event.tenant or "")
