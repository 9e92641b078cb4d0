"""A change of state under the scope's lock, with its events announced after the commit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database.connect import STATE_LIMITS
from backfill_dagster.database.dialect import Limits
from backfill_dagster.engine.target import Target
from backfill_dagster.events import Event, EventKind
from backfill_dagster.state import event_log, lease, liveness, queue, runs, summaries
from backfill_dagster.state.liveness import Shard
from backfill_dagster.state.runs import Run
from backfill_dagster.status import AUTOMATIC_PAUSES, CHAIN_GOES_ON, Stop, Summary

HOOK_LIMITS = Limits(statement=0, idle=0)  # `before_run`, `after_run` and `verify` may take their time


class Journal:
    def __init__(self, target: Target, connection: sa.Connection) -> None:
        self.target, self.connection = target, connection
        self.events: list[Event] = []

    def say(
        self, kind: EventKind, run_id: str | None, message: str, actor: str | None = None, **data: Any
    ) -> None:
        scope = self.target.scope
        event = Event(kind, scope.name, scope.tenant or None, run_id, message, data, actor)
        event_log.append(self.connection, event)
        self.events.append(event)

    def summary(self, run_id: str) -> Summary:
        return summaries.of_run(self.target.database, self.connection, run_id)

    def live_shards(self) -> list[Shard]:
        database = self.target.database
        held = liveness.held_shards(database, self.connection, self.target.scope)
        return [shard for shard in held if liveness.is_alive(database, shard)]

    def revoke_dead_workers(self) -> None:
        database = self.target.database
        for shard in liveness.held_shards(database, self.connection, self.target.scope):
            if not liveness.is_alive(database, shard):
                lease.revoke(database, self.connection, shard)

    def stop(self, run: Run, stop: Stop) -> bool:
        """Ask every worker of the run to stop. False if a weightier reason stands already."""
        accepted = runs.request_stop(self.connection, run, stop)
        self.settle(run.id)
        return accepted

    def settle(self, run_id: str) -> Run:
        """Turn a standing request into the run's status, once no worker is left to obey it."""
        run = runs.get(self.connection, run_id)
        stop = runs.standing_request(run)
        if stop is None or any(shard.run_id == run_id for shard in self.live_shards()):
            return run
        self.revoke_dead_workers()
        if stop.code not in CHAIN_GOES_ON:
            queue.close_chain(self.connection, run_id)
        status, automatic = stop.code.status, stop.code in AUTOMATIC_PAUSES
        self.say(
            EventKind(status.value),
            run_id,
            stop.reason,
            stop.actor,
            code=stop.code.value,
            automatic=automatic,
        )
        return runs.change_status(self.connection, run, status, stop)


@contextmanager
def journal(target: Target, limits: Limits = STATE_LIMITS) -> Iterator[Journal]:
    with target.database.writing(str(target.scope), limits) as connection:
        entries = Journal(target, connection)
        yield entries
    for event in entries.events:
        target.announce(event)
