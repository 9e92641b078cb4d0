"""A launch's spec as Dagster run config: the Launchpad's schema, the way there and back, and run requests."""

from collections.abc import Mapping
from types import NoneType
from typing import Any, get_args

import dagster as dg
import pydantic

from backfill_dagster.backfill import Backfill, class_settings
from backfill_dagster.engine.target import has_tenants
from backfill_dagster.errors import InvalidInput
from backfill_dagster.orchestration import names
from backfill_dagster.params import describe, validate
from backfill_dagster.params.fields import ParameterField
from backfill_dagster.settings import GUARD_SETTINGS, LaunchSettings, checked
from backfill_dagster.spec import LaunchSpec

OFFERED = {name: info for name, info in LaunchSettings.model_fields.items() if name not in GUARD_SETTINGS}
SCALARS: dict[str, type] = {"integer": int, "number": float, "boolean": bool}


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
        "retry_keys": _field(dg.Any, "With `retry_failed`: only the rows with these keys, each in quotes."),
        "retry_limit": _field(int, "With `retry_failed`: at most this many rows."),
        "run_id": _field(str, "Continue this very run of the backfill."),
    }


def as_written(
    cls: type[Backfill],
    defaults: Mapping[str, Any],
    run_config: Mapping[str, Any],
    resolved: Mapping[str, Any],
) -> dict[str, Any]:
    """What the launch or its job's own config says, without the defaults that Dagster has filled in."""
    for level in ("ops", names.graph_name(cls), "config"):
        run_config = run_config.get(level) or {}
    prefilled = _prefilled(cls, defaults)
    shown = {p.name: _configured(cls, p, _shown(p)) for p in describe(cls.Params)}
    settings = {name: value for name, value in resolved.items() if value != prefilled.get(name)}
    params = {name: value for name, value in resolved.get("params", {}).items() if value != shown[name]}
    return {**settings, **run_config, "params": params | (run_config.get("params") or {})}


def read(
    cls: type[Backfill], defaults: Mapping[str, Any], written: Mapping[str, Any], *, typed: bool = False
) -> LaunchSpec:
    """`typed` says that a person gave each value, and that none came prefilled from the Launchpad."""
    # A prefilled value says nothing, except under `resume`, where it differs from the run's own setting.
    prefilled = {} if written.get("resume") else _prefilled(cls, defaults)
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
            if parameter.kind == "ids" and value is not None:
                _require_text(parameter.name, value)
            shown = _shown(parameter)
            shown = _configured(cls, parameter, shown) if parameter.kind == "ids" else shown
            if typed or not (settings.get("resume") and value == shown):
                params[parameter.name] = value
    keys = _require_text("retry_keys", written.get("retry_keys", []))
    retry = (
        bool(written.get("retry_failed")),
        (keys,) if isinstance(keys, str) else tuple(keys),
        written.get("retry_limit"),
    )
    return LaunchSpec(params, settings, written.get("run_id"), *retry)


def write(cls: type[Backfill], spec: LaunchSpec) -> dict[str, Any]:
    """The run config of a launch. Bad input is refused here, before Dagster stores any of it."""
    if guards := GUARD_SETTINGS & set(spec.settings):
        raise InvalidInput(f"A launch cannot change `{min(guards)}`. Use `force` to pass it.")
    config = spec.settings_as_json()
    values = validate(cls.Params, spec.params).values if spec.params or not spec.uses_stored_params else {}
    if spec.params:
        config["params"] = {
            parameter.name: _configured(cls, parameter, values[parameter.name])
            for parameter in describe(cls.Params)
            if parameter.name in spec.params
        }
    if spec.run_id:
        config["run_id"] = spec.run_id
    if spec.retry_failed:
        config |= {"retry_failed": True, "retry_keys": list(spec.retry_keys)}
        config |= {} if spec.retry_limit is None else {"retry_limit": spec.retry_limit}
    return {"ops": {names.graph_name(cls): {"config": config}}}


def run_request(
    cls: type[Backfill],
    *,
    params: Mapping[str, Any] | None = None,
    tenant: Any = None,
    run_key: str | None = None,
    tags: Mapping[str, str] | None = None,
    **settings: Any,
) -> dg.RunRequest:
    """A checked request, for your own schedule or sensor on the backfill's job."""
    if has_tenants(cls) == (tenant is None):
        raise InvalidInput(f"{cls.name} {'needs a `tenant`' if tenant is None else 'has no tenants'}.")
    return request_for(cls, LaunchSpec(params or {}, settings), tenant, run_key, tags)


def request_for(
    cls: type[Backfill],
    spec: LaunchSpec,
    tenant: Any,
    run_key: str | None = None,
    tags: Mapping[str, str] | None = None,
) -> dg.RunRequest:
    partition = None if tenant is None else str(tenant)
    return dg.RunRequest(run_key, write(cls, spec), tags, job_name=cls.name, partition_key=partition)


def _require_text(name: str, ids: Any) -> Any:
    """Run config is YAML, which has changed an unquoted id before we see it."""
    if all(isinstance(entry, str) for entry in (ids if isinstance(ids, list) else [ids])):
        return ids
    problem = f'must be in quotes, since YAML reads a bare 0042 as 34. Write `{name}: ["0042", "35"]`'
    raise InvalidInput(f"Each of `{name}` {problem}.", {name: problem})


def _prefilled(cls: type[Backfill], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each setting that a launch leaves out. Those that are methods have no fixed value."""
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
    """No parameter is required in the schema, since `resume` and `retry_failed` use the stored ones."""
    hint = {
        "secret": "Give the name of an environment variable.",
        "ids": "A list of ids in quotes, or pasted text.",
    }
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
    if parameter.kind == "ids":  # `read` refuses a number, and can say how to mend it.
        return dg.Any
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
    if parameter.kind == "ids":
        return value if isinstance(value, str) else [str(entry) for entry in value]
    kind = _parameter_type(cls, parameter)
    return pydantic.TypeAdapter(kind).validate_python(value) if kind in SCALARS.values() else value
