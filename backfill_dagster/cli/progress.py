"""Shows a launch's events on stderr: a live bar on a terminal, plain lines elsewhere."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click
from rich.console import Console, RenderableType
from rich.constrain import Constrain
from rich.progress import BarColumn, Progress, ProgressColumn, Task
from rich.table import Column
from rich.text import Text

from backfill_dagster.advice import advised
from backfill_dagster.cli import text
from backfill_dagster.events import Event, EventKind
from backfill_dagster.status import Summary

FAILED_ROWS_SHOWN = 5
_SAID_BY_THE_REPORT = {EventKind.COMPLETED, EventKind.PAUSED, EventKind.CANCELLED, EventKind.FAILED}


class Lines:
    def __init__(self) -> None:
        self._failed_rows = 0

    def __call__(self, event: Event) -> None:
        if event.kind is EventKind.ROW_FAILED:
            self._failed_rows += 1
            if self._failed_rows > FAILED_ROWS_SHOWN:
                return
        if event.kind is not EventKind.BATCH and event.kind not in _SAID_BY_THE_REPORT:
            sentence = advised(event.message, event.advice)
            self.say(text.line(f"{event.tenant}: {sentence}" if event.tenant else sentence))

    def say(self, sentence: str) -> None:
        click.echo(sentence, err=True)


class Bar(Lines):
    def __init__(self, console: Console, before: Summary, rows_to_retry: int | None) -> None:
        super().__init__()
        self._before, self._follows_walk = before, rows_to_retry is None
        bar = BarColumn(None, table_column=Column(ratio=1))  # takes what the figures leave
        figures = _Figures(Column(no_wrap=True))
        self.progress = _Progress(_Name(), bar, figures, console=console, transient=True, expand=True)
        self._task = self.progress.add_task(text.line(before.scope), total=rows_to_retry, failed=0)

    def __call__(self, event: Event) -> None:
        progress, task, before = self.progress, self._task, self._before
        if event.kind is EventKind.STARTED:
            progress.reset(task, total=event.data["total"], failed=0)
        elif event.kind is EventKind.RESUMED:
            progress.reset(task, total=before.total, completed=before.handled, failed=before.failed)
        elif event.kind is EventKind.BATCH:
            progress.advance(task, event.data["rows"])
        elif event.kind is EventKind.PROGRESS:
            progress.update(task, holding=event.data.get("holding"))
            if self._follows_walk:
                latest = before.model_copy(update=event.data)
                progress.update(task, total=latest.total, completed=latest.handled, failed=latest.failed)
            return
        progress.start()  # not before the first event: a dry run or a refusal has no bar
        super().__call__(event)

    def say(self, sentence: str) -> None:
        self.progress.console.print(Text(sentence), soft_wrap=True)


class _Progress(Progress):
    def get_renderable(self) -> RenderableType:
        """Leaves room for the terminal's echo of ^C, which would wrap and strand the bar on screen."""
        return Constrain(super().get_renderable(), Console().width - 5)


class _Name(ProgressColumn):
    def render(self, task: Task) -> Text:
        name = Text(task.description, style="bold", no_wrap=True)
        name.truncate(30, overflow="ellipsis")
        return name


class _Figures(ProgressColumn):
    def render(self, task: Task) -> Text:
        parts = [f"{task.percentage:3.0f}%", f"{task.completed:,.0f}/{task.total or 0:,.0f}"]
        if task.fields.get("holding"):
            parts.append("Holding")
        elif task.speed:
            minutes, seconds = divmod(round(task.time_remaining or 0), 60)
            parts += [f"{task.speed:,.0f} rows/s", f"ETA {minutes}:{seconds:02}"]
        if failed := task.fields["failed"]:
            parts.append(f"{failed:,} failed")
        return Text("  ".join(parts), no_wrap=True)


@contextmanager
def display(before: Summary, rows_to_retry: int | None = None) -> Iterator[Lines]:
    """A subscriber for one launch. `before` is where a resumed run's bar starts."""
    if not Console(stderr=True).is_interactive or not sys.stderr.isatty():
        yield Lines()
        return
    # A descriptor of its own, because Dagster points stderr at a log file while an op runs.
    with os.fdopen(os.dup(sys.stderr.fileno()), "w", errors="backslashreplace") as terminal:
        bar = Bar(Console(file=terminal), before, rows_to_retry)
        try:
            yield bar
        finally:
            bar.progress.stop()
