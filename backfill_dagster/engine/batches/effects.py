"""The handler of an EffectBackfill, and the state of one call of `perform`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import sqlalchemy as sa

from backfill_dagster.backfill import EffectBackfill
from backfill_dagster.database.catalog import Catalog
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.database.statements import Statement
from backfill_dagster.database.writing.bulk_update import Writer
from backfill_dagster.database.writing.changes import RowCaller
from backfill_dagster.database.writing.session import BatchSession, batch_session
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.database.writing.unlocked_row import UnlockedRow
from backfill_dagster.engine.batches.handlers import Handled, Handler
from backfill_dagster.engine.batches.independence import Independence, NotIndependent
from backfill_dagster.engine.batches.outcome import Outcome


class Claims(Protocol):
    """Surrounds the calls with their transactions. A run claims and settles each, and a dry run does not."""

    @property
    def batch_open(self) -> bool:
        """Whether an earlier batch committed `before_batch`, and died or failed before `after_batch`."""

    def carry_out(self, guard: StatementGuard, calls: list[Call]) -> Handled: ...


class EffectHandler(Handler):
    holds_locks = False
    first_size = 10
    batch_seconds = 1.0  # With no locks held, the size only sets how often the throttle is asked.

    def __init__(self, backfill: EffectBackfill, collection: Collection, claims: Claims) -> None:
        super().__init__(backfill, collection)
        self._effect, self._claims = backfill, claims
        self._tools: _Tools | None = None

    def run(self, guard: StatementGuard, window: Window, seconds: float) -> Handled:
        if self._claims.batch_open:
            # The hooks commit in pairs, so this batch only ends that one. `after_batch` may need what
            # `before_batch` keeps in memory, so that runs again, and what it writes is rolled back.
            savepoint = guard.connection.begin_nested()
            self._run_hook(guard, "before_batch")
            savepoint.rollback()
            waiting = {call.identity for call in self._calls(guard.connection, window)}
            handled = Handled(Outcome(unreached=waiting), whole=not waiting)
        else:
            self._run_hook(guard, "before_batch")
            handled = self._claims.carry_out(guard, self._calls(guard.connection, window))
        self._run_hook(guard, "after_batch")
        return handled

    def _run_hook(self, guard: StatementGuard, name: str) -> None:
        with batch_session(guard) as session:
            self._hook(session, name)

    def _calls(self, connection: sa.Connection, window: Window) -> list[Call]:
        collection, width = self._collection, len(self._collection.identity.columns)
        if self._tools is None:
            catalog = Catalog(collection.dialect)
            caller = RowCaller(self._effect.perform, collection, connection.dialect)
            rules = Independence(connection, collection, catalog)
            self._tools = _Tools(self._effect, caller, catalog, rules, Writer(collection))
        select = window.identities.add_columns(*(column.label(None) for column in collection.key.raw))
        rows = {row[:width]: row[width:] for row in connection.execute(select)}
        return [Call(self._tools, window, identity, key) for identity, key in rows.items()]


@dataclass(frozen=True)
class _Tools:
    """What all the calls of one worker share."""

    backfill: EffectBackfill
    caller: RowCaller
    catalog: Catalog
    rules: Independence
    writer: Writer


class Call:
    """One row's effect: it is loaded, performed, and then has its changes saved.

    A call that only changes plain columns of its row leaves them in `values`, which `write_values` can
    write in any later transaction. Any other write needs the session, so it begins the transaction that
    must confirm the call, and sets `writing`.
    """

    def __init__(self, tools: _Tools, window: Window, identity: KeyValue, key: KeyValue) -> None:
        self._tools, self._window, self.identity, self.key = tools, window, identity, key
        self.stage: Literal["loading", "performing", "saving"] = "loading"
        self.claimed_before = False  # An earlier call for this row may have reached the receiver.
        self.values: dict[str, Any] | None = None
        self.writing = self._reading = False

    @property
    def changed(self) -> bool:
        return self.writing or bool(self.values)

    def load(self, session: BatchSession) -> Any:
        """The row, without a lock, or None if it no longer matches."""
        collection, self._connection = self._window.collection, session.guard.connection
        self._stored = UnlockedRow(self._connection, collection, self.identity)
        select = self._window.rows.where(collection.identity.equal_to(self.identity))
        return collection.load(session, select).get(self.identity)

    def perform(
        self, session: BatchSession, row: Any, idempotency_key: str, begin: Callable[[bool], None]
    ) -> None:
        """`begin` is called before the first read, with False, and before the first write, with True."""
        guard, backfill, self._begin_transaction = session.guard, self._tools.backfill, begin
        session.autoflush, guard.on_statement = False, self._on_statement
        backfill.session, backfill.idempotency_key = session, lambda _row: idempotency_key
        self.stage = "performing"
        with guard.watch():
            try:
                values = self._tools.caller.call(row)
                guard.raise_swallowed(undone=session.is_active)
            except Exception:
                guard.raise_if_not_the_rows_fault()
                raise
            self.stage = "saving"
            self._save(session, row, values)

    def write_values(self) -> None:
        if self.values:
            self._stored.lock()
            self._stored.refuse_overwriting(self.values)
            self._tools.writer.write(self._connection, [(self.identity, self.values)])

    def _save(self, session: BatchSession, row: Any, values: dict[str, Any] | None) -> None:
        session.in_place.flag_all()
        changed = [instance for instance in session.dirty if session.is_modified(instance)]
        wrote_more = self.writing or session.new or session.deleted
        if not wrote_more and len(changed) == 1 and changed[0] is row and (own := self._plain_values(row)):
            values, changed = own, []
        if not (wrote_more or changed):
            self.values = values
            return
        with session.guard.watch(on=False):
            self._begin(write=True)
            self._stored.refuse_overwriting(values or _changed_values(row))
        session.flush()
        self._tools.writer.write(self._connection, [(self.identity, values)] if values else [])

    def _plain_values(self, row: Any) -> dict[str, Any] | None:
        rules = self._tools.rules
        model = rules.model(type(row))
        with suppress(NotIndependent):
            if not (model.has_events or model.version):
                return rules.take_changes(self._connection, sa.inspect(row), model)
        return None

    def _on_statement(self, sent: Statement) -> None:
        self._begin(write=sent.kind != "read")  # The catalog needs a transaction to judge a SELECT.
        self._begin(write=not self._tools.catalog.only_reads(self._connection, sent))

    def _begin(self, *, write: bool) -> None:
        if not self.writing and (write or not self._reading):
            self._begin_transaction(write)
            self._reading, self.writing = True, write
            if write:
                self._stored.lock()


def _changed_values(row: Any) -> dict[str, Any]:
    if isinstance(row, sa.Row):
        return {}
    return {field.key: field.loaded_value for field in sa.inspect(row).attrs if field.history.has_changes()}
