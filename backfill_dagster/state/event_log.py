"""The stored history of runs, which is also the sensor's outbox."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from backfill_dagster.events import Event, EventKind
from backfill_dagster.state.tables import events


def append(connection: sa.Connection, event: Event) -> None:
    connection.execute(
        events.insert(),
        {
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
        },
    )


def history(connection: sa.Connection, run_id: str, kinds: Collection[EventKind], limit: int) -> list[Event]:
    """The run's latest events of these kinds, oldest first."""
    select = sa.select(events).where(
        events.c.run_id == run_id, events.c.kind.in_([kind.value for kind in kinds])
    )
    latest = connection.execute(select.order_by(events.c.position.desc()).limit(limit)).all()
    return [_event(row) for row in reversed(latest)]


def unemitted(connection: sa.Connection, names: Collection[str], limit: int) -> list[Event]:
    select = sa.select(events).where(events.c.emitted == sa.false(), events.c.name.in_(names))
    return [_event(row) for row in connection.execute(select.order_by(events.c.position).limit(limit))]


def mark_emitted(connection: sa.Connection, ids: Sequence[str]) -> None:
    connection.execute(
        events.update().where(events.c.emitted == sa.false(), events.c.id.in_(ids)).values(emitted=True)
    )


def _event(row: sa.Row[Any]) -> Event:
    kind, tenant = EventKind(row.kind), row.tenant or None
    return Event(
        kind, row.name, tenant, row.run_id, row.message, row.data, row.actor, row.happened_at, row.id
    )
