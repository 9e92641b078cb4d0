"""When a run's workers may call the receiver. Times are by the server's clock, which they all share."""

import sqlalchemy as sa

from backfill_dagster.database.dialects.base import Dialect
from backfill_dagster.state.tables import runs


class CallTimes:
    def __init__(self, dialect: Dialect, run_id: str) -> None:
        self._clock, self._run = dialect.clock, runs.c.id == run_id

    def reserve(self, connection: sa.Connection, seconds: float, lead: float) -> float:
        """Take a stretch that starts at least `lead` from now. Returns the seconds until it starts."""
        start = _later(runs.c.next_call_at, self._clock + lead)
        connection.execute(runs.update().where(self._run).values(next_call_at=start + seconds))
        return self._until(connection, runs.c.next_call_at) - seconds

    def hold(self, connection: sa.Connection, seconds: float) -> None:
        until = _later(runs.c.calls_held_until, self._clock + seconds)
        connection.execute(runs.update().where(self._run).values(calls_held_until=until))

    def held_for(self, connection: sa.Connection) -> float:
        return self._until(connection, runs.c.calls_held_until)

    def _until(self, connection: sa.Connection, column: sa.ColumnElement[float]) -> float:
        return float(connection.scalar(sa.select(column - self._clock).where(self._run)) or 0)


def _later(stored: sa.ColumnElement[float], other: sa.ColumnElement[float]) -> sa.ColumnElement[float]:
    return sa.case((stored > other, stored), else_=other)
