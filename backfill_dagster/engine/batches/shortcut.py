"""The plain lane, less its own two statements for each row: the window is read once and written once.

Each row still has an empty session, and all else that it does is sent in its turn. While no statement can
reach the walked table, nothing can tell that its rows were read early and are written late. At the first
one that might, and at any error, all is rolled back and the plain lane takes the window.
"""

import time
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm.attributes import instance_state

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.database.statements import Statement
from backfill_dagster.database.writing import commit_listeners
from backfill_dagster.database.writing.bulk_update import Writer
from backfill_dagster.database.writing.changes import RowCaller
from backfill_dagster.database.writing.session import BatchSession, run_hook
from backfill_dagster.engine.batches.independence import Independence, NotIndependent, copied_values
from backfill_dagster.engine.batches.outcome import Outcome, end_early, fit_in_memory, roll_back

_FLUSH_EVENTS = [f"{when}_{what}" for when in ("before", "after") for what in ("insert", "update", "delete")]


class Shortcut:
    def __init__(
        self, caller: RowCaller, rules: Independence, writer: Writer, session: BatchSession, window: Window
    ) -> None:
        self._caller, self._rules, self._writer = caller, rules, writer
        self._session, self._guard, self._connection = session, session.guard, session.guard.connection
        self._window, self._collection = window, window.collection
        self._writes: dict[KeyValue, dict[str, Any]] = {}
        self._changed: set[KeyValue] = set()
        self._names_in_window: set[str] | None = None
        self._identity: KeyValue = ()  # Of the row in hand.
        self._object: Any = None

    def run(self, deadline: float) -> Outcome:
        """Raises NotIndependent with nothing done. It has a reason if later windows would fare no better."""
        session, guard = self._session, self._guard
        if not self._rules.may_read_ahead(self._connection):
            raise NotIndependent("the window cannot be read ahead")
        if session.objection() or any(self._collection.table in s.mapper.tables for s in session.kept):
            raise NotIndependent("a listener or `before_batch` has its own view of the rows")
        outcome = Outcome(load=fit_in_memory(self._connection, self._window))
        savepoint = self._connection.begin_nested()
        sa.event.listen(session, "before_flush", self._take_changes)
        try:
            self._handle(outcome, savepoint, deadline)
        except (NotIndependent, Exception) as error:
            found = guard.interruption or error
            if not isinstance(found, NotIndependent):
                guard.raise_unless_row_fault(error)
            guard.interruption = guard.on_statement = None
            commit_listeners.rolled_back(self._connection)
            roll_back(session, savepoint, error)
            raise NotIndependent(found.reason if isinstance(found, NotIndependent) else None) from None
        finally:
            guard.on_statement = None
            sa.event.remove(session, "before_flush", self._take_changes)
        savepoint.commit()
        return outcome

    def _handle(self, outcome: Outcome, savepoint: sa.NestedTransaction, deadline: float) -> None:
        session, collection = self._session, self._collection
        self._guard.on_statement = self._on_statement
        with self._guard.watch():
            rows = collection.lock_and_load(session, self._window.rows)
        if collection.selects_objects:
            compat.expunge_without_cascade(session, list(map(instance_state, rows.values())))
        for identity, row in rows.items():
            if outcome.processed and time.monotonic() > deadline:
                break
            session.empty()
            self._take_turn(identity, row)
            if session.gave_connection or not savepoint.is_active:
                raise NotIndependent("the handler takes the session's connection")
            outcome.processed += 1
        if commit_listeners.any_held(self._connection) or session.objection(besides=["before_flush"]):
            raise NotIndependent("the handler adds a listener")
        session.empty()
        end_early(self._connection, self._window, outcome, list(rows), outcome.processed)
        assigned = {collection.column(name).name.lower() for name in set().union(*self._writes.values())}
        if assigned & (self._rules.referenced | self._rules.referring):
            raise NotIndependent("a foreign key would be checked out of turn")
        self._writer.write(self._connection, list(self._writes.items()))
        outcome.changed = len(self._changed | self._writes.keys())

    def _take_turn(self, identity: KeyValue, row: Any) -> None:
        session, self._identity = self._session, identity
        if self._collection.selects_objects:
            state, self._object = instance_state(row), row
            if state.mapper.version_id_col is not None:
                raise NotIndependent("a flush does more to the row than to write it")
            session.add(row)
            session.own.add(state)
            session.in_place.remember(row)
        if values := run_hook(session, lambda: self._caller.call(row)):
            self._writes[identity] = copied_values(values)

    def _take_changes(self, *_: object) -> None:
        """Keep the row's plain columns out of a flush, and leave the object as that flush would."""
        session, row = self._session, self._object
        for mapper in {instance_state(it).mapper for it in (*session.new, *session.dirty, *session.deleted)}:
            if compat.listeners(mapper, *_FLUSH_EVENTS):
                raise self._guard.interrupt(NotIndependent("a mapper event could see or change the row"))
        if row is None or not (state := instance_state(row)).modified or row not in session:
            return
        model, old_values = self._rules.model(type(row)), compat.old_values(state)
        try:
            if not (values := model.new_values(state)):
                return  # The flush sends nothing for them either.
            if self._identity in self._writes or session.in_nested_transaction():
                raise NotIndependent("a flush of the row may not be its last word")
        except NotIndependent as found:
            raise self._guard.interrupt(found) from None
        self._writes[self._identity] = values
        for name in old_values.keys() & model.plain.keys() & state.dict.keys():
            del old_values[name]
        if generated := state.unmodified_intersection(model.generated):
            session.expire(row, generated)  # Reading one now takes a statement on the walked table.
        if not old_values:
            compat.mark_unchanged(state, session)

    def _on_statement(self, sent: Statement) -> None:
        try:
            if self._names_in_window is None:
                self._names_in_window = set(sent.words.names)
                self._rules.check_read(self._connection, sent, of_window=True)
            elif not self._identity:
                raise NotIndependent("loading the rows takes several statements")
            elif sent.kind == "write":
                self._rules.check_write(self._connection, sent, self._names_in_window)
                self._changed.add(self._identity)
            elif not sent.sql.startswith("ROLLBACK TO"):  # A flush that fails sends this.
                self._rules.check_read(self._connection, sent, of_window=False)
        except NotIndependent as found:
            raise self._guard.interrupt(found) from None
