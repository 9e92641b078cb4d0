"""Watches the handlers of one window for any sign that its rows depend on each other."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.orm.attributes import instance_state

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.statements import Statement
from backfill_dagster.database.writing.prefetch import Prefetcher
from backfill_dagster.database.writing.session import BatchSession
from backfill_dagster.engine.batches import outcome
from backfill_dagster.engine.batches.independence import Independence, NotIndependent

_ALLOWED = {"add", "add_all", "execute", "scalar", "scalars", "get", "get_one", "query", "is_modified"}
_SEEN_TO_ELSEWHERE = {"get_bind", "commit", "rollback", "close"}
_OTHER_METHODS = [
    name
    for name, _ in inspect.getmembers(orm.Session, inspect.isfunction)
    if not name.startswith("_") and name not in _ALLOWED | _SEEN_TO_ELSEWHERE
]


class IndependenceWatch:
    def __init__(self, rules: Independence, session: BatchSession, collection: Collection) -> None:
        self._rules, self._session, self._collection = rules, session, collection
        reordered = partial(self.leave, "the handler reorders a collection that rows may share")
        self.prefetcher = Prefetcher(session, collection, outcome.BATCH_BYTES, reordered)
        self.rows: list[Any] | None = None
        self.turn = 0
        self.added: list[compat.State] = []  # By the row in hand.
        # These three include the rows that failed, which may have failed because of the lane.
        self.assigned: set[str] = set()
        self._tables_added_to: set[str] = set()
        self._names_read: set[str] = set()
        self._relied_on: set[str] = set()  # Columns of the walked table.
        self._selecting_window = self._handler_reads = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        session, guard = self._session, self._session.guard
        if self._rules.objection:
            raise NotIndependent(self._rules.objection)
        if objection := session.objection():
            raise NotIndependent(objection)
        for state in session.kept:
            self._refuse_walked(state.mapper, "`before_batch` holds")
        listeners: dict[str, Any] = {
            "do_orm_execute": self._on_execute,
            "transient_to_pending": self._on_add,
            "detached_to_persistent": partial(self.leave, "the handler adds a stored object"),
        }
        for event, listener in listeners.items():
            sa.event.listen(session, event, listener)
        traps = {name: partial(self.leave, f"the handler calls `session.{name}`") for name in _OTHER_METHODS}
        vars(session).update(traps)
        session.autoflush, session.on_lookup, guard.on_statement = False, self._on_lookup, self._on_statement
        try:
            with guard.watch():
                yield
        finally:
            session.on_lookup = session.on_load = guard.on_statement = None
            for name in traps:
                delattr(session, name)
            for event, listener in listeners.items():
                sa.event.remove(session, event, listener)
        self._check_window()

    def release(self) -> None:
        self.rows = None
        del self.prefetcher

    def leave(self, reason: str | None, *_: object, **__: object) -> NoReturn:
        raise self._session.guard.interrupt(NotIndependent(reason))

    def _on_execute(self, execution: orm.ORMExecuteState) -> sa.Result[Any] | None:
        prefetcher, follows_object = (
            self.prefetcher,
            execution.is_relationship_load or execution.is_column_load,
        )
        self._selecting_window = (self.rows is None or prefetcher.loading_for_window) and not follows_object
        if self.rows is None or prefetcher.busy:
            return None
        if not execution.is_select or not isinstance(execution.statement, sa.Select | sa.CompoundSelect):
            self.leave("the handler sends textual SQL, or writes by SQL")
        if compat.has_options(execution.statement) and not follows_object:
            self.leave("the handler's query has options, which would stay on objects that rows share")
        if execution.is_column_load or not execution.lazy_loaded_from:
            return None
        link: Any = execution.loader_strategy_path[-1]  # type: ignore[index]
        self._on_lookup(link.mapper)
        try:
            self._relied_on |= prefetcher.load(link, execution.lazy_loaded_from, self.rows[self.turn :])
        except Exception as error:
            self._session.guard.raise_unless_row_fault(error)
            self.leave(None)
        self._selecting_window = False
        is_shared = link.uselist and execution.lazy_loaded_from.obj() is not self.rows[self.turn]
        return prefetcher.load_shared_collection(link, execution) if is_shared else None

    def _on_statement(self, sent: Statement) -> None:
        try:
            self._rules.check_read(self._session.guard.connection, sent, of_window=self._selecting_window)
        except NotIndependent as found:
            self.leave(found.reason)
        self._names_read.update(sent.words.names)
        self._selecting_window = False
        self._note_read()

    def _on_lookup(self, mapper: orm.Mapper[Any]) -> None:
        self._refuse_walked(mapper, "the handler reads")
        self._note_read()

    def _refuse_walked(self, mapper: orm.Mapper[Any], who: str) -> None:
        if any(table.name.lower() == self._rules.table for table in mapper.tables):
            self.leave(f"{who} {self._rules.table} beyond the row in hand")

    def _note_read(self) -> None:
        """The reference loop would flush here. Make sure that the handler cannot tell that we do not."""
        if self._handler_reads or self.rows is None:
            return
        self._handler_reads = True
        for row in self.rows[self.turn :] if self._collection.selects_objects else ():
            model = self._rules.model(type(row))
            if model.has_events or model.version or self._rules.counts_updates:
                self.leave("the handler queries, and each flush before a query shows in its row")
            if model.generated:
                # Reading one of these now needs a statement on the walked table, which leaves the lane.
                self._relied_on.update(model.generated)
                if names := instance_state(row).unmodified_intersection(model.generated):
                    orm.Session.expire(self._session, row, names)

    def _on_add(self, _session: object, instance: object) -> None:
        state = instance_state(instance)
        self.added.append(state)
        self._tables_added_to.update(table.name.lower() for table in state.mapper.tables)
        trap = partial(self.leave, "the handler uses an attribute that only a flush gives an added object")
        compat.on_reading(state, state.mapper.attrs.keys(), trap)

    def _check_window(self) -> None:
        """What cannot be seen as it happens is checked once, before anything is written."""
        session, rules, collection = self._session, self._rules, self._collection
        if objection := session.objection():  # The handler may have added a listener.
            raise NotIndependent(objection)
        session.in_place.flag_all()
        columns = {name: collection.columns[name].name for name in self.assigned & collection.columns.keys()}
        reaches_out = self._handler_reads or self._tables_added_to or collection.reads_others
        for found, reason in (
            (compat.has_changed_objects(session), "the handler changes another object"),
            (session.gave_connection, "the handler takes the session's connection"),
            (session.info != session.application_state.info, "the handler keeps state in `session.info`"),
            (self.prefetcher.unmapped_attributes(), "`{}` is kept on an object that rows may share"),
            (
                self._tables_added_to & self._names_read,
                "the handler adds rows to {}, which the batch also reads",
            ),
            (
                {name for name, column in columns.items() if column.lower() in rules.referenced},
                "a foreign key refers to `{}`, which the handler changes",
            ),
            (
                {name for name, column in columns.items() if {name, column} & self._relied_on},
                "the handler changes `{}`, and loads what depends on it",
            ),
            (
                rules.triggers.hidden and bool(reaches_out or collection.loads_others),
                "this role lacks the TRIGGER privilege, and so cannot see the table's triggers",
            ),
        ):
            if found:
                raise NotIndependent(reason.format(min(found)) if "{}" in reason else reason)  # type: ignore[call-overload]
