"""`Ids`, the parameter type for a list of keys that a person pastes or uploads."""

import re
from collections.abc import Callable, Iterable
from numbers import Integral, Number
from typing import Any, get_args
from uuid import UUID

from pydantic import GetCoreSchemaHandler
from pydantic_core import core_schema

from backfill_dagster.errors import InvalidBackfill
from backfill_dagster.params.id_text import entries, problem
from backfill_dagster.status import counted

DEFAULT_CEILING = 100_000
MAX_TEXT_BYTES = 10 * 1024 * 1024
CEILINGS = "id_ceilings"  # key of the validation context: a field's type cannot see the field's max_length

_ROUNDED = re.compile(r"-?\d(?:[.,]\d+[eE]\+?|E\+|e\+)\d+")
_WHOLE = re.compile(r"-?[0-9]{1,40}|-?[0-9]{1,15}\.00?")  # data frames export 42 as 42.0
_RANGE = re.compile(r"\d+ ?(?:[-\u2013\u2014:]|\.\.+) ?\d+|[-\u2013\u2014]|\.\.+|to")
_UUID = re.compile(r"\{?[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\}?", re.IGNORECASE)


class Ids[Key = int](list[Key]):
    """Distinct keys in the order given: integers, or `Ids[str]` and `Ids[UUID]`."""

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: Any, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        key_type = next(iter(get_args(source)), int)
        if key_type not in _CONVERTERS:
            raise InvalidBackfill(f"{source} is not supported. Use Ids, Ids[str] or Ids[UUID].")
        field = handler.field_name or "ids"

        def read(value: object, info: core_schema.ValidationInfo) -> Ids[Any]:
            ceilings = info.context.get(CEILINGS) if isinstance(info.context, dict) else None
            ceiling = None if ceilings is None else ceilings.get(field, DEFAULT_CEILING)
            return cls(_read(value, key_type, field, ceiling))

        keys = core_schema.list_schema(handler.generate_schema(key_type))
        return core_schema.with_info_plain_validator_function(
            read,
            json_schema_input_schema=keys,
            serialization=core_schema.plain_serializer_function_ser_schema(list, return_schema=keys),
        )


def as_text(value: str | bytes) -> str:
    """The text of a paste or an upload. Raises ValueError if it is too large or not UTF-8."""
    if len(value) > MAX_TEXT_BYTES:
        raise ValueError("is larger than 10 MB; split it, or remove the columns that are not needed")
    try:
        return value if isinstance(value, str) else value.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 text; save the file as CSV UTF-8") from None


def _read(value: object, key_type: type, field: str, ceiling: int | None) -> list[Any]:
    found: Iterable[tuple[str, object]]
    if isinstance(value, str | bytes):
        found = entries(as_text(value), field, textual=key_type is str)
    elif isinstance(value, list | tuple | set | frozenset | range):
        found = ((f"entry {number}", item) for number, item in enumerate(value, 1))
    elif isinstance(value, Number | UUID):
        found = [("entry 1", value)]
    else:
        raise ValueError(f"must be a list of ids or text that holds them, not {type(value).__name__}")
    convert = _CONVERTERS[key_type]
    keys: dict[object, None] = {}
    for place, item in found:
        try:
            keys[convert(_trimmed(item))] = None
        except ValueError as error:
            raise problem(place, str(item), str(error)) from None
        if ceiling is not None and len(keys) > ceiling:
            raise ValueError(f"holds more than {counted(ceiling, 'id')}; split the list into several runs")
    if not keys and isinstance(value, str | bytes) and value.strip() != "[]":
        raise ValueError("holds no ids; give at least one")
    return list(keys)


def _trimmed(item: object) -> object:
    if isinstance(item, float):
        raise ValueError("is a floating-point number, which may have been rounded; give the exact id")
    if not isinstance(item, str):
        return item
    if _ROUNDED.fullmatch(text := item.strip()):
        raise ValueError("has been rounded by a spreadsheet; format the column as text and export it again")
    return text


def _integer(item: object) -> int:
    if isinstance(item, str) and _WHOLE.fullmatch(item):
        number = int(item.partition(".")[0])
    elif isinstance(item, int | Integral) and not isinstance(item, bool):
        number = int(item)
    elif _RANGE.fullmatch(str(item)):
        raise ValueError("looks like a range; list every id")
    else:
        raise ValueError(
            "is not a whole number in plain digits; correct it, or head a table's id column 'id'"
        )
    if not -(2**63) <= number < 2**64:
        raise ValueError("is too large for an integer key; check for a missing separator")
    return number


def _text(item: object) -> str:
    if not isinstance(item, str | UUID):  # YAML reads 0042 as the number 34
        raise ValueError("is not text, so leading zeros may have been lost; put it in quotes")
    if not (text := str(item)) or not text.isprintable():
        raise ValueError("is empty or holds an unprintable character; correct or remove it")
    return text


def _uuid(item: object) -> UUID:
    if isinstance(item, UUID):
        return item
    if not isinstance(item, str) or not _UUID.fullmatch(item):
        raise ValueError("is not a UUID; correct it, or head a table's id column 'id'")
    return UUID(item)


_CONVERTERS: dict[type, Callable[[object], object]] = {int: _integer, str: _text, UUID: _uuid}
