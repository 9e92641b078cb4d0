"""JSON that keeps the digits of numbers which a float cannot hold, such as 90071992547409.93."""

import json
import re
import secrets
from decimal import Decimal
from typing import Any, ClassVar, Self


class LongNumber(float):
    """The nearest float to any code that uses it, and the original digits when it is written back."""

    any_made: ClassVar[bool] = False  # Until then no document has to be searched for one.
    digits: str

    def __new__(cls, digits: str) -> Self:
        number = super().__new__(cls, digits)
        number.digits, LongNumber.any_made = digits, True
        return number

    def __reduce__(self) -> tuple[Any, ...]:
        return LongNumber, (self.digits,)


def _number(digits: str) -> float:
    number = float(digits)
    surely_fits = len(digits) <= 16 and "e" not in digits and "E" not in digits
    if surely_fits or (shortest := repr(number)) == digits or Decimal(shortest) == Decimal(digits):
        return number
    return LongNumber(digits)


_decoder = json.JSONDecoder(parse_float=_number)


def loads(text: str | bytes) -> Any:
    return _decoder.decode(text if isinstance(text, str) else text.decode())


def has_long_number(value: Any) -> bool:
    if LongNumber.any_made and isinstance(value, dict | list | tuple):
        return any(map(has_long_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, LongNumber)


def dumps(document: Any, **options: Any) -> str:
    if not has_long_number(document):
        return json.dumps(document, **options)
    # The encoder has no way to write given digits, so they pass through it as marked strings.
    mark = secrets.token_hex(16)

    def marked(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: marked(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [marked(item) for item in value]
        return mark + value.digits if isinstance(value, LongNumber) else value

    return re.sub(f'"{mark}([^"]*)"', r"\1", json.dumps(marked(document), **options))
