"""Takes the readings that the throttle decides on, and says what it decided."""

import time
from datetime import timedelta

import sqlalchemy as sa

from backfill_dagster.database.connect import Database
from backfill_dagster.engine.batches.worker import Worker
from backfill_dagster.engine.target import Target
from backfill_dagster.errors import InvalidInput
from backfill_dagster.events import EventKind
from backfill_dagster.policy.throttle import Pace, Reading, Throttle
from backfill_dagster.privacy import scrub
from backfill_dagster.settings import ThrottleSettings, checked
from backfill_dagster.state.columns import now
from backfill_dagster.state.replica_lag import LagGauge, ReplicaUnreadable, current_gauge

SHORTEST_BATCH = 0.25  # The throttle ends no batch sooner than after these seconds.
REPEAT_AFTER = {"hold": 120.0, "first": 120.0, "soft": 60.0, "slow": 60.0}


def throttle_settings(target: Target) -> ThrottleSettings:
    monitor = target.deployment.lag_monitor
    given = {name: getattr(monitor, name) for name in ThrottleSettings.model_fields if hasattr(monitor, name)}
    return checked(ThrottleSettings, given, "on the lag monitor")


def replicas_of(target: Target, settings: ThrottleSettings) -> list[Database]:
    """The named replicas follow the main server, so they serve a tenant's database only if it is there."""
    main, own = target.deployment.database.dialect.url, target.database.dialect.url
    if (own.host, own.port) != (main.host, main.port):
        return []
    replicas = []
    for url in settings.replica_urls:
        try:
            named = sa.make_url(url)
        except sa.exc.ArgumentError:
            raise InvalidInput(
                "A replica URL of the lag monitor cannot be read. Check `replica_urls`."
            ) from None
        moved = named if own.database == main.database else named.set(database=own.database)
        replicas.append(target.deployment.open(moved, target.database.schema))
    return replicas


class Pacer:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._target = worker, worker.target
        self._settings = throttle_settings(worker.target)
        self._throttle = Throttle(self._settings, worker.settings.sleep_ms)
        self._gauge = LagGauge(
            worker.database,
            replicas_of(worker.target, self._settings),
            (worker.run.id, worker.lease.shard),
            ignore_unreadable=self._settings.on_unreadable == "proceed",
            say_once=self.say_once,
        )
        self._gauge.committed(worker.lease.sequence)
        self._read_at = -float("inf")
        self._said: set[str] = set()
        self._announced: dict[str, float] = {}
        self._state = "clear"
        self.reading = Reading()
        self.sentence: str | None = None  # why the run is not at full speed
        self.receiver_sentence: str | None = None  # why calls are waiting
        self._asked_at = time.monotonic()

    def committed(self, seconds: float | None, rows: int) -> None:
        self._gauge.committed(self._worker.lease.sequence)
        if seconds is not None and rows:
            self._throttle.record(seconds, rows)

    def next(self, size: int) -> Pace:
        moment, reading = time.monotonic(), self.reading
        self._asked_at = moment
        healthy = (
            not (reading.problem or reading.awaiting_first) and (reading.lag or 0) < self._settings.lag_soft
        )
        if self._settings.enabled and not (
            healthy and moment - self._read_at < self._settings.poll_ms / 1000
        ):
            self.reading, self._read_at = self._read(), moment
        pace = self._throttle.decide(self.reading, size, time.monotonic())
        quiet = pace.state == "first" and (self.reading.lag or 0) < min(1, self._settings.lag_soft)
        if not quiet and pace.state != "pause":
            self.sentence = None if pace.state == "clear" else pace.sentence
            self._announce(pace)
        return pace

    def holds(self) -> bool:
        """Whether a long batch should end, so that the loop can obey the throttle."""
        if time.monotonic() - self._asked_at < max(self._settings.poll_ms / 1000, SHORTEST_BATCH):
            return False
        return self.next(self._settings.min_batch_size).state != "clear"

    def say_once(self, sentence: str) -> None:
        """Record a note once for the run, however many workers and launches notice the same thing."""
        if sentence not in self._said:
            with self._target.transaction() as state:
                notes = state.events.history(self._worker.run.id, [EventKind.NOTE], 100)
                if sentence not in {note.message for note in notes}:
                    state.record_event(EventKind.NOTE, self._worker.run.id, sentence)
            self._said.add(sentence)

    def _read(self) -> Reading:
        monitor, token = self._target.deployment.lag_monitor, current_gauge.set(self._gauge)
        self._gauge.awaiting_first = False
        try:
            lag = monitor.lag_seconds() if monitor else self._gauge.read()
        except Exception as error:
            known = isinstance(error, ReplicaUnreadable)
            problem = str(error) if known else f"Replica lag cannot be read ({self._target.describe(error)})"
            if self._settings.on_unreadable == "wait":
                return Reading(problem=problem)
            self.say_once('Replica lag cannot be read, and the run goes on (`on_unreadable="proceed"`).')
            lag = None
        finally:
            current_gauge.reset(token)
        return Reading(lag, self._unhealthy(), self._gauge.awaiting_first)

    def _unhealthy(self) -> str | None:
        for check in self._target.deployment.health_checks:
            try:
                with self._worker.database.reading() as connection:
                    problem = check(connection)
            except Exception as error:
                problem = f"A health check failed ({self._target.describe(error)})"
            if problem:
                return scrub(str(problem), self._target.secrets)
        return None

    def _announce(self, pace: Pace) -> None:
        """Record each change of the throttle's level. One that lasts or flaps is seldom repeated."""
        moment, level = time.monotonic(), pace.state
        repeat_after = REPEAT_AFTER.get(level, float("inf"))
        since = moment - self._announced.get(level, -float("inf"))
        if level == self._state:
            if level == "clear" or since < repeat_after:
                return
        elif level in {"soft", "slow"} and self._state == "clear" and since < 10:
            return
        self._state, self._announced[level] = level, moment
        with self._target.transaction() as state:
            said = state.events.history(self._worker.run.id, [EventKind.THROTTLE], 1)
            # The shards of a run see the same lag, and one of them saying so is enough.
            if not (said and said[0].data["state"] == level and now() - said[0].at < timedelta(seconds=30)):
                data = {"state": level, "lag_seconds": self.reading.lag, "batch_size": pace.size}
                state.record_event(EventKind.THROTTLE, self._worker.run.id, pace.sentence, None, (), **data)
