"""One launch: a spec, the target that it is for, and who is behind it."""

import getpass
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from backfill_dagster.backfill import Backfill, class_settings
from backfill_dagster.engine.target import Target, refusing_errors
from backfill_dagster.engine.transient_errors import retry_transient
from backfill_dagster.errors import BackfillError, Refused
from backfill_dagster.settings import LaunchSettings, Settings, checked
from backfill_dagster.spec import LaunchSpec
from backfill_dagster.state.runs import Run
from backfill_dagster.status import Launcher, Stop, Summary

SLICE_LIMITS = {"max_batches", "max_seconds"}
LASTING_SETTINGS = {*Settings.model_fields, *SLICE_LIMITS} - {"retry_until"}  # A run stores that apart.


def local_user() -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return socket.gethostname()


@dataclass(frozen=True)
class Launch:
    target: Target
    spec: LaunchSpec = field(default_factory=LaunchSpec)
    actor: str = field(default_factory=local_user)
    launcher: Launcher = Launcher.PERSON  # decides which stopped runs it may continue
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    origin: str | None = None  # the launch that this one retries or re-executes
    request_id: str | None = None  # the queued request that it serves
    interruption: Callable[[], Stop | None] = lambda: None  # asked between batches

    @property
    def automatic(self) -> bool:
        return self.launcher is Launcher.AUTOMATIC

    def settings_for(self, backfill: Backfill, run: Run | None = None) -> LaunchSettings:
        values = {**self._unless_given(backfill), **self._inherited_from(run), **self.spec.settings}
        return checked(LaunchSettings, values, f"for {self.target.scope}")

    def lasting_settings(self, backfill: Backfill, run: Run | None = None) -> dict[str, Any]:
        """The settings to store with the run, for `resume` and for a relaunch after a kill."""
        lasting = self._inherited_from(run) | self.spec.settings_as_json()
        if self.spec.choices.resume:
            # The Launchpad gives every setting. One that is back at its usual value follows the class again.
            usual = checked(LaunchSettings, self._unless_given(backfill), f"for {self.target.scope}")
            restored = usual.model_dump(mode="json", include=set(self.spec.settings))
            lasting = {
                name: value for name, value in lasting.items() if (name, value) not in restored.items()
            }
        return {name: value for name, value in lasting.items() if name in LASTING_SETTINGS}

    def summary_of(self, run_id: str) -> Summary:
        def read() -> Summary:
            with self.target.store.reading() as state:
                return state.summaries.of_run(run_id)

        return retry_transient(self.target.database, read)

    def take_up_request(self) -> None:
        """For a launch that starts no run. Raises Refused if its request was withdrawn."""
        if self.request_id:
            with self.target.transaction() as state:
                state.queue.take_up(self.request_id, self.id, None)

    def answer_request(self, report: dict[str, Any] | None = None) -> None:
        if self.request_id:
            with self.target.transaction() as state:
                state.queue.close(self.request_id, report=report)

    @contextmanager
    def answering_errors(
        self, kind: type[BackfillError] = Refused, unless: type[BackfillError] | tuple[()] = ()
    ) -> Iterator[None]:
        """An error of this kind becomes the answer to the queued request, and is raised again."""
        try:
            yield
        except kind as error:
            if self.request_id and not isinstance(error, unless):
                with suppress(Refused), self.target.transaction() as state:
                    state.queue.close(self.request_id, refusal=error)
            raise

    def _unless_given(self, backfill: Backfill) -> dict[str, Any]:
        target = self.target
        with refusing_errors(target.database, f"Reading the settings of {target.scope}", target.secrets):
            return {**target.deployment.defaults, **class_settings(backfill)}

    def _inherited_from(self, run: Run | None) -> dict[str, Any]:
        """`resume` and the sensor keep the pace that the run had, but not the limits of its last slice."""
        keeps_pace = self.spec.choices.resume or (self.automatic and self.spec.run_id)
        stored = run.settings if run and keeps_pace else {}
        return {name: value for name, value in stored.items() if name not in SLICE_LIMITS}
