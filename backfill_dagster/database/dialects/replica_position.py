"""Whether a replica has caught up, for when no run is writing checkpoints to read back."""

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


def has_reached(replica: sa.Connection, written: str | None) -> bool | None:
    """None where nothing tells, as on a logical replica, whose positions are its own."""
    if written is None:  # MySQL without GTIDs
        try:
            status = replica.exec_driver_sql("SHOW REPLICA STATUS").mappings().one()
        except sa.exc.SQLAlchemyError:
            return None  # no grant, or several sources
        return any(value == 0 for name, value in status.items() if name.startswith("Seconds_Behind"))
    reached = replica.scalar(sa.text(_REACHED[replica.dialect.name]), {"position": written})
    return None if reached is None else bool(reached)
