"""What every page of one console shares: the deployment, and the latest run of every backfill and tenant."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

from backfill_dagster.backfill import Backfill
from backfill_dagster.console.badges import StatusBadge, badge_of
from backfill_dagster.console.person import Person
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.target import Deployment, Target, all_targets
from backfill_dagster.errors import InvalidInput, Refused
from backfill_dagster.orchestration.catalog import Catalog
from backfill_dagster.state.failed_rows import LeftBehind
from backfill_dagster.status import Scope, Summary

SLOW_SECONDS = 0.2
USABLE_SECONDS = 60


class Entry(NamedTuple):
    run: Summary
    badge: StatusBadge
    left_earlier: int  # rows that earlier runs left failed or in doubt


@dataclass(frozen=True)
class Snapshot:
    entries: list[Entry]
    started: float
    seconds: float

    @property
    def age(self) -> float:
        return time.monotonic() - self.started

    def visible_to(self, person: Person) -> list[Entry]:
        allowed = person.tenant_names()
        return [entry for entry in self.entries if allowed is None or entry.run.tenant in allowed]


class StatusCache:
    """Reads afresh for each page, unless that is slow, as with a schema or a database for each tenant.

    Then pages get the last reading while one thread takes the next.
    """

    def __init__(self, classes: Sequence[type[Backfill]], deployment: Callable[[], Deployment]) -> None:
        self._classes, self._deployment = classes, deployment
        self._last: Snapshot | None = None
        self._busy = threading.Lock()

    def read(self) -> Snapshot:
        last = self._last
        if last is None or last.seconds < SLOW_SECONDS or last.age > USABLE_SECONDS + last.seconds:
            return self._renew(last)
        if not self._busy.locked() and last.age > 2 * last.seconds:  # rest the databases half of the time
            threading.Thread(target=self._renew, args=(last,), daemon=True).start()
        return last

    def _renew(self, last: Snapshot | None) -> Snapshot:
        with self._busy:
            if self._last is None or self._last is last:  # or another page has just done it
                deployment, started = self._deployment(), time.monotonic()
                self._last = Snapshot(self._entries(deployment), started, time.monotonic() - started)
            return self._last

    def _entries(self, deployment: Deployment) -> list[Entry]:
        targets: list[Target] = []
        unlisted = []
        for cls in self._classes:
            try:
                targets += all_targets(cls, deployment)
            except Refused as refusal:
                unlisted.append(Summary(name=cls.name, problem=str(refusal)))
        latest = control.statuses(targets)
        left: dict[Scope, LeftBehind] = defaultdict(LeftBehind)
        shared_ledgers = [cls.name for cls in self._classes if failed_rows.shares_ledger(cls)]
        for store in {target.store for target, run in zip(targets, latest, strict=True) if run.run_id}:
            with store.reading() as state:
                left |= state.failed_rows.of_ended_runs(shared_ledgers)
        counted = ((run, left[run.scope]) for run in unlisted + latest)
        return [
            Entry(run, badge_of(run, rows.by_earlier_runs, rows.by_cancelled_latest), rows.by_earlier_runs)
            for run, rows in counted
        ]


class Site:
    def __init__(self, catalog: Catalog, dagster_url: str | None) -> None:
        if dagster_url and not dagster_url.startswith(("http://", "https://")):
            raise InvalidInput("Give the Dagster UI's address in full, such as http://localhost:3000.")
        self.catalog = catalog
        self.statuses = StatusCache(list(catalog.backfills.values()), self.deployment)
        self._dagster_url = dagster_url and dagster_url.rstrip("/")
        self._deployment: Deployment | None = None
        self._opened, self._lock = ExitStack(), threading.Lock()

    def deployment(self) -> Deployment:
        """Opened on first use, because a mounted app hears nothing of its host's start."""
        with self._lock:
            if self._deployment is None:
                self._deployment = self._opened.enter_context(self.catalog.deployment())
            return self._deployment

    def close(self) -> None:
        with self._lock:
            self._opened.close()
            self._deployment = None

    def dagster_link(self, launch_id: str | None) -> str | None:
        """Dagster's run ids have hyphens, and those of launches made without it have none."""
        if self._dagster_url and launch_id and "-" in launch_id:
            return f"{self._dagster_url}/runs/{quote(launch_id, safe='')}"
        return None
