"""What `build_definitions` was given, for the ops, the sensor, the command line and the console."""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import dagster as dg

from backfill_dagster.backfill import Backfill
from backfill_dagster.database.health import HealthCheck
from backfill_dagster.engine.target import Deployment
from backfill_dagster.errors import InvalidInput
from backfill_dagster.events import Subscriber
from backfill_dagster.orchestration import names
from backfill_dagster.orchestration.resources import (
    DatabaseResource,
    LagMonitor,
    LazyResources,
    with_environment,
)
from backfill_dagster.settings import suggest


@dataclass(frozen=True, eq=False)
class Catalog:
    backfills: dict[str, type[Backfill]]
    database: DatabaseResource
    lag_monitor: LagMonitor
    defaults: Mapping[str, Any]
    subscribers: Sequence[Subscriber]
    health_checks: Sequence[HealthCheck]
    executor: dg.ExecutorDefinition | None  # the user's own
    resources: Mapping[str, Any] = field(default_factory=dict)  # of the whole code location
    definitions: dg.Definitions = field(default_factory=dg.Definitions)
    module: str | None = None  # where another process can load it from

    def get(self, name: str) -> type[Backfill]:
        if name not in self.backfills:
            raise InvalidInput(f"There is no backfill named {name!r}. {suggest(name, self.backfills)}")
        return self.backfills[name]

    @contextmanager
    def deployment(self) -> Iterator[Deployment]:
        """For use outside a Dagster run."""
        with ExitStack() as stack:
            deployment = self.deployment_on(
                with_environment(self.database),
                self.lag_monitor.resolved(),
                LazyResources(self.resources, stack),
                logging.getLogger("backfill"),
            )
            with deployment.databases:
                yield deployment

    def deployment_on(
        self,
        database: DatabaseResource,
        lag_monitor: LagMonitor,
        resources: Mapping[str, Any],
        log: logging.Logger,
    ) -> Deployment:
        return Deployment(
            database.url,
            production=database.production,
            defaults=self.defaults,
            lag_monitor=lag_monitor,
            health_checks=self.health_checks,
            subscribers=self.subscribers,
            resources=resources,
            log=log,
        )

    def among(self, resources: Mapping[str, Any]) -> Catalog:
        """The catalog with the resources of the code location that it was merged into."""
        return replace(self, resources=resources)

    def in_repository(self, repository: dg.RepositoryDefinition | None) -> Catalog:
        return self.among(repository.get_top_level_resources()) if repository else self


def catalog_of(defs: dg.Definitions) -> Catalog:
    resources = defs.resources or {}
    if not isinstance(catalog := resources.get(names.CATALOG), Catalog):
        raise InvalidInput("These Definitions hold no backfills. Merge in the result of `build_definitions`.")
    return replace(catalog, resources=resources, definitions=defs)


def load_catalog(module_name: str) -> Catalog:
    """Import a code location from the working directory, as Dagster does."""
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InvalidInput(
            f"{module_name} cannot be imported: {error}. Run this in the project's folder, or name the "
            "module that calls `build_definitions` with -m."
        ) from None
    named = getattr(module, "defs", None)  # `@dg.definitions` makes it a function
    for found in [named() if callable(named) else named, *reversed(vars(module).values())]:
        if isinstance(found, dg.Definitions) and names.CATALOG in (found.resources or {}):
            return replace(catalog_of(found), module=module_name)
    raise InvalidInput(f"{module_name} defines no backfills. It needs `defs = build_definitions(...)`.")
