"""The `self.session` of a backfill."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.orm.attributes import instance_state

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.writing.in_place import InPlaceChangeTracker
from backfill_dagster.database.writing.other_rows import OtherRows, comparable_values
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.database.writing.values import check_object

# With more objects than this, looking for changes in place before every query would take quadratic time.
MOST_TRACKED_PER_QUERY = 100
_OWN_LISTENERS = {"do_orm_execute", "before_flush", "before_commit"}


class BatchSession(compat.Session):
    """A session inside a transaction that is not its own to end."""

    def __init__(self, guard: StatementGuard, other_rows: OtherRows | None) -> None:
        super().__init__(guard.connection, join_transaction_mode="rollback_only", expire_on_commit=False)
        self.guard, self.other_rows = guard, other_rows
        self.in_place = InPlaceChangeTracker(guard.connection.dialect)
        self.own: set[compat.State] = set()  # The batch's rows, and objects that it has inserted.
        self.locked: set[compat.State] = set()  # Other objects that are current and locked.
        # What other objects first held, by identity key, as they may be expired or loaded again.
        self.first_read: dict[Any, dict[str, Any]] = {}
        self.flushing = False  # Unlike SQLAlchemy's own flag, this is not set by the `bulk_` methods.
        self.kept: dict[compat.State, Any] = {}  # What `before_batch` loaded and still holds.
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

    def get_bind(self, *args: Any, **options: Any) -> Any:
        self.gave_connection |= not (args or options)  # SQLAlchemy's own calls say what they are for.
        return super().get_bind(*args, **options)

    def write_pending(self) -> None:
        """Do all that a commit does, short of ending the batch's transaction."""
        super().commit()

    def keep_objects(self) -> None:
        self.in_place.forget()
        self.kept = {instance_state(instance): instance for instance in self.identity_map.values()}
        self.kept_info = dict(self.info)
        self.expire_all()  # They were read without a lock.

    def empty(self) -> None:
        """Become a new session, but for what `before_batch` put there."""
        self.discard(self.kept)
        self.autoflush = True
        if self.info or self.kept_info:
            self.info = dict(self.kept_info)

    def discard(self, kept: Container[compat.State] = ()) -> None:
        self.in_place.forget()
        self.own.clear()
        self.locked.clear()
        self.first_read.clear()
        self.gave_connection = False
        while transaction := self.get_nested_transaction() or self.get_transaction():
            transaction.close()
        states = self.identity_map.all_states()
        if kept:
            for state in states:
                if state in kept and (state.modified or not state.expired):
                    self.expire(state.obj())
            states = [state for state in states if state not in kept]
            compat.expunge_without_cascade(self, [*states, *map(instance_state, self.new)])
        else:
            self.expunge_all()
        if self.other_rows:
            self.other_rows.detached.watch(states)

    def has_flush_listeners(self) -> bool:
        return self.has_other_listeners(
            "before_flush", "after_flush", "after_flush_postexec", "before_commit"
        )

    def has_other_listeners(self, *events: str) -> bool:
        return compat.listeners(self, *events) > len(_OWN_LISTENERS.intersection(events))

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
def _track(session: BatchSession, instance: object) -> None:
    session.in_place.remember(instance)
    if session.on_load:
        session.on_load(instance)
    if session._loading_locked:
        session.locked.add(instance_state(instance))
    elif session.other_rows and not session.on_lookup:  # The fast lane sets that, and writes no other row.
        state = instance_state(instance)
        session.first_read.setdefault(state.key, comparable_values(state))


@sa.event.listens_for(BatchSession, "pending_to_persistent")
def _track_inserted(session: BatchSession, instance: object) -> None:
    session.in_place.remember(instance)
    session.own.add(instance_state(instance))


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
    changed = [
        state for state in dirty if not _row_attributes(state.mapper).isdisjoint(compat.old_values(state))
    ]
    if collection := session.guard.collection:
        for state in changed:
            check_object(collection, state)
    if session.other_rows:
        with session.guard.watch(on=False):
            session.other_rows.check(session, [*changed, *map(instance_state, session.deleted)])
    session.in_place.before_change.clear()


@cache
def _row_attributes(mapper: orm.Mapper[Any]) -> set[str]:
    """Those whose change makes a flush update the object's own row."""
    links = [link.key for link in mapper.relationships if link.direction is orm.MANYTOONE]
    return {*mapper.columns.keys(), *links}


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
            if session.other_rows:
                session.other_rows.refuse_detached_changes()
        except Exception:
            guard.raise_if_not_the_rows_fault()
            raise
    return result
