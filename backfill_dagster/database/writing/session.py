"""The `self.session` of a backfill."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Self

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.orm.attributes import instance_state

from backfill_dagster.backfill import Backfill, in_app_context
from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.statements import statement
from backfill_dagster.database.writing import commit_listeners, second_session
from backfill_dagster.database.writing.application import SessionRecipe, handing_out
from backfill_dagster.database.writing.application_state import ApplicationState
from backfill_dagster.database.writing.in_place import InPlaceChangeTracker
from backfill_dagster.database.writing.other_rows import OtherRows, Reads
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.database.writing.values import check_object

# With more objects than this, looking for changes in place before every query would take quadratic time.
MOST_TRACKED_PER_QUERY = 100
_OWN_LISTENERS = {
    *("do_orm_execute", "loaded_as_persistent", "pending_to_persistent"),
    *("before_flush", "before_commit", "after_soft_rollback", *second_session.SESSION_EVENTS),
}


class BatchSession(compat.Session):
    """A session inside a transaction that is not its own to end.

    The application's class may derive from it, and keeps its own constructor. So make one with `open`.
    """

    backfill: Backfill

    @classmethod
    def open(cls, backfill: Backfill, guard: StatementGuard, other_rows: OtherRows | None = None) -> Self:
        recipe = SessionRecipe(backfill.session_factory, guard.connection)
        session = object.__new__(recipe.session_class(cls))
        session.backfill = backfill
        session._set_up(recipe, guard, other_rows)
        session.application_state.construct()
        session._autoflushes = session.autoflush
        session.is_customized = session.objection() is not None
        return session

    def _set_up(self, recipe: SessionRecipe, guard: StatementGuard, other_rows: OtherRows | None) -> None:
        self.recipe, self.guard, self.other_rows = recipe, guard, other_rows
        self.in_place = InPlaceChangeTracker(guard.connection.dialect)
        self.own: set[compat.State] = set()  # The batch's rows, and objects that it has inserted.
        self.reads = Reads()
        self.flushing = False  # Unlike SQLAlchemy's own flag, this is not set by the `bulk_` methods.
        self.kept: dict[compat.State, Any] = {}  # What `before_batch` loaded and still holds.
        self.application_state = ApplicationState(self, recipe)
        self.on_load: Callable[[object], None] | None = None
        self.gave_connection = self._loading_locked = False
        self.on_lookup = None
        self.is_customized = self._autoflushes = False

    def commit(self) -> None:
        """The application's models may save themselves. What they save commits with the batch."""
        if not self.recipe.given:
            raise self.guard.refuse("`session.commit()`, without a `session_factory`")
        self.in_place.flag_all()
        if "flush" in vars(self):  # The fast lane has to hear of this even if nothing has changed.
            self.flush()
        self._commit()

    def rollback(self) -> None:
        raise self.guard.refuse("`session.rollback()`")

    def close(self) -> None:
        raise self.guard.refuse("`session.close()`")

    def flush(self, objects: Any = None) -> None:
        if len(self.in_place) <= MOST_TRACKED_PER_QUERY:
            self.in_place.flag_all()
        before, self.flushing = self.flushing, True
        known = self.application_state.entries() if self.is_customized else None
        try:
            super().flush()
        finally:
            self.flushing = before
        if known is not None:
            self.application_state.note_gathered(known)

    def begin(self, nested: bool = False) -> orm.SessionTransaction:
        self.in_place.flag_all()
        return super().begin(nested)

    def connection(self, *args: Any, **options: Any) -> sa.Connection:
        self.gave_connection = True
        return super().connection(*args, **options)

    def get_bind(self, *args: Any, **options: Any) -> Any:
        self.gave_connection |= not (args or options)  # SQLAlchemy's own calls say what they are for.
        return options.get("bind") or self.recipe.bind_for(self, *args, **options)

    def is_in_target(self, state: compat.State) -> bool:
        return not self.recipe.other_databases or self.get_bind(state.mapper) is self.guard.connection

    def write_pending(self) -> None:
        """Do all that a commit does, short of ending the batch's transaction and telling of that."""
        if self.recipe.unknown_class:
            self.commit()
        else:
            self._commit()

    def _commit(self) -> None:
        if self.is_customized:
            self.in_place.flag_all()
        if not commit_listeners.awaits_commit(self):
            self._end_work()
            return
        objects, transaction, known = [*self], self.get_transaction(), self.application_state.entries()
        with compat.putting_off_the_end(self) as ends:
            self._end_work()
        self.application_state.note_gathered(known)
        commit_listeners.hold(self.guard.connection, self, objects, transaction, ends)

    def _end_work(self) -> None:
        super().commit()

    def tell_of_failure(self) -> None:
        """Listeners have to drop what they have gathered, as they would at a rollback."""
        if self.is_customized:
            while nested := self.get_nested_transaction():
                nested.close()
            compat.fire_rollback(self, self.get_transaction())

    def keep_objects(self) -> None:
        self.in_place.forget()
        self.kept = {instance_state(instance): instance for instance in self.identity_map.values()}
        self.application_state.keep()
        self.is_customized = self.objection() is not None
        self.expire_all()  # They were read without a lock.

    def empty(self) -> None:
        """Become a new session, but for what `before_batch` put there."""
        self.discard(self.kept)
        self.autoflush = self._autoflushes
        self.application_state.renew(wholly=self.is_customized)

    def discard(self, kept: Container[compat.State] = ()) -> None:
        self.in_place.forget()
        self.own.clear()
        self.reads = Reads()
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

    def objection(self, besides: Container[str] = ()) -> str | None:
        """What the application adds that is not known to be safe. `besides` has a listener more of ours."""
        for event, count in compat.listener_counts(self).items():
            if count > (event in _OWN_LISTENERS) + (event in besides):
                return f"the session has listeners on `{event}`"
        return self.recipe.objection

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
    if session.reads.first and (names := _written_names(execution.statement)):
        with session.guard.watch(on=False):
            session.other_rows.check_before_sql(session, names)
    if execution.is_orm_statement:
        session._loading_locked = session.other_rows and session.other_rows.lock_as_it_loads(execution)
    elif not compat.AUTOFLUSHES_CORE_STATEMENTS and session.autoflush and not session.flushing:
        session.flush()


def _written_names(given: Any) -> Container[str]:
    if isinstance(given, sa.Update):
        return {getattr(given.table, "name", "").lower()}
    if isinstance(given, sa.TextClause) and "update" in (words := statement(given.text).words).keywords:
        return words.names
    return ()


@sa.event.listens_for(BatchSession, "loaded_as_persistent")
def _track(session: BatchSession, instance: object) -> None:
    session.in_place.remember(instance)
    if session.on_load:
        session.on_load(instance)
    if session.other_rows and not session.on_lookup:  # The fast lane sets that, and writes no other row.
        _hear_of_refreshes(instance_state(instance).mapper)
        _note_read(session, instance, None)


@cache
def _hear_of_refreshes(mapper: orm.Mapper[Any]) -> None:
    sa.event.listen(
        mapper,
        "refresh",
        lambda row, context, names: _note_read(getattr(context, "session", None), row, names),
    )


def _note_read(session: object, instance: object, names: Container[str] | None) -> None:
    if isinstance(session, BatchSession) and session.other_rows:
        state = instance_state(instance)
        if session.is_in_target(state):
            session.reads.note(state, names, locked=bool(session._loading_locked))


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
    session.reads.locked.clear()  # PostgreSQL has released the locks that were taken since.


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
            written = [*changed, *map(instance_state, session.deleted)]
            session.other_rows.check(session, list(filter(session.is_in_target, written)))
    session.in_place.before_change.clear()


@cache
def _row_attributes(mapper: orm.Mapper[Any]) -> set[str]:
    """Those whose change makes a flush update the object's own row."""
    links = [link.key for link in mapper.relationships if link.direction is orm.MANYTOONE]
    return {*mapper.columns.keys(), *links}


@contextmanager
def batch_session(
    backfill: Backfill, guard: StatementGuard, other_rows: OtherRows | None = None
) -> Iterator[BatchSession]:
    with in_app_context(backfill):
        session = BatchSession.open(backfill, guard, other_rows)
        try:
            with handing_out(backfill.session_factory, session):
                yield session
        finally:
            guard.on_statement = None
            with guard.watch(on=False):
                session.discard()


def run_hook(session: BatchSession, hook: Callable[[], Any]) -> Any:
    """Call user code, and write what it leaves pending."""
    guard = session.guard
    savepoint = guard.connection.get_nested_transaction()
    with guard.watch():
        try:
            result = hook()
            guard.raise_swallowed(undone=session.is_active)
            session.write_pending()
            if session.other_rows:
                session.other_rows.refuse_detached_changes()
        except Exception:
            guard.raise_if_not_the_rows_fault()
            session.tell_of_failure()
            guard.end_savepoints_after(savepoint, keep=False)
            raise
        guard.end_savepoints_after(savepoint, keep=True)
    return result
