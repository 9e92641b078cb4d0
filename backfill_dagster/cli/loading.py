"""Imports the user's definitions, and explains what goes wrong in them."""

from __future__ import annotations

import importlib
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from backfill_dagster.cli import workspace
from backfill_dagster.cli.reporting import stdout_diverted
from backfill_dagster.database import faults
from backfill_dagster.errors import BackfillError, InvalidBackfill, InvalidInput

if TYPE_CHECKING:
    from backfill_dagster.orchestration.catalog import Catalog


def load_definitions() -> Catalog:
    """The first candidate module that has backfills. A broken one is never passed over."""
    *others, last = workspace.candidates()
    from backfill_dagster.orchestration.catalog import load_catalog

    with stdout_diverted():
        for module in others:
            _import(module)
            with suppress(InvalidInput):
                return load_catalog(module.name)
        _import(last)
        return load_catalog(last.name)


def _import(module: workspace.Module) -> None:
    sys.path.insert(0, str(module.root.resolve()))
    try:
        importlib.import_module(module.name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module.name}.".startswith(f"{error.name}."):
            raise InvalidInput(
                f"There is no module {module.name}. Run this in the project's folder, or name the module "
                "that calls `build_definitions` with -m."
            ) from error
        raise InvalidBackfill(f"{module.name} cannot be loaded. {_cause_and_fix(error)}") from error


def _cause_and_fix(error: Exception) -> str:
    if isinstance(error, BackfillError):
        return str(error)
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__} at {error.filename}:{error.lineno}: {error.msg}. Mend that line."
    place = faults.place(error)
    cause = f"{type(error).__name__}{place and f' at {place}'}: {str(error).rstrip('.')}."
    if isinstance(error, ModuleNotFoundError):
        return f"{cause} Install that package in this environment, or mend the import."
    return f"{cause} Mend it; `backfill --traceback list` shows how it got there."
