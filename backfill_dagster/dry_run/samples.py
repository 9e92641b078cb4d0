"""Processes a few rows for real, reads back what became of them, and rolls back."""

import json
import time
from collections import deque

from backfill_dagster.database import faults
from backfill_dagster.database.dialects.base import Fault
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading import row_policies
from backfill_dagster.database.reading.private_columns import HIDDEN
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.database.rollback_only import RollbackOnlyTransaction
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.dry_run import diffs
from backfill_dagster.dry_run.interception import Blocked
from backfill_dagster.dry_run.remaining_work import within
from backfill_dagster.dry_run.report import Sample
from backfill_dagster.dry_run.runner import DryRunner
from backfill_dagster.engine.batches.outcome import WindowFailed
from backfill_dagster.errors import NotPerformed, RetryLater
from backfill_dagster.privacy import scrub
from backfill_dagster.state import failures
from backfill_dagster.state.shards import unwalked_ranges
from backfill_dagster.status import counted

# Samples share a transaction, so that each sees those before it, but only for this long and this many.
HOLD_SECONDS = 0.25
ROWS_PER_TRANSACTION = 10
LOCKED_SECONDS = 1.0


class Sampler:
    def __init__(self, runner: DryRunner, rows: list[tuple[KeyValue, Window]]) -> None:
        self._runner, self._rows, self._wanted = runner, deque(rows), runner.settings.samples
        secrets = runner.target.secrets
        self._secrets = [*secrets, *(json.dumps(secret)[1:-1] for secret in secrets)]
        self.samples: list[Sample] = []
        self._doubted: list[BaseException] = []  # Whose fault these are depends on the other samples.
        self.seconds_per_row = float("inf")  # The quickest sample sets this.

    def run(self) -> None:
        runner, passed, waited = self._runner, 0, 0.0
        while self._wants_more() and waited < LOCKED_SECONDS:
            with runner.side_effects.guard("samples") as block:
                before, (identity, _) = len(self.samples), self._rows[0]
                self._current, self._began = identity, time.monotonic()
                self._failures: list[tuple[str, BaseException]] = []
                try:
                    with runner.transaction() as (transaction, guard):
                        self._sample_some(transaction, guard)
                except Exception as raised:
                    error = raised.error if isinstance(raised, WindowFailed) else raised
                    if self._rows and self._rows[0][0] == self._current:
                        self._rows.popleft()
                    if faults.classify(runner.dialect, error) in faults.PASSING - {Fault.SLOW}:
                        passed, waited = passed + 1, waited + time.monotonic() - self._began
                    else:
                        self.samples.append(self._failed(self._current, error))
                for key, failure in self._failures:
                    runner.tell_of_failure(key, failure)
                block.rows = len(self.samples) - before
        for doubted in self._doubted:
            if not runner.is_a_rows_fault(doubted):
                runner.warn(f"A real run would stop with an error. {runner.describe(doubted)}")
        if runner.side_effects.gave_a_stand_in() and any(s.outcome == "would fail" for s in self.samples):
            runner.warn(
                "Mail and HTTP got an empty stand-in reply. A sample that failed reading it, with a KeyError "
                "for instance, may well succeed in a real run."
            )
        self._suggest_preserving()
        if passed:
            runner.warn(f"Sampling passed over {counted(passed, 'row')} that another transaction held.")

    def _suggest_preserving(self) -> None:
        collection = self._runner.collection
        changed = {change.column.lower() for sample in self.samples for change in sample.changes}
        changed -= {column.name.lower() for column in collection.preserved.values()}
        if names := [name for name, c in collection.self_updating.items() if c.name.lower() in changed]:
            listed = repr(tuple(sorted({*names, *collection.preserved}))).replace("'", '"')
            self._runner.warn(
                f"Every update changes {', '.join(sorted(names))} too, so the rows would look just edited. "
                f"To keep that from happening, set `preserve = {listed}`."
            )

    def _wants_more(self) -> bool:
        return bool(self._rows) and len(self.samples) < self._wanted

    def _sample_some(self, transaction: RollbackOnlyTransaction, guard: StatementGuard) -> None:
        transaction.prepare_deferred_check()
        if transaction.unchecked:
            tables = ", ".join(sorted(transaction.unchecked))
            self._runner.warn(f"The deferred foreign keys of {tables} took too long to check.")
        until = time.monotonic() + HOLD_SECONDS
        for _ in range(ROWS_PER_TRANSACTION):
            self._current, window = self._rows.popleft()
            self._began = time.monotonic()
            sample = self._sample(transaction, guard, self._current, window)
            if transaction.breach:
                raise transaction.breach
            if sample:
                self.samples.append(sample)
            if not self._wants_more() or time.monotonic() > until:
                return

    def _sample(
        self,
        transaction: RollbackOnlyTransaction,
        guard: StatementGuard,
        identity: KeyValue,
        window: Window,
    ) -> Sample | None:
        """None if the row no longer needs work."""
        runner, connection, collection = self._runner, transaction.connection, self._runner.collection
        if connection.execute(collection.locking(window.identities)).first() is None:
            error = row_policies.unlockable(connection, window).get(identity)
            return self._failed(identity, error) if error else None
        if runner.remaining.live and (run := runner.remaining.run):
            # With the row locked, the cursor tells for certain whether the live run has changed it.
            ahead = window.identities.where(within(collection, unwalked_ranges(connection, run.id)))
            if connection.execute(ahead).first() is None:
                return None
        before = diffs.stored_row(connection, collection, identity)
        runner.private_texts += runner.private.texts_in(before)
        savepoint = connection.begin_nested()
        row = collection.identity.equal_to(identity)
        try:
            runner.private_texts += (plain := runner.private.texts_where(connection, row))
            with diffs.counting_writes(transaction, collection) as writes:
                started = time.monotonic()
                outcome = runner.work(guard, window)
                self.seconds_per_row = min(self.seconds_per_row, time.monotonic() - started)
            if outcome.failed:
                raise WindowFailed(outcome.failed[identity])
            transaction.check_deferred()
        except Exception as raised:
            error = raised.error if isinstance(raised, WindowFailed) else raised
            if faults.classify(runner.dialect, error) is not Fault.ROW:
                raise
            try:
                if savepoint.is_active:  # A failed flush has rolled it back already.
                    savepoint.rollback()
            except Exception:
                raise error from None  # The error took the whole transaction with it.
            return self._failed(identity, error)
        savepoint.commit()
        after = diffs.stored_row(connection, collection, identity)
        plain += runner.private.texts_where(connection, row)
        changes = diffs.changes_between(before, after, runner.private, [*self._secrets, *plain])
        return Sample(
            key=self._label(identity),
            outcome="changed" if changes else "no change" if after else "deleted",
            changes=changes,
            still_matches=connection.execute(window.identities).first() is not None,
            other_writes=writes,
        )

    def _failed(self, identity: KeyValue, error: BaseException) -> Sample:
        runner, key = self._runner, self._label(identity)
        if blocked := _blocked_in(error):
            stopped = f"The dry run stopped it at a side effect ({blocked.call.kind})."
            return Sample(key=key, outcome="blocked", error=stopped)
        fault = faults.classify(runner.dialect, error)
        if fault is Fault.SLOW:
            stopped = f"The dry run cut a statement off after {runner.limits.statement:g} s."
            return Sample(key=key, outcome="blocked", error=stopped)
        described = runner.describe(error)
        if fault is not Fault.ROW:
            self._doubted.append(error)
        elif runner.ledger and isinstance(error, RetryLater):
            return Sample(
                key=key, outcome="blocked", error=f"A real run would wait and call again. {described}"
            )
        else:
            self._failures.append((failures.label(identity), error))
            if runner.ledger and not isinstance(error, NotPerformed):
                runner.warn("A row whose `perform` raises anything but NotPerformed is left in doubt.")
        return Sample(key=key, outcome="would fail", error=described)

    def _label(self, identity: KeyValue) -> str:
        if any(map(self._runner.private.hides, self._runner.collection.identity.names)):
            return HIDDEN
        return diffs.cut(scrub(failures.label(identity), self._secrets))


def _blocked_in(error: BaseException | None) -> Blocked | None:
    """Clients wrap the errors that they meet."""
    for _ in range(20):
        if error is None or isinstance(error, Blocked):
            return error
        error = error.__cause__ or error.__context__
    return None
