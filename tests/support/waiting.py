"""Waiting on a condition instead of sleeping."""

import time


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
