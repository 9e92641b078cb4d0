"""Processes a few rows for real, reads back what became of them, and rolls back."""

from __future__ import annotations

import json
import time
from collections import deque

from backfill_dagster.database import faults
from backfill_dagster.database.dialect import Fault
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.seal import Seal
from backfill_dagster.database.sentry import Sentry
from backfill_dagster.database.windows import Window
from backfill_dagster.dry_run import diffs
from backfill_dagster.dry_run.interception import Blocked
from backfill_dagster.dry_run.outlook import unwalked, within
from backfill_dagster.dry_run.rehearsal import Rehearsal
from backfill_dagster.dry_run.report import Sample
from backfill_dagster.engine.batches.outcome import WindowFailed
from backfill_dagster.errors import NotPerformed
from backfill_dagster.privacy import scrub
from backfill_dagster.state import failures
from backfill_dagster.status import counted

# Samples share a transaction, so that each sees those before it, but only for this long and this many.
HOLD_SECONDS = 0.25
ROWS_PER_TRANSACTION = 10
LOCKED_SECONDS = 1.0


class Sampler:
    def __init__(self, rehearsal: Rehearsal, rows: list[tuple[KeyValue, Window]]) -> None:
        self._rehearsal, self._rows, self._wanted = rehearsal, deque(rows), rehearsal.settings.samples
        secrets = rehearsal.target.secrets
        self._secrets = [*secrets, *(json.dumps(secret)[1:-1] for secret in secrets)]
        self.samples: list[Sample] = []
        self.seconds_per_row = float("inf")  # of the quickest

    def run(self) -> None:
        rehearsal, passed, waited = self._rehearsal, 0, 0.0
        while self._wants_more() and waited < LOCKED_SECONDS:
            with rehearsal.side_effects.guard("samples") as block:
                before, (identity, _) = len(self.samples), self._rows[0]
                self._current, self._began = identity, time.monotonic()
                self._failures: list[tuple[str, BaseException]] = []
                try:
                    with rehearsal.transaction() as (seal, sentry):
                        self._sample_some(seal, sentry)
                except Exception as raised:
                    error = raised.error if isinstance(raised, WindowFailed) else raised
                    if self._rows and self._rows[0][0] == self._current:
                        self._rows.popleft()
                    if faults.classify(rehearsal.dialect, error) in faults.PASSING - {Fault.SLOW}:
                        passed, waited = passed + 1, waited + time.monotonic() - self._began
                    else:
                        self.samples.append(self._failed(self._current, error))
                for key, failure in self._failures:
                    rehearsal.tell_of_failure(key, failure)
                block.rows = len(self.samples) - before
        if rehearsal.side_effects.gave_a_stand_in() and any(s.outcome == "would fail" for s in self.samples):
            rehearsal.warn(
                "Mail and HTTP got an empty stand-in reply. A sample that failed reading it, with a KeyError "
                "for instance, may well succeed in a real run."
            )
        if passed:
            rehearsal.warn(f"Sampling passed over {counted(passed, 'row')} that another transaction held.")

    def _wants_more(self) -> bool:
        return bool(self._rows) and len(self.samples) < self._wanted

    def _sample_some(self, seal: Seal, sentry: Sentry) -> None:
        seal.prepare_deferred_check()
        if seal.unchecked:
            tables = ", ".join(sorted(seal.unchecked))
            self._rehearsal.warn(f"The deferred foreign keys of {tables} took too long to check.")
        until = time.monotonic() + HOLD_SECONDS
        for _ in range(ROWS_PER_TRANSACTION):
            self._current, window = self._rows.popleft()
            self._began = time.monotonic()
            sample = self._sample(seal, sentry, self._current, window)
            if seal.breach:
                raise seal.breach
            if sample:
                self.samples.append(sample)
            if not self._wants_more() or time.monotonic() > until:
                return

    def _sample(self, seal: Seal, sentry: Sentry, identity: KeyValue, window: Window) -> Sample | None:
        """None if the row no longer needs work."""
        rehearsal, connection, collection = self._rehearsal, seal.connection, self._rehearsal.collection
        if connection.execute(collection.locking(window.identities)).first() is None:
            return None
        if rehearsal.outlook.live and (run := rehearsal.outlook.run):
            # With the row locked, the cursor tells for certain whether the live run has changed it.
            ahead = window.identities.where(within(collection, unwalked(connection, run)))
            if connection.execute(ahead).first() is None:
                return None
        before = diffs.stored_row(connection, collection, identity)
        savepoint = connection.begin_nested()
        try:
            with diffs.counting_writes(seal, collection) as writes:
                started = time.monotonic()
                outcome = rehearsal.work_on_row(sentry, window, identity)
                self.seconds_per_row = min(self.seconds_per_row, time.monotonic() - started)
            if outcome.failed:
                raise WindowFailed(outcome.failed[identity])
            seal.check_deferred()
        except Exception as raised:
            error = raised.error if isinstance(raised, WindowFailed) else raised
            if faults.classify(rehearsal.dialect, error) is not Fault.ROW:
                raise
            try:
                if savepoint.is_active:  # a failed flush rolls it back
                    savepoint.rollback()
            except Exception:
                raise error from None  # it took the whole transaction with it
            return self._failed(identity, error)
        savepoint.commit()
        after = diffs.stored_row(connection, collection, identity)
        changes = diffs.changes_between(before, after, self._secrets)
        return Sample(
            key=self._label(identity),
            outcome="changed" if changes else "no change" if after else "deleted",
            changes=changes,
            still_matches=connection.execute(window.identities).first() is not None,
            other_writes=writes,
        )

    def _failed(self, identity: KeyValue, error: BaseException) -> Sample:
        rehearsal, key = self._rehearsal, self._label(identity)
        if blocked := _blocked_in(error):
            stopped = f"The dry run stopped it at a side effect ({blocked.escape.kind})."
            return Sample(key=key, outcome="blocked", error=stopped)
        fault = faults.classify(rehearsal.dialect, error)
        if fault is Fault.SLOW:
            stopped = f"The dry run cut a statement off after {rehearsal.limits.statement:g} s."
            return Sample(key=key, outcome="blocked", error=stopped)
        described = rehearsal.describe(error)
        if fault is not Fault.ROW:
            rehearsal.warn(f"A real run would stop with an error. {described}")
        else:
            self._failures.append((failures.label(identity), error))
            if rehearsal.ledger and not isinstance(error, NotPerformed):
                rehearsal.warn("A row whose `perform` raises anything but NotPerformed is left in doubt.")
        return Sample(key=key, outcome="would fail", error=described)

    def _label(self, identity: KeyValue) -> str:
        return diffs.cut(scrub(failures.label(identity), self._secrets))


def _blocked_in(error: BaseException | None) -> Blocked | None:
    """Clients wrap the errors that they meet."""
    for _ in range(20):
        if error is None or isinstance(error, Blocked):
            return error
        error = error.__cause__ or error.__context__
    return None
