"""Carries out a window's effects: claims rows while a slot is free, and settles each group that ends.

Only the worker's own thread claims, so the pass moves in order. Whatever ends the batch early stops the
claims, and the calls in flight are still waited for and settled.
"""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cached_property, partial
from itertools import batched, islice
from typing import Protocol

import sqlalchemy as sa

from backfill_dagster.database import faults
from backfill_dagster.database.dialects.base import Fault
from backfill_dagster.database.faults import BatchTimeout
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.engine.batches.call_rate import CallRate, Turn
from backfill_dagster.engine.batches.calls import GROUP_SECONDS, LARGEST_GROUP, Group, Tools
from backfill_dagster.engine.batches.claims import Step, WindowClaims
from backfill_dagster.engine.batches.effects import rows_in_bulk, rows_of
from backfill_dagster.engine.batches.handlers import Handled
from backfill_dagster.engine.batches.outcome import Outcome
from backfill_dagster.engine.batches.slots import Slots
from backfill_dagster.engine.batches.worker import BatchResult, Worker
from backfill_dagster.engine.transient_errors import Backoff
from backfill_dagster.errors import RetryLater, Unreachable
from backfill_dagster.state.lease import Checkpoint, LeaseLost
from backfill_dagster.state.ledger import Ledger
from backfill_dagster.status import Stop

POLL = 0.05
# After so many calls in a row that were this quick, commits set the pace even for one call at a time.
# One commit then settles a group and claims the next, as it always does with `concurrency`.
QUICK_CALLS, QUICK_SECONDS = 20, 0.02


class Supervisor(Protocol):
    lag_timeout: float

    def settled(self, result: BatchResult) -> None: ...

    def should_end_batch(self) -> bool: ...

    def wait(self, seconds: float, why: str | None) -> bool:
        """True if a reason to stop came first. `why` is given where the receiver holds the run."""

    def stop(self, stop: Stop) -> None: ...


class Dispatcher:
    def __init__(
        self,
        worker: Worker,
        batch_fence: Callable[[], Checkpoint],
        between_transactions: Callable[[], AbstractContextManager[None]],
        supervisor: Supervisor,
    ) -> None:
        """The pipeline lends its batch's checkpoint, and a way to step out of the batch's transaction."""
        self._worker, self._supervisor = worker, supervisor
        self._rate = CallRate(worker, supervisor.lag_timeout)
        self._batch_fence, self._between_transactions = batch_fence, between_transactions
        self._slots = Slots(worker, self._rate)
        self._group_size, self._quick_calls = 1, 0
        self._went_through = False  # A row has been performed and saved since the last undecided error.
        self._call_turn: Turn | None = None  # Of the rows that are being claimed.

    @property
    def batch_open(self) -> bool:
        return self._batch_fence().batch_open

    @cached_property
    def _ledger(self) -> Ledger:
        return Ledger(self._worker.run, getattr(self._worker.backfill, "ledger_scope", ""))

    def close(self) -> None:
        self._slots.close()

    def carry_out(self, guard: StatementGuard, tools: Tools, window: Window) -> Handled:
        self._tools, self._select = tools, rows_of(window)
        self._claims = claims = WindowClaims(self._worker, self._ledger, window, self._batch_fence().cursor)
        self._ending = False
        if tools.in_bulk:
            self._group_size = rows_in_bulk(self._worker.settings)
        self._error: BaseException | None = None
        with self._between_transactions():
            while len(self._slots) or (claims.due and not self._ending):
                try:
                    self._advance()
                except LeaseLost:
                    raise
                except (Exception, BatchTimeout) as error:
                    self._end_with(error)
            if self._error:
                raise self._error from None
            if claims.rows_left_to_pass:
                claims.take(step := Step(), self._may_claim)
                self._supervisor.settled(claims.committed(step))
        # The checkpoint leaves these rows' entries alone, and drops those of retried rows that are gone.
        outcome = Outcome(unreached=set(claims.identities))
        return Handled(outcome, whole=not claims.due, settled=claims.rows_behind)

    def _advance(self) -> None:
        wait = min(max(self._seconds_to_claim(), 0), POLL) if self._free_slots() else POLL
        if ended := self._slots.collect(wait):
            self._settle(ended)
        elif starting := self._next_groups():
            self._take(Step(starting=starting))
        elif self._free_slots() and not len(self._slots):
            self._ending = self._supervisor.wait(self._seconds_to_claim(), self._rate.why_held)

    def _seconds_to_claim(self) -> float:
        return self._retrying(self._rate.seconds_to_claim)

    def _free_slots(self) -> int:
        """Those that there is work for."""
        free = min(self._rate.width, self._slots.most) - len(self._slots)
        return 0 if self._ending else max(0, min(free, math.ceil(len(self._claims.due) / self._group_size)))

    def _next_groups(self) -> list[Group]:
        if not (free := self._free_slots()) or self._rate.why_held:
            return []
        groups = self._slots.prepare(1 if self._rate.interval else free)
        if self._rate.interval:
            self._call_turn = self._rate.take_turn()
            groups *= self._call_turn is not None
        parts = batched(self._claims.due, self._group_size, strict=False)
        return [Group(self._tools, self._select, list(part)) for part in islice(parts, groups)]

    def _settle(self, groups: list[Group]) -> None:
        for group in groups:
            self._learn_from(group)
        if ended := {g: rest for g in groups if (rest := [e for e in g.effects if not e.settled])}:
            merging = self._worker.settings.concurrency > 1 or self._quick_calls >= QUICK_CALLS
            # An error in connecting must not keep rows from being settled.
            starting = self._next_groups() if merging and self._slots.has_idle else ()
            own = self._slots.own
            self._save(Step(ended, starting, own.load_ahead if own and starting else None))
        if confirmed := [effect for group in groups for effect in group.effects if effect.settled]:
            self._report(self._claims.result_of(confirmed))

    def _save(self, step: Step) -> None:
        """If values cannot be saved, settle row by row, so that only the bad rows are in doubt."""
        try:
            self._commit(step)
        except (Exception, BatchTimeout) as error:
            fault = faults.classify(self._worker.database.dialect, error)
            rejected = fault is Fault.ROW and isinstance(error, sa.exc.DBAPIError)
            lost = fault is Fault.DISCONNECTED or (step.may_have_committed and not rejected)
            if lost or isinstance(error, LeaseLost) or not any(effect.values for effect in step.settling):
                raise
            if len(step.settling) == 1 and not step.claiming:
                step.settling[0].fail(error, "saving")
                self._note_error(error)
            for group, effects in step.ended.items():
                for effect in effects:
                    self._save(Step({group: [effect]}))
        else:
            self._after(step)

    def _take(self, step: Step) -> None:
        self._commit(step)
        self._after(step)

    def _commit(self, step: Step) -> None:
        self._retrying(partial(self._claims.take, step, self._may_claim))

    def _retrying[Result](self, transaction: Callable[[], Result]) -> Result:
        backoff = Backoff()
        while True:
            try:
                return transaction()
            except Exception as error:
                fault = faults.classify(self._worker.database.dialect, error)
                ours = fault is Fault.LOCKED and self._slots.any_in_transaction()  # `timeout` bounds that.
                if (delay := POLL if ours else backoff.delay(fault)) is None:
                    raise
                self._slots.abandon_late_calls()
                time.sleep(delay)

    def _after(self, step: Step) -> None:
        result = self._claims.committed(step)
        try:
            if step.settling or result.rows:
                self._report(result)
        except Exception as error:
            self._end_with(error)
        groups = step.starting if step.claimed else ()
        if groups and self._ending:  # No call was made, so the rows are due again.
            self._take(Step({group: group.effects for group in groups}))
            return
        for group in groups:
            self._slots.start(group, self._claims, self._call_turn)

    def _report(self, result: BatchResult) -> None:
        self._went_through |= result.counters.processed > 0
        self._supervisor.settled(result)
        self._ending |= self._retrying(self._supervisor.should_end_batch)

    def _may_claim(self, opened: Checkpoint) -> bool:
        self._ending |= opened.stop_requested or self._worker.launch.interruption() is not None
        return not self._ending and self._rate.may_claim(opened)

    def _learn_from(self, group: Group) -> None:
        errors = list({id(e.error): e.error for e in group.effects if e.error is not None}.values())
        for error in errors:
            self._note_error(error)
        performed = sum(effect.state == "performed" for effect in group.effects)
        if performed or any(effect.state == "failed" for effect in group.effects):
            self._rate.answered()
        if refusals := [error for error in errors if isinstance(error, RetryLater)]:
            if stop := self._rate.refused(max(refusals, key=lambda refusal: refusal.seconds)):
                self._supervisor.stop(stop)
                self._ending = True
            with suppress(sa.exc.DBAPIError, Unreachable):  # The other workers will be refused themselves.
                self._retrying(self._rate.share_hold)
        quick = not errors and group.seconds < QUICK_SECONDS
        self._quick_calls = self._quick_calls + 1 if quick else 0
        if self._tools.backfill.idempotent and not (self._rate.interval or self._tools.in_bulk):
            fitting = performed * min(4, GROUP_SECONDS / 2 / max(group.seconds, 1e-6))
            alone = errors or group.used_session or self._tools.collection.loads_others
            self._group_size = 1 if alone else int(min(max(fitting, 1), LARGEST_GROUP))

    def _note_error(self, error: BaseException) -> None:
        """Some errors are not the row's alone, and fail the attempt once the row is settled."""
        interrupted = isinstance(error, BatchTimeout) and self._worker.settings.concurrency == 1
        dialect = self._worker.database.dialect
        is_bug = faults.classify(dialect, error) is Fault.BUG
        # An effect cannot be tried on other rows, so the row before it has to show that the code works.
        if is_bug and self._went_through and faults.is_undecided(dialect, error):
            self._went_through = False
        elif interrupted or is_bug:
            self._end_with(error)

    def _end_with(self, error: BaseException) -> None:
        self._error, self._ending = self._error or error, True
