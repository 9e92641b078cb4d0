"""How every command ends: a report as text or JSON, or an error with its cause, and an exit code."""

import functools
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

import click
import sqlalchemy as sa
from pydantic_core import to_jsonable_python

from backfill_dagster.cli import text
from backfill_dagster.errors import BackfillError, InvalidInput
from backfill_dagster.privacy import scrub

NOT_GREEN, BAD_USAGE = 1, 2
DAGSTER_EXTRAS = {"dagster_postgres": "postgres-storage", "dagster_celery": "celery"}


@dataclass(frozen=True)
class Report:
    data: Any  # what --json prints
    text: str  # already safe for a terminal
    green: bool = True


def reports(command: Callable[..., Report]) -> Callable[..., None]:
    """Gives a command `--json`, and prints what it returns."""

    @click.option(
        "--json", "as_json", is_flag=True, help="Print one JSON value, and nothing else, on stdout."
    )
    @functools.wraps(command)
    def printing(as_json: bool, **arguments: Any) -> None:
        with explaining_errors(), stdout_diverted(as_json):
            report = command(**arguments)
        click.echo(_json(report.data) if as_json else report.text)
        sys.exit(0 if report.green else NOT_GREEN)

    return printing


def wants_json() -> bool:
    return bool(click.get_current_context().params.get("as_json"))


@contextmanager
def explaining_errors() -> Iterator[None]:
    try:
        yield
    except click.ClickException, click.Abort:
        raise
    except Exception as error:
        if click.get_current_context().find_root().params["traceback"]:
            frames = traceback.format_tb((error.__cause__ or error).__traceback__)
            click.echo(text.paragraph("".join(frames)), err=True)
        message = explain(error)
        click.echo(f"Error: {text.paragraph(message)}", err=True)
        if wants_json():
            fields = error.fields if isinstance(error, InvalidInput) else {}
            click.echo(_json({"error": message, "fields": {k: scrub(v) for k, v in fields.items()}}))
        sys.exit(BAD_USAGE if isinstance(error, InvalidInput) else NOT_GREEN)


def explain(error: Exception) -> str:
    missing = error.__context__  # Dagster wraps it, where dagster.yaml names the module
    if isinstance(missing, ModuleNotFoundError) and (extra := DAGSTER_EXTRAS.get(str(missing.name))):
        return f"{missing.name} is missing. Install the `{extra}` extra, backfill-dagster[{extra}]."
    if isinstance(error, BackfillError):
        return scrub(str(error))
    if isinstance(error, sa.exc.DBAPIError):  # the lines after the first may quote a row
        cause = str(error.orig).partition("\n")[0]
        return scrub(f"The database answered: {cause}. Check the deployment with `backfill doctor`.")
    return scrub(f"{type(error).__name__}: {error}. See where with `backfill --traceback ...`.")


@contextmanager
def stdout_diverted(diverted: bool = True) -> Iterator[None]:
    """Whatever the user's code and its child processes print goes to stderr."""
    if not diverted:
        yield
        return
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _json(data: Any) -> str:
    return json.dumps(to_jsonable_python(data, inf_nan_mode="null"), indent=2)
