"""`build_definitions` as a component, for projects that `dg` manages."""

import importlib
from dataclasses import dataclass, field
from typing import Annotated, Any

import dagster as dg

from backfill_dagster.errors import InvalidInput
from backfill_dagster.orchestration import compat
from backfill_dagster.orchestration.definitions import build_definitions
from backfill_dagster.orchestration.resources import DatabaseResource, LagMonitor
from backfill_dagster.settings import suggest

# YAML cannot spell a Python object, so these come from a template such as "{{ my_executor }}".
FROM_TEMPLATE = dg.Resolver.default(model_field_type=str | None)


class BackfillsScaffolder(dg.Scaffolder):
    def scaffold(self, request: dg.ScaffoldRequest[Any]) -> None:
        dg.scaffold_component(request, {"database": {"url": {"env": "DATABASE_URL"}, "production": True}})


@dg.scaffold_with(BackfillsScaffolder)
@dataclass
class BackfillsComponent(dg.Component, dg.Resolvable):
    """An asset and a job for each backfill in this folder, with their schedules and the sensor.

    The attributes are the arguments of `build_definitions`. `{env: NAME}` stands for an `EnvVar`.
    """

    database: dict[str, Any] | None = None
    package: str | None = None
    lag_monitor: dict[str, Any] | None = None
    databases: dict[str, dict[str, Any]] | None = None
    lag_monitors: dict[str, dict[str, Any]] | None = None
    notify: list[Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, str] | None = None
    owners: list[str] | None = None
    group_name: str | None = None
    key_prefix: str | list[str] | None = None
    pool: str | None = None
    automation_condition: Annotated[Any, FROM_TEMPLATE] = None
    subscribers: Annotated[Any, FROM_TEMPLATE] = None
    health_checks: Annotated[Any, FROM_TEMPLATE] = None
    session_factory: Annotated[Any, FROM_TEMPLATE] = None
    app_context: Annotated[Any, FROM_TEMPLATE] = None
    executor: Annotated[Any, FROM_TEMPLATE] = None

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        options = {name: value for name, value in vars(self).items() if value is not None}
        package, settings = options.pop("package", None), options.pop("settings")
        for name, build in {"database": _database, "lag_monitor": _lag_monitor}.items():
            if name in options:
                options[name] = build(_with_variables(options[name]))
            named = options.get(f"{name}s", {})
            options[f"{name}s"] = {key: build(_with_variables(fields)) for key, fields in named.items()}
        options["notify"] = _with_variables(self.notify or [])
        backfills = importlib.import_module(package or compat.component_module(context))
        return build_definitions(backfills, **options, **settings)


def _lag_monitor(fields: dict[str, Any]) -> LagMonitor:
    return LagMonitor(**fields)


def _database(fields: dict[str, Any]) -> DatabaseResource:
    if unknown := fields.keys() - (known := DatabaseResource.model_fields).keys():
        raise InvalidInput(f"`database` has no field {min(unknown)!r}. {suggest(min(unknown), known)}")
    if not isinstance(fields.get("url"), str):
        raise InvalidInput("`database` needs a `url`, such as `url: {env: DATABASE_URL}`.")
    return DatabaseResource(**fields)


def _with_variables(value: Any) -> Any:
    match value:
        case {"env": str(name), **others} if not others:
            return dg.EnvVar(name)
        case dict():
            return {key: _with_variables(item) for key, item in value.items()}
        case list():
            return [_with_variables(item) for item in value]
    return value
