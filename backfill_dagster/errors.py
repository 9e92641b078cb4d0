"""Every error that the package raises on purpose. A message gives the cause and the next step."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from backfill_dagster.status import Summary


class BackfillError(Exception):
    """The base of all our errors. `summary` is set where there is a run to describe."""

    def __init__(self, message: str, summary: Summary | None = None) -> None:
        super().__init__(message)
        self.summary = summary


class Refused(BackfillError):
    """The launch or command may not go ahead, and trying it again unchanged will not help."""


class InvalidInput(Refused):
    """A name, setting or parameter is wrong. `fields` maps each bad field to its problem."""

    def __init__(self, message: str, fields: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.fields = fields or {}


class InvalidBackfill(Refused):
    """The backfill's own code breaks a rule, so no row is to blame."""


class Unreachable(Refused):
    """The database did not accept a connection."""


class NotPerformed(Exception):
    """Raise this from `perform` to say that nothing left: the row is failed, not in doubt."""
