"""How soon, and how many at once, a worker may call the receiver: `rate_limit` and `RetryLater`.

A turn is a moment at which one call may start. The worker reserves it first and waits for it unclaimed, so
that a stop, a kill or another worker's hold finds the row still due. It claims just in time for the turn.
"""

import math
import threading
import time
from collections import deque
from typing import NamedTuple

from backfill_dagster.engine.batches.worker import Worker
from backfill_dagster.errors import RetryLater
from backfill_dagster.privacy import scrub
from backfill_dagster.state.call_times import CallTimes
from backfill_dagster.state.lease import Checkpoint
from backfill_dagster.status import Stop, StopCode

# Calls reach the receiver with unequal delays, so they are spaced a little wider than the limit asks.
# A call that would use up more than a part of that margin gives up its turn and takes a later one.
MARGIN, LATEST_START = 1.05, 0.015
SLACK = 0.02  # A row is to be claimed and loaded this long before its turn.
RESERVED_SECONDS = 0.05  # At a high rate, one transaction reserves the turns of this long.
SHORTEST_REST = 0.05


class Turn(NamedTuple):
    starts: float
    taken: float


class CallRate:
    def __init__(self, worker: Worker, lag_timeout: float) -> None:
        self._lag_timeout = lag_timeout
        self._worker, self._times = worker, CallTimes(worker.database.dialect, worker.run.id)
        limit = worker.settings.rate_limit
        self.interval = MARGIN / limit if limit else 0.0
        self._tolerance = LATEST_START * max(1, self.interval)
        self._turns: deque[float] = deque()  # Reserved, and not yet given to a call.
        self._lock = threading.Lock()
        self._seconds_to_reserve = self._held_until = 0.0
        self._seconds_to_load = SLACK  # From taking a turn to being ready for it, at the slowest of late.
        self._width = float(worker.settings.concurrency)
        self._known_hold: float | None = None
        self._refused_since: float | None = None
        self._words = "another worker was told so"

    @property
    def width(self) -> int:
        """The calls that may be in flight. A refusal halves it, and each round of answers adds one."""
        return int(self._width)

    @property
    def why_held(self) -> str | None:
        held = time.monotonic() < self._held_until
        return f"The receiver asks for a rest ({self._words})." if held else None

    @property
    def _ahead(self) -> float:
        return self._seconds_to_load * 1.25 + SLACK

    def seconds_to_claim(self) -> float:
        """It reserves turns if none is left, so ask only when there is a row to claim and a slot for it."""
        if (held := self._held_until - time.monotonic()) > 0 or not self.interval:
            return held
        while True:
            with self._lock:
                self._drop_turns_before(time.monotonic() + self._seconds_to_load)
                if self._turns:
                    return self._turns[0] - self._ahead - time.monotonic()
            self._reserve()

    def take_turn(self) -> Turn | None:
        """The next turn, if it is time to claim for it."""
        return self._take_turn(needing=self._seconds_to_load)

    def _take_turn(self, *, needing: float) -> Turn | None:
        with self._lock:
            self._drop_turns_before((moment := time.monotonic()) + needing)
            near = self._turns and self._turns[0] <= moment + self._ahead
            return Turn(self._turns.popleft(), moment) if near else None

    def may_claim(self, opened: Checkpoint) -> bool:
        if opened.calls_held_until != self._known_hold:
            seconds = self._times.held_for(self._worker.connection)
            self._held_until = max(self._held_until, time.monotonic() + seconds)
            self._known_hold = opened.calls_held_until
        return time.monotonic() >= self._held_until

    def await_turn(self, turn: Turn | None) -> bool:
        """Sleep, in the call's thread, for the moment that is left. False if the call has to be put off."""
        if turn:
            known = self._seconds_to_load  # One claim that waited for a lock must not make all others early.
            self._seconds_to_load = max(min(time.monotonic() - turn.taken, 2 * known + SLACK), 0.9 * known)
        while turn:
            time.sleep(max(0, turn.starts - time.monotonic()))
            if time.monotonic() - turn.starts <= self._tolerance:
                break
            turn = self._take_turn(needing=0)
        return bool(turn or not self.interval) and time.monotonic() >= self._held_until

    def _drop_turns_before(self, moment: float) -> None:
        while self._turns and self._turns[0] < moment - self._tolerance / 2:
            self._turns.popleft()

    def _reserve(self) -> None:
        worker, count = self._worker, math.ceil(RESERVED_SECONDS / self.interval)
        lead, began = self._seconds_to_reserve + self._seconds_to_load, time.monotonic()
        with worker.transaction(worker.waiting_limits):
            first = self._times.reserve(worker.connection, count * self.interval, lead) + time.monotonic()
        # A turn must not be over before it is committed.
        self._seconds_to_reserve = min(time.monotonic() - began, 2 * lead + SLACK)
        with self._lock:
            self._turns.extend(first + number * self.interval for number in range(count))

    def answered(self) -> None:
        self._refused_since = None
        self._width = min(self._worker.settings.concurrency, self._width + 1 / self._width)

    def refused(self, refusal: RetryLater) -> Stop | None:
        """Hold the calls of every worker. Returns a reason to pause if that would go on for too long."""
        moment, target = time.monotonic(), self._worker.target
        limit, seconds = self._lag_timeout, max(refusal.seconds, SHORTEST_REST)
        if moment >= self._held_until:  # Calls that were in flight together count as one refusal.
            self._width = max(1, self._width / 2)
        self._refused_since = self._refused_since or moment
        self._held_until = max(self._held_until, moment + seconds)
        self._words = scrub(str(refusal), target.secrets)[:500].rstrip(".")
        if moment + seconds - self._refused_since <= limit:
            return None
        return Stop(
            StopCode.THROTTLE,
            f"The receiver asks for a rest ({self._words}), for longer than `lag_timeout` ({limit:g} s).",
        )

    def share_hold(self) -> None:
        worker, seconds = self._worker, min(self._lag_timeout, self._held_until - time.monotonic())
        with worker.transaction(worker.waiting_limits):
            self._times.hold(worker.connection, seconds)
