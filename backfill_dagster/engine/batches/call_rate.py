"""How soon, and how many at once, a worker may call the receiver: `rate_limit` and `RetryLater`."""

import math
import threading
import time
from collections import deque

from backfill_dagster.engine.batches.worker import Worker
from backfill_dagster.engine.transient_errors import retry_transient
from backfill_dagster.errors import RetryLater
from backfill_dagster.privacy import scrub
from backfill_dagster.state.call_times import CallTimes
from backfill_dagster.state.lease import Checkpoint
from backfill_dagster.status import Stop, StopCode

# Calls reach the receiver with unequal delays, so they are spaced a little wider than the limit asks.
# A call that would use up more than a part of that margin gives up its turn and takes a new one.
MARGIN, LATEST_START = 1.05, 0.015
CLAIM_AHEAD = 0.05  # A row is claimed and loaded this long before its turn.
RESERVED_SECONDS = 0.05  # At a high rate, one transaction reserves the turns of this long.
SHORTEST_REST = 0.05


class CallRate:
    def __init__(self, worker: Worker, lag_timeout: float) -> None:
        self._lag_timeout = lag_timeout
        self._worker, self._times = worker, CallTimes(worker.database.dialect, worker.run.id)
        limit = worker.settings.rate_limit
        self.interval = MARGIN / limit if limit else 0.0
        self._turns: deque[float] = deque()
        self._lock = threading.Lock()
        self._lead = self._claim_at = self._held_until = 0.0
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

    def seconds_to_claim(self) -> float:
        return max(self._claim_at, self._held_until) - time.monotonic()

    def may_claim(self, opened: Checkpoint) -> bool:
        if opened.calls_held_until != self._known_hold:
            seconds = self._times.held_for(self._worker.connection)
            self._held_until = max(self._held_until, time.monotonic() + seconds)
            self._known_hold = opened.calls_held_until
        return time.monotonic() >= self._held_until

    def claimed(self) -> None:
        self._claim_at = max(self._claim_at, time.monotonic() - CLAIM_AHEAD) + self.interval

    def await_turn(self) -> bool:
        """Block, in the call's thread, until it may start. False if it has to be put off."""
        while self.interval and time.monotonic() >= self._held_until:
            turn = self._take_turn()
            time.sleep(max(0, turn - time.monotonic()))
            if time.monotonic() - turn <= LATEST_START:
                break
        return time.monotonic() >= self._held_until

    def _take_turn(self) -> float:
        with self._lock:
            while self._turns and self._turns[0] < time.monotonic() - LATEST_START / 2:
                self._turns.popleft()
            if not self._turns:
                retry_transient(self._worker.database, self._reserve)
            turn = self._turns.popleft()
            self._claim_at = max(self._claim_at, turn + self.interval - CLAIM_AHEAD)
            return turn

    def _reserve(self) -> None:
        count, began = math.ceil(RESERVED_SECONDS / self.interval), time.monotonic()
        with self._worker.database.writing() as connection:
            first = self._times.reserve(connection, count * self.interval, self._lead) + time.monotonic()
        self._lead = min(1, time.monotonic() - began)  # A turn must not be over before it is committed.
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
        with self._worker.database.writing() as connection:
            self._times.hold(connection, min(self._lag_timeout, self._held_until - time.monotonic()))
