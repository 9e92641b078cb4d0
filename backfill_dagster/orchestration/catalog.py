"""What `build_definitions` was given, for the ops, the sensor, the command line and the console."""

import importlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import dagster as dg

from backfill_dagster.backfill import Backfill
from backfill_dagster.database import faults
from backfill_dagster.database.access import Access
from backfill_dagster.database.health import HealthCheck
from backfill_dagster.engine.target import Deployment
from backfill_dagster.errors import BackfillError, InvalidBackfill, InvalidInput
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
    databases: dict[str | None, DatabaseResource]  # The one without a name comes first.
    lag_monitors: dict[str | None, LagMonitor]
    defaults: Mapping[str, Any]
    subscribers: Sequence[Subscriber]
    health_checks: Sequence[HealthCheck]
    executor: dg.ExecutorDefinition | None  # None unless the user gave one.
    resources: Mapping[str, Any] = field(default_factory=dict)  # of the whole code location
    definitions: dg.Definitions = field(default_factory=dg.Definitions)
    module: str | None = None  # where another process can load it from
    folder: str = "."
    session_factory: Any = None
    app_context: Callable[[], Any] | None = None

    def get(self, name: str) -> type[Backfill]:
        if name not in self.backfills:
            raise InvalidInput(f"There is no backfill named {name!r}. {suggest(name, self.backfills)}")
        return self.backfills[name]

    @contextmanager
    def deployment(self) -> Iterator[Deployment]:
        """For use outside a Dagster run."""
        with ExitStack() as stack:
            # Any database leads to the others, so one whose URL is not set holds up none.
            first = next(filter(self._is_configured, self.databases), next(iter(self.databases)))
            deployment = self.deployment_on(
                first,
                *self._resolved(first),
                LazyResources(self.resources, stack),
                logging.getLogger("backfill"),
            )
            with deployment.databases:
                yield deployment

    def deployment_on(
        self,
        name: str | None,
        database: DatabaseResource,
        lag_monitor: LagMonitor,
        resources: Mapping[str, Any],
        log: logging.Logger,
    ) -> Deployment:
        return Deployment(
            **_fields(name, database, lag_monitor),
            fields_of=lambda other: _fields(other, *self._resolved(other)),
            session_factory=self.session_factory,
            app_context=self.app_context,
            defaults=self.defaults,
            health_checks=self.health_checks,
            subscribers=self.subscribers,
            resources=resources,
            log=log,
        )

    def _is_configured(self, name: str | None) -> bool:
        try:
            self._resolved(name)
        except InvalidInput:
            return False
        return True

    def _resolved(self, name: str | None) -> tuple[DatabaseResource, LagMonitor]:
        return with_environment(self.databases[name]), self.lag_monitors[name].resolved()

    def among(self, resources: Mapping[str, Any] | None) -> Catalog:
        """The catalog with the resources of the code location that it was merged into, if they are known."""
        return self if resources is None else replace(self, resources=resources)


def _fields(name: str | None, database: DatabaseResource, lag_monitor: LagMonitor) -> dict[str, Any]:
    return {
        "name": name,
        "url": database.url,
        "production": database.production,
        "state_schema": database.state_schema,
        "access": Access(database.connect_args),
        "lag_monitor": lag_monitor,
    }


class NoBackfills(InvalidInput):
    """The module loads, but it is not the one with the backfills."""


def catalog_of(defs: dg.Definitions) -> Catalog:
    resources = defs.resources or {}
    if not isinstance(catalog := resources.get(names.CATALOG), Catalog):
        raise InvalidInput("These Definitions hold no backfills. Merge in the result of `build_definitions`.")
    return replace(catalog, resources=resources, definitions=defs)


def load_catalog(module_name: str, folder: Path = Path()) -> Catalog:
    """Import a code location from a folder, as Dagster does, and explain what goes wrong in it."""
    if sys.path[:1] != [root := str(folder.resolve())]:
        sys.path.insert(0, root)
    try:
        module = importlib.import_module(module_name)
        named = getattr(module, "defs", None)  # `@dg.definitions` makes it a function
        defs = named() if callable(named) else named
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise InvalidInput(
                f"There is no module {module_name}. Run this in the project's folder, or name the module "
                "that calls `build_definitions` with -m."
            ) from error
        raise InvalidBackfill(f"{module_name} cannot be loaded. {_cause_and_fix(error)}") from error
    for found in [defs, *reversed(vars(module).values())]:
        if isinstance(found, dg.Definitions) and names.CATALOG in (found.resources or {}):
            return replace(catalog_of(found), module=module_name, folder=root)
    raise NoBackfills(f"{module_name} defines no backfills. It needs `defs = build_definitions(...)`.")


def _cause_and_fix(error: Exception) -> str:
    if type(error).__module__.startswith("dagster") and isinstance(error.__cause__, Exception):
        return _cause_and_fix(error.__cause__)  # Dagster wraps what a component raises.
    if isinstance(error, BackfillError):
        return str(error)
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__} at {error.filename}:{error.lineno}: {error.msg}. Mend that line."
    place = faults.place(error)
    cause = f"{type(error).__name__}{place and f' at {place}'}: {str(error).rstrip('.')}."
    if isinstance(error, ModuleNotFoundError):
        return f"{cause} Install that package in this environment, or mend the import."
    return f"{cause} Mend it; `backfill --traceback list` shows how it got there."
