"""Loads a window once, calls the handler on each row, and writes all the rows together.

Nothing is written until every handler has returned and the rows have been shown to be independent. So each
handler saw what it would have seen alone, and a row that fails is left out by not being written.
"""

import time
from itertools import groupby
from typing import Any

from sqlalchemy.orm.attributes import instance_state

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.faults import TooMany
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.database.writing.bulk_update import Write, Writer
from backfill_dagster.database.writing.changes import RowCaller
from backfill_dagster.database.writing.session import BatchSession
from backfill_dagster.engine.batches.independence import Independence, NotIndependent, copied_values
from backfill_dagster.engine.batches.independence_watch import IndependenceWatch
from backfill_dagster.engine.batches.outcome import Outcome, WindowFailed, end_early, fit_in_memory
from backfill_dagster.policy.sizing import SMALLEST_TUNED

_SAVEPOINT = "SAVEPOINT backfill_write"


class FastLane:
    def __init__(
        self, caller: RowCaller, rules: Independence, writer: Writer, session: BatchSession, window: Window
    ) -> None:
        self._caller, self._rules, self._writer = caller, rules, writer
        self._session, self._guard, self._connection = session, session.guard, session.guard.connection
        self._window, self._collection = window, window.collection
        self._watch = IndependenceWatch(rules, session, window.collection)
        self._outcome = Outcome()
        self._writes: list[Write] = []
        self._inserts: dict[Any, list[dict[str, Any]]] = {}  # By table.
        self._changed: set[KeyValue] = set()

    def run(self, deadline: float) -> Outcome:
        self._outcome.load = fit_in_memory(self._connection, self._window)
        rows: dict[KeyValue, Any] = {}
        try:
            with self._watch.watching():
                rows = self._load()
                self._handle(rows, deadline)
            end_early(self._connection, self._window, self._outcome, list(rows), self._watch.turn)
            self._write()
        except NotIndependent:
            self._guard.interruption = self._guard.error = None
            if self._watch.rows is not None:
                self._connection.exec_driver_sql(f"ROLLBACK TO {_SAVEPOINT}")
            raise
        finally:
            # A failed row's traceback is a cycle through these, and collecting it would stall a later batch.
            rows.clear()
            self._writes.clear()
            self._watch.release()
        self._outcome.processed = self._watch.turn - len(self._outcome.failed)
        self._outcome.changed = len(self._changed - self._outcome.failed.keys())
        return self._outcome

    def _load(self) -> dict[KeyValue, Any]:
        try:
            rows = self._collection.lock_and_load(self._session, self._window.rows)
        except Exception as error:
            self._guard.raise_unless_row_fault(error)
            raise WindowFailed(error) from None  # A stored value does not suit its type.
        with self._guard.watch(on=False):
            self._connection.exec_driver_sql(_SAVEPOINT)
        self._watch.rows = list(rows.values())
        self._watch.prefetcher.leave_out(self._watch.rows)
        return rows

    def _handle(self, rows: dict[KeyValue, Any], deadline: float) -> None:
        session, guard, watch, prefetcher = self._session, self._guard, self._watch, self._watch.prefetcher
        take = self._take_object if self._collection.selects_objects else self._take_values
        for identity, row in rows.items():
            held_when_full = prefetcher.held and prefetcher.room <= 0 and prefetcher.held
            try:
                values = take(row, self._caller.call(row))
                inserts = watch.added and self._take_additions()
            except Exception as error:
                guard.raise_unless_row_fault(error)
                self._outcome.failed[identity] = error
                self._drop(row)
            else:
                if values:
                    self._writes.append((identity, values))
                if values or inserts:
                    self._changed.add(identity)
            if guard.interruption or guard.error:
                guard.raise_if_not_the_rows_fault()
                raise NotIndependent(None)
            watch.turn += 1
            if compat.has_changed_objects(session):
                return  # The watch leaves the lane for that.
            if prefetcher.unprotected:
                prefetcher.protect_collections()
            out_of_memory = held_when_full and prefetcher.held > held_when_full
            if out_of_memory or (time.monotonic() > deadline and watch.turn >= SMALLEST_TUNED):
                return

    def _drop(self, row: Any) -> None:
        self._forget_additions()
        if self._collection.selects_objects:
            self._session.in_place.flag(row, forget=True)
            self._forget_changes(instance_state(row))

    def _take_values(self, _row: Any, values: dict[str, Any] | None) -> dict[str, Any] | None:
        if not values:
            return None
        self._watch.assigned.update(values)
        return copied_values(values)

    def _take_object(self, row: Any, _values: object) -> dict[str, Any] | None:
        state = instance_state(row)
        self._session.in_place.flag(row, forget=True)
        if not state.modified:
            return None
        values = self._rules.take_changes(self._connection, state, self._rules.model(type(row)))
        self._forget_changes(state)
        return values

    def _forget_changes(self, state: compat.State) -> None:
        self._watch.assigned.update(compat.old_values(state))
        compat.mark_unchanged(state, self._session)

    def _take_additions(self) -> bool:
        with self._guard.watch(on=False):
            found = [
                (state, self._rules.take_addition(self._connection, state)) for state in self._watch.added
            ]
        for state, values in found:
            self._inserts.setdefault(state.mapper.local_table, []).append(values)
        self._forget_additions()
        return True

    def _forget_additions(self) -> None:
        compat.expunge_without_cascade(self._session, self._watch.added)
        self._watch.added.clear()

    def _write(self) -> None:
        if not self._inserts:
            self._write_apart(self._writes)
            return
        try:
            self._writer.write(self._connection, self._writes)
            for table, rows in self._inserts.items():
                for _, alike in groupby(rows, dict.keys):
                    self._connection.execute(table.insert(), list(alike))
        except Exception as error:
            self._guard.raise_unless_row_fault(error)
            self._roll_back(error)
            raise NotIndependent(None) from None

    def _write_apart(self, writes: list[Write]) -> None:
        """Write the rows in order, halving around those that the database rejects."""
        groups, at_savepoint = [writes] if writes else [], True
        settled = bad_until = 0  # A bad row lies before position `bad_until`.
        while groups:
            group = groups.pop()
            # If a group was rejected and its first half was not, its second half need not be tried whole.
            if len(group) == 1 or settled + len(group) != bad_until:
                if not at_savepoint:
                    self._save(settled)
                try:
                    self._writer.write(self._connection, group)
                except Exception as error:
                    self._guard.raise_unless_row_fault(error)
                    self._roll_back(error)
                    at_savepoint, bad_until = True, settled + len(group)
                    if len(group) == 1:
                        self._outcome.failed[group[0][0]], settled = error, settled + 1
                else:
                    at_savepoint, settled = False, settled + len(group)
                    continue
            if len(group) > 1:
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]

    def _save(self, settled: int) -> None:
        if limit := self._collection.dialect.savepoint_limit:
            if self._guard.savepoints >= limit:
                raise TooMany(min(max(settled, limit / 4), self._watch.turn) * 0.6)
            self._outcome.load = max(self._outcome.load, self._guard.savepoints / (limit * 0.6))
        self._connection.exec_driver_sql(_SAVEPOINT)  # The commit releases them all.

    def _roll_back(self, error: BaseException) -> None:
        try:
            self._connection.exec_driver_sql(f"ROLLBACK TO {_SAVEPOINT}")
        except Exception:
            raise WindowFailed(error) from None  # The error took the whole transaction with it.
        self._guard.error = None
