"""One launch: who asked for what."""

from __future__ import annotations

import getpass
import socket
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from backfill_dagster.backfill import Backfill, class_settings
from backfill_dagster.engine.target import Target, refusing_errors
from backfill_dagster.settings import LaunchSettings, Settings, checked
from backfill_dagster.state.runs import Run
from backfill_dagster.status import Stop

SLICE_LIMITS = {"max_batches", "max_seconds"}


def local_user() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return socket.gethostname()


@dataclass
class Launch:
    target: Target
    params: Mapping[str, Any] = field(default_factory=dict)
    overrides: Mapping[str, Any] = field(default_factory=dict)  # only the settings that it names
    actor: str = field(default_factory=local_user)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    origin: str | None = None  # the launch that this one retries or re-executes
    run_id: str | None = None  # continue this very run
    request_id: str | None = None  # the queued request that it serves
    automatic: bool = False  # no person is behind it, so it revives neither a failed nor a paused run
    interruption: Callable[[], Stop | None] = lambda: None  # asked between batches

    def __post_init__(self) -> None:
        self.choices = checked(LaunchSettings, self.overrides, "for this launch")

    def settings_for(self, backfill: Backfill, run: Run | None = None) -> LaunchSettings:
        target = self.target
        with refusing_errors(target.database, f"Reading the settings of {target.scope}", target.secrets):
            declared = class_settings(backfill)
        values = {**target.deployment.defaults, **declared, **self._inherited_from(run), **self.overrides}
        return checked(LaunchSettings, values, f"for {target.scope}")

    def lasting_overrides(self, run: Run | None = None) -> dict[str, Any]:
        """What a relaunch after a kill should use again. The run keeps its own deadline."""
        lasting = {*Settings.model_fields, *SLICE_LIMITS} - {"retry_until"}
        return self._inherited_from(run) | self.choices.model_dump(
            mode="json", include=lasting & set(self.overrides)
        )

    def _inherited_from(self, run: Run | None) -> dict[str, Any]:
        """`resume` keeps the pace that the run had, and goes past the end of its slice."""
        stored = run.settings if run and self.choices.resume else {}
        return {name: value for name, value in stored.items() if name not in SLICE_LIMITS}
