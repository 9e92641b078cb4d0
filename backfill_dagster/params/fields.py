"""What a `Params` model says about each field, for validation, the form and the Launchpad."""

import re
from dataclasses import dataclass, is_dataclass
from decimal import Decimal
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import pydantic
from pydantic import BaseModel, SecretStr
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from backfill_dagster.errors import InvalidBackfill
from backfill_dagster.params.ids import DEFAULT_CEILING, Ids

JSON = Any
Kind = Literal[
    "ids", "text", "long_text", "integer", "number", "boolean", "choice", "date", "datetime", "secret", "json"
]

_REFERENCE = re.compile(r"env:([A-Za-z_][A-Za-z0-9_]*)")
_KINDS: dict[str, Kind] = {
    "string": "text",
    "integer": "integer",
    "number": "number",
    "boolean": "boolean",
    "date": "date",
    "date-time": "datetime",
}


@dataclass(frozen=True)
class ParameterField:
    """What a form or the Launchpad needs to know about one field."""

    name: str
    kind: Kind
    label: str
    help: str
    required: bool
    default: JSON  # None also where it is computed at launch, or is a literal secret
    choices: tuple[JSON, ...]
    minimum: JSON
    maximum: JSON
    max_length: int | None


def describe(model: type[BaseModel] | None) -> list[ParameterField]:
    """The model's fields, in order."""
    return list(fields_of(model).values()) if model else []


@cache
def fields_of(model: type[BaseModel]) -> dict[str, ParameterField]:
    return {name: _field(name, info) for name, info in _resolved_fields(model).items()}


def _resolved_fields(model: type[BaseModel]) -> dict[str, FieldInfo]:
    """An annotation may name a type that is defined after the model, and pydantic leaves that open."""
    try:
        model.model_rebuild()
    except pydantic.PydanticUndefinedAnnotation as error:
        raise InvalidBackfill(
            f"{model.__qualname__} uses the type `{error.name}`, which is not defined when it runs. "
            "Import it at the top of its module, outside `if TYPE_CHECKING`."
        ) from None
    return model.model_fields


def _field(name: str, info: FieldInfo) -> ParameterField:
    annotation, constraints = _unwrap(info.annotation, info.metadata)

    def limit(attribute: str) -> Any:
        return next((v for c in constraints if (v := getattr(c, attribute, None)) is not None), None)

    def bound(inclusive: str, exclusive: str, step: int) -> JSON:
        if (value := limit(exclusive)) is None:
            return as_json(limit(inclusive))
        return as_json(value + step if kind == "integer" else value)

    kind, choices = _kind(annotation)
    if kind != "secret" and _holds_secret(annotation, []):
        raise InvalidBackfill(f"Parameter {name} would store a secret. Give it a SecretStr field of its own.")
    extra = info.json_schema_extra if isinstance(info.json_schema_extra, dict) else {}
    if kind == "text" and ((limit("max_length") or 0) > 255 or extra.get("format") == "textarea"):
        kind = "long_text"
    default = None if info.is_required() or info.default_factory else info.default
    return ParameterField(
        name=name,
        kind=kind,
        label=info.title or name.replace("_", " ").capitalize(),
        help=info.description or "",
        required=info.is_required(),
        default=reference_in(default) if kind == "secret" else as_json(default),
        choices=choices,
        minimum=bound("ge", "gt", 1),
        maximum=bound("le", "lt", -1),
        max_length=limit("max_length") or (DEFAULT_CEILING if kind == "ids" else None),
    )


def _unwrap(annotation: Any, constraints: list[Any]) -> tuple[Any, list[Any]]:
    """The type inside `Annotated` and `| None`, and the constraints met on the way."""
    annotation = getattr(annotation, "__value__", annotation)  # a `type` alias
    members = [member for member in get_args(annotation) if member is not NoneType]
    if get_origin(annotation) is Annotated:
        found = [inner for member in members[1:] for inner in getattr(member, "metadata", [member])]
        return _unwrap(members[0], constraints + found)
    if get_origin(annotation) in (Union, UnionType) and len(members) == 1:
        return _unwrap(members[0], constraints)
    return annotation, constraints


def _kind(annotation: Any) -> tuple[Kind, tuple[JSON, ...]]:
    own: dict[Any, Kind] = {Ids: "ids", SecretStr: "secret", Decimal: "number"}
    if kind := own.get(get_origin(annotation) or annotation):
        return kind, ()
    try:
        schema = pydantic.TypeAdapter(annotation).json_schema()
    except pydantic.PydanticUserError:
        return "json", ()
    if "enum" in schema or "const" in schema:
        return "choice", tuple(schema.get("enum") or [schema["const"]])
    return _KINDS.get(schema.get("format", "")) or _KINDS.get(str(schema.get("type")), "json"), ()


def _holds_secret(annotation: Any, seen: list[Any]) -> bool:
    if annotation in seen:
        return False
    seen.append(annotation)
    origin, inner = get_origin(annotation) or annotation, list(get_args(annotation))
    if isinstance(origin, type):
        if issubclass(origin, (SecretStr, pydantic.SecretBytes, pydantic.Secret)):
            return True
        if issubclass(origin, BaseModel):
            inner += [info.annotation for info in _resolved_fields(origin).values()]
        elif is_dataclass(origin) or issubclass(origin, dict):
            inner += get_type_hints(origin).values()
    return any(_holds_secret(member, seen) for member in inner)


def secret_names(model: type[BaseModel]) -> list[str]:
    return [name for name, field in fields_of(model).items() if field.kind == "secret"]


def revealed(secret: Any) -> Any:
    return secret.get_secret_value() if isinstance(secret, SecretStr) else secret


def reference_in(value: object) -> str | None:
    text = revealed(value)
    return text if isinstance(text, str) and _REFERENCE.fullmatch(text) else None


def as_json(value: Any) -> JSON:
    plain = to_jsonable_python(value, by_alias=False, round_trip=True)
    return sorted(plain, key=repr) if isinstance(value, set | frozenset) else plain
