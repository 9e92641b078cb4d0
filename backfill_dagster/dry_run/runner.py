"""Calls the user's code as a real run does, in short transactions that cannot commit."""

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import sqlalchemy as sa

from backfill_dagster.backfill import EffectBackfill, in_app_context, overrides
from backfill_dagster.database import faults, keys
from backfill_dagster.database.dialects.base import Fault, Limits
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.database.rollback_only import RollbackOnlyTransaction
from backfill_dagster.database.statements import Statement
from backfill_dagster.database.writing.on_begin import call_on_begin
from backfill_dagster.database.writing.session import run_hook
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.dry_run.diffs import cut
from backfill_dagster.dry_run.interception import unintercepted
from backfill_dagster.dry_run.remaining_work import RemainingWork
from backfill_dagster.dry_run.report import Lane
from backfill_dagster.dry_run.rollback_only import rollback_only
from backfill_dagster.dry_run.side_effects import SideEffects
from backfill_dagster.engine.batches.calls import Effect, Group, Tools, call_session
from backfill_dagster.engine.batches.effects import keys_in, rows_in_bulk, rows_of
from backfill_dagster.engine.batches.handlers import Handled
from backfill_dagster.engine.batches.outcome import Outcome, WindowFailed
from backfill_dagster.engine.batches.pipeline import handler_for
from backfill_dagster.engine.plan import LaunchPlan
from backfill_dagster.engine.target import session_on
from backfill_dagster.engine.watchdog import Watchdog
from backfill_dagster.errors import BackfillError, InvalidBackfill
from backfill_dagster.policy.lock_budget import HOLD_SECONDS, gap_for
from backfill_dagster.state.ledger import Ledger

STATEMENT_SECONDS = 2.0
HOOK_STATEMENT_SECONDS = 0.5
FILE_LOCK_SECONDS = 2.0
LONGEST_ERROR = 300


class DryRunner:
    batch_open = False  # As the `Claims` of its handler, it commits nothing, so it leaves no batch open.

    def __init__(self, plan: LaunchPlan, remaining: RemainingWork, side_effects: SideEffects) -> None:
        target = plan.launch.target
        self.target, self.remaining, self.side_effects = target, remaining, side_effects
        self.database, self.dialect = target.database, target.database.dialect
        self.backfill, self.collection, self.settings = plan.backfill, plan.collection, plan.settings
        self.private = plan.private_columns
        self.private_texts: list[str] = []  # Of the sampled rows, which an error may quote.
        self.warnings: list[str] = []
        self._largest = 0, 0  # The rows and statements of the largest batch.
        self.limits = Limits(
            lock=self.dialect.short_lock_wait,
            statement=min(self.settings.statement_timeout, STATEMENT_SECONDS),
            transaction=self.settings.timeout + 10,
            idle=self.settings.timeout + 10,
        )
        self.ledger: Ledger | None = None
        if isinstance(self.backfill, EffectBackfill):
            run: Any = remaining.run or SimpleNamespace(
                id="dry run", signature=self.collection.signature, **vars(target.scope)
            )
            self.ledger = Ledger(run, self.backfill.ledger_scope)
        self.handler = handler_for(self.backfill, self.collection, claims=self)
        self.seconds_in_calls, self.calls_use_session = 0.0, False
        self._repeats_before_run = False
        self._free_until = 0.0
        self.some_went_through = False

    def warn(self, sentence: str) -> None:
        if sentence not in self.warnings:
            self.warnings.append(sentence)

    def is_a_rows_fault(self, error: BaseException) -> bool:
        undecided = self.some_went_through and faults.is_undecided(self.dialect, error)
        return undecided or faults.classify(self.dialect, error) is Fault.ROW

    def describe(self, error: BaseException) -> str:
        place = faults.place(error)
        described = faults.describe(self.dialect, error, [*self.target.secrets, *self.private_texts])
        return cut(described, length=LONGEST_ERROR) + (place and f" (at {place})")

    def learn_private_texts(self, window: Window, error: BaseException) -> None:
        """For an error among rows that were not sampled. The server's are shown without their text."""
        if not isinstance(error, sa.exc.DBAPIError):
            with self.collection.reading(self.database) as connection:
                rows = list(map(tuple, connection.execute(window.identities)))
                for among in self.collection.identity.among(rows):
                    self.private_texts += self.private.texts_where(connection, among)

    @contextmanager
    def transaction(self) -> Iterator[tuple[RollbackOnlyTransaction, StatementGuard]]:
        with in_app_context(self.backfill), self._rollback_only(self.limits) as transaction:
            if self._repeats_before_run:
                with self.side_effects.guard("repeat"):
                    self._call_hook(transaction, "before_run")
            guard = StatementGuard(transaction.connection, self.dialect, self.collection)
            with self._cutting_off(guard, self.limits.statement):
                if not self._repeats_before_run:
                    with self.side_effects.guard("repeat"):
                        call_on_begin(self.backfill, guard)
                yield transaction, guard

    def work(self, guard: StatementGuard, window: Window, *, hooks: bool = True) -> Outcome:
        """`hooks` is False for the later rows of a batch that is worked on one row at a time."""
        guard.reset()
        muted = [] if hooks else ["before_batch", "after_batch"]
        vars(self.backfill).update(dict.fromkeys(muted, lambda: None))
        try:
            outcome = self.handler.run(guard, window, HOLD_SECONDS).outcome
        finally:
            for name in muted:
                delattr(self.backfill, name)
        self.some_went_through |= outcome.processed > 0
        if outcome.rows >= self._largest[0]:
            self._largest = outcome.rows, guard.statements
        return outcome

    def carry_out(self, guard: StatementGuard, tools: Tools, window: Window) -> Handled:
        """Perform effects without claims, one call at a time."""
        assert self.ledger is not None
        outcome, select, effects = Outcome(), rows_of(window), []
        for identity, key in keys_in(guard.connection, window).items():
            digest = keys.digest(identity)
            effects.append(Effect(identity, key, 0, digest, self.ledger.new_claim(digest)))
        size = rows_in_bulk(self.settings) if tools.in_bulk else 1
        for start in range(0, len(effects), size):
            group = Group(tools, select, effects[start : start + size])
            self._perform(guard, group)
            self.seconds_in_calls += group.seconds
            self.calls_use_session |= group.used_session
        for effect in effects:
            outcome.processed += effect.state == "performed"
            outcome.changed += effect.changed
            if effect.error is not None:
                outcome.failed[effect.identity] = effect.error
        return Handled(outcome)

    def _perform(self, guard: StatementGuard, group: Group) -> None:
        """A savepoint stands in for the transaction that would settle the call."""
        savepoint = guard.connection.begin_nested()
        try:
            with call_session(self.backfill, guard) as session:
                self.backfill.session = session
                group.load(session)
                group.perform(session, lambda _: None, lambda: True)
                for effect, conflict in group.write_values(guard.connection, group.effects).items():
                    effect.fail(conflict, "saving")
        except Exception as error:
            if faults.classify(self.dialect, error) is not Fault.ROW:
                raise
            try:
                savepoint.close()  # A failed flush has rolled it back already.
            except Exception:
                raise WindowFailed(error) from None  # The error took the whole transaction with it.
            group.fail(error)
            guard.error = guard.interruption = None
        else:
            savepoint.commit()

    @property
    def lane(self) -> Lane | None:
        lanes, (rows, statements) = self.handler.lanes, self._largest
        if not (lanes and rows):
            return None
        why = lanes.why_plain
        return Lane(
            name="plain" if why else "fast", reason=why, statements_per_row=round(statements / rows, 4)
        )

    def try_hook(self, name: str) -> None:
        """Call a hook that a run calls once. Every later transaction has what `before_run` writes."""
        if not overrides(self.backfill, name):
            return
        limits = replace(self.limits, statement=min(self.limits.statement, HOOK_STATEMENT_SECONDS))
        try:
            with self.side_effects.guard("once"), self._rollback_only(limits) as transaction:
                if self._repeats_before_run:
                    with self.side_effects.guard("repeat"):
                        self._call_hook(transaction, "before_run")
                wrote = self._call_hook(transaction, name)
        except Exception as error:
            if not (name == "verify" and isinstance(error, AssertionError)):  # No row has changed yet.
                self.warn(
                    f"`{name}` did not finish in the dry run, so what it goes on to do is not shown. "
                    f"{self.describe(error)}"
                )
        else:
            self._repeats_before_run |= wrote and name == "before_run"

    def _call_hook(self, transaction: RollbackOnlyTransaction, name: str) -> bool:
        kinds = set()

        def note(sent: Statement) -> None:
            kinds.add(sent.kind)
            # Other DDL would lock a live table against the application.
            if sent.kind == "ddl" and not (
                transaction.rolls_back_ddl and re.match(r"(?i)\s*create\s+table\b", sent.sql)
            ):
                raise BackfillError("A dry run does not issue its DDL.")

        with session_on(self.backfill, self.database, transaction.connection, ddl=True) as session:
            session.guard.on_statement = note
            with self._cutting_off(session.guard, HOOK_STATEMENT_SECONDS):
                run_hook(session, getattr(self.backfill, name))
        return bool(kinds - {"read"})

    @contextmanager
    def _cutting_off(self, guard: StatementGuard, statement_seconds: float) -> Iterator[None]:
        """Code that hangs would keep its rows locked."""
        watchdog = Watchdog(self.database, guard, self.settings.timeout, statement_seconds)
        with ExitStack() as stack:
            with unintercepted():
                stack.enter_context(watchdog)
            try:
                with watchdog.timing():
                    yield
            except faults.BatchTimeout:
                raise InvalidBackfill(
                    f"The backfill's code was cut off after {self.settings.timeout:g} s (`timeout`)."
                ) from None

    @contextmanager
    def _rollback_only(self, limits: Limits) -> Iterator[RollbackOnlyTransaction]:
        """With a single writer, leave the application a gap before each transaction, and wait for a turn."""
        time.sleep(max(0, self._free_until - time.monotonic()))
        deadline = time.monotonic() + FILE_LOCK_SECONDS
        with ExitStack() as stack:
            if self.dialect.single_writer:
                stack.callback(self._leave_a_gap)
            while True:
                try:
                    transaction = stack.enter_context(rollback_only(self.database, limits, write=True))
                    break
                except Exception as error:
                    if (
                        faults.classify(self.dialect, error) is not Fault.LOCKED
                        or time.monotonic() > deadline
                    ):
                        raise
            yield transaction

    def _leave_a_gap(self) -> None:
        self._free_until = time.monotonic() + gap_for(HOLD_SECONDS)

    def tell_of_failure(self, key: str, error: BaseException) -> None:
        # An error in this hook never fails a run.
        with suppress(Exception), in_app_context(self.backfill):
            self.backfill.on_row_failed(key, error)
