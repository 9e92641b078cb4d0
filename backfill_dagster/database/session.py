"""The `self.session` of a backfill."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster.database.in_place import Documents
from backfill_dagster.database.sentry import Sentry


class BatchSession(orm.Session):
    """A session inside a transaction that is not its own to end."""

    def __init__(self, sentry: Sentry) -> None:
        super().__init__(sentry.connection, join_transaction_mode="rollback_only", expire_on_commit=False)
        self.sentry = sentry
        self.documents = Documents()
        self.before_flush: Callable[[], None] | None = None
        self.flush_error: BaseException | None = None
        self.reached_others = False  # the user's code may have touched more than its row
        self.adds_and_deletes = 0
        self.flushing = False  # unlike SQLAlchemy's own flag, not set by the `bulk_` methods

    def commit(self) -> None:
        raise self.sentry.refuse("`session.commit()`")

    def rollback(self) -> None:
        raise self.sentry.refuse("`session.rollback()`")

    def close(self) -> None:
        raise self.sentry.refuse("`session.close()`")

    def discard(self) -> None:
        self.documents.forget()
        self.before_flush = None
        super().close()

    def flush(self, objects: Any = None) -> None:
        before, self.flushing = self.flushing, True
        try:
            if self.before_flush and not self._flushing:
                self.before_flush()
            super().flush()
        except Exception as error:
            self.flush_error = self.flush_error or error
            raise
        finally:
            self.flushing = before

    def flush_everything(self) -> None:
        self.documents.flag_all()
        self.flush()

    def connection(self, *args: Any, **options: Any) -> sa.Connection:
        self.reached_others = True  # we do not see what a raw cursor sends
        self._autoflush()
        return self.joined_connection()

    def joined_connection(self) -> sa.Connection:
        """The connection, with any savepoint that the session has put off now opened."""
        return super().connection()

    def delete(self, instance: object) -> None:
        self.adds_and_deletes += 1
        self.reached_others = True
        super().delete(instance)

    def merge(self, *args: Any, **options: Any) -> Any:
        self.reached_others = True
        return super().merge(*args, **options)

    def _identity_lookup(self, *args: Any, **options: Any) -> Any:
        self.reached_others = True  # `get` and many-to-one loads can answer without a statement
        return super()._identity_lookup(*args, **options)

    def expire_after_write(self) -> None:
        """The user's own SQL may change any loaded row, and a stale object would overwrite that change."""
        self.documents.flag_all()
        for instance in list(self.identity_map.values()):
            state = sa.inspect(instance)
            if stale := [name for name in state.unmodified if name in state.dict]:
                self.expire(instance, stale)


def _flush_before_core_statements(execution: orm.ORMExecuteState) -> None:
    if not execution.is_orm_statement:
        execution.session._autoflush()


if sa.__version__.startswith("2.0."):  # later versions do it themselves
    sa.event.listen(BatchSession, "do_orm_execute", _flush_before_core_statements)


@sa.event.listens_for(BatchSession, "loaded_as_persistent")
def _remember_documents(session: BatchSession, instance: object) -> None:
    session.documents.remember(instance)


@sa.event.listens_for(BatchSession, "transient_to_pending")
def _count_addition(session: BatchSession, _instance: object) -> None:
    session.adds_and_deletes += 1
    session.reached_others = True


@contextmanager
def batch_session(sentry: Sentry) -> Iterator[BatchSession]:
    session = BatchSession(sentry)
    try:
        yield session
    finally:
        sentry.on_statement = None
        with sentry.watch(on=False):
            session.discard()


def run_hook(session: BatchSession, hook: Callable[[], Any]) -> Any:
    """Call user code that is not about one row, and write what it leaves pending."""
    with session.sentry.watch():
        try:
            result = hook()
            session.sentry.raise_swallowed()
            session.flush_everything()
        except Exception:
            session.sentry.raise_if_not_the_rows_fault()
            raise
    return result
