"""Change millions of rows in a live SQL database, as a Dagster job that survives `kill -9`."""

import importlib
from typing import TYPE_CHECKING, Any

from backfill_dagster.api import run_backfill
from backfill_dagster.backfill import Batch, BatchBackfill, EffectBackfill, RowBackfill
from backfill_dagster.database.health import MySQLThreadsRunning, PostgreSQLArchiveBacklog
from backfill_dagster.engine.dependencies import require_done
from backfill_dagster.errors import BackfillError, NotPerformed, Refused, RetryLater
from backfill_dagster.events import Event, EventKind
from backfill_dagster.params.ids import Ids
from backfill_dagster.settings import FreezeWindow
from backfill_dagster.state.store import include_name
from backfill_dagster.status import Status, StopCode, Summary

if TYPE_CHECKING:
    from backfill_dagster.orchestration import (
        BackfillsComponent,
        DatabaseResource,
        LagMonitor,
        build_definitions,
        run_request,
    )

__all__ = [
    "BackfillError",
    "BackfillsComponent",
    "Batch",
    "BatchBackfill",
    "DatabaseResource",
    "EffectBackfill",
    "Event",
    "EventKind",
    "FreezeWindow",
    "Ids",
    "LagMonitor",
    "MySQLThreadsRunning",
    "NotPerformed",
    "PostgreSQLArchiveBacklog",
    "Refused",
    "RetryLater",
    "RowBackfill",
    "Status",
    "StopCode",
    "Summary",
    "build_definitions",
    "include_name",
    "require_done",
    "run_backfill",
    "run_request",
]


def __dir__() -> list[str]:
    """`dg` finds components by listing the module."""
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    """Dagster takes over a second to import, so its names load on first use."""
    if name in __all__:
        return getattr(importlib.import_module("backfill_dagster.orchestration"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
