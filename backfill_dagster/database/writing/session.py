"""The `self.session` of a backfill."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.orm.attributes import instance_state

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.writing.in_place import InPlaceChangeTracker
from backfill_dagster.database.writing.other_rows import OtherRows
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.database.writing.values import check_object

# With more objects than this, looking for changes in place before every query would take quadratic time.
MOST_TRACKED_PER_QUERY = 100


class BatchSession(compat.Session):
    """A session inside a transaction that is not its own to end."""

    def __init__(self, guard: StatementGuard, other_rows: OtherRows | None) -> None:
        super().__init__(guard.connection, join_transaction_mode="rollback_only", expire_on_commit=False)
        self.guard, self.other_rows = guard, other_rows
        self.in_place = InPlaceChangeTracker(guard.connection.dialect)
        self.locked: set[compat.State] = set()  # Objects that were loaded under a lock.
        self.flushing = False  # Unlike SQLAlchemy's own flag, this is not set by the `bulk_` methods.
        self.kept: list[Any] = []  # What `before_batch` loaded and still holds.
        self.kept_info: dict[Any, Any] = {}
        self.on_load: Callable[[object], None] | None = None
        self.gave_connection = self._loading_locked = False

    def commit(self) -> None:
        raise self.guard.refuse("`session.commit()`")

    def rollback(self) -> None:
        raise self.guard.refuse("`session.rollback()`")

    def close(self) -> None:
        raise self.guard.refuse("`session.close()`")

    def flush(self, objects: Any = None) -> None:
        if len(self.in_place) <= MOST_TRACKED_PER_QUERY:
            self.in_place.flag_all()
        before, self.flushing = self.flushing, True
        try:
            super().flush()
        finally:
            self.flushing = before

    def begin(self, nested: bool = False) -> orm.SessionTransaction:
        self.in_place.flag_all()
        return super().begin(nested)

    def connection(self, *args: Any, **options: Any) -> sa.Connection:
        self.gave_connection = True
        return super().connection(*args, **options)

    def write_pending(self) -> None:
        """Do all that a commit does, short of ending the batch's transaction."""
        super().commit()

    def keep_objects(self) -> None:
        self.in_place.forget()
        self.kept, self.kept_info = list(self.identity_map.values()), dict(self.info)
        self.expire_all()  # They were read without a lock.

    def empty(self) -> None:
        """Become a new session, but for what `before_batch` put there."""
        kept = [instance for instance in self.kept if instance in self]
        for instance in kept:
            self.expire(instance)
        self.discard()
        self.add_all(kept)
        self.autoflush = True
        if self.info or self.kept_info:
            self.info = dict(self.kept_info)

    def discard(self) -> None:
        self.in_place.forget()
        self.locked.clear()
        self.gave_connection = False
        super().close()

    def execute(self, *args: Any, **options: Any) -> Any:
        try:
            return super().execute(*args, **options)
        finally:
            self._loading_locked = False

    def expire_after_write(self) -> None:
        """The user's own SQL may change any loaded row, and a stale object would overwrite that change."""
        self.in_place.outlive_expiry()
        for instance in list(self.identity_map.values()):
            state = instance_state(instance)
            unmodified = state.unmodified - set(state.mapper.composites.keys())  # They follow their columns.
            if stale := [name for name in unmodified if name in state.dict]:
                self.expire(instance, stale)


@sa.event.listens_for(BatchSession, "do_orm_execute")
def _before_execute(execution: orm.ORMExecuteState) -> None:
    session: Any = execution.session
    if execution.is_orm_statement:
        session._loading_locked = session.other_rows and session.other_rows.lock_as_it_loads(execution)
    elif not compat.AUTOFLUSHES_CORE_STATEMENTS and session.autoflush and not session.flushing:
        session.flush()


@sa.event.listens_for(BatchSession, "loaded_as_persistent")
@sa.event.listens_for(BatchSession, "pending_to_persistent")
def _track(session: BatchSession, instance: object) -> None:
    session.in_place.remember(instance)
    if session.on_load:
        session.on_load(instance)
    if session._loading_locked:
        session.locked.add(instance_state(instance))


@sa.event.listens_for(BatchSession, "before_commit")
def _flag_changes(session: BatchSession) -> None:
    session.in_place.flag_all()


@sa.event.listens_for(BatchSession, "after_soft_rollback")
def _drop_changes(session: BatchSession, _transaction: object) -> None:
    """Rolling a savepoint back expires only the objects that SQLAlchemy knows to have changed."""
    for instance in session.in_place.changed_objects():
        if instance in session:
            session.expire(instance)
    session.locked.clear()  # PostgreSQL has released the locks that were taken since.


@sa.event.listens_for(BatchSession, "before_flush")
def _check_changes(session: BatchSession, *_: object) -> None:
    dirty = map(instance_state, session.dirty)
    changed = [s for s in dirty if any(name in s.mapper.columns for name in compat.old_values(s))]
    if collection := session.guard.collection:
        for state in changed:
            check_object(collection, state)
    if session.other_rows:
        with session.guard.watch(on=False):
            session.other_rows.check(session, [*changed, *map(instance_state, session.deleted)])
    session.in_place.before_change.clear()


@contextmanager
def batch_session(guard: StatementGuard, other_rows: OtherRows | None = None) -> Iterator[BatchSession]:
    session = BatchSession(guard, other_rows)
    try:
        yield session
    finally:
        guard.on_statement = None
        with guard.watch(on=False):
            session.discard()


def run_hook(session: BatchSession, hook: Callable[[], Any]) -> Any:
    """Call user code, and write what it leaves pending."""
    guard = session.guard
    with guard.watch():
        try:
            result = hook()
            guard.raise_swallowed(undone=session.is_active)
            session.write_pending()
        except Exception:
            guard.raise_if_not_the_rows_fault()
            raise
    return result
