"""Works on a window with set-based SQL: the `Batch` that `process_batch` gets."""

import operator
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm.attributes import instance_state

from backfill_dagster.database import faults
from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.catalog import ServerCatalog
from backfill_dagster.database.dialects.base import Fault
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading import row_policies, selects
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.database.statements import Statement
from backfill_dagster.database.writing.session import BatchSession, run_hook
from backfill_dagster.database.writing.values import check_value, is_expression, other_table_in
from backfill_dagster.engine.batches.outcome import Outcome, WindowFailed, fit_in_memory
from backfill_dagster.errors import InvalidBackfill

MOST_KEYS = 20_000  # a handler's `in_(batch.keys)` has to fit the servers' limits on parameters


class _NoRows(faults.Interruption):
    """The window turned out to be empty, so the handler need not go on."""


class SqlHandler:
    def __init__(self, process_batch: Callable[[Any], Any], collection: Collection) -> None:
        self._process_batch, self._catalog = process_batch, ServerCatalog(collection.dialect)

    def handle(self, session: BatchSession, window: Window, seconds: float) -> Outcome:
        return WindowBatch(session, window, self._catalog).run(self._process_batch)


class WindowBatch:
    """Holds back a first `update` or `delete`. If nothing follows, it runs as one range statement.

    Anything else first locks the rows and notes their keys, so that later statements see the same rows.
    """

    def __init__(self, session: BatchSession, window: Window, catalog: ServerCatalog) -> None:
        self._catalog = catalog
        self._session, self._guard, self._connection = (
            session,
            session.guard,
            session.guard.connection,
        )
        self._window, self._collection = window, window.collection
        self._held_back: sa.Update | sa.Delete | None = None
        self._identities: list[KeyValue] | None = None
        self._keys: list[KeyValue] = []  # As the columns' types give them.
        self._outcome = Outcome()

    @property
    def keys(self) -> list[Any]:
        identities, identity = self._pin(), self._collection.identity
        if not identity.is_plain and any(map(identity.is_changed, identities, self._keys, strict=True)):
            raise LookupError(
                "`batch.keys` cannot name this row, since Python does not hold its key exactly. Use "
                "`batch.update` or `batch.delete`"
            )
        return list(self._keys) if len(identity.columns) > 1 else [value for (value,) in self._keys]

    def rows(self) -> list[Any]:
        collection = self._collection
        rows: list[Any] = []
        with self._guard.watch(on=False):
            self._outcome.load = max(self._outcome.load, fit_in_memory(self._connection, self._window))
        for among in collection.identity.among(self._pin()):
            select = collection.unfiltered.where(among).order_by(*collection.key.order)
            rows += collection.load(self._session, select).values()
        if self._session.is_customized and not self._outcome.changed and len(rows) < len(self._keys):
            raise self._guard.interrupt(
                InvalidBackfill(
                    "A listener of the session hides rows of the batch from `batch.rows()`, though it did "
                    "not when the run began. Put its condition into `collection`."
                )
            )
        if collection.selects_objects:
            self._session.own.update(map(instance_state, rows))
        return rows

    def update(self, /, **values: Any) -> None:
        if not values:
            raise InvalidBackfill("`batch.update()` needs values, such as `batch.update(archived=True)`.")
        assignments = {self._collection.writable(name): value for name, value in values.items()}
        expressions = [value for value in values.values() if is_expression(type(value))]
        if self._collection.joined and any(
            other_table_in(self._collection, e) is not None for e in expressions
        ):
            self._update_from_join(assignments)
            return
        for column, value in assignments.items():
            check_value(self._collection, column, value)
        # A statement that waits for a row goes on to read other rows as they were before the wait.
        if not all(map(self._stays_in_its_row, expressions)):
            self._pin()
        self._issue(sa.update(self._collection.table).values(assignments))

    def _stays_in_its_row(self, expression: Any) -> bool:
        element = expression if isinstance(expression, sa.ClauseElement) else expression.__clause_element__()
        with self._guard.watch(on=False):
            return self._catalog.stays_in_its_row(self._connection, str(element.compile(self._connection)))

    def _update_from_join(self, assignments: dict[Any, Any]) -> None:
        collection, identity = self._collection, self._collection.identity
        joined = {column: value for column, value in assignments.items() if is_expression(type(value))}
        for column in assignments.keys() - joined.keys():
            check_value(collection, column, assignments[column])
        # Conditions on the walked table alone may have turned false since the rows were locked.
        conditions = [
            c
            for c in self._window.conditions
            if other_table_in(collection, c) is not None or selects.has_text(c)
        ]
        unwritten, width = len(self._pin()), len(identity.columns)
        self._session.in_place.flag_all()
        self._session.flush()
        selected = [part.label(None) for part in (*identity.columns, *joined.values())]
        with self._guard.watch(on=False):
            for among in identity.among(self._pin()):
                pairs = collection.only(collection.unfiltered.where(among, *conditions), selected)
                if compat.has_cartesian_product(pairs, self._connection):
                    raise InvalidBackfill(
                        "A new value reads a table that the collection does not join. Join it, or use a "
                        "correlated subquery."
                    )
                source = pairs.correlate(None).subquery()
                key, values = list(source.c)[:width], dict(zip(joined, list(source.c)[width:], strict=True))
                if self._connection.execute(
                    sa.select(*key).group_by(*key).having(sa.func.count() > 1)
                ).first():
                    raise ValueError("the join gives the row several matches, so its new value is ambiguous")
                update = sa.update(collection.table).where(
                    *map(operator.eq, identity.columns, key, strict=True)
                )
                unwritten -= self._connection.execute(update.values(assignments | values)).rowcount
        if unwritten:
            raise ValueError("the row no longer has a match in the join, so it has no new value")
        self._note_write()

    def delete(self) -> None:
        if self._collection.mapper and len(self._collection.mapper.tables) > 1:
            raise InvalidBackfill(
                "`batch.delete()` covers one table, and this class has several. Use a RowBackfill."
            )
        self._issue(sa.delete(self._collection.table))

    def run(self, handler: Callable[[Any], Any]) -> Outcome:
        self._guard.on_statement = self._on_statement
        try:
            if run_hook(self._session, lambda: handler(self)) is not None:
                raise InvalidBackfill(
                    "`process_batch` returned a value. Call `batch.update(...)`, and return None."
                )
            self._finish()
        except _NoRows:
            self._guard.interruption = None
            self._session.expunge_all()
        except Exception as error:
            if faults.classify(self._collection.dialect, error) is Fault.ROW:
                raise WindowFailed(error) from None
            raise
        finally:
            self._guard.on_statement = None
        return self._outcome

    def _finish(self) -> None:
        collection, connection, where = self._collection, self._connection, self._window.where
        alone = self._held_back if collection.plain and not collection.has_policies else None
        if alone is not None and collection.dialect.lock_before_range_write(
            connection, collection.table, where
        ):
            self._outcome.processed = self._outcome.changed = self._send(alone.where(where))
        else:
            self._pin()

    def _issue(self, statement: sa.Update | sa.Delete) -> None:
        if self._identities is None and self._held_back is None and not self._session.identity_map:
            self._held_back = statement
        else:
            self._pin()
            self._session.in_place.flag_all()
            self._session.flush()
            self._write(statement)

    def _pin(self) -> list[KeyValue]:
        if self._identities is None:
            identity, width = self._collection.identity, len(self._collection.identity.columns)
            select = self._window.identities.add_columns(*(column.label(None) for column in identity.columns))
            with self._guard.watch(on=False):
                rows = self._connection.execute(self._collection.locking(select))
                found = {row[:width]: row[width:] for row in rows}
                self._collection.lock_subclass_rows(self._connection, list(found))
            self._identities, self._keys = list(found), list(found.values())
            self._outcome.processed = len(found)
            self._outcome.load = max(self._outcome.load, len(found) * width / MOST_KEYS)
            if found and (statement := self._held_back) is not None:
                self._write(statement)
            self._held_back = None
        if not self._identities:
            raise self._guard.interrupt(_NoRows())
        return self._identities

    def _write(self, statement: sa.Update | sa.Delete) -> None:
        with self._guard.watch(on=False):
            for among in self._collection.identity.among(self._identities or []):
                self._send(statement.where(among))
            if isinstance(statement, sa.Delete):
                row_policies.check_deleted(self._connection, self._collection, self._identities or [])
        self._note_write()

    def _send(self, statement: sa.Update | sa.Delete) -> int:
        key, dialect = self._collection.key, self._collection.dialect
        if key.descending and isinstance(statement, sa.Delete):
            return self._connection.execute(dialect.deleting_in_order(statement, key.order)).rowcount
        return self._connection.execute(statement).rowcount

    def _on_statement(self, sent: Statement) -> None:
        self._pin()
        if sent.kind != "savepoint" and not self._catalog.only_reads(self._connection, sent):
            self._note_write()

    def _note_write(self) -> None:
        self._outcome.changed = self._outcome.processed
        if not self._session.flushing:
            self._session.expire_after_write()
