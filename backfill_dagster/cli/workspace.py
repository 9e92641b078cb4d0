"""Finds the definitions and the `.env` file, where Dagster would look for them."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import yaml
from dotenv import dotenv_values, load_dotenv

from backfill_dagster.cli.reporting import stdout_diverted
from backfill_dagster.errors import InvalidInput

if TYPE_CHECKING:
    from backfill_dagster.orchestration.catalog import Catalog

WORKSPACE, PYPROJECT = Path("workspace.yaml"), Path("pyproject.toml")
COMPONENT = "backfill_dagster.BackfillsComponent"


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


@dataclass(frozen=True)
class Project:
    """A project that `dg` manages."""

    code: Module
    defs: Path  # the folder of its components

    def component_package(self) -> Path | None:
        """The folder of the backfills that its component loads, if it has one."""
        for file in sorted(self.defs.rglob("defs.y*ml")):
            if COMPONENT.encode() not in (source := file.read_bytes()):
                continue
            try:
                for entry in yaml.safe_load_all(source):
                    if entry and entry["type"] == COMPONENT:
                        package = entry["attributes"].get("package")
                        return (package and Module(package, self.code.root).folder) or file.parent
            except yaml.YAMLError, KeyError, TypeError, AttributeError:
                raise InvalidInput(f"{file} cannot be read. `dg check yaml` says why.") from None
        return None

    def builds_in_python(self) -> bool:
        sources = self.code.folder.rglob("*.py") if self.code.folder else []
        return bool(CONVENTIONAL.folder) or any(b"build_definitions(" in f.read_bytes() for f in sources)


def dg_project() -> Project | None:
    settings = tools().get("dg", {}).get("project", {})
    if not (name := settings.get("root_module")):
        return None
    root = Path("src") if Module(name, Path("src")).folder else Path()
    return Project(Module(name, root), root.joinpath(*settings.get("defs_module", f"{name}.defs").split(".")))


@contextmanager
def env_file() -> Iterator[None]:
    """The shell wins over the file, so `DATABASE_URL=... backfill run` changes the database that it names."""
    before = dict(os.environ)
    try:
        values = {name: value for name, value in dotenv_values(".env").items() if value is not None}
        load_dotenv(".env", override=False)
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f".env cannot be read ({type(error).__name__}). Mend it.") from None
    if differing := ", ".join(name for name, value in values.items() if before.get(name, value) != value):
        click.echo(f"Using {differing} from the shell. Dagster's commands would take it from .env.", err=True)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            os.environ.pop(name, None)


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


def tools() -> dict[str, Any]:
    """The `tool` table of pyproject.toml."""
    try:
        source = PYPROJECT.read_text(encoding="utf-8") if PYPROJECT.exists() else ""
        return dict(tomllib.loads(source).get("tool", {}))
    except ValueError as error:
        raise InvalidInput(
            f"{PYPROJECT} cannot be read: {error}. Mend it, or use `backfill -m MODULE`."
        ) from None


def _in_pyproject() -> list[Module]:
    block = tools().get("dagster", {})
    names = [block.get("module_name"), *(entry.get("name") for entry in block.get("modules", []))]
    modules = [Module(name) for name in names if name]
    if project := dg_project():
        target = tools()["dg"]["project"].get("code_location_target_module")
        modules.append(Module(target or f"{project.code.name}.definitions", project.code.root))
    return modules


def _module(kind: str, entry: Any) -> Module | None:
    field = {"python_module": "module_name", "python_package": "package_name", "python_file": "relative_path"}
    if kind not in field:
        return None
    options = {field[kind]: entry} if isinstance(entry, str) else entry
    name, root = options[field[kind]], Path(options.get("working_directory") or "")
    return Module(Path(name).stem, Path(name).parent) if kind == "python_file" else Module(name, root)
