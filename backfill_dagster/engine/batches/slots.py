"""Where calls run: in the worker's own thread, or in threads that each have a connection."""

import contextvars
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from backfill_dagster.backfill import in_app_context
from backfill_dagster.database.connect import roll_back
from backfill_dagster.database.faults import BatchTimeout
from backfill_dagster.database.writing import commit_listeners
from backfill_dagster.database.writing.on_begin import call_on_begin
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.database.writing.unlocked_row import UnlockedSession
from backfill_dagster.engine.batches.call_rate import CallRate, Turn
from backfill_dagster.engine.batches.calls import GROUP_SECONDS, Effect, Group, call_session
from backfill_dagster.engine.batches.claims import WindowClaims
from backfill_dagster.engine.batches.worker import Worker
from backfill_dagster.engine.transient_errors import retry_transient
from backfill_dagster.errors import BackfillError, Unreachable
from backfill_dagster.state.shards import slot_name
from backfill_dagster.status import counted

SPARE_CONNECTIONS = 2  # These stay in the pool, for the worker's reports, health checks and last words.
KEPT_SHARE = 0.75  # Of its slots, by a worker that finds the server full. The application needs room too.


class Slot:
    """Runs one group at a time on the worker's own connection, and confirms a call that used it."""

    def __init__(self, worker: Worker, rate: CallRate) -> None:
        self._worker, self._rate, self._database = worker, rate, worker.database
        self._guard, self._limits = worker.guard, worker.waiting_limits

    def run(self, group: Group, claims: WindowClaims, turn: Turn | None) -> None:
        self._turn, connection = turn, self._guard.connection
        ahead, loaded_at = group.loaded_ahead or (None, 0)
        fresh = time.monotonic() - loaded_at < GROUP_SECONDS
        try:
            self._guard.reset(in_transaction=False)
            with (
                commit_listeners.telling_listeners(connection, self._worker.target.log_errors),
                call_session(self._worker.backfill, self._guard, ahead if fresh else None) as session,
            ):
                if session is not ahead:
                    retry_transient(self._database, partial(self._load, session, group))
                with self._calling(session):
                    group.perform(session, self._begin, self._before_call)
                if group.in_transaction:
                    self._confirm(group, claims)
                if not any(effect.settled for effect in group.current):
                    commit_listeners.rolled_back(connection)
        except (Exception, BatchTimeout) as error:
            group.fail(error)
        finally:
            group.in_transaction = False
            if group.used_session or connection.in_transaction():
                roll_back(connection)

    def load_ahead(self, group: Group) -> None:
        """Load the rows in the transaction that claims them, which saves one of their own."""
        group.load(session := UnlockedSession.open(self._worker.backfill, self._guard), all_or_none=True)
        session.leave_transaction()
        group.loaded_ahead = session, time.monotonic()

    @contextmanager
    def _calling(self, session: UnlockedSession) -> Iterator[None]:
        self._worker.backfill.session = session  # Threads that the call starts find it there.
        with ExitStack() as self._timing:
            self._timed = False
            yield

    def _before_call(self) -> bool:
        if not self._rate.await_turn(self._turn):
            return False
        if self._timed:
            return self._worker.launch.interruption() is None
        self._timing.enter_context(self._worker.watchdog.timing())
        self._timed = True
        return True

    def _load(self, session: UnlockedSession, group: Group) -> None:
        connection = self._guard.connection
        self._guard.reset(in_transaction=False)
        try:
            self._database.dialect.begin(connection, self._limits, write=False)
            call_on_begin(self._worker.backfill, self._guard)
            group.load(session)
            session.leave_transaction()
            connection.rollback()  # Not even a read lock is held during the call.
        except Exception:
            session.discard()
            roll_back(connection)
            raise

    def _begin(self, write: bool) -> None:
        self._database.dialect.begin(self._guard.connection, self._limits, write=write)
        self._guard.in_transaction |= write
        call_on_begin(self._worker.backfill, self._guard)

    def _confirm(self, group: Group, claims: WindowClaims) -> None:
        connection, lease = self._guard.connection, self._worker.lease
        performed = [effect for effect in group.current if effect.state == "performed"]
        if self._database.dialect.rolled_back_unseen(connection):
            return  # SQLite has opened no transaction, so there is none to commit.
        conflicts = group.write_values(connection, performed)
        for effect, conflict in conflicts.items():
            effect.fail(conflict, "saving")
        if not (performed := [effect for effect in performed if effect not in conflicts]):
            return
        sequence = claims.confirm_in(connection, performed)
        try:
            connection.commit()
        except Exception:
            roll_back(connection)
            if retry_transient(self._database, partial(self._is_claimed, claims, performed[0])):
                raise
        lease.sequence = max(lease.sequence, sequence)
        for effect in performed:
            effect.settled = True

    def _is_claimed(self, claims: WindowClaims, effect: Effect) -> bool:
        with self._database.transaction(self._guard.connection, self._limits):
            return claims.is_claimed(self._guard.connection, effect)


class ThreadSlot(Slot):
    """A thread cannot be stopped, so one that hangs is abandoned: it may neither call nor commit again."""

    def __init__(
        self,
        worker: Worker,
        rate: CallRate,
        number: int,
        finished: queue.SimpleQueue[ThreadSlot],
        writer: threading.Lock,
    ) -> None:
        super().__init__(worker, rate)
        self._guard = StatementGuard(worker.database.connect(), worker.database.dialect, worker.collection)
        self.number = number
        self._limits = replace(self._limits, worker=slot_name(worker.connection, worker.lease.worker, number))
        self._finished, self._lock = finished, threading.Lock()
        self._writer, self._is_writer = writer, False
        if worker.database.dialect.single_writer:  # Another worker's call may hold the file for this long.
            self._limits = replace(self._limits, lock=max(self._limits.lock, worker.settings.timeout))
        self._work: queue.SimpleQueue[tuple[Group, WindowClaims, Turn | None] | None] = queue.SimpleQueue()
        self._deadline: float | None = None
        self._abandoned = False
        self.crash: BaseException | None = None
        threading.Thread(target=contextvars.copy_context().run, args=[self._serve], daemon=True).start()

    def start(self, group: Group, claims: WindowClaims, turn: Turn | None) -> None:
        self.group = group
        self._work.put((group, claims, turn))

    def close(self) -> None:
        self._work.put(None)

    def abandon(self, *, only_if_late: bool) -> Group | None:
        """Returns a copy of the group, which the thread cannot change, with the call's rows in doubt."""
        with self._lock:
            if only_if_late and (self._deadline is None or time.monotonic() < self._deadline):
                return None
            self._abandoned = True
            self.close()
            group = copy(self.group)
            copies = {effect: replace(effect) for effect in group.effects}
            group.effects, group.current = list(copies.values()), [copies[e] for e in group.current]
            group.stage = "performing"
            group.fail(self._guard.interrupt(BatchTimeout()))
            if self._deadline is not None:  # Free the locks that the call holds.
                with suppress(Exception):
                    if self._guard.statement_started is None:
                        self._driver.rollback()
                    else:
                        self._database.dialect.cancel(self._database.engine, self._driver)
            self._stop_writing()
            return group

    def _serve(self) -> None:
        try:
            while work := self._work.get():
                try:
                    with in_app_context(self._worker.backfill):
                        self.run(*work)
                except BaseException as error:  # Such as SystemExit, which would end only this thread.
                    self.group.fail(error)
                    self.crash = error
                with self._lock:
                    self._stop_writing()
                self._finished.put(self)
        finally:
            self._guard.connection.invalidate()  # The pool must not hand on this worker's session settings.
            self._guard.connection.close()

    @contextmanager
    def _calling(self, session: UnlockedSession) -> Iterator[None]:
        self._driver: Any = self._guard.connection.connection.driver_connection
        try:
            yield
        finally:
            self._set_deadline(None)

    def _before_call(self) -> bool:
        if not self._rate.await_turn(self._turn):
            return False
        self._set_deadline(time.monotonic() + self._worker.settings.timeout)
        return True

    def _begin(self, write: bool) -> None:
        if self._abandoned:
            raise BatchTimeout
        if not (write and self._database.dialect.single_writer) or self._is_writer:
            return super()._begin(write)
        # Calls that write queue for the one lock. One that gave up here would be in doubt, though it may
        # have sent nothing yet, so the wait counts against neither `lock_timeout` nor `timeout`.
        deadline, queued = self._deadline, time.monotonic()
        self._set_deadline(None)
        self._writer.acquire()
        self._is_writer = True
        try:
            super()._begin(write)
        finally:
            self._set_deadline(deadline and deadline + time.monotonic() - queued)

    def _stop_writing(self) -> None:
        if self._is_writer:
            self._is_writer = False
            self._writer.release()

    def _set_deadline(self, deadline: float | None) -> None:
        with self._lock:
            if self._abandoned:
                raise BatchTimeout
            self._deadline = deadline


class Slots:
    def __init__(self, worker: Worker, rate: CallRate) -> None:
        self._worker, self._rate = worker, rate
        self.own = Slot(worker, rate) if worker.settings.concurrency == 1 else None
        self._idle: list[ThreadSlot] = []
        self._busy: set[ThreadSlot] = set()
        self._finished: queue.SimpleQueue[ThreadSlot] = queue.SimpleQueue()
        self._ended: list[Group] = []
        self._writer = threading.Lock()
        self.most = worker.settings.concurrency  # Fewer, once the server has refused a connection.

    def __len__(self) -> int:
        """The groups that have been started and not collected."""
        return len(self._busy) + len(self._ended)

    @property
    def has_idle(self) -> bool:
        return bool(self.own or self._idle)

    def prepare(self, wanted: int) -> int:
        """Connect before the claim, so that a server that is out of connections leaves no row in doubt.

        Returns how many groups can start. It opens one connection at most, so that they start soon.
        """
        if self.own:
            return wanted
        try:
            if len(self._idle) < wanted:
                self._connect()
        except Unreachable as error:
            if not (self._busy or self._idle):
                raise BackfillError(f"With `concurrency`, each call needs a connection. {error}") from None
            self.most = max(1, int((len(self._busy) + len(self._idle)) * KEPT_SHARE))
            self._worker.target.deployment.log.warning(
                "Going on with %s at once. %s", counted(self.most, "call"), error
            )
            self._close_surplus()
        return min(wanted, len(self._idle))

    def _connect(self) -> None:
        taken = {slot.number for slot in (*self._idle, *self._busy)}
        number = min(set(range(self._worker.settings.concurrency)) - taken)
        with ExitStack() as spares:
            for _ in range(SPARE_CONNECTIONS if taken else 0):
                spares.enter_context(self._worker.database.connect())
            self._idle.append(ThreadSlot(self._worker, self._rate, number, self._finished, self._writer))

    def _close_surplus(self) -> None:
        while self._idle and len(self._busy) + len(self._idle) > self.most:
            self._idle.pop().close()

    def start(self, group: Group, claims: WindowClaims, turn: Turn | None) -> None:
        if self.own:
            self.own.run(group, claims, turn)
            self._ended.append(group)
        else:
            vars(self._worker.backfill).pop("session", None)  # It is on the worker's connection.
            self._busy.add(slot := self._idle.pop())
            slot.start(group, claims, turn)

    def collect(self, seconds: float) -> list[Group]:
        """The groups that have ended or timed out. It waits these seconds for the first."""
        self.abandon_late_calls()
        with suppress(queue.Empty):
            while self._busy:
                if (slot := self._finished.get(timeout=0 if self._ended else seconds)) in self._busy:
                    self._busy.remove(slot)
                    self._idle.append(slot)
                    if slot.crash:
                        raise slot.crash
                    self._ended.append(slot.group)
        self._close_surplus()
        ended, self._ended = self._ended, []
        return ended

    def abandon_late_calls(self) -> None:
        for slot in list(self._busy):
            if group := slot.abandon(only_if_late=True):
                self._busy.remove(slot)
                self._ended.append(group)

    def any_in_transaction(self) -> bool:
        return any(slot.group.in_transaction for slot in self._busy)

    def close(self) -> None:
        for slot in self._busy:
            slot.abandon(only_if_late=False)
        for slot in self._idle:
            slot.close()
        self._idle, self._busy, self._ended = [], set(), []
