"""The commands that write code: init and new. Neither ever overwrites a file."""

import keyword
import re
import sqlite3
from contextlib import closing
from importlib import resources
from pathlib import Path
from string import Template

import click

from backfill_dagster.cli import text, workspace
from backfill_dagster.cli.reporting import Report, reports
from backfill_dagster.errors import InvalidInput, Refused

PACKAGE = Path("backfills")


@click.command()
@reports
def init() -> Report:
    """Make a code location here, with an example that runs."""
    project = workspace.dg_project()
    if project and (folder := project.component_package()):
        return Report(
            {"created": [], "kept": []}, text.lines([f"{folder} is set up.", "Next: backfill list"])
        )
    project = None if project and project.builds_in_python() else project
    package = project.defs / PACKAGE if project else PACKAGE
    if package.is_file() or package.with_suffix(".py").exists():
        raise Refused(f"A file here has the name {package}, which the package needs. Rename that file.")
    if project and any(package.glob("*.*")):  # A component would hide them from Dagster.
        raise Refused(f"{package} has other files. Use `dg scaffold defs {workspace.COMPONENT} NAME`.")
    files = {Path("dagster.yaml"): _template("dagster.yaml")}
    # A project that names its location has no use for a workspace.yaml, which could hide its own code.
    if not {"dagster", "dg"} & workspace.tools().keys():
        files[workspace.WORKSPACE] = _template("workspace.yaml")
    # Definitions that exist may point at a real database, where the example does not belong.
    with_example = not (package / "definitions.py").exists()
    if with_example:
        files[package / "__init__.py"] = b""
        files[package / "example.py"] = _template("example.py.template")
        files[package / "example.db"] = _example_database()
    if project:
        files[package / "defs.yaml"] = _template("defs.yaml.template", folder=package.as_posix())
    else:
        files[package / "definitions.py"] = _template("definitions.py.template")

    created = [path for path, content in files.items() if _create(path, content)]
    kept = [path for path in files if path not in created]
    shown = [*(f"Created {path}" for path in created), *(f"Kept {path} as it is" for path in kept), ""]
    if not (project or workspace.WORKSPACE in created or workspace.CONVENTIONAL in workspace.listed()):
        shown.append(
            f"To see them in Dagster's UI, add the module {workspace.CONVENTIONAL.name} to your code "
            "locations, or merge its `defs` into your own."
        )
    shown.append("Next: backfill run example" if with_example else "Next: backfill list")
    return Report({"created": created, "kept": kept}, text.lines(shown))


@click.command()
@click.argument("name")
@click.option(
    "--kind",
    type=click.Choice(["row", "batch", "effect"]),
    default="row",
    help="Python for each row (the default), SQL for each batch, or work that cannot be rolled back.",
)
@reports
def new(name: str, kind: str) -> Report:
    """Write a backfill to fill in, beside the definitions."""
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,99}", name) or keyword.iskeyword(name):
        raise InvalidInput(
            f"{name!r} cannot name a backfill and its file. Use up to 100 lower-case letters, digits and "
            "underscores that are no Python keyword, such as user_slugs."
        )
    modules = workspace.candidates()
    module = workspace.CONVENTIONAL if workspace.CONVENTIONAL in modules else modules[0]
    project = None if click.get_current_context().find_root().params["module"] else workspace.dg_project()
    component = project.component_package() if project else None
    if project and not (component or project.builds_in_python()):
        raise InvalidInput("This project has no component for backfills. Run `backfill init` first.")
    if (folder := component or module.folder) is None:
        raise InvalidInput(f"The source of {module.name} is not in this folder. Run `backfill init` first.")
    from backfill_dagster.orchestration import names  # --help and init do not wait for Dagster's import

    if names.is_reserved(name, [path.stem for path in folder.glob("*.py")]):
        raise InvalidInput(f"The name {name!r} {names.RESERVED}. Choose another, such as user_slugs.")
    class_name = name.title().replace("_", "")
    class_name += "Backfill" if keyword.iskeyword(class_name) else ""
    path = folder / f"{name}.py"
    if not _create(path, _template(f"{kind}.py.template", name=name, class_name=class_name)):
        raise Refused(f"{path} exists already. Edit it, or choose another name.")
    shown = [f"Created {path}", f"Fill it in, then try it with `backfill run {name} --dry-run`."]
    if not component and module != workspace.CONVENTIONAL:
        shown.append(f"Check that `build_definitions` in {module.name} is given its package or its class.")
    return Report({"created": [path]}, text.lines(shown))


def _template(file: str, **values: str) -> bytes:
    source = (resources.files("backfill_dagster.cli") / "templates" / file).read_bytes()
    return Template(source.decode()).substitute(values).encode() if values else source


def _create(path: Path, content: bytes) -> bool:
    """False if something has that name already."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        return False
    except OSError as error:
        raise Refused(f"Cannot write {path}: {error.strerror}. Use a folder that you may write to.") from None
    return True


def _example_database() -> bytes:
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(_template("example.sql").decode())
        return database.serialize()
