"""The statuses of a run, the legal changes between them, and the summary that describes one."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any

import pydantic


class Status(StrEnum):
    NOT_STARTED = "not_started"
    RUNNING = "running"
    INTERRUPTED = "interrupted"  # never stored: a running run whose worker is dead
    PAUSED = "paused"
    FAILED = "failed"
    COMPLETED = "completed"
    CANCELLED = "cancelled"


LEGAL_CHANGES: dict[Status, set[Status]] = {
    Status.RUNNING: {Status.RUNNING, Status.PAUSED, Status.FAILED, Status.COMPLETED, Status.CANCELLED},
    Status.PAUSED: {Status.RUNNING, Status.PAUSED, Status.CANCELLED},
    Status.FAILED: {Status.RUNNING, Status.PAUSED, Status.CANCELLED},
    Status.COMPLETED: set(),
    Status.CANCELLED: set(),
}


class StopCode(StrEnum):
    """Why a run stopped. Where two reasons meet, the one listed later wins."""

    MAX_BATCHES = "max_batches"
    MAX_SECONDS = "max_seconds"
    SIGTERM = "sigterm"
    LOCK_TIMEOUT = "lock_timeout"
    THROTTLE = "throttle"
    CTRL_C = "ctrl_c"
    TERMINATED = "terminated"
    ERROR = "error"
    BREAKER = "breaker"
    PAUSED = "paused"
    CANCELLED = "cancelled"

    @property
    def status(self) -> Status:
        return {StopCode.ERROR: Status.FAILED, StopCode.CANCELLED: Status.CANCELLED}.get(self, Status.PAUSED)

    def outranks(self, other: StopCode | None) -> bool:
        order = list(StopCode)
        return other is None or order.index(self) > order.index(other)


SLICE_ENDS = {StopCode.MAX_BATCHES, StopCode.MAX_SECONDS}
CHAIN_GOES_ON = {*SLICE_ENDS, StopCode.SIGTERM}
AUTOMATIC_PAUSES = {StopCode.THROTTLE, StopCode.LOCK_TIMEOUT, StopCode.BREAKER}
NEEDS_RESUME = {StopCode.PAUSED, StopCode.BREAKER}


@dataclass(frozen=True)
class Stop:
    code: StopCode
    reason: str
    actor: str | None = None


@dataclass(frozen=True)
class Scope:
    """One backfill for one tenant. At most one run in a scope is unfinished."""

    name: str
    tenant: str = ""

    def __str__(self) -> str:
        return f"{self.name} (tenant {self.tenant})" if self.tenant else self.name

    def command(self, verb: str, flags: str = "") -> str:
        """The command line that a message offers as the next step."""
        tenant = f"--tenant {shlex.quote(self.tenant)}" if self.tenant else ""
        return "`" + " ".join(filter(None, ["backfill", verb, self.name, tenant, flags])) + "`"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


class Summary(pydantic.BaseModel, frozen=True):
    """A run as it stands. `processed` counts rows that succeeded; `failed` and `in_doubt` those left."""

    name: str
    tenant: str | None = None
    run_id: str | None = None
    status: Status = Status.NOT_STARTED
    done: bool = False
    processed: int = 0
    changed: int = 0
    failed: int = 0
    skipped: int = 0
    in_doubt: int = 0
    batches: int = 0
    total: int | None = None
    total_is_estimate: bool = False
    percent: float | None = None
    rows_per_second: float | None = None
    eta_seconds: float | None = None
    stop_code: StopCode | None = None
    stop_reason: str | None = None
    automatic: bool = False  # the run paused itself
    requested: StopCode | None = None  # a stop that a live worker has yet to obey
    verify_problem: str | None = None
    workers: list[str] = []
    attempts: int = 0
    retry_at: datetime | None = None
    lag_seconds: float | None = None
    throttle: str | None = None
    params: dict[str, Any] = {}
    unmatched_ids: dict[str, list[str]] = {}
    started_by: str | None = None
    stopped_by: str | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    launch_id: str | None = None  # under Dagster, the id of the latest Dagster run
    queued: str | None = None  # about a request that waits for the sensor
    problem: str | None = None  # why the state could not be read
    dry_run: Any = None  # the report, where the launch was a dry run

    @property
    def scope(self) -> Scope:
        return Scope(self.name, self.tenant or "")

    @property
    def left_over(self) -> int:
        return self.failed + self.in_doubt

    @property
    def green(self) -> bool:
        return self.done or self.dry_run is not None or self.stop_code in SLICE_ENDS

    @property
    def handled(self) -> int:
        return self.processed + self.failed + self.skipped + self.in_doubt

    def progress(self) -> str:
        about = "~" * self.total_is_estimate
        parts = [f"{self.handled:,} of {about}{self.total or 0:,} rows ({self.percent or 0:g}%)"]
        if self.rows_per_second:
            parts += [
                f"{self.rows_per_second:,.0f} rows/s",
                f"{timedelta(seconds=round(self.eta_seconds or 0))} left",
            ]
        return ", ".join([*parts, f"{self.failed:,} failed"])

    def sentence(self) -> str:
        """Where the run stands, and the next step if there is one."""
        scope, counts = self.scope, f"{self.processed:,} processed, {self.changed:,} changed"
        if self.problem:
            return f"{scope}: {self.problem}"
        if self.status is Status.NOT_STARTED:
            return f"{scope} has not run yet."
        if self.done:
            return f"{scope} is done: {counts}."
        parts = [f"{scope} is {self.status}: {counts}.", self.stop_reason, self.verify_problem]
        if self.status is Status.COMPLETED and not (self.left_over or self.verify_problem):
            parts.append(f"It has yet to be verified, by {scope.command('resume')}.")
        if self.failed:
            parts.append(
                f"{self.failed:,} failed: list them with {scope.command('failed')}, "
                f"then use {scope.command('retry-failed')}."
            )
        if self.in_doubt:
            parts.append(f"{self.in_doubt:,} in doubt: settle them with {scope.command('doubts')}.")
        if self.status in {Status.PAUSED, Status.FAILED, Status.INTERRUPTED} and not self.queued:
            parts.append(f"Continue it with {scope.command('resume')}.")
        return " ".join(filter(None, parts))
