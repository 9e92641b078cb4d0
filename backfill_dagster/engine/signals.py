"""Turns Ctrl-C and SIGTERM into a reason to stop after the batch in flight."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from backfill_dagster.status import Stop, StopCode

STOPS = {
    signal.SIGINT: Stop(StopCode.CTRL_C, "Stopped by Ctrl-C after the batch in flight."),
    signal.SIGTERM: Stop(StopCode.SIGTERM, "Stopped by SIGTERM after the batch in flight."),
}
ECHO_SECONDS = 2  # A second Ctrl-C within these is the same one, forwarded by a parent process.


@contextmanager
def stop_signals() -> Iterator[Callable[[], Stop | None]]:
    """Yields a function that gives the stop, if a signal came. A second Ctrl-C stops at once."""
    received: list[tuple[Stop, float]] = []

    def handle(number: int, _frame: object) -> None:
        if received and number == signal.SIGINT and time.monotonic() - received[0][1] > ECHO_SECONDS:
            raise KeyboardInterrupt
        received.append((STOPS[signal.Signals(number)], time.monotonic()))

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in STOPS if in_main_thread}
    try:
        yield lambda: received[0][0] if received else None
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def pass_on(received: Stop | None, reported: StopCode | None) -> None:
    """Send a signal again, to the handler that the caller had, unless the launch reports it as its stop."""
    for number, stop in STOPS.items():
        if stop is received and stop.code is not reported:
            signal.raise_signal(number)
