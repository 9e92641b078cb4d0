"""Loads a window once, calls the handler on each row, and writes all the rows together.

Nothing is written until every handler has returned and the rows have been shown to be independent. So each
handler saw what it would have seen alone, and a row that fails is left out by not being written.
"""

from __future__ import annotations

import inspect
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NoReturn

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.orm.attributes import instance_state

from backfill_dagster.database import faults
from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.dialects.base import Fault
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.database.statements import Statement
from backfill_dagster.database.writing.bulk_update import Write, Writer
from backfill_dagster.database.writing.changes import RowCaller
from backfill_dagster.database.writing.prefetch import Prefetcher
from backfill_dagster.database.writing.session import BatchSession
from backfill_dagster.database.writing.values import IMMUTABLE
from backfill_dagster.engine.batches import outcome
from backfill_dagster.engine.batches.independence import Independence, NotIndependent, copied
from backfill_dagster.engine.batches.outcome import Outcome, WindowFailed, fit_in_memory
from backfill_dagster.policy.sizing import SMALLEST_TUNED

_ALLOWED = {
    *("add", "add_all", "execute", "scalar", "scalars", "get", "get_one", "query"),
    *("get_bind", "in_transaction", "is_modified", "commit", "rollback", "close"),
}
_OTHER_METHODS = [
    name
    for name, _ in inspect.getmembers(orm.Session, inspect.isfunction)
    if not name.startswith("_") and name not in _ALLOWED
]
_FLUSH_EVENTS = ("before_flush", "after_flush", "after_flush_postexec", "before_commit")
_OWN_FLUSH_LISTENERS = 2
_SAVEPOINT = "SAVEPOINT backfill_write"


class FastLane:
    def __init__(
        self, caller: RowCaller, rules: Independence, writer: Writer, session: BatchSession, window: Window
    ) -> None:
        self._caller, self._rules, self._writer = caller, rules, writer
        self._session, self._guard, self._connection = (
            session,
            session.guard,
            session.guard.connection,
        )
        self._window, self._collection = window, window.collection
        self._prefetcher = Prefetcher(session, self._collection, outcome.BATCH_BYTES)
        self._outcome = Outcome()
        self._rows: list[Any] = []
        self._turn = 0
        self._writes: list[Write] = []
        self._added: list[compat.State] = []  # By the row in hand.
        self._inserts: dict[Any, list[dict[str, Any]]] = {}  # By table.
        self._changed: set[KeyValue] = set()
        self._tables_read: set[str] = set()
        self._columns_relied_on: set[str] = set()
        self._selecting_window = self._loaded = self._handler_reads = False

    def run(self, deadline: float) -> Outcome:
        session, rules = self._session, self._rules
        if rules.objection:
            raise NotIndependent(rules.objection)
        if compat.listeners(session, *_FLUSH_EVENTS) > _OWN_FLUSH_LISTENERS:
            raise NotIndependent("the session has listeners on its flushes")
        for instance in session.kept:
            self._refuse_walked(instance_state(instance).mapper, "`before_batch` holds")
        self._outcome.load = fit_in_memory(self._connection, self._window)
        try:
            with self._watching():
                rows = self._load()
                self._handle(rows, deadline)
            self._check_window()
            self._end_early(list(rows))
            self._write()
        except NotIndependent:
            self._guard.interruption = self._guard.error = None
            if self._loaded:
                self._connection.exec_driver_sql(f"ROLLBACK TO {_SAVEPOINT}")
            raise
        self._outcome.processed = self._turn - len(self._outcome.failed)
        self._outcome.changed = len(self._changed - self._outcome.failed.keys())
        return self._outcome

    def _load(self) -> dict[KeyValue, Any]:
        try:
            rows = self._collection.lock_and_load(self._session, self._window.rows)
        except Exception as error:
            self._raise_unless_row_fault(error)
            raise WindowFailed(error) from None  # A stored value does not suit its type.
        self._rows = list(rows.values())
        self._prefetcher.leave_out(self._rows)
        with self._guard.watch(on=False):
            self._connection.exec_driver_sql(_SAVEPOINT)
        self._loaded = True
        return rows

    def _handle(self, rows: dict[KeyValue, Any], deadline: float) -> None:
        session, guard, prefetcher, call = (
            self._session,
            self._guard,
            self._prefetcher,
            self._caller.call,
        )
        take = self._take_object if self._collection.selects_objects else self._take_values
        for identity, row in rows.items():
            was_full = prefetcher.is_full and prefetcher.loaded
            try:
                values = take(row, call(row))
                inserts = self._added and self._take_additions()
            except Exception as error:
                self._raise_unless_row_fault(error)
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
            if compat.has_changed_objects(session):
                raise NotIndependent("the handler changes another object")
            self._turn += 1
            if (was_full and prefetcher.loaded > was_full) or (
                time.monotonic() > deadline and self._turn >= SMALLEST_TUNED
            ):
                return

    def _take_values(self, _row: Any, values: dict[str, Any] | None) -> dict[str, Any] | None:
        if values and not IMMUTABLE.issuperset(map(type, values.values())):
            return {name: v if type(v) in IMMUTABLE else copied(v) for name, v in values.items()}
        return values

    def _take_object(self, row: Any, _values: object) -> dict[str, Any] | None:
        session, state = self._session, instance_state(row)
        session.in_place.flag(row, forget=True)
        if not state.modified:
            return None
        values = self._rules.take_changes(self._connection, state, self._rules.model(type(row)))
        compat.mark_unchanged(state, row.__dict__, session.identity_map)
        return values

    def _take_additions(self) -> bool:
        with self._guard.watch(on=False):
            found = [
                (s.mapper.local_table, self._rules.take_addition(self._connection, s)) for s in self._added
            ]
        for table, values in found:
            self._inserts.setdefault(table, []).append(values)
        self._forget_additions()
        return True

    def _forget_additions(self) -> None:
        compat.expunge_without_cascade(self._session, self._added)
        self._added.clear()

    def _drop(self, row: Any) -> None:
        self._forget_additions()
        if self._collection.selects_objects:
            self._session.in_place.flag(row, forget=True)
            compat.mark_unchanged(instance_state(row), row.__dict__, self._session.identity_map)

    # What the handler does is checked as it happens, where it can be seen.

    @contextmanager
    def _watching(self) -> Iterator[None]:
        session = self._session
        self._prefetcher.enabled = compat.listeners(session, "do_orm_execute") == 1
        listeners: dict[str, Any] = {
            "do_orm_execute": self._on_execute,
            "transient_to_pending": self._on_add,
            "detached_to_persistent": partial(self._leave, "the handler adds a stored object"),
        }
        for event, listener in listeners.items():
            sa.event.listen(session, event, listener)
        traps = {name: partial(self._leave, f"the handler calls `session.{name}`") for name in _OTHER_METHODS}
        vars(session).update(traps)
        session.autoflush, session.on_lookup, self._guard.on_statement = False, self._on_lookup, self._on_sql
        try:
            with self._guard.watch():
                yield
        finally:
            session.on_lookup = session.on_load = self._guard.on_statement = None
            for name in traps:
                delattr(session, name)
            for event, listener in listeners.items():
                sa.event.remove(session, event, listener)

    def _leave(self, reason: str | None, *_: object, **__: object) -> NoReturn:
        raise self._guard.interrupt(NotIndependent(reason))

    def _on_execute(self, execution: orm.ORMExecuteState) -> None:
        prefetcher = self._prefetcher
        if prefetcher.busy or not self._loaded:
            self._selecting_window = not (execution.is_relationship_load or execution.is_column_load)
            self._selecting_window &= not prefetcher.busy or prefetcher.starts_from_window
            return
        if not execution.is_select or not isinstance(execution.statement, sa.Select | sa.CompoundSelect):
            self._leave("the handler sends textual SQL, or writes by SQL")
        follows_object = execution.is_relationship_load or execution.is_column_load
        if compat.has_options(execution.statement) and not follows_object:
            self._leave("the handler's query has options, which would stay on objects that rows share")
        if execution.lazy_loaded_from and not execution.is_column_load:
            self._note_read()
            link: Any = execution.loader_strategy_path[-1]  # type: ignore[index]
            self._refuse_walked(link.mapper, "the handler reads")
            try:
                self._columns_relied_on |= prefetcher.load(
                    link, execution.lazy_loaded_from, self._rows[self._turn :]
                )
            except Exception as error:
                self._raise_unless_row_fault(error)
                self._leave(None)
        self._selecting_window = False

    def _on_sql(self, sent: Statement) -> None:
        try:
            self._rules.check_read(self._connection, sent, of_window=self._selecting_window)
        except NotIndependent as found:
            self._leave(found.reason)
        self._tables_read.update(sent.words.names)
        self._selecting_window = False
        if self._loaded:
            self._note_read()

    def _on_lookup(self, mapper: orm.Mapper[Any]) -> None:
        self._refuse_walked(mapper, "the handler reads")
        if self._loaded:
            self._note_read()

    def _refuse_walked(self, mapper: orm.Mapper[Any], who: str) -> None:
        if any(table.name.lower() == self._rules.table for table in mapper.tables):
            self._leave(f"{who} {self._rules.table} beyond the row in hand")

    def _note_read(self) -> None:
        """The reference loop would flush here. Make sure that the handler cannot tell that we do not."""
        if self._handler_reads:
            return
        self._handler_reads = True
        for cls in set(map(type, self._rows)) if self._collection.selects_objects else ():
            model = self._rules.model(cls)
            if model.has_events or model.version or self._rules.counts_updates:
                self._leave("the handler queries, and each flush before a query shows in its row")
            self._columns_relied_on.update(model.generated)
            for row in self._rows[self._turn :] if model.generated else ():
                if type(row) is cls and (
                    names := instance_state(row).unmodified_intersection(model.generated)
                ):
                    orm.Session.expire(self._session, row, names)

    def _on_add(self, _session: object, instance: object) -> None:
        state = instance_state(instance)
        self._added.append(state)
        trap = partial(self._leave, "the handler reads an attribute that only a flush gives an added object")
        compat.on_reading(state, state.mapper.columns.keys(), trap)

    # The rest is checked once, before anything is written.

    def _check_window(self) -> None:
        session, rules, collection = self._session, self._rules, self._collection
        session.in_place.flag_all()
        if compat.has_changed_objects(session):
            raise NotIndependent("the handler changes another object")
        if session.info != session.kept_info:
            raise NotIndependent("the handler keeps state in `session.info`")
        if name := self._prefetcher.unmapped_attribute():
            raise NotIndependent(f"`{name}` is kept on an object that rows may share")
        for table in self._inserts:
            if table.name.lower() in self._tables_read:
                raise NotIndependent(f"the handler adds rows to {table.name}, which the batch also reads")
        for name in set().union(*(values for _, values in self._writes)):
            column = collection.writable(name)
            if column.name.lower() in rules.referenced:
                raise NotIndependent(f"a foreign key refers to `{name}`, which the handler changes")
            if not self._columns_relied_on.isdisjoint([name, column.name]):
                raise NotIndependent(f"the handler changes `{name}`, and loads what depends on it")
        reaches_out = (
            self._handler_reads or self._inserts or collection.reads_others or collection.loads_others
        )
        if rules.triggers.hidden and reaches_out:
            raise NotIndependent(
                f"without the TRIGGER privilege, this role cannot see those of {rules.table}"
            )

    def _end_early(self, identities: list[KeyValue]) -> None:
        if self._turn < len(identities):
            # A row whose key the application has just changed can have been loaded out of order.
            order = self._window.lock_after(self._connection, None, among=set(identities))
            if list(order) != identities:
                raise faults.TooMany(self._turn)
            self._outcome.ended_at = order[identities[self._turn - 1]]
            self._outcome.unreached = set(identities[self._turn :])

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
            self._raise_unless_row_fault(error)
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
                    self._raise_unless_row_fault(error)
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
                raise faults.TooMany(min(max(settled, limit / 4), self._turn) * 0.6)
            self._outcome.load = max(self._outcome.load, self._guard.savepoints / (limit * 0.6))
        self._connection.exec_driver_sql(_SAVEPOINT)  # The commit releases them all.

    def _roll_back(self, error: BaseException) -> None:
        try:
            self._connection.exec_driver_sql(f"ROLLBACK TO {_SAVEPOINT}")
        except Exception:
            raise WindowFailed(error) from None  # The error took the whole transaction with it.
        self._guard.error = None

    def _raise_unless_row_fault(self, error: BaseException) -> None:
        self._guard.raise_if_not_the_rows_fault()
        if faults.classify(self._collection.dialect, error) is not Fault.ROW:
            raise error
