"""Launches jobs one after another, and reports how each ended."""

from __future__ import annotations

import signal
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import click

from backfill_dagster.cli import progress, text
from backfill_dagster.cli.location import Location
from backfill_dagster.cli.reporting import Report
from backfill_dagster.engine import control, queueing
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.signals import STOPS
from backfill_dagster.engine.target import Target
from backfill_dagster.errors import BackfillError, Refused
from backfill_dagster.status import Summary


@dataclass(frozen=True)
class Job:
    target: Target
    settings: Mapping[str, Any]
    params: Mapping[str, Any] = field(default_factory=dict)
    queue: bool = False
    retry: tuple[tuple[str, ...], int | None] | None = None  # the keys of failed rows, and a limit

    def launch(self, location: Location) -> Summary:
        return self._enqueue(location) if self.queue else self._execute(location)

    def _enqueue(self, location: Location) -> Summary:
        launch = Launch(self.target, self.params, self.settings, location.actor)
        request = queueing.enqueue(launch, "dry_run" if launch.choices.dry_run else "run")
        queued = f"Request {request.id} is queued for Dagster's daemon."
        return control.status(self.target).model_copy(update={"queued": queued})

    def _execute(self, location: Location) -> Summary:
        from backfill_dagster.orchestration.launching import RetryChoice, execute_job

        scope, before, rows_to_retry = self.target.scope, control.status(self.target), None
        if self.retry:
            keys, limit = self.retry
            rows_to_retry = min(len(keys) or before.failed, limit or sys.maxsize)
        with progress.display(before, rows_to_retry) as subscriber:
            return execute_job(
                location.catalog,
                scope.name,
                params=self.params,
                tenant=scope.tenant or None,
                settings=self.settings,
                actor=location.actor,
                subscribers=[subscriber],
                retry_failed=RetryChoice(*self.retry) if self.retry else None,
            )


def launch_all(location: Location, jobs: Sequence[Job], *, several: bool, yes: bool) -> Report:
    if not yes and any(not job.settings.get("dry_run") for job in jobs):
        _confirm_production(location, jobs)
    summaries = _launch_each(location, jobs) if several else [jobs[0].launch(location)]
    outcomes = [_outcome(job, summary) for job, summary in zip(jobs, summaries, strict=True)]
    return Report(
        summaries if several else summaries[0],
        "\n".join(sentence for sentence, _ in outcomes).rstrip() or "There is nothing to launch.",
        all(green for _, green in outcomes) and not location.problems,
    )


def _launch_each(location: Location, jobs: Sequence[Job]) -> list[Summary]:
    """One job's refusal stops no other. It becomes the `problem` of that job's summary."""
    summaries: dict[Target, Summary] = {}
    problems: dict[Target, str] = {}
    with _noticing_signals() as signalled:
        for job in jobs:
            try:
                if signalled():
                    raise Refused("Not launched, because the command was interrupted.")
                summaries[job.target] = job.launch(location)
            except BackfillError as error:
                problems[job.target] = str(error)
            except KeyboardInterrupt:
                problems[job.target] = "Interrupted. Launch it again to continue."
    for target, standing in zip(problems, control.statuses(list(problems)), strict=True):
        summaries[target] = standing.model_copy(update={"problem": problems[target]})
    return [summaries[job.target] for job in jobs]


@contextmanager
def _noticing_signals() -> Iterator[Callable[[], bool]]:
    """Whether Ctrl-C or SIGTERM came. Dagster swaps the handlers, but a wakeup socket hears all."""
    reader, writer = socket.socketpair()
    heard: set[int] = set()

    def signalled() -> bool:
        with suppress(BlockingIOError):
            heard.update(reader.recv(1 << 20))
        return not heard.isdisjoint(STOPS)

    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield signalled
        finally:
            signal.set_wakeup_fd(previous)


def _outcome(job: Job, summary: Summary) -> tuple[str, bool]:
    if summary.dry_run is not None:
        return text.paragraph(summary.dry_run.text()) + "\n", True
    if job.queue and not summary.problem:
        follow = summary.scope.command("status")
        return text.line(f"{summary.scope}: {summary.queued} Follow it with {follow}."), True
    return text.line(summary.sentence()), summary.green and not summary.problem


def _confirm_production(location: Location, jobs: Sequence[Job]) -> None:
    if location.deployment.production and sys.stdin.isatty():
        first = jobs[0].target
        what = first.scope if len(jobs) == 1 else f"{len(jobs):,} runs"
        database = first.database if len(jobs) == 1 else location.deployment.database
        if not click.confirm(text.line(f"{database} is marked as production. Launch {what}?"), err=True):
            raise Refused("Not confirmed, so nothing was launched.")
