"""Tells whether one of the application's engines leads to the backfill's database, whatever its URL."""

from contextlib import closing, suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import sqlalchemy as sa

# A replica, or a restored copy, gives another answer than its origin.
_IDENTITY = {
    "postgresql": "SELECT current_database(), extract(epoch FROM pg_postmaster_start_time())::text",
    "mysql": "SELECT DATABASE(), @@hostname, @@port, @@datadir",
}
_known: WeakKeyDictionary[sa.Engine, WeakKeyDictionary[sa.Engine, bool]] = WeakKeyDictionary()


def is_same_database(ours: sa.Connection, theirs: sa.Engine | sa.Connection) -> bool:
    known = _known.setdefault(ours.engine, WeakKeyDictionary())
    if theirs.engine not in known:
        known[theirs.engine] = _compare(ours, theirs)
    return known[theirs.engine]


def _compare(ours: sa.Connection, theirs: sa.Engine | sa.Connection) -> bool:
    names = [bind.engine.url.database or "" for bind in (ours, theirs)]
    server, their_server = (bind.dialect.name.replace("mariadb", "mysql") for bind in (ours, theirs))
    if server != their_server:
        return False
    if server == "sqlite":
        with suppress(OSError):
            return all(names) and Path(names[0].removeprefix("file:")).samefile(
                names[1].removeprefix("file:")
            )
        return False
    if all(names) and names[0] != names[1]:
        return False
    if isinstance(theirs, sa.Connection):
        return _identity(ours, server) == _identity(theirs, server)
    with theirs.connect() as connection:
        return _identity(ours, server) == _identity(connection, server)


def _identity(connection: sa.Connection, server: str) -> list[str]:
    """It goes to the driver, so that no listener takes it for the handler's statement."""
    with closing(connection.connection.cursor()) as cursor:
        cursor.execute(_IDENTITY[server])
        return list(map(str, cursor.fetchall()[0]))
