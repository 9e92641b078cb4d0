"""Finds the module that holds the definitions, where Dagster would look for it."""

import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import yaml

from backfill_dagster.cli.reporting import stdout_diverted
from backfill_dagster.errors import InvalidInput

if TYPE_CHECKING:
    from backfill_dagster.orchestration.catalog import Catalog

WORKSPACE, PYPROJECT = Path("workspace.yaml"), Path("pyproject.toml")


@dataclass(frozen=True)
class Module:
    name: str
    root: Path = Path()  # the folder that it is imported from

    @property
    def folder(self) -> Path | None:
        """Where its source is, if that is under `root`."""
        path = self.root.joinpath(*self.name.split("."))
        if path.is_dir():
            return path
        return path.parent if path.with_name(f"{path.name}.py").is_file() else None


CONVENTIONAL = Module("backfills.definitions")


def load_definitions() -> Catalog:
    """The first candidate module that has backfills. A broken one is never passed over."""
    *others, last = candidates()
    from backfill_dagster.orchestration.catalog import NoBackfills, load_catalog  # imports Dagster

    with stdout_diverted():
        for module in others:
            with suppress(NoBackfills):
                return load_catalog(module.name, module.root)
        return load_catalog(last.name, last.root)


def candidates() -> list[Module]:
    """The module given with -m, or else those that Dagster would load, and then the one that `init` makes."""
    if name := click.get_current_context().find_root().params["module"]:
        if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
            raise InvalidInput(f"-m takes a module's name, such as {CONVENTIONAL.name}, not {name!r}.")
        return [Module(name)]
    found = list(dict.fromkeys(_in_pyproject() + listed()))
    if CONVENTIONAL in found:
        return [CONVENTIONAL]
    found += [CONVENTIONAL] if CONVENTIONAL.folder else []
    if not found:
        raise InvalidInput(
            f"No {WORKSPACE} or {PYPROJECT} here names a Python module. Run `backfill init` to make one, "
            "or name your definitions with `backfill -m MODULE ...`."
        )
    return found


def listed() -> list[Module]:
    if not WORKSPACE.exists():
        return []
    try:
        entries = yaml.safe_load(WORKSPACE.read_bytes())["load_from"]
        return [module for entry in entries or [] for kind in entry if (module := _module(kind, entry[kind]))]
    except (yaml.YAMLError, OSError, KeyError, TypeError, AttributeError) as error:
        mark = getattr(error, "problem_mark", None)
        raise InvalidInput(
            f"{WORKSPACE} cannot be read{f' at line {mark.line + 1}' if mark else ''}. It needs a "
            f"`load_from` list with an entry such as `- python_module: {CONVENTIONAL.name}`."
        ) from None


def _in_pyproject() -> list[Module]:
    try:
        tools = (
            tomllib.loads(PYPROJECT.read_text(encoding="utf-8")).get("tool", {}) if PYPROJECT.exists() else {}
        )
    except ValueError as error:
        raise InvalidInput(
            f"{PYPROJECT} cannot be read: {error}. Mend it, or use `backfill -m MODULE`."
        ) from None
    block, project = tools.get("dagster", {}), tools.get("dg", {}).get("project", {})
    names = [block.get("module_name"), *(entry.get("name") for entry in block.get("modules", []))]
    if root := project.get("root_module"):
        names.append(project.get("code_location_target_module", f"{root}.definitions"))
    return [Module(name) for name in names if name]


def _module(kind: str, entry: Any) -> Module | None:
    field = {"python_module": "module_name", "python_package": "package_name", "python_file": "relative_path"}
    if kind not in field:
        return None
    options = {field[kind]: entry} if isinstance(entry, str) else entry
    name, root = options[field[kind]], Path(options.get("working_directory") or "")
    return Module(Path(name).stem, Path(name).parent) if kind == "python_file" else Module(name, root)
