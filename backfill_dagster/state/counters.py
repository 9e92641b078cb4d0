"""A run's counters. They move only by differences, in the transaction that changed the rows."""

from dataclasses import dataclass


@dataclass
class Counters:
    batches: int = 0
    processed: int = 0
    changed: int = 0
    failed: int = 0
    skipped: int = 0
    in_doubt: int = 0

    def __add__(self, other: Counters) -> Counters:
        return Counters(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    @property
    def left_over(self) -> int:
        return self.failed + self.in_doubt

    @property
    def tried(self) -> int:
        return self.processed + self.left_over
