"""Notices that a run goes on with other code than it began with.

The digest covers compiled code, so comments and layout do not count. It reaches the class's methods and
plain attributes, and the functions, constants and SQL expressions of its own package that they name.
"""

import hashlib
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import sqlalchemy as sa

from backfill_dagster.backfill import KINDS, Backfill
from backfill_dagster.database import keys
from backfill_dagster.settings import Settings
from backfill_dagster.state import failures
from backfill_dagster.state.runs import Run
from backfill_dagster.state.store import State

MOST_DEPTH = 6  # A container may hold itself.
_PLAIN = (str, bytes, int, float, Decimal, date, timedelta, type(None))
_NOT_CODE = {*Settings.model_fields, "cron", "cron_timezone", "operator_runnable", "private_columns"}
_NOT_CODE |= {"tags", "owners", "group_name", "key_prefix", "pool"}
_NOT_CODE |= {"automation_condition", "starts_in_any_selection"}


def _digest(cls: type[Backfill]) -> str:
    own = [base for base in cls.__mro__ if base not in (object, Backfill, *KINDS)]
    members = {name: value for base in reversed(own) for name, value in vars(base).items()}
    reader = _Reader({base.__module__.partition(".")[0] for base in own})
    names = sorted(name for name in members.keys() - _NOT_CODE if not name.startswith("__"))
    parts = [(name, *reader.parts_of(_constant(name, members[name]))) for name in names]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


# It is read once, so that a container which the code fills as it runs is no change.
code_digest: Callable[..., str] = cache(_digest)


def earlier_code(state: State, run: Run, cls: type[Backfill]) -> str | None:
    """Says which rows other code has handled, if the run has some and this class differs from it."""
    if run.code in {None, code_digest(cls)}:
        return None
    stretches, start = [], None
    for shard in state.shards.of_run(run.id):
        if shard.cursor_key and shard.cursor_key != start:
            after = f"after key {_label(start)} " if start else ""
            stretches.append(f"{after}up to key {_label(shard.cursor_key)}")
        start = shard.last_key
    if not (reach := ", and ".join(stretches) if run.passes is None else "over the whole of its first walk"):
        return None
    return f"The code of {cls.name} has changed during run {run.id}. The earlier code ran {reach}."


def _constant(name: str, value: Any) -> Any:
    """Only a name in capitals says that a dict, list or set is meant to stay as it is."""
    return _frozen(value, MOST_DEPTH) if name.isupper() else value


def _frozen(value: Any, depth: int) -> Any:
    if not (depth and isinstance(value, dict | list | tuple | set)):
        return value
    if isinstance(value, set):
        return frozenset(value)
    items = value.items() if isinstance(value, dict) else _items(value)
    return tuple(_frozen(item, depth - 1) for item in items)


def _items(container: Any) -> Iterator[Any]:
    """A subclass's own iteration may refuse, as Dagster's records do, or run a query."""
    kind = next((kind for kind in (tuple, list, frozenset) if issubclass(type(container), kind)), None)
    return kind.__iter__(container) if kind else iter(())


def _label(encoded: str) -> str:
    return failures.label(keys.decode(encoded))


class _Reader:
    """Gives the same texts in every process, so it leaves out any object that it does not know."""

    def __init__(self, packages: set[str]) -> None:
        self._packages, self._seen = packages, set[FunctionType]()

    def parts_of(self, value: Any) -> Iterator[str]:
        if isinstance(value, _PLAIN):
            yield repr(value)
        elif isinstance(value, tuple | frozenset):
            parts = [repr(list(self.parts_of(item))) for item in _items(value)]
            yield from parts if isinstance(value, tuple) else sorted(parts)
        elif isinstance(value, re.Pattern):
            yield repr((value.pattern, value.flags))
        elif isinstance(value, sa.ClauseElement):
            with suppress(sa.exc.SQLAlchemyError):  # Some constructs compile only for their own server.
                compiled = value.compile()
                yield str(compiled)
                yield from self.parts_of(tuple((compiled.params or {}).values()))
        elif isinstance(value, CodeType):
            yield repr((value.co_code, value.co_names))
            yield from self.parts_of(value.co_consts[bool(value.co_flags & inspect.CO_HAS_DOCSTRING) :])
        elif isinstance(value, FunctionType):
            yield from self._function(value)
        else:
            for wrapped in ("__wrapped__", "func", "fget"):  # Decorators, partials and properties.
                if isinstance(inner := inspect.getattr_static(value, wrapped, None), FunctionType):
                    yield from self._function(inner)

    def _function(self, function: FunctionType) -> Iterator[str]:
        function = getattr(function, "__wrapped__", function)
        if (
            not isinstance(function, FunctionType)
            or function in self._seen
            or not self._owns(function.__module__)
        ):
            return
        self._seen.add(function)
        yield from self.parts_of((function.__code__, function.__defaults__))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                yield from self.parts_of(cell.cell_contents)
        names = list(dict.fromkeys(_names_in(function.__code__)))
        named = _named_in(function.__globals__, names)
        for module in [
            found for found in named if isinstance(found, ModuleType) and self._owns(found.__name__)
        ]:
            named += _named_in(vars(module), names)
        yield from self.parts_of(tuple(named))

    def _owns(self, module: str | None) -> bool:
        return (module or "").partition(".")[0] in self._packages


def _named_in(namespace: dict[str, Any], names: list[str]) -> list[Any]:
    return [_constant(name, namespace[name]) for name in names if name in namespace]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
