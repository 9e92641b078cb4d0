"""Works on a window row by row, with the results of a savepoint for each row but not the cost.

While handlers touch only their own rows, a failed row is simply not written. Once one reaches the
database or another object, a failure rolls back to the last savepoint and the good rows run again.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from backfill_dagster.database import faults
from backfill_dagster.database.changes import EarlierRowFailed, changes_for
from backfill_dagster.database.dialect import Fault
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.sentry import Kind
from backfill_dagster.database.session import BatchSession
from backfill_dagster.database.windows import Window
from backfill_dagster.database.writeback import Write, Writer
from backfill_dagster.engine.work import Outcome, TooMany, WindowFailed, fit_in_memory
from backfill_dagster.policy.sizing import SMALLEST_TUNED
from backfill_dagster.policy.turns import PATIENCE

Part = list[KeyValue]


class RowWork:
    def __init__(
        self,
        handler: Callable[[Any], Any],
        session: BatchSession,
        window: Window,
        writer: Writer,
        patience: float,
    ) -> None:
        """`patience` is the seconds after which a window that is not half done is given up as too large."""
        self._handler, self._session, self._sentry = handler, session, session.sentry
        self._window, self._collection, self._writer = window, window.collection, writer
        self._patience = patience
        self._outcome = Outcome()
        self._loaded: dict[KeyValue, Any] = {}
        self._one_by_one = False
        self._settled = 0

    def run(self) -> Outcome:
        memory = fit_in_memory(self._sentry.connection, self._window)
        try:
            self._loaded = self._collection.lock_and_load(self._session, self._window.rows)
        except Exception as error:
            self._refuse_unless_row_fault(error)
            raise WindowFailed(error) from None  # a stored value does not suit its type
        self._deadline = time.monotonic() + self._patience
        self._size = len(self._loaded)
        parts = [list(self._loaded)]
        while parts:
            if part := parts.pop():
                parts += reversed(self._attempt(part))
        limit = self._collection.dialect.savepoint_limit
        self._outcome.load = max(memory, self._sentry.savepoints / (limit * 0.6) if limit else 0)
        return self._outcome

    def _attempt(self, part: Part) -> list[Part]:
        """Handle the rows under one savepoint. If it had to roll back, return what is left, in order."""
        session = self._session
        self._loaded = self._loaded or self._load(part)
        self._changes = changes = changes_for(session, self._collection, self._writer)
        walked_objects = len(self._loaded) if self._collection.selects_objects else 0
        self._one_by_one = self._collection.reads_itself
        holds_others = self._collection.loads_others or len(session.identity_map) > walked_objects
        session.reached_others = holds_others or self._one_by_one
        session.flush_error = self._sentry.error = None
        savepoint = session.begin_nested()  # sent only once something needs it
        self._sentry.on_statement = self._on_statement
        handled, failed, position = 0, {}, 0
        try:
            with self._sentry.watch():
                for position, identity in enumerate(part):  # noqa: B007  # read after an error
                    row = self._fresh(identity) if self._one_by_one else self._loaded.get(identity)
                    if row is None:
                        continue  # it has stopped matching
                    if error := self._call(identity, row):
                        failed[identity] = error
                    handled += 1
                    if time.monotonic() > self._deadline:
                        self._give_up_if_far_from_done(self._settled + handled)
                position = len(part)
                writes = None if session.reached_others else changes.take()
                if writes is None:
                    session.flush_everything()
            if writes is not None:
                failed |= self._write_apart(writes)
                session.expunge_all()
            session.before_flush = None
            savepoint.commit()
        except (Exception, EarlierRowFailed) as raised:
            error = raised.error if isinstance(raised, EarlierRowFailed) else raised
            self._refuse_unless_row_fault(error)
            in_flush = (
                isinstance(raised, EarlierRowFailed)
                or session.flush_error is not None
                or position == len(part)
            )
            self._roll_back(savepoint.rollback, error)
            return self._split(part, position, error, in_flush=in_flush)
        finally:
            self._loaded, self._sentry.on_statement = {}, None
        self._outcome.processed += handled - len(failed)
        self._outcome.changed += len(changes.changed - failed.keys())
        self._outcome.failed |= failed
        self._settled += len(part)
        return []

    def _call(self, identity: KeyValue, row: Any) -> BaseException | None:
        """Handle one row. Its error is returned if that leaves no trace, and raised otherwise."""
        session, added = self._session, self._session.adds_and_deletes
        try:
            self._changes.call(self._handler, identity, row)
        except Exception as error:
            self._refuse_unless_row_fault(error)
            if session.reached_others:
                raise
            self._changes.drop_current()
            return error
        if self._changes.strayed or session.adds_and_deletes != added:
            self._changes.changed.add(identity)
            if self._changes.strayed or self._collection.reads_others:
                self._one_by_one, self._loaded = True, {}
        return None

    def _on_statement(self, kind: Kind, _statement: str) -> None:
        session = self._session
        session.reached_others = True
        if kind == "savepoint":
            self._check_savepoints()
            return
        session.joined_connection()
        if kind == "write" and not session.flushing and self._changes.current is not None:
            self._one_by_one, self._loaded = True, {}
            self._changes.changed.add(self._changes.identity)
            session.expire_after_write()

    def _fresh(self, identity: KeyValue) -> Any:
        """Once a handler may have changed later rows, each is read and matched again just before its turn."""
        self._session.flush_everything()
        self._session.documents.forget()
        self._session.expire_all()
        return self._load([identity]).get(identity)

    def _load(self, part: Part) -> dict[KeyValue, Any]:
        collection = self._collection
        loaded: dict[KeyValue, Any] = {}
        for among in collection.identity.among(part):
            loaded |= collection.lock_and_load(self._session, self._window.rows.where(among))
        return loaded

    def _write_apart(self, writes: list[Write]) -> dict[KeyValue, BaseException]:
        """Write rows that depend on nothing else, halving around those that the database rejects."""
        failed: dict[KeyValue, BaseException] = {}
        send, at_savepoint, settled = self._sentry.connection.exec_driver_sql, False, 0
        groups, bad_until = [writes] if writes else [], 0  # a bad row lies before position `bad_until`
        while groups:
            group = groups.pop()
            if len(group) > 1 and settled + len(group) == bad_until:
                groups += _halves(group)  # the rows before it were good, so it is not
                continue
            if not at_savepoint:  # one serves until a write succeeds, and the commit releases them all
                self._check_savepoints(settled)
                send("SAVEPOINT backfill_write")
            try:
                self._writer.write(self._sentry.connection, group)
            except Exception as error:
                self._refuse_unless_row_fault(error)
                self._roll_back(partial(send, "ROLLBACK TO SAVEPOINT backfill_write"), error)
                at_savepoint = True
                if len(group) > 1:
                    groups, bad_until = groups + _halves(group), settled + len(group)
                else:
                    failed[group[0][0]], settled, bad_until = error, settled + 1, 0
            else:
                at_savepoint, settled = False, settled + len(group)
        return failed

    def _split(self, part: Part, position: int, error: BaseException, *, in_flush: bool) -> list[Part]:
        session = self._session
        session.before_flush, session.adds_and_deletes = None, 0
        session.documents.forget()
        session.expire_all()
        self._check_savepoints()
        # A flush also writes rows that came before, so a row is blamed for one only when it is alone.
        end = min(position + 1, len(part))
        start = max(0, end - 1 - self._changes.unwritten) if in_flush else position
        if end - start == 1 and (not in_flush or len(part) == 1):
            self._outcome.failed[part[start]] = error
            self._settled += 1
            return [part[:start], part[end:]]
        middle = (start + end) // 2
        return [part[:start], part[start:middle], part[middle:end], part[end:]]

    def _roll_back(self, to_savepoint: Callable[[], object], error: BaseException) -> None:
        try:
            to_savepoint()
        except Exception:
            raise WindowFailed(error) from None  # the error took the whole transaction with it
        self._sentry.error = None

    def _refuse_unless_row_fault(self, error: BaseException) -> None:
        if isinstance(error, WindowFailed):
            raise error
        self._sentry.raise_if_not_the_rows_fault()
        if faults.classify(self._collection.dialect, error) is not Fault.ROW:
            raise error

    def _check_savepoints(self, more_settled: int = 0) -> None:
        limit = self._collection.dialect.savepoint_limit
        if limit and self._sentry.savepoints >= limit and self._size > 1:
            raise TooMany(min(max(self._settled + more_settled, limit / 4), self._size) * 0.6)

    def _give_up_if_far_from_done(self, done: int) -> None:
        if done < self._size / 2 and self._size > SMALLEST_TUNED:
            raise TooMany(done / PATIENCE, too_slow=True)


def _halves(group: list[Write]) -> list[list[Write]]:
    """In the order for a stack: the first half on top."""
    return [group[len(group) // 2 :], group[: len(group) // 2]]
