"""The Dagster resources, and how they and the user's own are read outside a run."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Self

import dagster as dg
import pydantic

from backfill_dagster.errors import InvalidInput, Refused
from backfill_dagster.orchestration import compat
from backfill_dagster.privacy import scrub
from backfill_dagster.settings import ThrottleSettings, checked, suggest
from backfill_dagster.state.replica_lag import measured_lag


class DatabaseResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """The database that backfills change. It also holds their state."""

    url: str = pydantic.Field(description="A PostgreSQL, MySQL or SQLite URL.")
    production: bool = pydantic.Field(default=False, description="Ask before a launch from a terminal.")
    state_schema: str | None = pydantic.Field(
        default=None, description="The PostgreSQL schema of the state tables. Unset, the search path decides."
    )

    def __init__(self, **fields: Any) -> None:
        _refuse_unknown(type(self), fields)
        super().__init__(**fields)

    def connect_args(self) -> dict[str, Any]:
        """Override it to give the driver TLS settings or a fresh token. Each new connection asks again."""
        return {}


class LagMonitor(ThrottleSettings, dg.ConfigurableResource):  # type: ignore[type-arg]
    """Slows backfills down while replicas lag. Override `lag_seconds` for readings of your own."""

    def __init__(self, **fields: Any) -> None:
        _refuse_unknown(type(self), fields)
        # Dagster can defer only text to the launch, so a limit's EnvVar is read now.
        limits = {
            name: from_environment(value)
            for name, value in fields.items()
            if name in ThrottleSettings.model_fields and name != "replica_urls"
        }
        urls = {"replica_urls": fields.get("replica_urls", [])}
        settings = checked(ThrottleSettings, self._defaults() | limits | urls, "on the lag monitor")
        super().__init__(**fields | settings.model_dump(include=set(limits)))

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        return {name: cls.model_fields[name].default for name in ThrottleSettings.model_fields}

    def lag_seconds(self) -> float | None:
        """The lag of the worst replica, or None where there is no signal."""
        return measured_lag()

    def resolved(self) -> Self:
        return with_environment(self)


def _refuse_unknown(resource: type[pydantic.BaseModel], given: Mapping[str, Any]) -> None:
    """Dagster would drop a misspelt field in silence."""
    known = {word for name, field in resource.model_fields.items() for word in (name, field.alias or name)}
    if unknown := min(given.keys() - known, default=None):
        raise InvalidInput(f"{resource.__name__} has no setting {unknown!r}. {suggest(unknown, known)}")


def from_environment(value: Any) -> Any:
    """The value, with each EnvVar in it read."""
    if isinstance(value, list):
        return [from_environment(item) for item in value]
    if (name := compat.variable_name(value)) is None:
        return value
    if name not in os.environ:
        raise InvalidInput(f"The environment variable {name} is not set. Set it and try again.")
    return os.environ[name] if isinstance(value, str) else int(os.environ[name])


def with_environment[Resource: pydantic.BaseModel](resource: Resource) -> Resource:
    return resource.model_copy(update={name: from_environment(value) for name, value in resource})


def hide_password(resource: DatabaseResource | LagMonitor) -> Any:
    """Dagster stores and shows a resource's config, so one with a literal password is given it as code."""
    texts = [text for _, value in resource for text in (value if isinstance(value, list) else [value])]
    if not any(type(text) is str and scrub(text) != text for text in texts):
        return resource

    def build(_context: dg.InitResourceContext) -> Iterator[Any]:
        with dg.build_resources({"resource": resource}) as built:
            yield built.resource

    return dg.ResourceDefinition(build, description=type(resource).__doc__)


class LazyResources(Mapping[str, Any]):
    """Builds each resource on first use, so that reading a status needs no mail server."""

    def __init__(self, definitions: Mapping[str, Any], stack: ExitStack) -> None:
        self._definitions, self._stack = definitions, stack
        self._built: dict[str, Any] = {}
        self._lock = threading.Lock()

    def __getitem__(self, key: str) -> Any:
        with self._lock:
            if key not in self._built:
                self._built[key] = self._build(key)
            return self._built[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._definitions)

    def __len__(self) -> int:
        return len(self._definitions)

    def __contains__(self, key: object) -> bool:
        return key in self._definitions

    def _build(self, key: str) -> Any:
        needed, pending = {}, [key]
        while pending:
            if (name := pending.pop()) not in needed:
                needed[name] = self._definitions[name]
                pending += getattr(needed[name], "required_resource_keys", ())
        try:
            return getattr(self._stack.enter_context(dg.build_resources(needed)), key)
        except dg.DagsterError as error:
            cause = type(error.__cause__ or error).__name__
        raise Refused(f"The resource {key!r} could not be set up ({cause}). Check its configuration.")
