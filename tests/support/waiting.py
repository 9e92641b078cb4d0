"""Waiting on a condition instead of sleeping."""

import linecache
import sys
import time

import sqlalchemy as sa

LOCK_WAITS = {
    "postgresql": (
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' "
        "AND datname = current_database()"
    ),
    "mysql": "SELECT count(*) FROM information_schema.innodb_trx WHERE trx_state = 'LOCK WAIT'",
}


def wait_until(condition, timeout=60):
    """Call `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition!r} still returned {value!r} after {timeout} s")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value


def wait_until_blocked(thread, engine=None):
    """Wait until the thread waits for a lock: one of `engine`'s database, or else one of Python's.

    A thread that ends instead was not kept out, and that fails the test.
    """
    looks = [None]

    def server_reports_a_wait():
        time.sleep(0.11)  # MySQL refreshes its list only after it has gone unread for 0.1 s
        with engine.connect() as connection:
            return connection.scalar(sa.text(LOCK_WAITS[engine.dialect.name]))

    def stays_at(call):
        """Neither SQLite nor Python lists who waits, so look at the line that the thread is stuck on."""
        frame = sys._current_frames().get(thread.ident)
        looks.append(frame and (frame, frame.f_lasti))
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno) if frame else ""
        return call in line and looks[-3:] == [looks[-1]] * 3

    def blocked():
        assert thread.is_alive(), "the thread ended without waiting for a lock"
        if engine is None:
            return stays_at("lock")
        return server_reports_a_wait() if engine.dialect.name in LOCK_WAITS else stays_at("execute(")

    wait_until(blocked)
