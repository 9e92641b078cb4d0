"""Watches the statements that the user's code sends on the batch's connection."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Literal

import sqlalchemy as sa

from backfill_dagster.database import faults
from backfill_dagster.database.collection import Collection
from backfill_dagster.database.dialect import Dialect, Fault
from backfill_dagster.errors import InvalidBackfill

Kind = Literal["read", "write", "savepoint", "end", "ddl"]

_NOISE = re.compile(r"'(?:[^']|'')*'|/\*.*?\*/|--[^\n]*|\$(\w*)\$.*?\$\1\$", re.DOTALL)
_KINDS: list[tuple[Kind, re.Pattern[str]]] = [
    ("savepoint", re.compile(r"\s*(savepoint|release|rollback\s+to)\b[^;]*$")),
    (
        "end",
        re.compile(
            r"(.*;)?\s*(commit|rollback|end|abort|begin|start|xa|set\s+\S*\s*\S*autocommit)\b", re.DOTALL
        ),
    ),
    (
        "ddl",
        re.compile(
            r"(.*;)?\s*(create|alter|drop|truncate|rename|grant|revoke|analyze|optimize|repair|flush|"
            r"(un)?lock\s+tables?)\b(?!\s+temp)",
            re.DOTALL,
        ),
    ),
    ("read", re.compile(r"[\s(]*(select|show|explain|values)\b[^;]*;?\s*$")),
    ("read", re.compile(r"\s*with\b(?!.*\b(insert|update|delete|merge|replace)\b)", re.DOTALL)),
]


class Sentry:
    """Refuses what would split the batch's transaction, and remembers what a handler may swallow."""

    def __init__(
        self, connection: sa.Connection, dialect: Dialect, collection: Collection | None = None
    ) -> None:
        self.connection, self.dialect, self._collection = connection, dialect, collection
        self.watching = False
        self.allow_ddl = False
        self.statement_started: float | None = None
        self.reset()
        connection.execution_options(on_error=self._note_error)
        sa.event.listen(connection, "before_cursor_execute", self._before_statement)
        sa.event.listen(connection, "after_cursor_execute", self._after_statement)
        sa.event.listen(connection, "commit", self._before_commit)
        sa.event.listen(connection, "rollback", self._before_rollback)

    def reset(self, *, in_transaction: bool = True) -> None:
        """Start on a new transaction."""
        self.in_transaction = in_transaction
        self.savepoints = 0
        self.error: BaseException | None = None
        self.on_statement: Callable[[Kind, str], None] | None = None
        self._rolled_back = False
        self._breach: InvalidBackfill | None = None

    @contextmanager
    def watch(self, *, on: bool = True) -> Iterator[None]:
        before, self.watching = self.watching, on
        try:
            yield
        finally:
            self.watching = before

    def refuse(self, what: str) -> InvalidBackfill:
        self.error = self._breach = InvalidBackfill(
            f"The backfill's code issues {what}. A batch commits once, with its cursor, so remove that. "
            "Nothing of this batch was committed."
        )
        return self._breach

    def raise_if_not_the_rows_fault(self) -> None:
        """Raise what went wrong underneath the user's code, whatever that code made of it."""
        if self._breach:
            raise self._breach
        if self.error is not None and faults.classify(self.dialect, self.error) is not Fault.ROW:
            raise self.error

    def raise_swallowed(self) -> None:
        """After the user's code has returned: raise an error that it caught but could not undo."""
        self.raise_if_not_the_rows_fault()
        error, self.error = self.error, None
        if error is not None:
            try:
                self._refuse_lost_transaction()
                with self.watch(on=False):
                    self.connection.exec_driver_sql("SELECT 1")  # fails in an aborted transaction
            except (sa.exc.SQLAlchemyError, faults.TransactionLost):
                raise error from None
        self._refuse_lost_transaction()

    def _refuse_lost_transaction(self) -> None:
        if self._rolled_back or (self.in_transaction and self.dialect.rolled_back_unseen(self.connection)):
            raise self.error or self.refuse("a rollback")

    def _before_statement(self, _connection: object, _cursor: object, statement: str, *_: Any) -> None:
        if statement.startswith("SAVEPOINT"):
            self.savepoints += 1
        if self.watching:
            kind, assigned = (
                _inspect(statement) if len(statement) < 10_000 else _inspect.__wrapped__(statement)
            )
            if kind == "end" or (kind == "ddl" and not self.allow_ddl):
                raise self.refuse("a COMMIT, ROLLBACK or BEGIN" if kind == "end" else "DDL, which can commit")
            self._refuse_lost_transaction()
            if assigned and self._collection and assigned[0] == self._collection.table.name.lower():
                self._refuse_key_change(self._collection, assigned[1])
            if self.on_statement:
                with self.watch(on=False):
                    self.on_statement(kind, statement)
        self.statement_started = time.monotonic()

    def _refuse_key_change(self, collection: Collection, assigned: frozenset[str]) -> None:
        try:
            for name in collection.key_names:
                if name.lower() in assigned:
                    collection.refuse_key_change(name)
        except InvalidBackfill as breach:
            self.error = self._breach = breach
            raise

    def _after_statement(self, *_: object) -> None:
        self.statement_started = None

    def _note_error(self, error: BaseException) -> None:
        self.statement_started = None
        if self.error is None or faults.classify(self.dialect, self.error) is Fault.ROW:
            self.error = error

    def _before_commit(self, _connection: object) -> None:
        if self.watching:
            raise self.refuse("a commit")

    def _before_rollback(self, _connection: object) -> None:
        self._rolled_back = self.watching


def kind_of(statement: str) -> Kind:
    return (_inspect(statement) if len(statement) < 10_000 else _inspect.__wrapped__(statement))[0]


@lru_cache(maxsize=256)
def _inspect(statement: str) -> tuple[Kind, tuple[str, frozenset[str]] | None]:
    """What kind of statement it is and, for an UPDATE, its table and the columns that it sets."""
    text = re.sub(r"[`\"]", "", _NOISE.sub(" ", statement)).lower()
    kind: Kind = next((kind for kind, pattern in _KINDS if pattern.match(text)), "write")
    removed = 1
    while removed and kind == "write":
        text, removed = re.subn(r"\([^()]*\)", " ", text)
    update = re.match(r"\s*update\s+(?:\w+\.)?(\w+)\b.*?\bset\b(.*?)(\bwhere\b|\bfrom\b|$)", text, re.DOTALL)
    if not update:
        return kind, None
    return kind, (update[1], frozenset(re.findall(rf"(?:^|,)\s*(?:{update[1]}\.)?(\w+)\s*=", update[2])))
