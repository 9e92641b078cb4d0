"""Turns the first lazy load of a relationship into one load for the whole window."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, cast

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.orm.attributes import instance_state, set_committed_value
from sqlalchemy.sql import visitors

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.dialects.base import Dialect
from backfill_dagster.database.reading.collection import Collection, eager_relationships
from backfill_dagster.database.reading.key_choice import bytes_of
from backfill_dagster.database.writing.other_rows import among, identity_parameters
from backfill_dagster.database.writing.session import BatchSession

OBJECT_BYTES = 1_000  # What an object costs beside its long values.
MOST_PARAMETERS = 20_000

Link = orm.RelationshipProperty[Any]


class Prefetcher:
    """Holds every object that the window's rows lead to, within a limit on their memory."""

    def __init__(
        self, session: BatchSession, collection: Collection, most_bytes: int, on_reorder: Callable[..., Any]
    ) -> None:
        self._session, self._collection, self._on_reorder = session, collection, on_reorder
        self._objects: list[Any] = []
        self._served: dict[Link, int] = {}  # The objects before this position have the relationship.
        self.room, self.held = most_bytes, 0
        self.unprotected: list[tuple[Any, str, list[Any]]] = []
        self.busy = self.loading_for_window = False
        if collection.loads_others:
            session.on_load = self._objects.append

    def _hold(self, instance: object) -> None:
        self._objects.append(instance)
        self.held += 1
        self.room -= OBJECT_BYTES

    def leave_out(self, rows: list[Any]) -> None:
        """The window has been loaded, and its own rows are not among the objects that they share."""
        loaded, self._objects, self._session.on_load = self._objects, [], self._hold
        own = set(map(id, rows)) if loaded else ()
        for instance in loaded:
            if id(instance) not in own:
                self._hold(instance)
                self._protect(instance.__dict__.values())

    def unmapped_attributes(self) -> set[str]:
        """Those that code has put on related objects, such as cached properties."""
        names: dict[type, set[str]] = {}
        for instance in self._objects:
            names.setdefault(type(instance), set()).update(instance.__dict__)
        return {
            f"{cls.__name__}.{name}"
            for cls, found in names.items()
            for name in found - set(orm.class_mapper(cls).attrs.keys())
            if not name.startswith(compat.OWN_ATTRIBUTE_PREFIXES)
        }

    def _protect(self, values: Iterable[Any]) -> None:
        """SQLAlchemy notices every change of a collection but these two."""
        for value in values:
            if isinstance(value, list) and hasattr(value, "__dict__"):
                vars(value).update(sort=self._on_reorder, reverse=self._on_reorder)

    def load_shared_collection(self, link: Link, execution: orm.ORMExecuteState) -> sa.Result[Any]:
        """The list that a lazy load makes cannot be protected at once, so keep its order for later rows."""
        result, asker = (
            execution.invoke_statement().freeze(),
            cast("compat.State", execution.lazy_loaded_from),
        )
        self.unprotected.append((asker.obj(), link.key, list(result().unique().scalars())))
        return result()

    def protect_collections(self) -> None:
        while self.unprotected:
            parent, name, members = self.unprotected.pop()
            set_committed_value(parent, name, members)
            self._protect([parent.__dict__[name]])

    def load(self, link: Link, asker: compat.State, rows_left: list[Any]) -> set[str]:
        """Load it for the others that lack it. Returns the walked table's columns that this relied on."""
        if compat.was_loaded_with_options(asker) or not _can_be_joined(link):
            return set()
        for_window = asker.obj() is rows_left[0]
        candidates = rows_left if for_window else self._objects[self._served.get(link, 0) :]
        served, cls = len(self._objects), link.parent.class_
        states = (instance_state(o) for o in candidates if isinstance(o, cls) and link.key not in o.__dict__)
        lacking = [s for s in states if s is not asker and not compat.was_loaded_with_options(s)]
        self.busy, self.loading_for_window = True, for_window
        try:
            parents = self._that_fit(link, lacking)
            if parents:
                self._load(link, parents)
        finally:
            self.busy = self.loading_for_window = False
        if len(parents) == len(lacking) and not for_window:
            self._served[link] = served
        if not (parents and for_window):
            return set()
        columns = (part for part in visitors.iterate(link.primaryjoin) if isinstance(part, sa.Column))
        return {column.name for column in columns if compat.core_element(column.table) in link.parent.tables}

    def _that_fit(self, link: Link, parents: list[compat.State]) -> list[compat.State]:
        """As many of the first as there is room for. The rest wait for a later lazy load."""
        room = self.room
        parents = parents[: MOST_PARAMETERS // (len(link.parent.primary_key) + 1)]
        sizes = _sizes(link, self._collection.dialect)
        if sizes is None:
            return parents[: max(0, room // OBJECT_BYTES)]
        while parents and room > 0:
            given = identity_parameters([s.identity for s in parents]) | {"most": room // OBJECT_BYTES + 1}
            measured: Any = self._session.execute(sizes, given).one()
            objects, long_values = measured[0], int(measured[1] or 0)
            if objects * OBJECT_BYTES + long_values <= room:
                self.room -= long_values
                return parents
            parents = parents[: len(parents) // 4]
        return []

    def _load(self, link: Link, parents: list[compat.State]) -> None:
        found: dict[Any, dict[int, Any]] = {}
        for row in self._session.execute(_related(link), identity_parameters([s.identity for s in parents])):
            related = found.setdefault(row[1:], {})
            if row[0] is not None:
                related[id(row[0])] = row[0]
        for parent in parents:
            # A key that did not come back, as Python spells it, is left to its own lazy load.
            if (related := found.get(parent.identity)) is not None:  # type: ignore[assignment]
                value = list(related.values()) if link.uselist else next(iter(related.values()), None)
                set_committed_value(parent.obj(), link.key, value)
                if link.uselist and not self.loading_for_window:
                    self._protect([parent.dict[link.key]])


def _join(link: Link, selected: Any) -> tuple[sa.Select[Any], list[Any]]:
    parent = orm.aliased(link.parent, flat=True)
    key = [getattr(parent, link.parent.get_property_by_column(c).key) for c in link.parent.primary_key]
    return sa.select(selected).select_from(parent).outerjoin(getattr(parent, link.key)).where(among(key)), key


@lru_cache
def _related(link: Link) -> sa.Select[Any]:
    joined, key = _join(link, link.mapper)
    return joined.add_columns(*key).order_by(*link.order_by or ())


@lru_cache
def _sizes(link: Link, dialect: Dialect) -> sa.Executable | None:
    """Counts the related objects and their long values, unless each parent has one small one at most."""
    size = bytes_of(dialect, [(c, c.type) for c in link.mapper.columns if isinstance(c, sa.Column)])
    if size is None and link.direction is orm.MANYTOONE:
        return None
    joined, _ = _join(link, (sa.literal(0) if size is None else size).label("bytes"))
    sizes = joined.limit(sa.bindparam("most")).subquery()
    return sa.select(sa.func.count(), sa.func.sum(sizes.c.bytes))


@lru_cache
def _can_be_joined(link: Link) -> bool:
    """Whether a join gives what lazy loads would, and brings no collections of unknown size with it."""
    sorted_by = sa.select(*(link.order_by or ())).columns_clause_froms
    return (
        link.entity is link.mapper
        and all(compat.core_element(table) in link.mapper.tables for table in sorted_by)
        and not any(eager.uselist for eager in eager_relationships(link.mapper))
    )
