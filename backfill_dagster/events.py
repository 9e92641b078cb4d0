"""What a run announces. Subscribers hear an event only after the commit that it describes."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from backfill_dagster.advice import Advice


class EventKind(StrEnum):
    STARTED = "started"
    RESUMED = "resumed"
    INTERRUPTED = "interrupted"  # a worker was found dead
    THROTTLE = "throttle"
    REQUESTED = "requested"  # a person asked for something: a stop, a queued run, housekeeping
    PAUSED = "paused"
    CANCELLED = "cancelled"
    RETRYING = "retrying"
    FAILED = "failed"
    COMPLETED = "completed"
    NOTE = "note"
    PROGRESS = "progress"  # stored every few seconds, for the charts
    BATCH = "batch"  # announced, never stored
    ROW_FAILED = "row_failed"  # announced; stored as a failed row


@dataclass(frozen=True)
class Event:
    kind: EventKind
    name: str
    tenant: str | None
    run_id: str | None
    message: str
    data: dict[str, Any] = field(default_factory=dict)  # plain JSON values
    actor: str | None = None
    at: datetime = field(default_factory=lambda: datetime.now(UTC))
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    advice: Sequence[Advice] = ()  # announced, never stored: it is out of date by the time history is read


Subscriber = Callable[[Event], None]
