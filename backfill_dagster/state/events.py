"""The stored history of runs, which is also the sensor's outbox."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from backfill_dagster.events import Event, EventKind
from backfill_dagster.state.connection import StateConnection, in_scope
from backfill_dagster.state.tables import events
from backfill_dagster.status import Scope


class EventLog:
    def __init__(self, state: StateConnection) -> None:
        self._state = state

    def append(self, event: Event) -> None:
        row = {
            "id": event.id,
            "name": event.name,
            "tenant": event.tenant or "",
            "run_id": event.run_id,
            "kind": event.kind.value,
            "message": event.message,
            "data": event.data,
            "actor": event.actor,
            "happened_at": event.at,
            "emitted": event.kind is EventKind.PROGRESS,  # the op reports progress to Dagster itself
        }
        self._state.write(events.insert(), [row])

    def history(self, run_id: str, kinds: Collection[EventKind], limit: int) -> list[Event]:
        """The run's latest events of these kinds, oldest first."""
        chosen = [events.c.run_id == run_id, events.c.kind.in_([kind.value for kind in kinds])]
        select = self._state.select(events, *chosen).order_by(events.c.position.desc()).limit(limit)
        return [_event(row) for row in reversed(self._state.rows(select))]

    def last_position(self) -> int:
        found = self._state.rows(sa.select(sa.func.max(events.c.position)))
        return (found[0][0] or 0) if found else 0

    def after(self, scope: Scope, position: int) -> dict[int, Event]:
        """The scope's later events, by position. Its events can commit out of that order."""
        select = self._state.select(events, in_scope(events, scope), events.c.position > position)
        return {row.position: _event(row) for row in self._state.rows(select.order_by(events.c.position))}

    def unemitted(self, names: Collection[str], limit: int) -> list[Event]:
        select = self._state.select(events, events.c.emitted == sa.false(), events.c.name.in_(names))
        return list(map(_event, self._state.rows(select.order_by(events.c.position).limit(limit))))

    def mark_emitted(self, ids: Sequence[str]) -> None:
        unmarked = [events.c.emitted == sa.false(), events.c.id.in_(ids)]
        self._state.write(events.update().where(*unmarked).values(emitted=True))


def _event(row: sa.Row[Any]) -> Event:
    kind, tenant = EventKind(row.kind), row.tenant or None
    return Event(
        kind, row.name, tenant, row.run_id, row.message, row.data, row.actor, row.happened_at, row.id
    )
