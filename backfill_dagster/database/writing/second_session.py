"""Refuses a handler that reaches the batch's database by another session or engine.

What it wrote there would commit apart from the cursor, or never. What it read there would lack the rows that
the batch has changed so far.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster.database.same_database import is_same_database
from backfill_dagster.database.statements import Statement, statement
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.errors import InvalidBackfill

_HARMLESS = re.compile(
    r"(?i)\s*(set|pragma|describe|use|commit|rollback|begin(?!\s+(immediate|exclusive)))\b"
)
SESSION_EVENTS = ("before_attach", "after_begin")
_watch: ContextVar[_Watch | None] = ContextVar("second_session_watch", default=None)


class _Watch:
    def __init__(self, guard: StatementGuard, table: str) -> None:
        self._guard, self._written = guard, {table.lower()}
        self._read: set[str] = set()
        self.sessions: set[orm.Session] = set()

    def on_statement(self, connection: sa.Connection, sent: Statement) -> None:
        if connection is self._guard.connection:
            if sent.kind == "write" and (table := _table_of(sent)):
                self._written.add(table)
        elif sent.kind != "savepoint" and not _HARMLESS.match(sent.sql) and self._is_second(connection):
            if sent.kind != "read":
                raise self._refuse("writes to the batch's database")
            self._read.update(sent.words.names)
            self._check_reads()

    def check(self) -> None:
        self._check_reads()
        for session in self.sessions:
            if session.bind is self._guard.connection:
                continue
            changed = [*session.new, *session.deleted, *filter(session.is_modified, session.dirty)]
            for cls in set(map(type, changed)):
                try:
                    bind = session.get_bind(cls)
                except sa.exc.UnboundExecutionError:
                    continue
                if self._is_second(bind):
                    raise self._refuse(f"leaves a {cls.__name__} unsaved")

    def _is_second(self, bind: sa.Engine | sa.Connection) -> bool:
        on_purpose = bind.get_execution_options().get("outside_batch")
        return not on_purpose and is_same_database(self._guard.connection, bind)

    def _check_reads(self) -> None:
        if tables := self._read & self._written:
            raise self._refuse(f"reads {min(tables)}, which the batch writes,")

    def _refuse(self, what: str) -> BaseException:
        return self._guard.interrupt(
            InvalidBackfill(
                f"The handler {what} through a second session or engine, which is no part of the batch's "
                "transaction. Nothing of this batch was committed. Set `session_factory` to the "
                "application's `scoped_session`, or use `self.session`."
            )
        )


def _table_of(write: Statement) -> str | None:
    found = re.search(r"(?i)\b(?:into|update|delete\s+from)\s+(?:[^\s.(]+\.)?([^\s.(]+)", write.sql[:1000])
    return found[1].strip('"`').lower() if found else None


@contextmanager
def refusing_second_sessions(guard: StatementGuard, table: str) -> Iterator[None]:
    token = _watch.set(watch := _Watch(guard, table))
    try:
        yield
    finally:
        _watch.reset(token)
    watch.check()


@sa.event.listens_for(sa.Engine, "before_cursor_execute")
def _note_statement(connection: sa.Connection, _cursor: object, sql: str, *_: Any) -> None:
    if watch := _watch.get():
        watch.on_statement(connection, statement(sql))


def _note_session(session: orm.Session, *_: object) -> None:
    if watch := _watch.get():
        watch.sessions.add(session)


for _event in SESSION_EVENTS:
    sa.event.listen(orm.Session, _event, _note_session, raw=True)
