"""What a launch asks for. The CLI, Python, Dagster's run config, the console and the queue all carry this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

from backfill_dagster.errors import InvalidInput
from backfill_dagster.settings import LaunchSettings, checked


class Action(StrEnum):
    RUN = auto()
    DRY_RUN = auto()
    RETRY_FAILED = auto()


@dataclass(frozen=True)
class LaunchSpec:
    """A spec that contradicts itself or has a bad setting cannot be made."""

    params: Mapping[str, Any] = field(default_factory=dict)  # only those that were given
    settings: Mapping[str, Any] = field(default_factory=dict)  # only those that were given
    run_id: str | None = None  # continue this very run
    retry_failed: bool = False
    retry_keys: Sequence[str] = ()  # without any, every failed row
    retry_limit: int | None = None
    choices: LaunchSettings = field(init=False, repr=False, compare=False)  # `settings`, validated

    def __post_init__(self) -> None:
        choices = checked(LaunchSettings, self.settings, "for this launch")
        object.__setattr__(self, "choices", choices)
        if self.retry_limit is not None and self.retry_limit < 1:
            raise InvalidInput("`retry_limit` must be at least 1.")
        if self.run_id and (choices.fresh or self.retry_failed):
            raise InvalidInput("`run_id` goes with neither `fresh` nor `retry_failed`: choose one.")
        if (self.retry_keys or self.retry_limit) and not self.retry_failed:
            raise InvalidInput("`retry_keys` and `retry_limit` need `retry_failed: true`.")
        if self.retry_failed and (choices.dry_run or choices.fresh):
            raise InvalidInput("`retry_failed` goes with neither `dry_run` nor `fresh`: choose one.")

    @property
    def action(self) -> Action:
        if self.retry_failed:
            return Action.RETRY_FAILED
        return Action.DRY_RUN if self.choices.dry_run else Action.RUN

    @property
    def uses_stored_params(self) -> bool:
        return bool(self.run_id or self.retry_failed or self.choices.resume)

    def settings_as_json(self) -> dict[str, Any]:
        return self.choices.model_dump(mode="json", include=set(self.settings))
