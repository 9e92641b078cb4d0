"""Cuts off a batch that hangs, in SQL or in Python."""

import ctypes
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from backfill_dagster.database.connect import Database
from backfill_dagster.database.faults import BatchTimeout
from backfill_dagster.database.writing.statement_guard import StatementGuard

TICK = 0.1
GRACE = 0.5  # The server's own timeout, or a cancellation, gets these seconds to take effect.


class Watchdog:
    def __init__(
        self, database: Database, guard: StatementGuard, timeout: float, statement_timeout: float
    ) -> None:
        self._database, self._guard = database, guard
        self._timeout, self._statement_timeout = timeout, statement_timeout
        self._thread = threading.current_thread()
        # Only a signal wakes a thread that is blocked in a system call, and only the main thread gets them.
        self._by_signal = self._thread is threading.main_thread() and hasattr(signal, "pthread_kill")
        self._deadline: float | None = None
        self._expired = False
        self._driver_connection: Any = None
        self._lock = threading.Lock()
        self._finished = threading.Event()

    def __enter__(self) -> Self:
        if self._by_signal:
            self._previous = signal.signal(signal.SIGUSR2, self._on_signal)
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._watcher.join()
        if self._by_signal:
            signal.signal(signal.SIGUSR2, self._previous or signal.SIG_DFL)

    @contextmanager
    def timing(self) -> Iterator[None]:
        self._driver_connection = self._guard.connection.connection.dbapi_connection
        self._expired, self._deadline = False, time.monotonic() + self._timeout
        try:
            yield
        except Exception as error:
            if self._expired:
                raise BatchTimeout from error
            raise
        finally:
            with self._lock:
                self._deadline = None

    def _on_signal(self, _number: int, _frame: object) -> None:
        if self._deadline is not None and self._expired:
            raise BatchTimeout

    def _watch(self) -> None:
        while not self._finished.wait(TICK):
            with self._lock:
                if self._deadline is not None:
                    self._check(self._deadline)

    def _check(self, deadline: float) -> None:
        now, started = time.monotonic(), self._guard.statement_started
        just_expired = now > deadline and not self._expired
        # MySQL's own timeout covers only SELECT.
        if started is not None and (just_expired or now > started + self._statement_timeout + GRACE):
            self._expired |= just_expired
            self._guard.statement_started = None
            self._deadline = max(deadline, now + GRACE)
            with suppress(Exception):
                self._database.dialect.cancel(self._database.engine, self._driver_connection)
        elif now > deadline:
            self._expired, self._deadline = True, now + 10 * GRACE
            if self._by_signal:
                signal.pthread_kill(self._thread.ident or 0, signal.SIGUSR2)
            else:
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(BatchTimeout))
