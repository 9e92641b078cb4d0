"""Times real batches, rolled back, and scales them up as the loop would behave."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from backfill_dagster.backfill import overrides
from backfill_dagster.database import faults
from backfill_dagster.database.connect import STATE_LIMITS
from backfill_dagster.database.faults import TooMany
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.windows import (
    SCAN_ROWS,
    RangeWindows,
    Window,
    Windows,
    index_serves_filter,
    windows_for,
)
from backfill_dagster.dry_run.interception import unintercepted
from backfill_dagster.dry_run.report import Duration
from backfill_dagster.dry_run.rollback_only import rollback_only
from backfill_dagster.dry_run.runner import DryRunner
from backfill_dagster.dry_run.sample_rows import SampleRows
from backfill_dagster.engine.batches.call_rate import MARGIN
from backfill_dagster.engine.batches.calls import GROUP_SECONDS, LARGEST_GROUP
from backfill_dagster.engine.batches.effects import rows_in_bulk
from backfill_dagster.engine.batches.outcome import WindowFailed
from backfill_dagster.engine.garbage_collection import rare_garbage_collection
from backfill_dagster.policy.lock_budget import GAP_SHARE, HOLD_SECONDS, LockBudget
from backfill_dagster.policy.sizing import SMALLEST_TUNED, Sizer

# What a dry run cannot issue, in units of one keyed statement.
FENCE_STATEMENTS = 8  # opening and closing a batch
LEDGER_STATEMENTS = 4  # claiming and confirming a call, beyond what the dry run does
LEDGER_STATEMENTS_PER_ROW = 0.3  # of rows that are claimed together
EFFECTS_PER_TRANSACTION = 10
SCANS_PER_STRETCH = 3  # the horizon, the search for matches, and the batch's own read


@dataclass(frozen=True)
class _Timed:
    rows: int
    seconds: float
    size: int
    cursor: KeyValue | None = None
    upper: KeyValue | None = None


class Timer:
    def __init__(self, runner: DryRunner, sample_rows: SampleRows, seconds: float) -> None:
        self._runner, self._sample_rows, self._seconds = runner, sample_rows, seconds
        self._timed: list[_Timed] = []
        self._in_bulk = bool(runner.ledger) and overrides(runner.backfill, "perform_batch")
        self._sizer = Sizer(
            rows_in_bulk(runner.settings) if self._in_bulk else runner.settings.batch_size,
            total=runner.remaining.count.rows * (not runner.dialect.single_writer),
        )
        self._failed_batch = False
        self._window: Window | None = None
        self.tried = self.failed = 0

    def estimate(self, rows: int, sampled_seconds_per_row: float) -> Duration | None:
        runner = self._runner
        if not self._sample_rows.rows:
            return None
        self._measure_statements()
        self._deadline = time.monotonic() + self._seconds
        with rare_garbage_collection():
            runner.seconds_in_calls = 0
            if self._in_bulk:
                self._time_batches(0)
            elif runner.ledger:
                self._time_effects()
            else:
                self._time_batches(sampled_seconds_per_row)
        if not self._timed:
            return None
        steady = self._timed[1:] or self._timed  # The first batch is slow, because it fills caches.
        steady = [batch for batch in steady if batch.size * 3 >= max(b.size for b in steady)]
        per_row = sum(batch.seconds for batch in steady) / sum(batch.rows for batch in steady)
        commit = self._commit
        per_batch = FENCE_STATEMENTS * self._statement + commit
        given, rows = runner.settings.batch_size, max(rows, 1)
        if runner.ledger:
            per_row, sizes = self._seconds_per_effect(per_row, rows), runner.handler.sizes(runner.settings)
            size = sizes.fixed or max(SMALLEST_TUNED, int((sizes.seconds or 0) / per_row))
            work, batches, per_batch = rows * per_row, math.ceil(rows / size), 2 * per_batch
        else:
            size = given or self._sizer.size
            work, batches = self._with_sparse_stretches(steady, rows, per_row, size)
        leaves_gaps = runner.dialect.single_writer and not runner.ledger
        seconds = (work + batches * per_batch) * (1 + GAP_SHARE * leaves_gaps)
        sleep = (batches - 1) * runner.settings.sleep_ms / 1000
        return Duration(
            seconds=round(seconds + sleep, 3),
            sleep_seconds=round(sleep, 3),
            commit_seconds=round(commit, 4),
            batches=batches,
            batch_size=min(size, rows),
            rows_timed=sum(batch.rows for batch in self._timed),
        )

    def _seconds_per_effect(self, timed: float, rows: int) -> float:
        """Calls overlap, but their claims are made one after another, and `rate_limit` bounds both."""
        runner, settings = self._runner, self._runner.settings
        calling = min(timed, runner.seconds_in_calls / max(self.tried, 1))
        rows_per_call = min(rows, rows_in_bulk(settings)) if self._in_bulk else 1
        own = timed - calling + (LEDGER_STATEMENTS * self._statement + 2 * self._commit) / rows_per_call
        grouped = getattr(runner.backfill, "idempotent", False) and not (
            settings.rate_limit or runner.calls_use_session
        )
        if self._in_bulk:
            own += LEDGER_STATEMENTS_PER_ROW * self._statement
        elif grouped:  # As many rows share a claim as are performed in half of `GROUP_SECONDS`.
            shared = own / max(1, min(LARGEST_GROUP, GROUP_SECONDS / 2 / max(calling, 1e-6)))
            own = shared + 2 * LEDGER_STATEMENTS_PER_ROW * self._statement
        limited = MARGIN / settings.rate_limit / rows_per_call if settings.rate_limit else 0
        return max(own, (own + calling) / settings.concurrency, limited)

    def _measure_statements(self) -> None:
        runner, identity = self._runner, self._runner.collection.identity

        def keyed() -> sa.Select[Any]:
            return sa.select(*identity.raw).where(identity.equal_to(self._sample_rows.rows[0][0]))

        with rollback_only(runner.database, STATE_LIMITS, write=False) as transaction:
            trip = min(_seconds_of(transaction.connection, lambda: sa.text("SELECT 1")) for _ in range(3))
            self._runner.collection.on_begin(transaction.connection)
            self._statement = statistics.median(_seconds_of(transaction.connection, keyed) for _ in range(9))
            with unintercepted():
                self._commit = transaction.commit_seconds()
        self._lock_budget = LockBudget(trip, single_writer=runner.dialect.single_writer)
        self._lock_budget.commit_took(self._commit)

    def _has_time(self) -> bool:
        """The deadline is extended a little until a second batch has been timed."""
        return time.monotonic() < self._deadline + (0.5 if len(self._timed) < 2 else 0)

    def _time_effects(self) -> None:
        runner, rows = self._runner, self._sample_rows.rows[::-1]
        while rows and self._has_time():
            with runner.side_effects.guard("batches") as block:
                try:
                    with runner.transaction() as (_, guard):
                        started = time.monotonic()
                        until = started + self._lock_budget.hold_seconds
                        while rows and block.rows < EFFECTS_PER_TRANSACTION and time.monotonic() < until:
                            _, window = rows.pop()
                            outcome = runner.work(guard, window, hooks=not self.tried)
                            block.rows += outcome.rows
                            self.tried, self.failed = self.tried + 1, self.failed + len(outcome.failed)
                        if block.rows:
                            self._timed.append(_Timed(block.rows, time.monotonic() - started, 1))
                except Exception as error:
                    if not self._may_go_on(error):
                        return

    def _time_batches(self, sampled_seconds_per_row: float) -> None:
        if 5 * HOLD_SECONDS / SMALLEST_TUNED < sampled_seconds_per_row < math.inf:
            self._sizer.narrow(5 * HOLD_SECONDS / sampled_seconds_per_row)
        for first, last in self._sample_rows.stretches:
            windows, cursor, ended = windows_for(self._runner.collection, last), first, False
            while not ended:
                size = self._sizer.size
                self._window = None
                if not self._has_time():
                    return
                try:
                    self._time_batch(windows, cursor, size)
                except TooMany as error:
                    self._sizer.narrow(min(error.rows, size / 2))
                    continue
                except Exception as error:
                    if not self._may_go_on(error):
                        return
                    # A real run narrows down to the row. Any other rows serve as well for timing, so move on.
                    if not isinstance(error, WindowFailed):
                        self._sizer.narrow(size // 2)
                if self._window:
                    cursor, ended = self._window.upper, self._window.last

    def _time_batch(self, windows: Windows, cursor: KeyValue | None, size: int) -> None:
        runner = self._runner
        with (
            runner.side_effects.guard("batches") as block,
            runner.transaction() as (transaction, guard),
        ):
            started = time.monotonic()
            self._window = window = windows.after(transaction.connection, cursor, size)
            locked_at = time.monotonic()
            outcome = runner.work(guard, window)
            transaction.check_deferred()
            ended, block.rows = time.monotonic(), outcome.rows
        held = ended - locked_at + FENCE_STATEMENTS * self._statement + self._commit
        if outcome.ended_at:
            size, self._window = outcome.rows, replace(window, upper=outcome.ended_at, last=False)
        self._sizer.committed(size, outcome.rows, held / self._lock_budget.hold_seconds, outcome.load)
        self.tried, self.failed = self.tried + outcome.rows, self.failed + len(outcome.failed)
        if outcome.rows:
            self._timed.append(_Timed(outcome.rows, ended - started, size, cursor, self._window.upper))

    def _may_go_on(self, raised: Exception) -> bool:
        runner = self._runner
        error = raised.error if isinstance(raised, WindowFailed) else raised
        fault = faults.classify(runner.dialect, error)
        if fault in faults.PASSING:
            return True
        if self._window and not (self._failed_batch and runner.is_a_rows_fault(error)):
            runner.learn_private_texts(self._window, error)
        if runner.is_a_rows_fault(error):
            if not self._failed_batch:
                runner.warn(f"A batch that was being timed failed. {runner.describe(error)}")
            self._failed_batch = True
            return isinstance(raised, WindowFailed)
        runner.warn(f"A real run would stop with an error. {runner.describe(error)}")
        return False

    def _with_sparse_stretches(
        self, steady: list[_Timed], rows: int, per_row: float, size: int
    ) -> tuple[float, int]:
        """Seconds of work, and batches. An unindexed filter reads the whole table, however few rows match."""
        runner, collection = self._runner, self._runner.collection
        work, batches, batch = rows * per_row, math.ceil(rows / size), steady[-1]
        with collection.reading(runner.database) as connection:
            ranged = isinstance(windows_for(collection, self._sample_rows.stretches[0][1]), RangeWindows)
            if not ranged or index_serves_filter(connection, collection):
                return work, batches
            table_rows = runner.dialect.estimate_rows(connection, collection.table)
            if run := runner.remaining.run:
                table_rows = round(table_rows * min(1, rows / max(run.total, 1)))
            bounds = collection.key.between(batch.cursor, batch.upper)
            count = sa.select(sa.func.count())
            spanned = connection.execute(count.select_from(collection.table).where(bounds)).scalar_one()
            matching = collection.only(collection.select.where(bounds), collection.key.raw).subquery()
            scans = (_seconds_of(connection, lambda: count.select_from(matching)) for _ in range(3))
            scan = min(scans) - self._statement  # This is scaled up, so one stall must not count.
        # The timed rows have paid for the stretch that they span. Correct for the rest of the table.
        unpaid = table_rows - rows * spanned / batch.rows
        work = max(work / 4, work + unpaid * SCANS_PER_STRETCH * max(scan, 0) / max(spanned, 1))
        horizons = math.ceil(table_rows / max(SCAN_ROWS, size * 8))
        return work, max(horizons, batches + horizons // 2)


def _seconds_of(connection: sa.Connection, statement: Callable[[], sa.Executable]) -> float:
    started = time.perf_counter()
    connection.execute(statement()).all()
    return time.perf_counter() - started
