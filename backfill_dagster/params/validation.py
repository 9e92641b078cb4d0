"""A backfill's `Params` model: validated once for every kind of launch, stored as JSON and loaded again."""

import dataclasses
import difflib
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cache
from itertools import chain, combinations, islice
from typing import Any

import pydantic
from pydantic import BaseModel, SecretStr

from backfill_dagster.errors import BackfillError, InvalidBackfill, InvalidInput
from backfill_dagster.params.digests import canonical_form, digest
from backfill_dagster.params.fields import (
    JSON,
    ParameterField,
    as_json,
    fields_of,
    reference_in,
    revealed,
    secret_names,
)
from backfill_dagster.params.ids import CEILINGS, Ids, as_text
from backfill_dagster.privacy import scrub

MOST_CANDIDATE_DIGESTS = 128


@dataclass(frozen=True)
class Parameters:
    """Validated parameters. The digests identify a run and are stored, so their form must never change."""

    values: dict[str, JSON]  # every field, with secrets as their references
    supplied_digest: str  # of the fields that the launch supplied
    essential_digest: str  # of those that also differ from their plain default
    # A default may have changed since a run was stored, so its essential digest only makes it a candidate.
    candidate_digests: Callable[[], set[str]] = dataclasses.field(compare=False, repr=False)
    agrees_with: Callable[[Mapping[str, JSON]], bool] = dataclasses.field(compare=False, repr=False)


def validate(model: type[BaseModel] | None, supplied: Mapping[str, Any] | None) -> Parameters:
    """Check what a launch supplied, as text, bytes or Python values. Raises InvalidInput."""
    model = model or _NoParameters
    fields = fields_of(model)
    given, problems = _prepare(model, supplied or {})
    inputs = _with_defaults(model, given)
    try:
        results = _results(model, inputs)
    except InvalidInput as error:
        problems = error.fields | problems
        if not problems:
            raise
    if problems:
        raise _invalid(problems)

    canonical = canonical_form(results)

    def gives_the_same(values: dict[str, Any]) -> bool:
        with suppress(BackfillError):
            return bool(canonical_form(_results(model, _with_defaults(model, values))) == canonical)
        return False

    values = {name: _storable(name, result) for name, result in results.items()}
    if not gives_the_same(values):
        # A validator would change its own result again on loading, so its input is stored instead.
        outputs, values = values, values | {name: _storable(name, inputs[name]) for name in inputs}
        for name in fields:
            if gives_the_same(values | {name: outputs[name]}):
                values[name] = outputs[name]

    def is_default(name: str) -> bool:
        info = model.model_fields[name]
        plain = not info.is_required() and info.default_factory is None
        return plain and gives_the_same(values | {name: fields[name].default})

    essential = {name for name in given if not is_default(name)}

    def agrees_with(stored: Mapping[str, JSON]) -> bool:
        """Whether a run has every supplied value. One that predates a field has that field's default."""
        known = {name: stored[name] for name in given if name in stored}
        return essential <= known.keys() and gives_the_same(values | known)

    optional = [name for name in given if not fields[name].required]
    return Parameters(
        values,
        supplied_digest=digest({name: canonical[name] for name in given}),
        essential_digest=digest({name: canonical[name] for name in essential}),
        candidate_digests=cache(lambda: _digests_under_other_defaults(canonical, essential, optional)),
        agrees_with=agrees_with,
    )


def _digests_under_other_defaults(
    canonical: dict[str, JSON], essential: set[str], optional: list[str]
) -> set[str]:
    """The essential digests that these values could have had, with the fewest changed defaults first."""
    changes = chain.from_iterable(combinations(optional, size) for size in range(len(optional) + 1))
    return {
        digest({name: canonical[name] for name in essential.symmetric_difference(changed)})
        for changed in islice(changes, MOST_CANDIDATE_DIGESTS)
    }


def load(
    model: type[BaseModel] | None, values: Mapping[str, JSON] | None, *, need_secrets: bool = True
) -> BaseModel | None:
    """The instance that the backfill sees, with its secrets read from the environment.

    Away from a worker a variable may be unset. Without `need_secrets`, its reference then stands in.
    """
    if model is None:
        return None
    inputs = _with_defaults(model, values or {})
    secrets, problems = [], {}
    for name in secret_names(model):
        if name not in inputs:
            continue
        if (reference := reference_in(inputs[name])) is None:
            problems[name] = "is now a secret; start a fresh run that gives it as env:VARIABLE"
        elif secret := os.environ.get(variable := reference.removeprefix("env:")):
            inputs[name] = secret
            secrets.append(secret)
        elif not need_secrets:
            model = _without_secret_checks(model)
        else:
            problems[name] = f"needs the environment variable {variable}; set it where the backfill runs"
    if problems:
        raise _invalid(problems)
    return _instance(model, inputs, secrets, context=None)


def secret_values(params: BaseModel | None) -> list[str]:
    """The secrets' texts, for scrubbing errors and logs."""
    held = [getattr(params, name) for name in secret_names(type(params))] if params else []
    return [text for secret in held if (text := revealed(secret))]


def id_lists(params: BaseModel | None) -> dict[str, Ids[Any]]:
    """The id lists, by field name."""
    return {name: value for name, value in params or () if isinstance(value, Ids)}


class _NoParameters(BaseModel):
    pass


def _prepare(model: type[BaseModel], supplied: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Split what was supplied into input for the model and problems."""
    fields = fields_of(model)
    given, problems = {}, {}
    for name, value in supplied.items():
        if name not in fields:
            nearest = difflib.get_close_matches(str(name).lower(), fields, n=1)
            known = f"choose from {', '.join(fields)}" if fields else "this backfill takes none"
            problems[str(name)] = "is not a parameter; " + (
                f"did you mean {nearest[0]}?" if nearest else known
            )
            continue
        # A blank id list is an error: falling back to the default could widen the run to every row.
        blank = isinstance(value, str) and not value.strip()
        if blank and fields[name].kind not in ("text", "long_text", "ids"):
            continue
        try:
            given[name] = None if value is None else _input(fields[name], value)
        except ValueError as error:
            problems[name] = str(error)
    return given, problems


def _input(field: ParameterField, value: Any) -> Any:
    """Read text as the field's kind, where pydantic would not."""
    if isinstance(value, str | bytes):
        value = as_text(value)
        if field.kind not in ("text", "long_text", "ids"):
            value = value.strip()
    if field.kind == "secret":
        if reference_in(value) is None:
            raise ValueError("is a secret; put it in an environment variable and give env:VARIABLE")
        return reference_in(value)
    if field.kind == "choice" and isinstance(value, str) and value not in field.choices:
        return next((c for c in field.choices if value in (str(c), json.dumps(c))), value)
    if field.kind == "json" and isinstance(value, str) and value.startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"is not valid JSON: {error}") from None
    _refuse_lossy(field, value)
    return value


def _refuse_lossy(field: ParameterField, value: Any) -> None:
    if field.kind in ("integer", "number"):
        if isinstance(value, bool):
            raise ValueError("must be a number, not true or false")
        if field.kind == "integer" and isinstance(value, float) and abs(value) >= 2**53:
            raise ValueError("may have been rounded; give it as a whole number")
    is_day = field.kind in ("date", "datetime") and not isinstance(value, date)
    if is_day and re.fullmatch(r"[-+]?[\d.]+", str(value)):  # pydantic would read 20240131 as Unix time
        raise ValueError("must be a date written as YYYY-MM-DD")


def _with_defaults(model: type[BaseModel], given: Mapping[str, Any]) -> dict[str, Any]:
    """Defaults go through validators too, so that a prefilled launch and a bare one mean the same."""
    inputs = {}
    for name, info in model.model_fields.items():
        value = given.get(name)
        if fields_of(model)[name].kind == "secret":
            if value := value or fields_of(model)[name].default:
                inputs[name] = value
                continue
            if not info.is_required():
                continue
        if name not in given:
            if info.is_required() or info.default_factory_takes_validated_data:
                continue
            value = info.get_default(call_default_factory=True)
        if value is not None or info.default is not None:
            inputs[name] = value
    return inputs


@cache
def _without_secret_checks(model: type[BaseModel]) -> type[BaseModel]:
    """The model with each secret's own validation replaced, as only its reference is known yet."""
    if not (names := secret_names(model)):
        return model

    def keep(value: Any) -> SecretStr | None:
        return None if value is None else SecretStr(revealed(value))

    validators: dict[str, Any] = {"keep_references": pydantic.field_validator(*names, mode="plain")(keep)}
    return pydantic.create_model(model.__name__, __base__=model, __validators__=validators)


def _results(model: type[BaseModel], inputs: dict[str, Any]) -> dict[str, Any]:
    """Each field's validated value, or its reference for a secret."""
    fields = fields_of(model)
    ceilings = {name: field.max_length for name, field in fields.items() if field.kind == "ids"}
    instance = _instance(_without_secret_checks(model), inputs, [], context={CEILINGS: ceilings})
    results = {name: getattr(instance, name) for name in fields}
    for name, result in results.items():
        given = inputs.get(name)
        if (
            isinstance(result, float)
            and re.fullmatch(r"-?\d{16,300}", str(given))
            and int(str(given)) != result
        ):
            raise _invalid({name: "has more digits than a floating-point number can hold"})
    return results | {name: inputs.get(name) for name in secret_names(model)}


def _instance(model: type[BaseModel], inputs: dict[str, Any], secrets: list[str], context: Any) -> BaseModel:
    failure: BackfillError
    try:
        return model.model_validate(inputs, strict=False, by_name=True, by_alias=False, context=context)
    except pydantic.ValidationError as error:
        problems: dict[str, str] = {}
        for detail in error.errors(include_input=False):
            name, *path = detail["loc"] or ("",)
            cause = (
                "is required" if detail["type"] == "missing" else detail["msg"].removeprefix("Value error, ")
            )
            where = f"at {'.'.join(map(str, path))}: " if path else ""
            problems.setdefault(str(name), scrub(where + cause, secrets))
        failure = _invalid(problems)
    except Exception as error:
        failure = InvalidBackfill(
            scrub(f"A validator of Params raised {error!r}. Raise ValueError there.", secrets)
        )
    raise failure  # outside the handlers, so that the original, which quotes its input, is not attached


def _invalid(problems: dict[str, str]) -> InvalidInput:
    """A problem under the empty name concerns the fields together, and appears in the message only."""
    lines = [
        f"{name if name.isidentifier() else repr(name[:40])}: {cause}" if name else cause
        for name, cause in problems.items()
    ]
    message = "Invalid parameters:" + (" " if len(lines) == 1 else "\n  ") + "\n  ".join(lines)
    return InvalidInput(message, fields={name: cause for name, cause in problems.items() if name})


def _storable(name: str, value: Any) -> JSON:
    try:
        json.dumps(plain := as_json(value), allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        raise _invalid({name: "cannot be stored as JSON; use finite numbers and plain text"}) from None
    return plain
