"""Watches the statements that the user's code sends on the batch's connection."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from backfill_dagster.database import faults
from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.dialects.base import Dialect, Fault
from backfill_dagster.database.statements import Statement, statement
from backfill_dagster.database.writing import commit_listeners
from backfill_dagster.errors import InvalidBackfill

if TYPE_CHECKING:
    from backfill_dagster.database.reading.collection import Collection

_ENDED_UNSEEN = (
    "The backfill's code ended the batch's transaction on the driver's own connection. The rows of this "
    "batch may have been changed without the cursor moving. Check them, and remove that commit."
)


def _preserving(
    collection: Collection, _connection: object, sent: Any, many: Any, one: Any, _options: object
) -> Any:
    """A flush, `batch.update` and the handler's own `update()` all pass through here."""
    if isinstance(sent, sa.Update):
        table, given = (
            compat.core_element(sent.table),
            {*compat.assigned_names(sent), *(many[0] if many else one)},
        )
        if kept := {
            column: column
            for name, column in collection.preserved.items()
            if column.table is table and given.isdisjoint([name, column.key])
        }:
            sent = compat.also_assigning(sent, kept)
    return sent, many, one


class StatementGuard:
    """Refuses what would split the batch's transaction, and remembers what a handler may swallow."""

    def __init__(
        self, connection: sa.Connection, dialect: Dialect, collection: Collection | None = None
    ) -> None:
        self.connection, self.dialect, self.collection = connection, dialect, collection
        self.watching = self.allow_ddl = False
        self.statement_started: float | None = None
        self.reset()
        connection.execution_options(on_error=self._note_error)
        sa.event.listen(connection, "before_cursor_execute", self._before_statement)
        sa.event.listen(connection, "after_cursor_execute", self._after_statement)
        if collection and collection.preserved:
            sa.event.listen(connection, "before_execute", partial(_preserving, collection), retval=True)
        sa.event.listen(connection, "commit", self._before_commit)
        sa.event.listen(connection, "rollback", self._before_rollback)

    def reset(self, *, in_transaction: bool = True) -> None:
        """Start on a new transaction."""
        self.in_transaction = in_transaction
        self.statements = self.savepoints = 0
        self.error: BaseException | None = None
        self.on_statement: Callable[[Statement], None] | None = None
        self.on_call: Callable[[], None] | None = None  # Before a procedure, which might commit.
        self.interruption: BaseException | None = None
        self._rolled_back = False

    @contextmanager
    def watch(self, *, on: bool = True) -> Iterator[None]:
        before, self.watching = self.watching, on
        try:
            yield
        finally:
            self.watching = before

    def interrupt(self, error: BaseException) -> BaseException:
        """Note an exception that is raised through the user's code, so that catching it there is in vain."""
        self.interruption = self.interruption or error
        return error

    def refuse(self, what: str) -> BaseException:
        return self.interrupt(
            InvalidBackfill(
                f"The backfill's code issues {what}. A batch commits once, with its cursor, so remove that. "
                "Nothing of this batch was committed."
            )
        )

    def raise_if_not_the_rows_fault(self) -> None:
        """Raise what went wrong underneath the user's code, whatever that code made of it."""
        if self.interruption:
            raise self.interruption
        if self.error is not None and faults.classify(self.dialect, self.error) is not Fault.ROW:
            raise self.error

    def raise_unless_row_fault(self, error: BaseException) -> None:
        self.raise_if_not_the_rows_fault()
        if faults.classify(self.dialect, error) is not Fault.ROW:
            raise error

    def raise_swallowed(self, *, undone: bool = True) -> None:
        """After the user's code has returned: raise an error that it caught but could not undo."""
        self.raise_if_not_the_rows_fault()
        error, self.error = self.error, None
        if error is not None:
            if not undone or self._lost_transaction():
                raise error
            try:
                with self.watch(on=False):
                    self.connection.exec_driver_sql("SELECT 1")  # This fails in an aborted transaction.
            except sa.exc.SQLAlchemyError:
                raise error from None
        if self._lost_transaction():
            raise self.refuse("a rollback")

    def end_savepoints_after(self, savepoint: sa.NestedTransaction | None, *, keep: bool) -> None:
        """A session that a listener makes on the connection leaves one open, for the commit to end."""
        while savepoint and (latest := self.connection.get_nested_transaction()) and savepoint.is_active:
            if latest is savepoint:
                return
            with self.watch(on=False):
                latest.commit() if keep else latest.rollback()

    def _lost_transaction(self) -> bool:
        return self._rolled_back or (self.in_transaction and self.dialect.rolled_back_unseen(self.connection))

    def _before_statement(self, _connection: object, _cursor: object, sql: str, *_: Any) -> None:
        self.statements += 1
        self.savepoints += sql.startswith("SAVEPOINT")
        if self.watching:
            with self.watch(on=False):
                self._vet(statement(sql))
        self.statement_started = time.monotonic()

    def _vet(self, sent: Statement) -> None:
        if sent.kind == "end" or (sent.kind == "ddl" and not self.allow_ddl):
            raise self.refuse(
                "a COMMIT, ROLLBACK or BEGIN" if sent.kind == "end" else "DDL, which can commit"
            )
        if self._lost_transaction():
            raise self.error or self.refuse("a rollback")
        if sent.kind == "call" and self.on_call:
            self.on_call()
        if sent.kind == "write" and self.collection and (refusal := self.collection.key_change_in(sent)):
            raise self.interrupt(refusal)
        if self.on_statement:
            self.on_statement(sent)

    def _after_statement(self, *_: object) -> None:
        self.statement_started = None

    def _note_error(self, error: BaseException) -> None:
        self.statement_started = None
        original = getattr(error, "orig", error)
        if self.dialect.prevented_commit(original):
            self.refuse("a commit, a rollback or DDL in a procedure")
        elif self.error is None and self.dialect.lost_savepoint(original):
            self.interrupt(InvalidBackfill(_ENDED_UNSEEN))
        if self.error is None or faults.classify(self.dialect, self.error) is Fault.ROW:
            self.error = error

    def _before_commit(self, _connection: object) -> None:
        if self.watching:
            raise self.refuse("a commit")

    def _before_rollback(self, _connection: object) -> None:
        self._rolled_back = self.watching
        commit_listeners.rolled_back(self.connection)
