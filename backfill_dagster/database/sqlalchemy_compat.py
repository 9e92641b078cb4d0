"""Every name of SQLAlchemy's that we use and it does not document.

Most would fail in silence if they moved, so importing this module checks that each is still there.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.dialects import sqlite
from sqlalchemy.event.attr import _ListenerCollection
from sqlalchemy.sql import compiler, elements

State = orm.InstanceState[Any]

AUTOFLUSHES_CORE_STATEMENTS = not sa.__version__.startswith("2.0.")
# Errors raised in these modules come from converting a stored value, and may quote it.
READING_MODULES = ("sqlalchemy.engine.result", "sqlalchemy.sql.sqltypes", "sqlalchemy.engine._")
# SQLAlchemy keeps its own values under these in an object's `__dict__`.
OWN_ATTRIBUTE_PREFIXES = ("_sa_", "_AssociationProxy_")
SESSION_ATTRIBUTES = frozenset(
    [*vars(orm.Session()), "dispatch", "info", "execution_options", "_trans_context_manager"]
)
# A session that is constructed again keeps its objects and its listeners through these.
LASTING_SESSION_ATTRIBUTES = ("identity_map", "hash_key", "dispatch")

# Statements


def keep_in_schema(engine: sa.Engine, belongs: Callable[[Any], bool], schema: str) -> None:
    """Qualify only some tables. `schema_translate_map` would move every table that names no schema."""
    preparer: Any = engine.dialect.identifier_preparer
    preparer.schema_for_object = lambda item: schema if belongs(item) else item.schema


def json_functions(engine: sa.Engine) -> tuple[Any, Any]:
    """The engine's own `json_serializer` and `json_deserializer`, each None if it has none."""
    dialect: Any = engine.dialect
    return dialect._json_serializer, dialect._json_deserializer


def without_filter(select: sa.Select[Any]) -> sa.Select[Any]:
    """The statement without its WHERE, ORDER BY, DISTINCT and FOR UPDATE."""
    bare = select.order_by(None)
    bare._where_criteria, bare._distinct, bare._for_update_arg = (), False, None
    return bare


def assigned_names(update: sa.Update) -> set[str]:
    ordered = dict(getattr(update, "_ordered_values", None) or ())  # Version 2.0 keeps these apart.
    return {str(getattr(column, "key", column)) for column in update._values or ordered}


def also_assigning(update: Any, values: dict[Any, Any]) -> Any:
    """Like `values`, which refuses to follow `ordered_values`."""
    ordered = getattr(update, "_ordered_values", None)
    if not (ordered or getattr(update, "_maintain_values_ordering", False)):
        return update.values(values)
    copy = update._generate()
    if ordered:
        copy._ordered_values = [*ordered, *values.items()]
    else:
        copy._values = update._values.union(values)
    return copy


def has_having(select: sa.Select[Any]) -> bool:
    return bool(select._having_criteria)


def has_distinct_on(select: sa.Select[Any]) -> bool:
    return bool(select._distinct_on) or getattr(select, "_pre_columns_clause", None) is not None


def options_of(statement: Any) -> tuple[Any, ...]:
    return tuple(statement._with_options)


def has_options(statement: Any) -> bool:
    return bool(statement._with_options)


def loads_alike_for_every_row(select: sa.Select[Any]) -> bool:
    """False if an option fills a related object with something that depends on the row it came with."""
    steps = [step for option in select._with_options for step in getattr(option, "context", ())]
    return not any(
        step._extra_criteria
        or "eager_from_alias" in step.local_opts
        or ("query_expression", True) in (step.strategy or ())
        for step in steps
        if len(step.path) > 2
    )


def reads_its_context(default: Any) -> bool:
    """Whether a column's Python default takes the context, through which it can send statements."""
    wrapper: Any = sa.ColumnDefault(lambda: None).arg
    return bool(default.is_callable) and getattr(default.arg, "__code__", None) is not wrapper.__code__


def has_own_parameters(select: sa.Select[Any]) -> bool:
    """Whether `.params()` keeps values on the statement. Version 2.0 puts them into its conditions."""
    return bool(getattr(select, "_params", None))


def selects_text_or_bundle(select: sa.Select[Any]) -> bool:
    return any(isinstance(c, sa.TextClause) or "bundle" in c._annotations for c in select._raw_columns)


def is_textual(element: Any) -> bool:
    return isinstance(element, sa.TextClause) or (isinstance(element, sa.ColumnClause) and element.is_literal)


def parenthesized(condition: sa.ColumnElement[bool]) -> sa.ColumnElement[bool]:
    return elements.Grouping(condition)


def render_inline(parameter: sa.BindParameter[Any]) -> None:
    parameter.literal_execute = True


def core_element(element: Any) -> Any:
    """The table or column itself, where the ORM has wrapped it."""
    return element._deannotate()


def has_cartesian_product(select: sa.Select[Any], connection: sa.Connection) -> bool:
    compiled: Any = select.compile(connection, linting=compiler.COLLECT_CARTESIAN_PRODUCTS)
    return bool(compiled.from_linter and compiled.from_linter.lint()[0])


def keep_error_events(_connection: sa.Connection, options: dict[str, Any]) -> None:
    """Reflecting a MySQL table would switch them off for good, and they are how we know our own errors."""
    options.pop("skip_user_error_events", None)


def forget_result_columns(sql_compiler: Any) -> None:
    sql_compiler._result_columns = []


# Objects and sessions

old_values: Callable[[State], dict[str, Any]] = attrgetter("committed_state")  # By changed attribute.
has_changed_objects: Callable[[orm.Session], object] = attrgetter("identity_map._modified")


def mark_unchanged(state: State, session: orm.Session | None = None) -> None:
    state.committed_state.clear()
    state.modified, state._strong_obj = False, None
    if session is not None:
        session.identity_map._modified.discard(state)


def was_loaded_with_options(state: State) -> bool:
    return bool(state.load_options)


def on_reading(state: State, attributes: Iterable[str], loader: Callable[..., Any]) -> None:
    """Call `loader` when one of these attributes is read while it has no value."""
    state.callables = dict.fromkeys(attributes, loader)


def expunge_without_cascade(session: orm.Session, states: list[State]) -> None:
    session._expunge_states(states)


def listeners(target: orm.Session | orm.Mapper[Any], *events: str) -> int:
    return sum(len(getattr(target.dispatch, event)) for event in events)


def listener_counts(session: orm.Session) -> dict[str, int]:
    dispatch: Any = session.dispatch
    return {event: len(getattr(dispatch, event)) for event in dispatch._event_names}


type Listeners = Collection[Callable[..., Any]]

commit_listeners: Callable[[orm.Session], Listeners] = attrgetter("dispatch.after_commit")
end_listeners: Callable[[orm.Session], Listeners] = attrgetter("dispatch.after_transaction_end")


def own_commit_listeners(session: orm.Session) -> tuple[Listeners, Listeners]:
    """Those of both events that are on the session itself, and not on its class."""
    dispatch: Any = session.dispatch
    return list(dispatch.after_commit.listeners), list(dispatch.after_transaction_end.listeners)


class _SilencedListeners(_ListenerCollection[Any]):
    __slots__ = ("still_called",)
    still_called: Callable[[Any], bool]

    def __call__(self, *args: Any, **options: Any) -> None:
        for listener in list(filter(self.still_called, self)):
            listener(*args, **options)


class _EndListeners(_ListenerCollection[Any]):
    __slots__ = ("ended", "put_off")
    ended: orm.SessionTransaction | None
    put_off: list[Callable[[], Any]] | None

    def __call__(self, session: orm.Session, transaction: orm.SessionTransaction) -> None:
        if transaction is self.ended:  # An effect's transaction is closed some time after its work has ended.
            return
        if self.put_off is not None and not transaction.parent:
            self.ended = transaction
        for listener in list(self):
            if self.put_off is not None and transaction is self.ended:
                self.put_off.append(partial(listener, session, transaction))
            else:
                listener(session, transaction)


def silence_commit_listeners(
    session: orm.Session, unless: Callable[[Any], bool], own: tuple[Listeners, Listeners] | None = None
) -> None:
    """Keep SQLAlchemy from calling `after_commit` listeners. `own` replaces those on the session itself."""
    dispatch: Any = session.dispatch
    of_commit, of_end = own or own_commit_listeners(session)
    silenced = _SilencedListeners(dispatch.after_commit.parent, type(session))
    silenced.listeners.extend(of_commit)
    silenced.still_called, dispatch.after_commit = unless, silenced
    ends = _EndListeners(dispatch.after_transaction_end.parent, type(session))
    ends.listeners.extend(of_end)
    ends.ended, ends.put_off, dispatch.after_transaction_end = None, None, ends


@contextmanager
def putting_off_the_end(session: orm.Session) -> Iterator[list[Callable[[], Any]]]:
    """List the outermost transaction's calls of `after_transaction_end`, in place of making them."""
    ends: Any = end_listeners(session)
    ends.put_off = []
    try:
        yield ends.put_off
    finally:
        ends.put_off = None


def fire_on_session(event: str, session: orm.Session, *arguments: Any) -> None:
    getattr(session.dispatch, event)(session, *arguments)


def fire_rollback(session: orm.Session, transaction: orm.SessionTransaction | None) -> None:
    session.dispatch.after_rollback(session)
    if transaction:
        session.dispatch.after_soft_rollback(session, transaction)


def show_as_committed(session: orm.Session, objects: Iterable[Any]) -> None:
    """As in `after_commit`, the session lists its objects and can send no SQL."""
    session.identity_map = listed = type(session.identity_map)()
    listed._dict = {state.key: state for state in map(orm.attributes.instance_state, objects) if state.key}
    session.autobegin = False


def fire(event: str, state: State, connection: sa.Connection) -> None:
    """Call the listeners of a mapper event, as a flush does."""
    getattr(state.mapper.dispatch, event)(state.mapper, connection, state)


class DetachedObjects:
    """Stands in for the identity map of objects that have left their session, to hear when they change."""

    def __init__(self) -> None:
        self._modified: set[State] = set()

    def _fast_discard(self, _state: State) -> None:
        """An object has been collected."""

    def watch(self, states: list[State]) -> None:
        reference: Any = weakref.ref(self)
        for state in states:
            state._instance_dict = reference
            if state.modified:  # Only the first change is reported.
                mark_unchanged(state)

    def changed(self) -> list[State]:
        changed, self._modified = self._modified, set()
        return [state for state in changed if state.modified and state.detached]


class Session(orm.Session):
    """Tells `on_lookup` when `get` or a many-to-one load asks the identity map, which needs no statement."""

    on_lookup: Callable[[orm.Mapper[Any]], None] | None = None

    def _identity_lookup(self, mapper: Any, *args: Any, **options: Any) -> Any:
        if self.on_lookup:
            self.on_lookup(mapper.mapper)
        return super()._identity_lookup(mapper, *args, **options)


def _check() -> None:
    class Mapped:
        pass

    table = sa.Table("t", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True))
    registry, select, session = orm.registry(), sa.select(table), orm.Session()
    mapper = registry.map_imperatively(Mapped, table)
    expected: list[tuple[object, str]] = [
        (select, "_where_criteria _distinct _for_update_arg _having_criteria _distinct_on _with_options"),
        (select, "_raw_columns" + " _params _pre_columns_clause" * AUTOFLUSHES_CORE_STATEMENTS),
        (select.compile(linting=compiler.COLLECT_CARTESIAN_PRODUCTS), "_result_columns from_linter"),
        (table.update(), "_values _generate"),
        (table.update(), "_maintain_values_ordering" if AUTOFLUSHES_CORE_STATEMENTS else "_ordered_values"),
        (table.c.id, "_annotations _deannotate is_literal"),
        (sa.bindparam("p"), "literal_execute"),
        (orm.InstanceState(Mapped.__new__(Mapped), mapper.class_manager), "committed_state callables"),
        (orm.InstanceState, "load_options _instance_dict _strong_obj"),
        (session, "_identity_lookup _expunge_states dispatch.before_flush"),
        (session, "hash_key dispatch._event_names dispatch.after_commit.parent"),
        (session, "dispatch.after_commit.listeners"),
        (session.identity_map, "_modified _fast_discard _dict"),
        (
            orm.Load(mapper).defer(mapper.class_manager["id"]).context[0],
            "_extra_criteria local_opts strategy path",
        ),
        (mapper, "dispatch.before_update"),
        (sqlite.dialect(), "_json_serializer _json_deserializer"),
        (compiler.IdentifierPreparer, "schema_for_object"),
    ]
    registry.dispose()
    for owner, names in expected:
        for name in names.split():
            try:
                attrgetter(name)(owner)
            except AttributeError:
                raise ImportError(
                    f"SQLAlchemy {sa.__version__} has no `{name}`, which backfill-dagster relies on. "
                    "Install a version that its requirements allow."
                ) from None


_check()
