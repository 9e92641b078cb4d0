"""Whether a replica has caught up, for when no run is writing checkpoints to read back."""

from __future__ import annotations

import sqlalchemy as sa

_POSITION = {"postgresql": "SELECT pg_current_wal_flush_lsn()::text", "mysql": "SELECT @@gtid_executed"}
_REACHED = {
    "postgresql": "SELECT pg_last_wal_replay_lsn() >= CAST(:position AS pg_lsn)",
    "mysql": "SELECT GTID_SUBSET(:position, @@gtid_executed)",
}


def position(primary: sa.Connection) -> str | None:
    """How far the primary has written, if the server names that."""
    query = _POSITION.get(primary.dialect.name)
    if query is None or getattr(primary.dialect, "is_mariadb", False):
        return None
    return primary.scalar(sa.text(query)) or None


def has_reached(replica: sa.Connection, written: str) -> bool | None:
    """None for a logical replica, whose positions are its own."""
    reached = replica.scalar(sa.text(_REACHED[replica.dialect.name]), {"position": written})
    return None if reached is None else bool(reached)
