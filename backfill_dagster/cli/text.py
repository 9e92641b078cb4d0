"""Text for a terminal. Keys, tenants and errors come from data, so nothing in them is ever interpreted."""

import shutil
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from backfill_dagster.privacy import scrub

UNWRAPPED = 100_000  # columns, so that a row is one line for grep


def line(value: object) -> str:
    """One line, with passwords hidden and control characters written as escapes."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in scrub(str(value))
    )


def paragraph(value: object) -> str:
    return "\n".join(map(line, str(value).split("\n")))


def lines(values: Iterable[object]) -> str:
    return "\n".join(map(line, values))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    bulk = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        bulk.add_row(*(Text("" if cell is None else line(cell)) for cell in row))
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else UNWRAPPED
    rendered = Console(width=width).render_lines(bulk, pad=False)
    return "\n".join("".join(segment.text for segment in row).rstrip() for row in rendered)
