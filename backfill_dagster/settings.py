"""Every setting, declared once. Flags, Launchpad config and the reference are made from these."""

import difflib
from collections.abc import Collection, Mapping
from datetime import time
from typing import Annotated, Any, Literal, Self, get_args
from zoneinfo import ZoneInfo

import pydantic
from pydantic import Field

from backfill_dagster.errors import InvalidInput

MOST_CALLS = 256
Weekday = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
WEEKDAYS: tuple[Weekday, ...] = get_args(Weekday)
Seconds = Annotated[float, Field(ge=0)]


class FreezeWindow(pydantic.BaseModel, frozen=True, extra="forbid"):
    """Hours in which no new run starts. One that ends at or before its start wraps past midnight."""

    start: time
    end: time
    days: tuple[Weekday, ...] = Field(WEEKDAYS, min_length=1)  # the days on which it starts
    timezone: ZoneInfo = ZoneInfo("UTC")

    @pydantic.field_validator("start", "end", mode="before")
    @classmethod
    def _is_a_clock_time(cls, value: object) -> object:
        parsed = time.fromisoformat(value) if isinstance(value, str) else value
        if not isinstance(parsed, time) or parsed.tzinfo:
            raise ValueError('give a time such as "17:00", and its zone in `timezone`')
        return parsed


class Settings(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A launch overrides a class attribute, which overrides a default given to `build_definitions`."""

    batch_size: int | None = Field(
        None, ge=1, le=100_000, description="Rows per batch. Unset, it is tuned to hold locks for 50 ms."
    )
    sleep_ms: int = Field(0, ge=0, description="Milliseconds to sleep between batches.")
    shards: int = Field(1, ge=1, le=64, description="Key ranges of a new run that can be worked on at once.")
    concurrency: int = Field(
        1, ge=1, le=MOST_CALLS, description="For effects: calls in flight, for each worker."
    )
    rate_limit: float | None = Field(
        None, gt=0, description="For effects: calls per second, for the whole run."
    )
    tries: int = Field(3, ge=0, description="Attempts in all, counted since the last progress. 0: unlimited.")
    backoff: Seconds | Annotated[list[Seconds], Field(min_length=1)] = Field(
        [1.0, 5.0, 30.0], description="Seconds before the next attempt, or a list whose last value repeats."
    )
    max_exceptions: int | None = Field(
        None, ge=1, description="Give up after this many unhandled exceptions, even with tries left."
    )
    retry_until: pydantic.AwareDatetime | None = Field(
        None, description="Retry until this time (ISO 8601, with a zone) in place of counting tries."
    )
    timeout: float = Field(300, gt=0, le=86_400, description="Seconds after which a hung batch is cut off.")
    lock_timeout: float = Field(
        10, gt=0, le=86_400, description="Seconds to wait for a row that the application holds, then pause."
    )
    statement_timeout: float = Field(
        30, gt=0, le=86_400, description="Seconds after which a statement is cut off and the batch narrowed."
    )
    count_timeout: float = Field(
        3, gt=0, le=86_400, description="Seconds allowed for counting the rows before an estimate is used."
    )
    lease_seconds: float = Field(3, ge=0.5, description="Seconds of silence after which a worker is dead.")
    breaker_ratio: float = Field(
        0.25, gt=0, le=1, description="Pause when more than this share of rows fail. 1 turns the breaker off."
    )
    breaker_min_rows: int = Field(50, ge=1, description="Rows to try before the breaker may trip.")
    slice_seconds: float = Field(300, gt=0, description="Length of each Dagster run of a queued backfill.")
    max_rows: int = Field(1_000_000, ge=1, description="A new run over more rows than this needs `force`.")
    freeze_windows: list[FreezeWindow] = Field([], description="Hours in which a new run needs `force`.")

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _is_not_a_stray_flag(cls, value: object, info: pydantic.ValidationInfo) -> object:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("give a value, not True or False")
        return value


class LaunchSettings(Settings, frozen=True):
    """The settings, and the choices that only a launch can make."""

    dry_run: bool = Field(False, description="Report what would happen, and change nothing.")
    samples: int = Field(5, ge=0, le=100, description="Rows that a dry run processes and rolls back.")
    resume: bool = Field(False, description="Continue the unfinished run with its stored parameters.")
    fresh: bool = Field(False, description="Start a new run from the first row, even after a finished one.")
    force: bool = Field(False, description="Pass the row ceiling and freeze windows, and nothing else.")
    max_batches: int | None = Field(None, ge=1, description="Pause after this many batches.")
    max_seconds: float | None = Field(None, gt=0, description="Pause after this many seconds.")

    @pydantic.model_validator(mode="after")
    def _starts_or_continues(self) -> Self:
        if self.resume and self.fresh:
            raise ValueError("`resume` continues a run and `fresh` starts a new one: choose one")
        return self


# `force` is the way past these, so neither the command line nor the Launchpad offers them.
GUARD_SETTINGS = {"max_rows", "freeze_windows"}


class ThrottleSettings(pydantic.BaseModel):
    """The fields of a `LagMonitor`."""

    replica_urls: list[str] = Field(default=[], description="Replicas to watch. The worst one counts.")
    lag_soft: float = Field(default=5, gt=0, description="Seconds of lag at which the run slows down.")
    lag_hard: float = Field(default=30, gt=0, description="Seconds of lag at which the run waits.")
    lag_timeout: float = Field(default=600, ge=0, description="Seconds of waiting before the run pauses.")
    poll_ms: int = Field(default=1000, ge=0, description="Milliseconds between readings.")
    min_batch_size: int = Field(default=50, ge=1, description="The throttle never halves a batch below this.")
    slow_batch_multiplier: float = Field(
        default=5, ge=0, description="Back off after a batch this many times the median. 0 turns that off."
    )
    on_unreadable: Literal["wait", "proceed"] = Field(
        default="wait", description="What to do when a named replica cannot be read."
    )
    enabled: bool = Field(default=True, description="False turns the throttle off.")

    @pydantic.model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.lag_soft > self.lag_hard:
            raise ValueError(f"lag_soft ({self.lag_soft:g}) is above lag_hard ({self.lag_hard:g}): lower it")
        if 0 < self.slow_batch_multiplier <= 1:
            raise ValueError("slow_batch_multiplier would trip on ordinary batches: use more than 1, or 0")
        return self


def suggest(word: str, known: Collection[str]) -> str:
    """A sentence offering the nearest known word, or listing a few."""
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(sorted(known)[:30]) or '(none)'}."


def checked[Model: pydantic.BaseModel](model: type[Model], values: Mapping[str, Any], where: str) -> Model:
    """Build settings, or refuse with each bad one named."""
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        problems: dict[str, str] = {}
        for detail in error.errors():
            field = str(detail["loc"][0]) if detail["loc"] else "settings"
            unknown = detail["type"] == "extra_forbidden" and len(detail["loc"]) == 1
            problem = f"no such setting. {suggest(field, model.model_fields)}" if unknown else detail["msg"]
            problems.setdefault(field, problem.removeprefix("Value error, "))
    listed = "; ".join(f"{field}: {problem}" for field, problem in problems.items())
    raise InvalidInput(f"Bad setting {where}: {listed}", problems)
