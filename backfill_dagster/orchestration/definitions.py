"""Builds a code location from backfill classes. Nothing here opens a database."""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import dagster as dg

from backfill_dagster.backfill import KINDS, Backfill, application_problem, check_class, description
from backfill_dagster.database.health import HealthCheck
from backfill_dagster.errors import InvalidBackfill, InvalidInput
from backfill_dagster.events import Subscriber
from backfill_dagster.orchestration import names
from backfill_dagster.orchestration.asset_options import AssetOptions
from backfill_dagster.orchestration.catalog import Catalog
from backfill_dagster.orchestration.control_job import control_job
from backfill_dagster.orchestration.executor import executor_for
from backfill_dagster.orchestration.notices import Notices
from backfill_dagster.orchestration.ops import backfill_asset
from backfill_dagster.orchestration.resources import DatabaseResource, LagMonitor, hide_password
from backfill_dagster.orchestration.schedules import schedule_for
from backfill_dagster.orchestration.sensor import backfill_sensor
from backfill_dagster.params import describe
from backfill_dagster.settings import Settings, checked, suggest


def build_definitions(
    backfills: ModuleType | Iterable[type[Backfill]],
    *,
    database: DatabaseResource | None = None,
    lag_monitor: LagMonitor | None = None,
    databases: Mapping[str, DatabaseResource] | None = None,
    lag_monitors: Mapping[str, LagMonitor] | None = None,
    session_factory: Any = None,
    app_context: Callable[[], Any] | None = None,
    resources: Mapping[str, Any] | None = None,
    subscribers: Sequence[Subscriber] = (),
    notify: Sequence[str] = (),
    health_checks: Sequence[HealthCheck] = (),
    executor: dg.ExecutorDefinition | None = None,
    tags: Mapping[str, str] | None = None,
    owners: Sequence[str] | None = None,
    group_name: str | None = None,
    key_prefix: str | Sequence[str] | None = None,
    pool: str | None = None,
    automation_condition: dg.AutomationCondition[Any] | None = None,
    **default_settings: Any,
) -> dg.Definitions:
    """An asset and a job for each backfill in a package or list, with their schedules and the sensor.

    `databases` and `lag_monitors` serve the classes that name a `database`, under that name.
    `session_factory` and `app_context` serve those that have none of their own.
    `notify` takes apprise URLs or EnvVars. Any field of `Settings` may be given as a default.
    The options from `tags` on are Dagster's, for every asset whose class has no attribute of that name.
    """
    options = AssetOptions(tags, owners, group_name, key_prefix, pool, automation_condition)
    options.checked("of build_definitions")
    checked(Settings, default_settings, "in build_definitions")
    if problem := application_problem(session_factory, app_context):
        raise InvalidInput(f"`build_definitions` {problem}.")
    by_name, monitors = (
        _by_name("databases", database, databases),
        _by_name("lag_monitors", lag_monitor, lag_monitors),
    )
    classes = _collect(backfills)
    _check_databases(classes.values(), by_name, monitors)
    notices = [Notices([notify] if isinstance(notify, str) else notify)] if notify else []
    catalog = Catalog(
        classes,
        by_name,
        {name: monitors.get(name) or LagMonitor() for name in by_name},
        default_settings,
        [*subscribers, *notices],
        health_checks,
        executor,
        resources or {},
        session_factory=session_factory,
        app_context=app_context,
    )
    own: dict[str, Any] = {names.CATALOG: catalog}
    for name, resource in by_name.items():
        database_key, monitor_key = names.resources_of(name)
        own |= {database_key: hide_password(resource), monitor_key: hide_password(catalog.lag_monitors[name])}
    if taken := own.keys() & (resources or {}).keys():
        raise InvalidInput(f"The resource key {min(taken)!r} is taken. Give yours another.")
    assets = {cls: backfill_asset(cls, default_settings, options) for cls in catalog.backfills.values()}
    keys = {cls.name: asset.key for cls, asset in assets.items()}
    jobs = {cls: _job(catalog, cls, asset.key) for cls, asset in assets.items()}
    return dg.Definitions(
        assets=list(assets.values()),
        jobs=[*jobs.values(), control_job(catalog)] if jobs else [],
        schedules=[schedule_for(catalog, cls, job) for cls, job in jobs.items() if cls.cron],
        sensors=[backfill_sensor(catalog, list(jobs.values()), keys)] if jobs else [],
        resources={**own, **(resources or {})},
    )


def _by_name[T](argument: str, unnamed: T | None, named: Mapping[str, T] | None) -> dict[str | None, T]:
    if not isinstance(named, Mapping | None) or not all(
        isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_]+", name) for name in named or ()
    ):
        raise InvalidInput(f"`{argument}` must be a dict whose keys have letters, digits and underscores.")
    found: dict[str | None, T] = {} if unnamed is None else {None: unnamed}
    found.update((named or {}).items())
    return found


def _check_databases(
    classes: Iterable[type[Backfill]], databases: Mapping[str | None, Any], monitors: Mapping[str | None, Any]
) -> None:
    if not databases or not all(isinstance(given, DatabaseResource) for given in databases.values()):
        raise InvalidInput('`database` must be like DatabaseResource(url=dg.EnvVar("DATABASE_URL")).')
    if not all(isinstance(given, LagMonitor) for given in monitors.values()):
        raise InvalidInput("`lag_monitor` must be a LagMonitor, or an instance of a subclass of it.")
    wanted = [("A lag monitor", name) for name in monitors]
    wanted += [(cls.name, cls.database) for first in classes for cls in (first, *first.after)]
    for who, name in wanted:
        if name is None and name not in databases:
            raise InvalidInput(
                f"{who} names no database, and `build_definitions` has no `database`. Add one."
            )
        if name is not None and name not in databases:
            nearest = (
                suggest(name, list(filter(None, databases))) if len(databases) > (None in databases) else ""
            )
            raise InvalidInput(
                f"{who} is for the database {name!r}, which `databases` lacks. {nearest}".strip()
            )


def _job(catalog: Catalog, cls: type[Backfill], key: dg.AssetKey) -> Any:
    return dg.define_asset_job(
        cls.name,
        [key],
        description=description(cls),
        executor_def=catalog.executor or executor_for(catalog, cls),
        tags={names.NAME_TAG: cls.name},
    )


def _collect(source: ModuleType | Iterable[type[Backfill]]) -> dict[str, type[Backfill]]:
    """The backfills by name. A set of them that Dagster could not load is refused."""
    if isinstance(source, str) or not isinstance(source, ModuleType | Iterable):
        raise InvalidBackfill("`build_definitions` takes an imported package, or a list of backfill classes.")
    found: dict[str, type[Backfill]] = {}
    classes: Iterable[type[Backfill]] = _search(source) if isinstance(source, ModuleType) else source
    for cls in classes:
        check_class(cls)
        describe(cls.Params)
        if (other := found.setdefault(cls.name, cls)) is not cls:
            raise InvalidBackfill(
                f"{other.__module__}.{other.__name__} and {cls.__module__}.{cls.__name__} are both named "
                f"{cls.name!r}. Give each its own `name`."
            )
    for name, cls in found.items():
        if names.is_reserved(name, found):
            raise InvalidBackfill(f"The name {name!r} {names.RESERVED}. Give {cls.__name__} another.")
        _check_order(cls, ())
    return dict(sorted(found.items()))


def _search(package: ModuleType) -> list[type[Backfill]]:
    """Every backfill defined in the package, except nameless ones that only serve as bases."""
    classes = [
        value
        for module in _modules(package)
        for value in vars(module).values()
        if inspect.isclass(value) and issubclass(value, KINDS) and value.__module__ == module.__name__
    ]
    bases = {base for cls in classes for base in cls.__mro__[1:]}
    return [cls for cls in classes if hasattr(cls, "name") or not (cls in bases or inspect.isabstract(cls))]


def _modules(package: ModuleType) -> Iterator[ModuleType]:
    yield package
    for module in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if module.name != "__main__":
            yield from _modules(importlib.import_module(f"{package.__name__}.{module.name}"))


def _check_order(cls: type[Backfill], waiting: tuple[type[Backfill], ...]) -> None:
    if cls in waiting:
        raise InvalidBackfill(f"{cls.name} comes `after` itself, so it could never start. Break the cycle.")
    if not isinstance(cls.after, list | tuple):
        raise InvalidBackfill(f"{cls.name} needs a list of classes in `after`: `after = [OtherBackfill]`.")
    for other in cls.after:
        check_class(other)
        _check_order(other, (*waiting, cls))
