"""Finds backfill classes, and refuses a set of them that Dagster could not load."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Iterable, Iterator
from types import ModuleType

from backfill_dagster.backfill import KINDS, Backfill, check_class
from backfill_dagster.errors import InvalidBackfill
from backfill_dagster.orchestration import names
from backfill_dagster.params import describe


def collect(source: ModuleType | Iterable[type[Backfill]]) -> dict[str, type[Backfill]]:
    if isinstance(source, str) or not isinstance(source, ModuleType | Iterable):
        raise InvalidBackfill("`build_definitions` takes an imported package, or a list of backfill classes.")
    found: dict[str, type[Backfill]] = {}
    classes: Iterable[type[Backfill]] = _search(source) if isinstance(source, ModuleType) else source
    for cls in classes:
        check_class(cls)
        describe(cls.Params)
        if (other := found.setdefault(cls.name, cls)) is not cls:
            raise InvalidBackfill(
                f"{other.__module__}.{other.__name__} and {cls.__module__}.{cls.__name__} are both named "
                f"{cls.name!r}. Give each its own `name`."
            )
    for name, cls in found.items():
        if names.is_reserved(name, found):
            raise InvalidBackfill(f"The name {name!r} {names.RESERVED}. Give {cls.__name__} another.")
        _check_order(cls, ())
    return dict(sorted(found.items()))


def _search(package: ModuleType) -> list[type[Backfill]]:
    """Every backfill defined in the package, except nameless ones that only serve as bases."""
    classes = [
        value
        for module in _modules(package)
        for value in vars(module).values()
        if inspect.isclass(value) and issubclass(value, KINDS) and value.__module__ == module.__name__
    ]
    bases = {base for cls in classes for base in cls.__mro__[1:]}
    return [cls for cls in classes if hasattr(cls, "name") or not (cls in bases or inspect.isabstract(cls))]


def _modules(package: ModuleType) -> Iterator[ModuleType]:
    yield package
    for module in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if module.name != "__main__":
            yield from _modules(importlib.import_module(f"{package.__name__}.{module.name}"))


def _check_order(cls: type[Backfill], waiting: tuple[type[Backfill], ...]) -> None:
    if cls in waiting:
        raise InvalidBackfill(f"{cls.name} comes `after` itself, so it could never start. Break the cycle.")
    if not isinstance(cls.after, list | tuple):
        raise InvalidBackfill(f"{cls.name} needs a list of classes in `after`: `after = [OtherBackfill]`.")
    for other in cls.after:
        check_class(other)
        _check_order(other, (*waiting, cls))
