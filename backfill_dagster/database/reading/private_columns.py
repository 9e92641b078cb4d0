"""Which of a row's values no report may show."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.errors import InvalidBackfill
from backfill_dagster.settings import suggest

HIDDEN = "(private)"
SHORTEST_QUOTE = 4  # A shorter value would be found in any text.
_PRIVATE_NAME = re.compile(
    r"passw(or)?d|passphrase|secret|token|credential|crypt|cipher|fernet|card_?number"
    r"|(api|access|auth|private|session|signing)_?key|(recovery|backup|reset)_?code"
    r"|(?<![a-z])(pwd|pass|pw|pin|salt|t?otp|ssn|cvv|cvc|jwt)(?![a-z])",
    re.IGNORECASE,
)
_ENCRYPTED = re.compile(r"^encrypted_|_(encrypted|ciphertext)$")


class PrivateColumns:
    """Those that the class names, and those whose name, type or JSON keys suggest a credential."""

    def __init__(self, collection: Collection, declared: Sequence[str]) -> None:
        columns = list(collection.columns.items())
        for mapper in collection.mapper.self_and_descendants if collection.mapper else ():
            columns += [(name, c) for name, c in mapper.columns.items() if isinstance(c, sa.Column)]
        columns += [(column.name, column) for _, column in columns]
        known = {*collection.stored.columns, *(name.lower() for name, _ in columns)}
        for name in declared:
            if str(name).lower() not in known:
                raise InvalidBackfill(
                    f"`private_columns` names {name!r}, which is no column of {collection.table.name}. "
                    f"{suggest(str(name), known)}"
                )
        self._names = {name.lower() for name in declared}
        self._names |= {
            column.name.lower()
            for name, column in columns
            if name.lower() in self._names or _PRIVATE_NAME.search(name) or _has_private_type(column.type)
        }
        self._names |= {_ENCRYPTED.sub("", name) for name in known if _ENCRYPTED.search(name)}
        self._collection = collection
        self._watched = {  # A document or a type of the application's may hold a private part.
            name: column
            for name, column in collection.columns.items()
            if name in collection.positions
            and (self.hides(column.name) or isinstance(column.type, sa.types.Indexable | sa.TypeDecorator))
        }

    def hides(self, column: str, *values: Any) -> bool:
        """`column` is the name that the server knows."""
        named = column.lower() in self._names or _PRIVATE_NAME.search(column)
        return bool(named or any(next(_private_parts(value), None) is not None for value in values))

    def texts_in(self, row: Mapping[str, Any]) -> list[str]:
        """What to scrub from the rest of a report, since a handler may copy a private value or quote it."""
        parts = (part for name, value in row.items() for part in _private_parts(value, self.hides(name)))
        return [part for part in parts if len(part) >= SHORTEST_QUOTE]

    def texts_where(self, connection: sa.Connection, bounds: sa.ColumnElement[bool]) -> list[str]:
        """The same for these rows as a handler gets them, and so decrypted."""
        columns = list(dict.fromkeys(self._watched.values()))
        names = [column.name for column in columns]
        try:
            rows = connection.execute(sa.select(*columns).where(bounds)).all() if columns else []
        except sa.exc.DBAPIError:
            raise
        except Exception:  # A stored value does not suit its type, so no handler has seen it.
            return []
        return [text for row in rows for text in self.texts_in(dict(zip(names, row, strict=True)))]

    def texts_later(self, loaded: Iterable[Any]) -> Callable[[], list[str]]:
        """The same for objects or rows of the collection. Their values are searched only if one fails."""
        if not self._watched:
            return list
        rows = [{c.name: self._value(row, name) for name, c in self._watched.items()} for row in loaded]
        return cache(lambda: [text for row in rows for text in self.texts_in(row)])

    def _value(self, row: Any, name: str) -> Any:
        collection = self._collection
        return vars(row).get(name) if collection.selects_objects else row[collection.positions[name]]


def _has_private_type(kind: sa.types.TypeEngine[Any]) -> bool:
    if any(_PRIVATE_NAME.search(base.__name__) for base in type(kind).__mro__):
        return True
    return isinstance(kind, sa.TypeDecorator) and _has_private_type(kind.impl_instance)


def _private_parts(value: Any, private: bool = False) -> Iterator[str]:
    if isinstance(value, str) and value.startswith(("{", "[")):  # Some drivers give JSON as text.
        with suppress(ValueError, RecursionError):
            yield from _private_parts(json.loads(value), private)
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _private_parts(item, private or bool(_PRIVATE_NAME.search(str(key))))
    elif isinstance(value, list):
        for item in value:
            yield from _private_parts(item, private)
    elif private and value is not None and not isinstance(value, bool):
        yield repr(bytes(value))[2:-1] if isinstance(value, bytes | memoryview) else str(value)
