"""The canonical form of parameters, whose digest identifies a run."""

import hashlib
import json
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from itertools import islice, product
from typing import Any

from pydantic import BaseModel

from backfill_dagster.params.fields import (
    JSON,
    as_json,
)
from backfill_dagster.params.ids import Ids

MOST_SPELLINGS = 1024


def canonical_form(value: Any) -> JSON:
    """One spelling for each value. Stored digests depend on every line of this."""
    if isinstance(value, Ids):
        return sorted(key if isinstance(key, int) else str(key) for key in value)
    if isinstance(value, BaseModel):
        value = dict(value)
    if isinstance(value, dict):
        return {str(canonical_form(key)): canonical_form(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(canonical_form, value), key=_canonical_text)
    if isinstance(value, list | tuple):
        return [canonical_form(item) for item in value]
    if isinstance(value, datetime):
        return (value.astimezone(UTC) if value.tzinfo else value).isoformat()
    if isinstance(value, Decimal) and value.is_finite():
        return _without_trailing_zeros(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    try:
        return as_json(value)
    except ValueError:
        return repr(value)  # Storing it fails later, with an error that names the field.


def possible_digests(named: Mapping[str, Any], stored: Mapping[str, JSON]) -> set[str]:
    """The essential digests of a run that has these values and otherwise the defaults, whatever those are."""
    choices = []
    for name, value in named.items():
        spellings = [canonical_form(value), canonical_form(stored.get(name))]
        if name not in stored or not (spellings[0] == spellings[1] or as_json(value) == stored[name]):
            return set()
        if isinstance(listed := stored[name], list) and all(type(item) in {int, str} for item in listed):
            spellings.append(sorted(listed, key=lambda item: (isinstance(item, str), item)))  # An id list.
        distinct = {_canonical_text(spelling): spelling for spelling in spellings}.values()
        choices.append([*({name: spelling} for spelling in distinct), {}])
    return {
        digest({name: value for field in fields for name, value in field.items()})
        for fields in islice(product(*choices), MOST_SPELLINGS)
    }


def _without_trailing_zeros(number: Decimal) -> str:
    sign, digits, exponent = number.as_tuple()
    kept = "".join(map(str, digits)).rstrip("0")
    return f"{'-' * sign}{kept}e{int(exponent) + len(digits) - len(kept)}" if kept else "0"


def _canonical_text(value: JSON) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def digest(fields: dict[str, JSON]) -> str:
    return hashlib.sha256(_canonical_text(fields).encode()).hexdigest()
