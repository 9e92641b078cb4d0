"""The statuses of a run, what each status and stop code allows, and the summary that describes a run."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import IntEnum, StrEnum, auto
from typing import Any

import pydantic

from backfill_dagster.advice import Advice, NextStep, Wording, advised, for_terminal


class Status(StrEnum):
    NOT_STARTED = "not_started"
    RUNNING = "running"
    INTERRUPTED = "interrupted"  # never stored: a running run whose worker is dead
    PAUSED = "paused"
    FAILED = "failed"
    COMPLETED = "completed"
    CANCELLED = "cancelled"

    @property
    def rule(self) -> StatusRule:
        return _STATUS_RULES[self]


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
    def rule(self) -> StopRule:
        return _STOP_RULES[self]

    @property
    def status(self) -> Status:
        return self.rule.status

    def outranks(self, other: StopCode | None) -> bool:
        order = list(StopCode)
        return other is None or order.index(self) > order.index(other)


class Launcher(IntEnum):
    """Who asks for a run to go on. Each may continue every run that those before it may."""

    OPERATOR = auto()
    AUTOMATIC = auto()  # the sensor, or a retry by Dagster
    SCHEDULE = auto()
    PERSON = auto()
    PERSON_WITH_RESUME = auto()
    NOBODY = auto()


@dataclass(frozen=True)
class StatusRule:
    becomes: tuple[Status, ...] = ()  # the statuses that may be stored next
    resumable: bool = False

    @property
    def unfinished(self) -> bool:
        """Whether the run can be paused or cancelled, and keeps a run with other parameters out."""
        return bool(self.becomes)


@dataclass(frozen=True)
class StopRule:
    status: Status
    continued_by: Launcher
    green: bool = False  # the launch did what it was asked to
    paused_itself: bool = False


_STOPPED = (Status.RUNNING, Status.PAUSED, Status.CANCELLED)
_STATUS_RULES = {
    Status.NOT_STARTED: StatusRule(),
    Status.RUNNING: StatusRule((*_STOPPED, Status.FAILED, Status.COMPLETED)),
    Status.INTERRUPTED: StatusRule((*_STOPPED, Status.FAILED), resumable=True),
    Status.PAUSED: StatusRule(_STOPPED, resumable=True),
    Status.FAILED: StatusRule(_STOPPED, resumable=True),
    Status.COMPLETED: StatusRule(),
    Status.CANCELLED: StatusRule(),
}
_STOP_RULES = {
    StopCode.MAX_BATCHES: StopRule(Status.PAUSED, Launcher.OPERATOR, green=True),
    StopCode.MAX_SECONDS: StopRule(Status.PAUSED, Launcher.OPERATOR, green=True),
    StopCode.SIGTERM: StopRule(Status.PAUSED, Launcher.AUTOMATIC),
    StopCode.LOCK_TIMEOUT: StopRule(Status.PAUSED, Launcher.SCHEDULE, paused_itself=True),
    StopCode.THROTTLE: StopRule(Status.PAUSED, Launcher.SCHEDULE, paused_itself=True),
    StopCode.CTRL_C: StopRule(Status.PAUSED, Launcher.PERSON),
    StopCode.TERMINATED: StopRule(Status.PAUSED, Launcher.PERSON),
    StopCode.ERROR: StopRule(Status.FAILED, Launcher.PERSON),
    StopCode.BREAKER: StopRule(Status.PAUSED, Launcher.PERSON_WITH_RESUME, paused_itself=True),
    StopCode.PAUSED: StopRule(Status.PAUSED, Launcher.PERSON_WITH_RESUME),
    StopCode.CANCELLED: StopRule(Status.CANCELLED, Launcher.NOBODY),
}


def may_continue(launcher: Launcher, stopped_for: StopCode | None) -> bool:
    return stopped_for is None or launcher >= stopped_for.rule.continued_by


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

    def advice(self, step: NextStep) -> Advice:
        return Advice(step, self.name, self.tenant)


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
    pass_total: int | None = None  # the rows of a retry under way, which `percent` and the ETA then follow
    pass_handled: int | None = None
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
    holding: bool = False  # nothing moves, for the reason in `throttle`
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

    @classmethod
    def not_started(cls, scope: Scope, problem: str | None = None) -> Summary:
        return cls(name=scope.name, tenant=scope.tenant or None, problem=problem)

    @property
    def scope(self) -> Scope:
        return Scope(self.name, self.tenant or "")

    @property
    def left_over(self) -> int:
        return self.failed + self.in_doubt

    @property
    def green(self) -> bool:
        return self.done or self.dry_run is not None or bool(self.stop_code and self.stop_code.rule.green)

    @property
    def handled(self) -> int:
        return self.processed + self.failed + self.skipped + self.in_doubt

    def progress(self) -> str:
        rows = f"{self.handled:,} of {'~' * self.total_is_estimate}{counted(self.total or 0, 'row')}"
        if self.pass_total:
            rows = f"{self.pass_handled:,} of {counted(self.pass_total, 'row')} retried"
        parts = [f"{rows} ({self.percent or 0:g}%)"]
        if self.rows_per_second:
            parts += [
                f"{self.rows_per_second:,.0f} rows/s",
                f"{timedelta(seconds=round(self.eta_seconds or 0))} left",
            ]
        figures = ", ".join([*parts, f"{self.failed:,} failed"])
        return f"Holding at {figures}. {self.throttle}" if self.holding else figures

    def sentence(self, wording: Wording = for_terminal) -> str:
        """Where the run stands, and the next step if there is one."""
        return advised(self.facts(), self.advice(), wording)

    def facts(self) -> str:
        scope, counts = self.scope, f"{self.processed:,} processed, {self.changed:,} changed"
        if self.problem:
            return f"{scope}: {self.problem}"
        if self.status is Status.NOT_STARTED:
            return f"{scope} has not run yet."
        if self.done:
            return f"{scope} is done: {counts}."
        parts = [
            f"{scope} is {self.status}: {counts}.",
            self.stop_reason,
            "A retry of its rows is under way." if self.pass_total else None,
            self.verify_problem,
            "It has yet to be verified." if self._awaits_verify else None,
            f"{self.failed:,} failed." if self.failed else None,
            f"{self.in_doubt:,} in doubt." if self.in_doubt else None,
        ]
        return " ".join(filter(None, parts))

    def advice(self) -> list[Advice]:
        steps = {
            NextStep.VERIFY: self._awaits_verify,
            NextStep.RETRY_FAILED_ROWS: self.failed and not self.pass_total,
            NextStep.SETTLE_DOUBTS: self.in_doubt,
            NextStep.RESUME: self.status.rule.resumable and not self.queued,
        }
        return [] if self.problem else [self.scope.advice(step) for step, due in steps.items() if due]

    @property
    def _awaits_verify(self) -> bool:
        return self.status is Status.COMPLETED and not (self.done or self.left_over or self.verify_problem)
