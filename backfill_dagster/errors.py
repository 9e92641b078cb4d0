"""Every error that the package raises on purpose. A message gives the cause and the next step."""

import math
from collections.abc import Sequence
from typing import Self

from backfill_dagster.advice import Advice, Wording, advised, for_terminal
from backfill_dagster.status import Summary


class BackfillError(Exception):
    """The base of all our errors. `summary` is set where there is a run to describe."""

    def __init__(self, facts: str, summary: Summary | None = None, *, advice: Sequence[Advice] = ()) -> None:
        super().__init__(facts)
        self.facts, self.summary, self.advice = facts, summary, advice

    @classmethod
    def about(cls, summary: Summary) -> Self:
        """The error that says where a run stands."""
        return cls(summary.facts(), summary=summary, advice=summary.advice())

    def worded(self, wording: Wording) -> str:
        return advised(self.facts, self.advice, wording)

    def __str__(self) -> str:
        return self.worded(for_terminal)


class Refused(BackfillError):
    """The launch or command may not go ahead, and trying it again unchanged will not help."""


class InvalidInput(Refused):
    """A name, setting or parameter is wrong. `fields` maps each bad field to its problem."""

    def __init__(
        self, facts: str, fields: dict[str, str] | None = None, *, advice: Sequence[Advice] = ()
    ) -> None:
        super().__init__(facts, advice=advice)
        self.fields = fields or {}


class NothingToDo(Refused):
    """There is no run or row that the command applies to."""


class InvalidBackfill(Refused):
    """The backfill's own code breaks a rule, so no row is to blame."""


class Unreachable(Refused):
    """The database did not accept a connection."""


class NotPerformed(Exception):
    """Raise this from `perform` to say that nothing left: the row is failed, not in doubt."""


class RetryLater(Exception):
    """Raise this from an effect to say that nothing left, and that the receiver wants a rest.

    `seconds` may be the text of a `Retry-After` header. Whatever is not a number counts as one second.
    """

    def __init__(self, seconds: float | str | None = None, reason: str = "") -> None:
        try:
            number = float(1 if seconds is None else seconds)
        except TypeError, ValueError:
            number, reason = 1.0, reason or str(seconds)
        self.seconds, self.reason = max(number, 0.0) if math.isfinite(number) else 1.0, reason
        super().__init__(self.seconds, reason)

    def __str__(self) -> str:
        return self.reason or f"try again in {self.seconds:g} s"
