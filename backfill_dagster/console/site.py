"""What every page of one console shares."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from urllib.parse import quote

from backfill_dagster.console.board import Board
from backfill_dagster.engine.target import Deployment
from backfill_dagster.errors import InvalidInput
from backfill_dagster.orchestration.catalog import Catalog


class Site:
    def __init__(self, catalog: Catalog, dagster_url: str | None) -> None:
        if dagster_url and not dagster_url.startswith(("http://", "https://")):
            raise InvalidInput("Give the Dagster UI's address in full, such as http://localhost:3000.")
        self.catalog = catalog
        self.board = Board(list(catalog.backfills.values()), self.deployment)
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
