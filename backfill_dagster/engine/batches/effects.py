"""One batch of effects. For each row: commit a claim, perform holding no lock, then confirm.

The claim also moves the cursor and lists the row as in doubt, so a kill leaves nothing to repair.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import sqlalchemy as sa

from backfill_dagster.backfill import EffectBackfill
from backfill_dagster.database import faults, keys
from backfill_dagster.database.catalog import Catalog
from backfill_dagster.database.connect import end_read, roll_back
from backfill_dagster.database.dialects.base import Fault
from backfill_dagster.database.faults import BatchTimeout
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.database.statements import Statement
from backfill_dagster.database.writing.bulk_update import Write, Writer
from backfill_dagster.database.writing.changes import RowCaller
from backfill_dagster.database.writing.session import BatchSession, batch_session
from backfill_dagster.database.writing.unlocked_row import UnlockedRow
from backfill_dagster.engine.batches.independence import Independence, NotIndependent
from backfill_dagster.engine.batches.pipeline import Attempt, Committed
from backfill_dagster.engine.batches.user_code import batch_hook
from backfill_dagster.engine.transient_errors import retry_transient
from backfill_dagster.engine.worker import Worker
from backfill_dagster.errors import NotPerformed
from backfill_dagster.state import failures
from backfill_dagster.state.counters import Counters
from backfill_dagster.state.failures import Failure
from backfill_dagster.state.lease import Checkpoint, LeaseLost
from backfill_dagster.state.ledger import Ledger

CLAIMED = "The worker stopped after claiming this row and before confirming it."
EARLIER_DOUBT = "An earlier run left this row in doubt."
UNSAVED = "The effect was performed, but its changes were not saved: "


class EffectBatches:
    def __init__(self, worker: Worker, after_row: Callable[[Committed], bool]) -> None:
        """`after_row` hears of each row, and returns True to end the batch early."""
        self._worker, self._connection, self._after_row = worker, worker.connection, after_row
        self._backfill = cast("EffectBackfill", worker.backfill)
        self._ledger = Ledger(worker.run, self._backfill.ledger_scope)
        self._caller = RowCaller(self._backfill.perform, worker.collection, worker.connection.dialect)
        self._catalog = Catalog(worker.database.dialect)
        with worker.database.reading() as connection:
            self._rules = Independence(connection, worker.collection, self._catalog)
        self._writer = Writer(worker.collection)
        # These transactions hold only our own rows when they meet a lock, so they may wait.
        self._limits = replace(worker.limits, lock=worker.settings.lock_timeout)

    def run_batch(self, attempt: Attempt) -> Committed:
        worker, started = self._worker, time.monotonic()
        with worker.transaction(self._limits):
            checkpoint = worker.lease.open(self._connection)
            if early := worker.ends_here(checkpoint):
                return Committed(last=early == "finished", stopped=early == "stopped")
            window = worker.windows.after(self._connection, checkpoint.cursor, attempt.size)
            rows = self._rows_of(window)
            claimed = self._ledger.confirmed(self._connection, list(rows))
            self._hook("before_batch")
            worker.close(checkpoint, Counters(), None, finished=False)

        passed: list[KeyValue] = []
        for identity, key in rows.items():
            if identity in claimed and (claimed[identity] or not self._backfill.idempotent):
                passed.append(identity)
                continue
            if not retry_transient(worker.database, partial(self._claim, identity, key, passed, claimed)):
                return Committed(stopped=True)
            passed = []
            if self._after_row(self._perform(window, identity)):
                return Committed()

        with worker.transaction(self._limits):
            checkpoint = worker.lease.open(self._connection)
            gone = [identity for identity in window.retried if identity not in rows]
            counters = (
                Counters(batches=int(bool(rows))) + self._pass_over(passed, claimed) + self._clear(gone)
            )
            self._hook("after_batch")
            worker.close(checkpoint, counters, window.upper, finished=window.last)
        return Committed(counters, rows=len(rows), seconds=time.monotonic() - started, last=window.last)

    def _rows_of(self, window: Window) -> dict[KeyValue, KeyValue]:
        """Each row's identity and walked key, in order."""
        width = len(window.collection.identity.columns)
        select = window.identities.add_columns(*(column.label(None) for column in window.collection.key.raw))
        return {row[:width]: row[width:] for row in self._connection.execute(select)}

    def _hook(self, name: str) -> None:
        with batch_session(self._worker.guard) as session:
            self._backfill.session = session
            batch_hook(self._backfill, session, name)

    def _clear(self, identities: list[KeyValue]) -> Counters:
        return failures.clear(self._connection, self._worker.run.id, identities)

    def _pass_over(self, passed: list[KeyValue], claimed: dict[KeyValue, bool]) -> Counters:
        """Count rows that are in the ledger already. One that is in doubt there is in doubt here too."""
        confirmed = [identity for identity in passed if claimed[identity]]
        doubts = [
            Failure(identity, EARLIER_DOUBT, in_doubt=True) for identity in passed if not claimed[identity]
        ]
        counters = Counters(skipped=len(confirmed)) + self._clear(confirmed if self._worker.retrying else [])
        return counters + failures.record(self._connection, self._worker.run.id, doubts)

    def _claim(
        self, identity: KeyValue, key: KeyValue, passed: list[KeyValue], claimed: dict[KeyValue, bool]
    ) -> bool:
        worker, connection, digest = self._worker, self._connection, keys.digest(identity)
        self._claimed_before = identity in claimed
        with worker.transaction(self._limits):
            checkpoint = worker.lease.open(connection)
            if checkpoint.performing == digest:  # an earlier try committed, and its answer was lost
                return True
            if worker.ends_here(checkpoint):
                return False
            if not self._claimed_before:
                self._ledger.claim(connection, identity)
            counters = self._pass_over(passed, claimed)
            counters += failures.record(
                connection, worker.run.id, [Failure(identity, CLAIMED, in_doubt=True)]
            )
            worker.close(
                checkpoint, counters, None if worker.retrying else key, finished=False, performing=digest
            )
        return True

    def _perform(self, window: Window, identity: KeyValue) -> Committed:
        worker = self._worker
        self._opened: Checkpoint | None = None
        self._stage = "loading"
        try:
            with batch_session(worker.guard) as session:
                return self._perform_in(session, window, identity)
        except LeaseLost:
            raise
        except (Exception, BatchTimeout) as error:
            roll_back(self._connection)
            # An earlier attempt may have reached the receiver, whatever became of this one.
            nothing_left = self._stage == "loading" or isinstance(error, NotPerformed)
            failure = worker.failure(identity, error, in_doubt=self._claimed_before or not nothing_left)
            if self._stage == "saving":
                failure = replace(failure, error=UNSAVED + failure.error)
            settled = retry_transient(
                worker.database, partial(self._settle_apart, identity, Counters(), [], failure)
            )
            if (
                isinstance(error, BatchTimeout)
                or faults.classify(worker.database.dialect, error) is Fault.BUG
            ):
                self._after_row(settled)
                raise error from None
            return settled

    def _perform_in(self, session: BatchSession, window: Window, identity: KeyValue) -> Committed:
        worker, database, collection = self._worker, self._worker.database, window.collection

        def load() -> Any:
            worker.guard.reset(in_transaction=False)
            try:
                database.dialect.begin(self._connection, self._limits, write=False)
                self._row = UnlockedRow(self._connection, collection, identity)
                select = window.rows.where(collection.identity.equal_to(identity))
                row = collection.load(session, select).get(identity)
                end_read(self._connection)  # not even a read lock is held while performing
                return row
            except Exception:
                session.discard()
                roll_back(self._connection)
                raise

        row = retry_transient(database, load)
        if row is None:  # it stopped matching while we claimed it
            roll_back(self._connection)
            return retry_transient(database, partial(self._settle_apart, identity, Counters(), [], None))

        session.autoflush, self._reading = False, False
        worker.guard.on_statement = self._on_statement
        self._backfill.session = self._session = session
        self._backfill.idempotency_key = lambda _row: self._ledger.idempotency_key(identity)
        self._stage = "performing"
        with worker.watchdog.timing(), worker.guard.watch():
            try:
                values = self._caller.call(row)
                worker.guard.raise_swallowed(undone=session.is_active)
            except Exception:
                worker.guard.raise_if_not_the_rows_fault()
                raise
            self._stage = "saving"
            session.in_place.flag_all()
            changed = [instance for instance in session.dirty if session.is_modified(instance)]
            wrote_more = self._opened or session.new or session.deleted
            if (
                not wrote_more
                and len(changed) == 1
                and changed[0] is row
                and (own := self._plain_values(row))
            ):
                values, changed = own, []
            writes = [(identity, values)] if values else []
            if wrote_more or changed:
                with worker.guard.watch(on=False):
                    self._begin(write=True)
                    self._row.refuse_overwriting(values or _changed_values(row))
                session.flush()
                self._writer.write(self._connection, writes)
        done = Counters(processed=1, changed=int(bool(self._opened or writes)))
        if self._opened:  # the handler wrote more than its own columns, which cannot be replayed
            settled = self._settle(self._opened, identity, done, None)
            self._connection.commit()
            return settled
        roll_back(self._connection)
        return retry_transient(database, partial(self._settle_apart, identity, done, writes, None))

    def _plain_values(self, row: Any) -> dict[str, Any] | None:
        """Unlike a flush, writing these can be tried again on a new connection."""
        model = self._rules.model(type(row))
        with suppress(NotIndependent):
            if not (model.has_events or model.version):
                return self._rules.take_changes(self._connection, sa.inspect(row), model)
        return None

    def _on_statement(self, sent: Statement) -> None:
        self._begin(write=sent.kind != "read")
        self._begin(write=not self._catalog.only_reads(self._connection, sent))

    def _begin(self, *, write: bool) -> None:
        """Reads need no fence. The first write opens the transaction that will confirm the row."""
        if not self._opened and (write or not self._reading):
            self._reading = True
            self._worker.database.dialect.begin(self._connection, self._limits, write=write)
            if write:
                self._worker.guard.in_transaction = True
                self._opened = self._worker.lease.open(self._connection)
                self._row.lock()

    def _settle_apart(
        self, identity: KeyValue, done: Counters, writes: list[Write], failure: Failure | None
    ) -> Committed:
        with self._worker.transaction(self._limits):
            opened = self._worker.lease.open(self._connection)
            if opened.performing is None:  # an earlier try committed, and its answer was lost
                return Committed(done, [failure] if failure else [], rows=1)
            for _, values in writes:
                self._row.lock()
                self._row.refuse_overwriting(values)
            self._writer.write(self._connection, writes)
            return self._settle(opened, identity, done, failure)

    def _settle(
        self, opened: Checkpoint, identity: KeyValue, done: Counters, failure: Failure | None
    ) -> Committed:
        worker, failed = self._worker, [failure] if failure else []
        if done.processed:
            self._ledger.confirm(self._connection, identity)
        elif not (self._claimed_before or (failure and failure.in_doubt)):
            self._ledger.release(self._connection, identity)
        counters = done + self._clear([] if failure else [identity])
        counters += failures.record(self._connection, worker.run.id, failed, new_attempt=False)
        worker.close(opened, counters, None, finished=False, performing=None)
        return Committed(done, failed, rows=done.processed + len(failed))


def _changed_values(row: Any) -> dict[str, Any]:
    if isinstance(row, sa.Row):
        return {}
    return {field.key: field.loaded_value for field in sa.inspect(row).attrs if field.history.has_changes()}
