"""Moves stored events into Dagster as observations: in order, and each exactly once.

Emitting an event and marking it are writes to two databases. So a note in Dagster's storage says when
emitting began, and a tick that finds such a note first reads back what the dead tick had emitted.
"""

import json
import time
from collections.abc import Collection, Iterator, Sequence

import dagster as dg

from backfill_dagster.events import Event
from backfill_dagster.orchestration import compat
from backfill_dagster.orchestration.reporting import EVENT_ID, observation
from backfill_dagster.state.store import Store

LONGEST_TICK = 120
REMEMBERED = 5000


class Outbox:
    def __init__(self, instance: dg.DagsterInstance) -> None:
        self._instance = instance
        self._unmarked: dict[str, dict[str, None]] = {}  # by backfill, the ids that Dagster has already
        self._unsure: set[str] = set()  # backfills whose latest event may or may not have arrived
        self.emitted = 0

    def emit(self, store: Store, events: Sequence[Event], deadline: float) -> None:
        """Emit a database's events up to the deadline. Later ticks take the rest."""
        sent = []
        for event in events:
            if time.monotonic() > deadline or event.name in self._unsure:
                break
            unmarked = self._opened(event.name)
            if event.id not in unmarked:
                self._unsure.add(event.name)
                self._instance.report_runless_asset_event(observation(event))
                self._unsure.remove(event.name)
                unmarked[event.id] = None
                self.emitted += 1
            sent.append(event)
        if sent:
            store.mark_emitted([event.id for event in sent])
        for event in sent:
            del self._unmarked[event.name][event.id]

    def close(self) -> None:
        """Record that emitting has ended. If a tick dies before this, the next reads back what arrived."""
        for name, unmarked in self._unmarked.items():
            if name not in self._unsure:
                self._write_note(name, unmarked, None)

    def _opened(self, name: str) -> dict[str, None]:
        if name not in self._unmarked:
            note = json.loads(compat.read_note(self._instance, _key(name)) or "{}")
            known = note.get("unmarked", [])
            if began := note.get("began"):
                known += self._ids_emitted(name, began)
            self._write_note(name, known, time.time())
            self._unmarked[name] = dict.fromkeys(known)
        return self._unmarked[name]

    def _write_note(self, name: str, unmarked: Collection[str], began: float | None) -> None:
        note = json.dumps({"unmarked": list(unmarked)[-REMEMBERED:], "began": began})
        compat.write_note(self._instance, _key(name), note)

    def _ids_emitted(self, name: str, began: float) -> Iterator[str]:
        window = dg.AssetRecordsFilter(
            dg.AssetKey(name), after_timestamp=began - 1, before_timestamp=began + LONGEST_TICK
        )
        cursor, more = None, True
        while more:
            records, cursor, more = self._instance.fetch_observations(window, 1000, cursor, ascending=True)
            for record in records:
                if record.asset_observation and (found := record.asset_observation.metadata.get(EVENT_ID)):
                    yield str(found.value)


def _key(name: str) -> str:
    return f"backfill/outbox/{name}"
