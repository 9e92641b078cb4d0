"""Makes each effect happen at most once: commit a claim, perform holding no lock, then settle.

The claim also moves the pass and lists the row as in doubt, so a kill leaves nothing to repair.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from backfill_dagster.database import faults, keys
from backfill_dagster.database.connect import end_read, roll_back
from backfill_dagster.database.dialects.base import Fault
from backfill_dagster.database.faults import BatchTimeout
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.writing.session import BatchSession, batch_session
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.engine.batches.effects import Call
from backfill_dagster.engine.batches.handlers import Handled
from backfill_dagster.engine.batches.outcome import Outcome
from backfill_dagster.engine.batches.worker import BatchResult, Worker
from backfill_dagster.engine.transient_errors import retry_transient
from backfill_dagster.errors import NotPerformed
from backfill_dagster.state import failures
from backfill_dagster.state.counters import Counters
from backfill_dagster.state.failures import Failure
from backfill_dagster.state.lease import Checkpoint, LeaseLost
from backfill_dagster.state.ledger import Ledger

CLAIMED = "The worker stopped after claiming this row and before confirming it."
EARLIER_DOUBT = "An earlier run left this row in doubt."
UNSAVED = "The effect was performed, but its changes were not saved: "


class LedgerClaims:
    def __init__(
        self,
        worker: Worker,
        batch_fence: Callable[[], Checkpoint],
        between_transactions: Callable[[], AbstractContextManager[None]],
        after_row: Callable[[BatchResult], bool],
    ) -> None:
        """The pipeline lends its batch's checkpoint, and a way to step out of the batch's transaction."""
        self._worker, self._connection, self._limits = worker, worker.connection, worker.waiting_limits
        self._batch_fence, self._between_transactions = batch_fence, between_transactions
        self._after_row = after_row
        self._ledger = Ledger(worker.run, getattr(worker.backfill, "ledger_scope", ""))
        self._idempotent = getattr(worker.backfill, "idempotent", False)

    @property
    def batch_open(self) -> bool:
        return self._batch_fence().batch_open

    def carry_out(self, guard: StatementGuard, calls: list[Call]) -> Handled:
        identities = [call.identity for call in calls]
        claimed = self._ledger.confirmed(guard.connection, identities)
        passed: dict[KeyValue, bool] = {}  # Rows that need no call, which the next commit records.
        settled, ending = 0, False
        with self._between_transactions():
            for call in calls:
                call.claimed_before = call.identity in claimed
                if call.claimed_before and (claimed[call.identity] or not self._idempotent):
                    passed[call.identity] = claimed[call.identity]
                    continue
                if ending or not retry_transient(self._worker.database, partial(self._claim, call, passed)):
                    break
                result = self._perform(call)
                result.counters += Counters(skipped=sum(passed.values()))
                settled, passed, ending = settled + len(passed) + 1, {}, self._after_row(result)
            if passed and settled + len(passed) == len(calls):
                with self._worker.fenced(self._limits) as opened:
                    self._worker.advance(opened, self._pass_over(passed), calls[-1].key, len(passed))
                self._after_row(BatchResult(Counters(skipped=sum(passed.values())), rows=len(passed)))
                settled = len(calls)
        # The checkpoint leaves these rows' entries alone, and drops those of retried rows that are gone.
        return Handled(Outcome(unreached=set(identities)), whole=settled == len(calls), settled=settled)

    def _pass_over(self, passed: dict[KeyValue, bool]) -> Counters:
        """Count rows that are in the ledger already. One that is in doubt there is in doubt here too."""
        run_id = self._worker.run.id
        confirmed = [identity for identity in passed if passed[identity]]
        doubts = [
            Failure(identity, EARLIER_DOUBT, in_doubt=True) for identity in passed if not passed[identity]
        ]
        counters = Counters(skipped=len(confirmed)) + failures.clear(self._connection, run_id, confirmed)
        return counters + failures.record(self._connection, run_id, doubts)

    def _claim(self, call: Call, passed: dict[KeyValue, bool]) -> bool:
        """False if a stop has been requested."""
        worker, digest = self._worker, keys.digest(call.identity)
        with worker.fenced(self._limits) as opened:
            if opened.performing == digest:  # An earlier try committed, and its answer was lost.
                return True
            if opened.stop_requested:
                return False
            if not call.claimed_before:
                self._ledger.claim(self._connection, call.identity)
            doubt = Failure(call.identity, CLAIMED, in_doubt=True)
            counters = self._pass_over(passed) + failures.record(self._connection, worker.run.id, [doubt])
            worker.advance(opened, counters, call.key, len(passed) + 1, performing=digest)
        return True

    def _perform(self, call: Call) -> BatchResult:
        worker = self._worker
        try:
            with batch_session(worker.guard) as session:
                return self._perform_in(session, call)
        except LeaseLost:
            raise
        except (Exception, BatchTimeout) as error:
            nothing_left = call.stage == "loading" or isinstance(error, NotPerformed)
            failure = worker.failure(call.identity, error, in_doubt=call.claimed_before or not nothing_left)
            if call.stage == "saving":
                failure = replace(failure, error=UNSAVED + failure.error)
            result = self._settle_apart(call, Counters(), failure)
            if (
                isinstance(error, BatchTimeout)
                or faults.classify(worker.database.dialect, error) is Fault.BUG
            ):
                self._after_row(result)
                raise error from None
            return result

    def _perform_in(self, session: BatchSession, call: Call) -> BatchResult:
        worker, fence = self._worker, []

        def begin(write: bool) -> None:
            worker.database.dialect.begin(self._connection, self._limits, write=write)
            if write:  # Reads need no fence.
                worker.guard.in_transaction = True
                fence.append(worker.lease.open(self._connection))

        row = retry_transient(worker.database, partial(self._load, session, call))
        if row is None:  # It stopped matching while it was being claimed.
            return self._settle_apart(call, Counters(), None)
        with worker.watchdog.timing():
            call.perform(session, row, self._ledger.idempotency_key(call.identity), begin)
        done = Counters(processed=1, changed=int(call.changed))
        if not fence:
            return self._settle_apart(call, done, None)
        result = self._settle(fence[0], call, done, None)
        self._connection.commit()
        return result

    def _load(self, session: BatchSession, call: Call) -> Any:
        self._worker.guard.reset(in_transaction=False)
        try:
            self._worker.database.dialect.begin(self._connection, self._limits, write=False)
            row = call.load(session)
            end_read(self._connection)  # Not even a read lock is held during the call.
        except Exception:
            session.discard()
            roll_back(self._connection)
            raise
        return row

    def _settle_apart(self, call: Call, done: Counters, failure: Failure | None) -> BatchResult:
        """Settle in a new transaction, which can be tried again on a new connection."""

        def settle() -> BatchResult:
            with self._worker.fenced(self._limits) as opened:
                if opened.performing is None:  # An earlier try committed, and its answer was lost.
                    return BatchResult(done, [failure] if failure else [], rows=1)
                if done.processed:
                    call.write_values()
                return self._settle(opened, call, done, failure)

        roll_back(self._connection)
        return retry_transient(self._worker.database, settle)

    def _settle(self, opened: Checkpoint, call: Call, done: Counters, failure: Failure | None) -> BatchResult:
        connection, run_id, failed = self._connection, self._worker.run.id, [failure] if failure else []
        if done.processed:
            self._ledger.confirm(connection, call.identity)
        elif not (call.claimed_before or (failure and failure.in_doubt)):
            self._ledger.release(connection, call.identity)
        counters = done + failures.clear(connection, run_id, [] if failure else [call.identity])
        counters += failures.record(connection, run_id, failed, new_attempt=False)
        self._worker.close(opened, counters, performing=None)
        return BatchResult(done, failed, rows=done.processed + len(failed))
