"""The way in to the state of one database.

The tables may be absent, at an older version, or current. Reading never changes them: absent tables read as
empty, and older ones as they are. The first write creates or migrates them.
"""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from backfill_dagster.advice import Advice
from backfill_dagster.database.connect import STATE_LIMITS, Database
from backfill_dagster.database.dialects.base import Limits
from backfill_dagster.events import Event, EventKind
from backfill_dagster.state import migrations, tables
from backfill_dagster.state.connection import StateConnection
from backfill_dagster.state.events import EventLog
from backfill_dagster.state.failed_rows import FailedRows
from backfill_dagster.state.queue import Queue
from backfill_dagster.state.runs import Run, Runs
from backfill_dagster.state.shards import Shard, Shards
from backfill_dagster.state.summaries import Summaries
from backfill_dagster.status import Launcher, Scope, Status, Stop, may_continue

PRUNED_AT_ONCE = 5_000


class State:
    """The state as one transaction sees it."""

    def __init__(self, database: Database, connection: sa.Connection, version: int) -> None:
        self.connection, self.version = connection, version
        self._state = state = StateConnection(database, connection, version)
        self.runs, self.shards, self.summaries = Runs(state), Shards(state), Summaries(state)
        self.failed_rows, self.queue, self.events = FailedRows(state), Queue(state), EventLog(state)

    def tenants(self, name: str) -> set[str]:
        """The tenants of a backfill that lived in this database at its latest start."""
        found = self._state.rows(sa.select(tables.rosters.c.tenants).where(tables.rosters.c.name == name))
        return set(found[0].tenants) if found else set()


class StateTransaction(State):
    """A change to one scope, under its lock. Announce `recorded` only after the commit."""

    def __init__(self, database: Database, connection: sa.Connection, scope: Scope) -> None:
        super().__init__(database, connection, migrations.VERSION)
        self.scope = scope
        self.recorded: list[Event] = []

    def record_event(
        self,
        kind: EventKind,
        run_id: str | None,
        message: str,
        actor: str | None = None,
        advice: Sequence[Advice] = (),
        **data: Any,
    ) -> None:
        event = Event(
            kind, self.scope.name, self.scope.tenant or None, run_id, message, data, actor, advice=advice
        )
        self.events.append(event)
        self.recorded.append(event)

    def revoke(self, shard: Shard) -> None:
        """Take a shard away from a worker that is no longer alive, and record its death."""
        self.shards.revoke(shard)
        message = f"The worker {shard.worker_name or shard.worker} died or fell silent."
        self.record_event(EventKind.INTERRUPTED, shard.run_id, message, shard=shard.shard)

    def revoke_dead_workers(self) -> list[Shard]:
        dead = [shard for shard in self.shards.held(self.scope) if not shard.alive]
        for shard in dead:
            self.revoke(shard)
        return dead

    def stop(self, run: Run, stop: Stop) -> bool:
        """Ask every worker of the run to stop. False if that will not become its status."""
        accepted = self.runs.request_stop(run, stop) and run.is_changed_by(stop)
        self.apply_stop_request(run.id)
        return accepted

    def apply_stop_request(self, run_id: str) -> Run:
        """Turn a stop request into the run's status, once no worker is left to obey it."""
        run = self.runs.get(run_id)
        stop = run.stop_request
        if stop is None or any(shard.run_id == run_id for shard in self.shards.live(self.scope)):
            return run
        if not run.is_changed_by(stop):  # It could only stop a retry, and the run stays as it was.
            return self.runs.drop_stop_request(run)
        self.revoke_dead_workers()
        if not may_continue(Launcher.AUTOMATIC, stop.code):
            self.queue.close_chain(run_id)
        if stop.code.status is Status.CANCELLED:
            self.failed_rows.give_back_released(run)
        kind, automatic = EventKind(stop.code.status.value), stop.code.rule.paused_itself
        self.record_event(kind, run_id, stop.reason, stop.actor, code=stop.code.value, automatic=automatic)
        return self.runs.change_status(run, stop.code.status, stop)


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._current = False  # any other version is asked for again, since another process may migrate

    def on(self, connection: sa.Connection) -> State:
        """The state within a transaction that the caller has opened."""
        version = (
            migrations.VERSION if self._current else migrations.stored_version(self.database, connection)
        )
        self._current = version == migrations.VERSION
        return State(self.database, connection, version)

    @contextmanager
    def reading(self, limits: Limits = STATE_LIMITS) -> Iterator[State]:
        with self.database.reading(limits) as connection:
            yield self.on(connection)

    @contextmanager
    def writing(self, scope: Scope, limits: Limits = STATE_LIMITS) -> Iterator[StateTransaction]:
        self.migrate()
        with self.database.writing(str(scope), limits) as connection:
            yield StateTransaction(self.database, connection, scope)

    def version(self) -> int:
        """0 where the tables are absent."""
        if self._current:
            return migrations.VERSION
        with self.reading() as state:
            return state.version

    def migrate(self) -> list[int]:
        """Bring the tables up to date, and return the versions that were applied."""
        if (found := self.version()) == migrations.VERSION:
            return []
        applied = migrations.migrate(self.database, found)
        self._current = True
        return applied

    def await_heartbeats(self, scope: Scope, shard: int | None = None) -> None:
        """Wait until a worker that seems alive beats again or its lease runs out: it may just have died."""
        seen: dict[str | None, float | None] = {}
        while True:
            with self.reading() as state:
                beating = [s for s in state.shards.live(scope) if s.expires and shard in {None, s.shard}]
            if not beating or any(seen.setdefault(s.worker, s.expires) != s.expires for s in beating):
                return
            time.sleep(0.05)

    def set_tenants(self, name: str, tenants: set[str]) -> None:
        with self._writing_across_scopes(f"roster/{name}") as state:
            if state.tenants(name) != tenants:
                state.connection.execute(tables.rosters.delete().where(tables.rosters.c.name == name))
                state.connection.execute(tables.rosters.insert().values(name=name, tenants=sorted(tenants)))

    def mark_emitted(self, event_ids: Sequence[str]) -> None:
        with self._writing_across_scopes() as state:
            state.events.mark_emitted(event_ids)

    def prune(self, names: Collection[str], before: datetime) -> int:
        """Delete old events and answered requests in short transactions, and count them."""
        if not self.version():
            return 0
        deleted, events, requests = 0, tables.events, tables.requests
        for key, moment in ((events.c.position, events.c.happened_at), (requests.c.id, requests.c.closed_at)):
            select = sa.select(key).where(key.table.c.name.in_(names), moment < before).limit(PRUNED_AT_ONCE)
            while True:
                with self._writing_across_scopes() as state:
                    old = state.connection.scalars(select).all()
                    deleted += state.connection.execute(key.table.delete().where(key.in_(old))).rowcount
                if len(old) < PRUNED_AT_ONCE:
                    break
        return deleted

    @contextmanager
    def _writing_across_scopes(self, lock: str | None = None) -> Iterator[State]:
        self.migrate()
        with self.database.writing(lock) as connection:
            yield self.on(connection)


def empty_writes() -> Iterator[tuple[str, sa.Executable]]:
    """Each kind of write to each table, matching no row. A server checks the rights to them all the same."""
    for table in tables.metadata.tables.values():
        if table is not tables.schema_version:
            column, nothing = next(iter(table.columns)), sa.select(*table.columns).where(sa.false())
            yield table.name, table.insert().from_select(list(table.columns), nothing)
            yield table.name, table.update().values({column: column}).where(sa.false())
            yield table.name, table.delete().where(sa.false())


def include_name(name: str | None, type_: str, _parent_names: object = None) -> bool:
    """Give this to Alembic's `context.configure`, or autogenerate will propose dropping our tables."""
    return not (type_ == "table" and name in tables.metadata.tables)
