"""What a dry run found. Of a row it holds only the key and the changed values, cut short."""

from typing import Literal

import pydantic

from backfill_dagster.database.reading.index_check import IndexCheck
from backfill_dagster.dry_run import wording


class Change(pydantic.BaseModel):
    """Both values are text to show: `NULL`, a quoted string, a number. `…` marks a cut."""

    column: str
    before: str
    after: str


class Sample(pydantic.BaseModel):
    key: str
    outcome: Literal["changed", "no change", "deleted", "would fail", "blocked"]
    changes: list[Change] = []
    error: str | None = None
    still_matches: bool = False
    other_writes: dict[str, int] = {}  # rows, by a phrase such as "inserted into notes"


class SideEffect(pydantic.BaseModel):
    kind: str
    target: str
    stood_in: bool  # the caller got a stand-in reply and went on
    seen: int
    total: int  # in a full run, scaled up from the rows that were tried


class Duration(pydantic.BaseModel):
    seconds: float
    sleep_seconds: float  # the part of it that `sleep_ms` adds
    commit_seconds: float  # allowed for each commit, which a dry run cannot time
    batches: int
    batch_size: int
    rows_timed: int


class Lane(pydantic.BaseModel):
    name: Literal["fast", "plain"]
    reason: str | None = None  # Why it is the plain one.
    statements_per_row: float


class DryRunReport(pydantic.BaseModel):
    name: str
    tenant: str | None = None
    launch: str  # what the stored state would make of a real launch
    refusals: list[str] = []
    rows: int
    rows_is_estimate: bool = False
    already_in_ledger: int = 0
    unmatched_ids: dict[str, list[str]] = {}
    index: IndexCheck
    duration: Duration | None = None
    lane: Lane | None = None  # Of a RowBackfill.
    samples: list[Sample] = []
    side_effects: list[SideEffect] = []
    blind_spots: list[str] = []  # ways in which something may have left unseen
    warnings: list[str] = []

    def text(self) -> str:
        """For a terminal. It has no markup and no control characters."""
        return wording.as_text(self)

    def markdown(self) -> str:
        return wording.as_markdown(self)
