"""A launch as Dagster run config: the Launchpad's schema, and the way there and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, get_args

import dagster as dg
import pydantic

from backfill_dagster.backfill import Backfill, class_settings
from backfill_dagster.errors import InvalidInput
from backfill_dagster.orchestration import names
from backfill_dagster.params import describe, validate
from backfill_dagster.params.fields import ParameterField
from backfill_dagster.settings import GUARD_SETTINGS, LaunchSettings, checked

OFFERED = {name: info for name, info in LaunchSettings.model_fields.items() if name not in GUARD_SETTINGS}
SCALARS: dict[str, type] = {"integer": int, "number": float, "boolean": bool}


@dataclass(frozen=True)
class RetryChoice:
    """Which failed rows to process again. Without `keys`, all of them."""

    keys: Sequence[str] = ()
    limit: int | None = None


@dataclass(frozen=True)
class LaunchConfig:
    params: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    run_id: str | None = None
    retry_failed: RetryChoice | None = None


def launchpad_schema(cls: type[Backfill], defaults: Mapping[str, Any]) -> dict[str, dg.Field]:
    prefilled = _prefilled(cls, defaults)
    schema = {
        name: _field(_setting_type(name), info.description, name in prefilled, prefilled.get(name))
        for name, info in OFFERED.items()
    }
    if described := describe(cls.Params):
        fields = {parameter.name: _parameter_field(cls, parameter) for parameter in described}
        listed = ", ".join(f"{p.name}{' (required)' * p.required}" for p in described)
        schema["params"] = dg.Field(fields, description=f"This backfill's own parameters: {listed}.")
    return schema | {
        "retry_failed": _field(bool, "Process only the rows that failed.", prefill=True, value=False),
        "retry_keys": _field([str], "With `retry_failed`: only the rows with these keys."),
        "retry_limit": _field(int, "With `retry_failed`: at most this many rows."),
        "run_id": _field(str, "Continue this very run of the backfill."),
    }


def read(cls: type[Backfill], defaults: Mapping[str, Any], run_config: Mapping[str, Any]) -> LaunchConfig:
    """Reads the config as it was written, where Dagster has filled in no default."""
    written = run_config
    for level in ("ops", names.graph_name(cls), "config"):
        written = written.get(level) or {}
    prefilled = _prefilled(cls, defaults)
    settings = {
        name: value
        for name, value in written.items()
        if name in OFFERED and not (name in prefilled and value == prefilled[name])
    }
    params, supplied = {}, written.get("params") or {}
    for parameter in describe(cls.Params):
        if parameter.name in supplied:
            value = supplied[parameter.name]
            value = f"env:{value['env']}" if parameter.kind == "secret" and value else value
            if not (settings.get("resume") and value == _shown(parameter)):
                params[parameter.name] = value
    retry = RetryChoice(tuple(written.get("retry_keys", ())), written.get("retry_limit"))
    if retry.limit is not None and retry.limit < 1:
        raise InvalidInput("`retry_limit` must be at least 1.")
    if written.get("run_id") and (settings.get("fresh") or written.get("retry_failed")):
        raise InvalidInput("`run_id` goes with neither `fresh` nor `retry_failed`: choose one.")
    if not written.get("retry_failed"):
        if retry != RetryChoice():
            raise InvalidInput("`retry_keys` and `retry_limit` need `retry_failed: true`.")
        return LaunchConfig(params, settings, written.get("run_id"))
    if settings.get("dry_run") or settings.get("fresh"):
        raise InvalidInput("`retry_failed` goes with neither `dry_run` nor `fresh`: choose one.")
    return LaunchConfig(params, settings, retry_failed=retry)


def write(cls: type[Backfill], launch: LaunchConfig) -> dict[str, Any]:
    """The run config of a launch. Bad input is refused here, before Dagster stores any of it."""
    if guards := GUARD_SETTINGS & set(launch.settings):
        raise InvalidInput(f"A launch cannot change `{min(guards)}`. Use `force` to pass it.")
    choices = checked(LaunchSettings, launch.settings, "for this launch")
    config = choices.model_dump(mode="json", include=set(launch.settings))
    if launch.params:
        values = validate(cls.Params, launch.params).values
        config["params"] = {
            parameter.name: _configured(cls, parameter, values[parameter.name])
            for parameter in describe(cls.Params)
            if parameter.name in launch.params
        }
    if launch.run_id:
        config["run_id"] = launch.run_id
    if retry := launch.retry_failed:
        config |= {"retry_failed": True, "retry_keys": list(retry.keys)}
        config |= {} if retry.limit is None else {"retry_limit": retry.limit}
    return {"ops": {names.graph_name(cls): {"config": config}}}


def _prefilled(cls: type[Backfill], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """What each setting is when a launch leaves it alone. That cannot be said of a method."""
    declared = class_settings(cls)
    computed = {name for name in OFFERED if hasattr(cls, name) and name not in declared}
    settings = checked(LaunchSettings, {**defaults, **declared}, f"on {cls.__name__}")
    return settings.model_dump(mode="json", include=set(OFFERED) - computed)


def _setting_type(name: str) -> Any:
    if name == "backoff":
        return dg.ScalarUnion(scalar_type=float, non_scalar_schema=[float])
    annotation = OFFERED[name].annotation
    if NoneType not in get_args(annotation):
        return annotation
    inner = get_args(annotation)[0]
    return dg.Noneable(inner if inner in SCALARS.values() else str)


def _field(kind: Any, description: str | None, prefill: bool = False, value: Any = None) -> dg.Field:
    default = {"default_value": value} if prefill else {}
    return dg.Field(kind, is_required=False, description=description, **default)


def _parameter_field(cls: type[Backfill], parameter: ParameterField) -> dg.Field:
    """None is required here, since `resume` and `retry_failed` use the stored ones."""
    hint = {"secret": "Give the name of an environment variable.", "ids": "A list, or pasted text."}
    sentences = [parameter.label, parameter.help, hint.get(parameter.kind), parameter.required and "Required"]
    description = " ".join(f"{sentence.rstrip('.')}." for sentence in sentences if sentence)
    default = _configured(cls, parameter, _shown(parameter))
    return _field(dg.Noneable(_parameter_type(cls, parameter)), description, default is not None, default)


def _shown(parameter: ParameterField) -> Any:
    """A required field is shown as a blank to fill in, where a blank is never taken for a value."""
    return "" if parameter.required and parameter.kind in {"ids", "date", "datetime"} else parameter.default


def _parameter_type(cls: type[Backfill], parameter: ParameterField) -> Any:
    if parameter.kind == "secret":  # a literal fails validation, so no Dagster run ever stores it
        return dg.Shape({"env": str})  # type: ignore[no-untyped-call]
    if parameter.kind == "ids":
        return dg.ScalarUnion(scalar_type=str, non_scalar_schema=[dg.Any])
    if parameter.kind == "choice":
        if not all(isinstance(choice, str) for choice in parameter.choices):
            return dg.Any
        return dg.Enum(f"{cls.name}.{parameter.name}", [dg.EnumValue(choice) for choice in parameter.choices])
    # A decimal travels as text, which loses no digit.
    if parameter.kind == "json" or "Decimal" in repr(cls.Params.model_fields[parameter.name].annotation):
        return dg.Any
    return SCALARS.get(parameter.kind, str)


def _configured(cls: type[Backfill], parameter: ParameterField, value: Any) -> Any:
    if value is None:
        return None
    if parameter.kind == "secret":
        return {"env": value.removeprefix("env:")}
    kind = _parameter_type(cls, parameter)
    return pydantic.TypeAdapter(kind).validate_python(value) if kind in SCALARS.values() else value
