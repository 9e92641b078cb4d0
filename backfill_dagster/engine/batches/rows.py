"""The handler of a RowBackfill, which must end as the reference loop does at any batch size.

The reference loop takes each row in key order, in a transaction and a session of its own. The plain lane
below is that loop inside the batch's transaction, so it is right for any code. The fast lane is right only
while rows are independent. It commits nothing until that is shown for a whole window, so a window that it
gives up can start again in the plain lane. So can one that the plain lane's shortcut gives up.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sqlalchemy.orm.attributes import instance_state

from backfill_dagster.database.catalog import ServerCatalog
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading import row_policies
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.database.statements import Statement
from backfill_dagster.database.writing import commit_listeners
from backfill_dagster.database.writing.bulk_update import Writer
from backfill_dagster.database.writing.changes import RowCaller
from backfill_dagster.database.writing.session import BatchSession, run_hook
from backfill_dagster.engine.batches.fast_lane import FastLane
from backfill_dagster.engine.batches.independence import Independence, NotIndependent
from backfill_dagster.engine.batches.outcome import Outcome, WindowFailed, roll_back
from backfill_dagster.engine.batches.shortcut import Shortcut
from backfill_dagster.errors import InvalidBackfill

FEWEST_ROWS_PER_SAVEPOINT = 16  # A failure runs this many good rows again at most, in a tuned batch.
MOST_PLANNED_SAVEPOINTS = 20
CLEAN_WINDOWS = 10  # A failed row wastes the shortcut's work, so this many have to pass without one.
SPARE_SAVEPOINTS = 10  # Of the server's limit, for the last row's own.


class RowHandler:
    def __init__(self, process: Callable[[Any], Any], collection: Collection) -> None:
        self._process, self._collection, self._writer = process, collection, Writer(collection)
        self._catalog = ServerCatalog(collection.dialect)
        self._independence: Independence | None = None
        self.why_plain: str | None = None
        self._windows_before_shortcut: float = 0

    def handle(self, session: BatchSession, window: Window, seconds: float) -> Outcome:
        """The window may end early, once `seconds` have passed."""
        connection = session.guard.connection
        if self._independence is None:
            self._caller = RowCaller(self._process, self._collection, connection.dialect)
            self._independence = Independence(connection, self._collection, self._catalog)
        deadline = time.monotonic() + seconds
        if self.why_plain is None:
            try:
                return FastLane(self._caller, self._independence, self._writer, session, window).run(deadline)
            except NotIndependent as found:
                self.why_plain = found.reason
            finally:
                session.empty()
        if self.why_plain and self._windows_before_shortcut <= 0:
            try:
                return Shortcut(self._caller, self._independence, self._writer, session, window).run(deadline)
            except NotIndependent as found:
                self._windows_before_shortcut = math.inf if found.reason else CLEAN_WINDOWS
        outcome = PlainLane(self._caller, self._catalog, self._writer, session, window).run(deadline)
        self._windows_before_shortcut = max(
            self._windows_before_shortcut - 1, CLEAN_WINDOWS if outcome.failed else 0
        )
        if self.why_plain is None and not (outcome.failed or outcome.ended_at):
            self.why_plain = "the database accepts them only one at a time"
        return outcome


def lane_sentence(why_plain: str | None) -> str:
    if why_plain:
        return f"Rows take the plain lane, one at a time, because {why_plain}."
    return "Rows take the fast lane, a batch at a time, because they are independent of each other."


@dataclass(frozen=True, slots=True)
class _Passed:
    identity: KeyValue
    key: KeyValue
    handled: bool = False
    changed: bool = False


class PlainLane:
    """A row that fails rolls back to the last savepoint, and the good rows since run again on new objects."""

    def __init__(
        self, caller: RowCaller, catalog: ServerCatalog, writer: Writer, session: BatchSession, window: Window
    ) -> None:
        self._caller, self._catalog, self._writer = caller, catalog, writer
        self._session, self._guard, self._connection = session, session.guard, session.guard.connection
        self._window, self._collection = window, window.collection
        self._load = window.loader_of_stretches()
        self._passed: list[_Passed] = []
        self._saved = 0  # How many of them lie before the savepoint.
        self._errors: dict[KeyValue, BaseException] = {}
        self._wrote = self._window_is_stale = False

    def run(self, deadline: float) -> Outcome:
        if self._collection.is_random:
            raise InvalidBackfill(
                "The collection's filter is random, so it gives another answer each time that a row is "
                "checked. Sample by the key instead, such as `User.id % 10 == 0`."
            )
        self._savepoint, self._guard.on_statement = self._connection.begin_nested(), self._on_statement
        limit = (self._collection.dialect.savepoint_limit or float("inf")) - SPARE_SAVEPOINTS
        while due := self._window.lock_after(self._connection, self._position):
            stride = max(FEWEST_ROWS_PER_SAVEPOINT, len(due) // MOST_PLANNED_SAVEPOINTS)
            for turn, (identity, key) in enumerate(due.items()):
                full = self._guard.savepoints >= limit
                if self._passed and (full or self._window_is_stale or time.monotonic() > deadline):
                    unreached = set(list(due)[turn:])
                    return self._end(ended_at=self._position, unreached=unreached, load=float(full))
                if len(self._passed) - self._saved >= stride:
                    self._save()
                if not self._take_turn(identity, key, None if turn else due):
                    break
        return self._end()

    @property
    def _position(self) -> KeyValue | None:
        return self._passed[-1].key if self._passed else None

    def _take_turn(self, identity: KeyValue, key: KeyValue, just_locked: dict[KeyValue, Any] | None) -> bool:
        """False if the rows that are due have to be listed again."""
        session = self._session
        session.empty()
        try:
            # Reading all the way from the last row shows any that an earlier handler has made match.
            rows = self._load(session, self._position, key)
        except Exception as error:
            self._guard.raise_unless_row_fault(error)
            raise WindowFailed(error) from None  # A stored value does not suit its type.
        row = rows.pop(identity, None)
        if rows and (just_locked is None or not just_locked.keys().isdisjoint(rows)):
            return False
        if identity in self._errors and row is not None:
            self._passed.append(_Passed(identity, key))
            self._save()
            return True
        self._errors.pop(identity, None)
        self._wrote = False
        try:
            if row is not None:
                self._handle(identity, row)
        except Exception as error:
            self._guard.raise_unless_row_fault(error)
            if commit_listeners.any_held(self._connection):
                raise WindowFailed(error) from None  # Listeners cannot be told of a partial rollback.
            self._errors[identity] = error
            self._roll_back(error)
            return False
        self._passed.append(_Passed(identity, key, row is not None, self._wrote))
        if session.gave_connection:  # Releasing the savepoint shows at once whether the driver has committed.
            self._save()
        return True

    def _handle(self, identity: KeyValue, row: Any) -> None:
        if self._collection.selects_objects:
            self._session.own.add(instance_state(row))
        values = run_hook(self._session, lambda: self._caller.call(row, partial(self._read_again, identity)))
        if not self._savepoint.is_active:
            raise self._guard.refuse("a rollback")
        if self._collection.selects_objects and instance_state(row).was_deleted:
            row_policies.check_deleted(self._connection, self._collection, [identity])
        if values:
            with self._guard.watch():
                self._writer.write(self._connection, [(identity, values)])

    def _read_again(self, identity: KeyValue) -> Any:
        """The row as it is now, if the handler may have changed it by another way."""
        self._session.flush()
        if not self._wrote:
            return None
        select = self._collection.unfiltered.where(self._collection.identity.equal_to(identity))
        return self._collection.load(self._session, select).get(identity)

    def _on_statement(self, sent: Statement) -> None:
        if sent.kind != "savepoint" and not self._catalog.only_reads(self._connection, sent):
            self._wrote = True
            if listed := self._window.listed:
                # The window's conditions have only the listed values that matched when it was chosen.
                named = not sent.words.names.keys().isdisjoint(listed.column_names)
                self._window_is_stale |= named or not self._catalog.writes_one_table(self._connection, sent)

    def _save(self) -> None:
        self._session.empty()
        self._savepoint.commit()
        self._savepoint, self._saved = self._connection.begin_nested(), len(self._passed)

    def _roll_back(self, error: BaseException) -> None:
        roll_back(self._session, self._savepoint, error)
        try:
            self._savepoint = self._connection.begin_nested()
        except Exception:
            raise WindowFailed(error) from None
        del self._passed[self._saved :]

    def _end(self, **early: Any) -> Outcome:
        self._session.empty()
        self._guard.on_statement = None
        self._savepoint.commit()
        passed, errors = self._passed, self._errors
        failed = {row.identity: errors[row.identity] for row in passed if row.identity in errors}
        return Outcome(
            sum(row.handled for row in passed), sum(row.changed for row in passed), failed, **early
        )
