"""Builds the batch's session from the application's own class and options."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster.database.faults import Interruption
from backfill_dagster.database.same_database import is_same_database
from backfill_dagster.errors import InvalidBackfill

if TYPE_CHECKING:
    from backfill_dagster.database.writing.session import BatchSession

# The classes in these modules only choose an engine, or give `execute` another name.
_FLASK, _SQLMODEL = "flask_sqlalchemy.session", "sqlmodel.orm.session"
_IN_ANY_CLASS = {"__module__", "__doc__", "__firstlineno__", "__static_attributes__"}
_JOINING: dict[str, Any] = {
    "join_transaction_mode": "rollback_only",
    "expire_on_commit": False,
    "autobegin": True,
    "twophase": False,
}


class SessionRecipe:
    """How to make a session on one connection, given a backfill's `session_factory` or None."""

    def __init__(self, factory: Any, connection: sa.Connection) -> None:
        self.connection, self.given = connection, factory is not None
        maker: Any = factory.session_factory if isinstance(factory, orm.scoped_session) else factory
        self._class: Any = getattr(maker, "class_", maker) or orm.Session
        self._options: dict[str, Any] = dict(getattr(maker, "kw", {}))
        self._default: Any = self._options.get("bind")
        engines = {self._default, *(self._options.get("binds") or {}).values()} - {None}
        if any(cls.__module__ == _FLASK for cls in self._class.__mro__):
            with _naming_app_context():
                by_key = self._options["db"].engines
            self._default, engines = by_key.get(None), set(by_key.values())
        self._engines: set[Any] = engines
        self._refuse_schema_maps(engines)
        self.other_databases = self._other_databases(engines)
        self.unknown_class = _unknown_class(self._class)

    @property
    def objection(self) -> str | None:
        """What is not known to leave rows independent of each other."""
        if self.unknown_class:
            return f"the session's class, {self.unknown_class}, has code of its own"
        if self._options.get("execution_options"):
            return "the session has `execution_options`"
        return "the session is also bound to other databases" if self.other_databases else None

    def session_class[S: orm.Session](self, ours: type[S]) -> type[S]:
        return _combined(self._class, ours) if self.given else ours  # type: ignore[arg-type]

    def initialize(self, session: orm.Session) -> None:
        if not self.given:
            return orm.Session.__init__(session, self.connection, **_JOINING)
        try:
            options: dict[str, Any] = {**self._options, **_JOINING, "bind": self.connection}
            type(session).__init__(session, **options)
        except TypeError as error:
            raise InvalidBackfill(
                f"`session_factory` cannot make a session on the batch's connection: {error}. Let its class "
                "pass keyword arguments on to `Session`, and give its own through a `sessionmaker`."
            ) from None

    def bind_for(self, session: orm.Session, *args: Any, **options: Any) -> Any:
        """The batch's connection, unless the application binds this model to another database."""
        if self.other_databases:
            found = self._class.get_bind(session, *args, **options)
            if (found := self._default if found is self.connection else found) in self.other_databases:
                return found
        return self.connection

    def is_bound_elsewhere(self, connection: sa.Connection) -> bool:
        return bool(self._engines) and not any(is_same_database(connection, e) for e in self._engines)

    def _other_databases(self, engines: set[Any]) -> set[Any]:
        if len(engines) < 2:
            return set()
        # With a database for each tenant, or a copy for tests, none is the backfill's.
        here = {e for e in engines if is_same_database(self.connection, e)} or {self._default} & engines
        if not here:
            raise InvalidBackfill(
                "`session_factory` is bound to several databases, and none is the backfill's. Give the "
                "backfill the URL of one of them."
            )
        return engines - here

    def _refuse_schema_maps(self, engines: set[Any]) -> None:
        options = [
            self._options.get("execution_options") or {},
            *(e.get_execution_options() for e in engines),
        ]
        if any(given.get("schema_translate_map") for given in options):
            raise InvalidBackfill(
                "`session_factory` has a `schema_translate_map`, which the batch's connection does not "
                "follow. Give it one without, and name the schema in `tenant_schema`."
            )


@cache
def _unknown_class(cls: type) -> str | None:
    own = [c for c in cls.__mro__ if c not in orm.Session.__mro__ and c.__module__ not in {_FLASK, _SQLMODEL}]
    return next((c.__name__ for c in own if vars(c).keys() - _IN_ANY_CLASS), None)


@cache
def _combined(theirs: type[orm.Session], ours: type[orm.Session]) -> Any:
    """Their methods come first and reach ours through `super()`. Only `get_bind` has to be ours alone."""
    if theirs is orm.Session:
        return ours
    return type(theirs.__name__, (theirs, ours), {"get_bind": ours.get_bind})


def as_the_session_reads(session: BatchSession, select: Any) -> Any:
    """The statement with what listeners add to it, such as a filter that hides deleted rows."""
    if not (session.is_customized and isinstance(select, sa.Select)):
        return select

    def stop(execution: orm.ORMExecuteState) -> None:
        if not (execution.is_column_load or execution.is_relationship_load) and execution.is_select:
            seen.append(execution.statement)
            raise Interruption

    seen: list[Any] = []
    sa.event.listen(session, "do_orm_execute", stop)  # It is the last to be called.
    try:
        with suppress(Interruption):
            session.execute(select)
    finally:
        sa.event.remove(session, "do_orm_execute", stop)
    return seen[0] if seen else select


def refuse_reading_elsewhere(session: BatchSession, mapper: orm.Mapper[Any] | None, select: Any) -> None:
    """The rows would be read in one database, and locked and written in another."""
    if session.get_bind(mapper=mapper, clause=select) is not session.guard.connection:
        raise InvalidBackfill(
            "`session_factory` sends the collection's query to another database than the backfill's. Name "
            "the right one in `database`, select a model that is bound to it, or give the class a "
            "`session_factory` for that database alone."
        )


@contextmanager
def handing_out(factory: Any, session: orm.Session) -> Iterator[None]:
    """Have a `scoped_session` give this session, and afterwards the one that it had."""
    if not isinstance(factory, orm.scoped_session):
        yield
        return
    registry = factory.registry
    with _naming_app_context():
        before = registry() if registry.has() else None
    registry.set(session)
    try:
        yield
    finally:
        if before is None:
            registry.clear()
        else:
            registry.set(before)


@contextmanager
def _naming_app_context() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InvalidBackfill(
            f"`session_factory` cannot be used here: {str(error).partition('\n')[0].rstrip('.')}. "
            "Give the backfill an `app_context`, such as `app_context = app.app_context`."
        ) from None
