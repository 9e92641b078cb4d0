"""Collects what the interception stopped, and scales it up to a full run."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from backfill_dagster.dry_run.interception import BlockedCall, intercept
from backfill_dagster.dry_run.report import SideEffect

Phase = Literal["once", "samples", "batches", "repeat"]

_BLIND_SPOTS = {
    "thread": "Background work outlived the dry run ({}), so what it sends may be missing here.",
    "unwatched": "{} is loaded and cannot be watched. Whatever it sent was neither stopped nor counted.",
}


@dataclass
class Block:
    """A stretch of guarded code. Its user sets `rows` to the rows that it got through."""

    phase: Phase
    rows: int = 0


class SideEffects:
    def __init__(self) -> None:
        self._seen: dict[BlockedCall, Counter[Phase]] = defaultdict(Counter)
        self._rows: Counter[Phase] = Counter()

    @contextmanager
    def guard(self, phase: Phase) -> Iterator[Block]:
        # Work that never ends is waited for once, not after every batch.
        grace = 0.1 if any(call.kind == "thread" for call in self._seen) else 2
        block, blocked_calls = Block(phase), list[BlockedCall]()
        try:
            with intercept(grace_seconds=grace) as blocked_calls:
                yield block
        finally:
            # The rows of an abandoned batch are tried again, so its calls must not count twice.
            counted: Phase = block.phase if block.rows or block.phase == "once" else "repeat"
            self._rows[counted] += block.rows
            for call in blocked_calls:
                self._seen[call][counted] += 1

    def totals(self, rows: int) -> list[SideEffect]:
        return [
            SideEffect(
                kind=call.kind,
                target=call.target,
                stood_in=call.stood_in,
                seen=max(1, counts["once"] + counts[_telling(counts)]),
                total=max(1, counts["once"] + self._scaled(counts, rows)),
            )
            for call, counts in self._seen.items()
            if call.kind not in _BLIND_SPOTS
        ]

    def gave_a_stand_in(self) -> bool:
        return any(call.stood_in for call in self._seen)

    def blind_spots(self) -> list[str]:
        return [_BLIND_SPOTS[e.kind].format(e.target) for e in self._seen if e.kind in _BLIND_SPOTS]

    def came_from_rows(self) -> bool:
        return any(set(counts) - {"once"} for e, counts in self._seen.items() if e.kind not in _BLIND_SPOTS)

    def _scaled(self, counts: Counter[Phase], rows: int) -> int:
        phase = _telling(counts)
        return math.ceil(counts[phase] * rows / max(1, self._rows[phase]))


def _telling(counts: Counter[Phase]) -> Phase:
    """Sampled rows are tried again when they are timed, so only one of the two phases counts.

    Timed batches have the real size, so they also get an effect per batch about right.
    """
    return "batches" if counts["batches"] else "samples"
