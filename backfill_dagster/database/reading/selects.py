"""Takes the user's SELECT apart, and refuses one that cannot be cut into windows."""

from dataclasses import dataclass
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.sql import operators, visitors

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.dialects.base import Clause
from backfill_dagster.errors import InvalidBackfill

LONG_LIST = 500
_EXAMPLE = "such as `sa.select(User).where(User.slug.is_(None))`"


@dataclass(frozen=True)
class ListFilter:
    """A condition `column IN (values)` that every row of the collection meets."""

    position: int
    column: sa.ColumnElement[Any]
    values: list[Any]

    @property
    def column_names(self) -> set[str]:
        return {
            part.name.lower() for part in visitors.iterate(self.column) if isinstance(part, sa.ColumnClause)
        }


def refuse_unwindowable(select: Any) -> None:
    if isinstance(select, sa.CompoundSelect):
        raise InvalidBackfill("A union cannot be cut into batches. Join its conditions with `sa.or_`.")
    if not isinstance(select, sa.Select):
        raise InvalidBackfill(f"`collection` must return a SELECT, {_EXAMPLE}, not {type(select).__name__}.")
    windowed = any(isinstance(column, sa.Over) for top in select.selected_columns for column in _shallow(top))
    for present, what in (
        (not select.compare(select.limit(None).offset(None).fetch(None)), "LIMIT or OFFSET"),
        (compat.has_having(select) or not select.compare(select.group_by(None)), "GROUP BY"),
        (compat.has_distinct_on(select), "DISTINCT ON"),
        (windowed, "window function"),
    ):
        if present:
            raise InvalidBackfill(
                f"A collection with its own {what} cannot be cut into batches. Select the rows with a "
                "plain filter, and move the rest into a subquery. To do only some rows, use `max_batches`."
            )


def _shallow(element: Any) -> list[Any]:
    """An expression and its parts, short of any subquery."""
    if isinstance(element, sa.Select | sa.ColumnClause):
        return [element]
    return [element, *(part for child in element.get_children() for part in _shallow(child))]


def walked_table(select: sa.Select[Any], mapper: orm.Mapper[Any] | None, *, objects: bool) -> sa.TableClause:
    if objects and len(select.column_descriptions) > 1:
        raise InvalidBackfill("A collection selects one ORM class, or columns. Select the class alone.")
    if compat.selects_text_or_bundle(select):
        raise InvalidBackfill("A collection cannot select `text()` or a bundle. Use `sa.literal_column`.")
    table = mapper.base_mapper.local_table if mapper else next(iter(select.columns_clause_froms), None)
    if not isinstance(table, sa.TableClause):
        raise InvalidBackfill(f"A collection must start with a table or ORM class, not an alias, {_EXAMPLE}.")
    return table


def conditions_of(select: sa.Select[Any]) -> list[Clause]:
    """The filter as a list of conditions that can each be put beside another."""
    where = select.whereclause
    if where is None:
        return []
    if has_text(where):
        return [compat.parenthesized(where)]  # SQLAlchemy would leave a textual OR bare
    return list(where.clauses) if getattr(where, "operator", None) is operators.and_ else [where]


def has_text(condition: Clause) -> bool:
    return any(map(compat.is_textual, _shallow(condition)))


def list_filter(position: int, condition: Any) -> ListFilter | None:
    if getattr(condition, "operator", None) is not operators.in_op or isinstance(condition.left, sa.Tuple):
        return None
    values = getattr(condition.right, "value", None)
    return ListFilter(position, condition.left, values) if isinstance(values, list) else None


def with_long_lists_inline(condition: Clause) -> Clause:
    """Servers limit a statement's parameters, but not its literals."""

    def is_long(part: Any) -> bool:
        values = part.value if isinstance(part, sa.BindParameter) and part.expanding else None
        return bool(values) and len(values) > LONG_LIST and isinstance(values[0], int | str | UUID)  # type: ignore[arg-type,index]

    def inline(parameter: Any) -> None:
        if is_long(parameter):
            compat.render_inline(parameter)

    if not any(map(is_long, visitors.iterate(condition))):
        return condition
    return visitors.cloned_traverse(condition, {}, {"bindparam": inline})


def compile_without_cartesian_product(select: sa.Select[Any], connection: sa.Connection) -> str:
    if compat.has_cartesian_product(select, connection):
        raise InvalidBackfill(
            "The collection filters on a table that it does not join, so the filter would match every row. "
            "Add the `.join(...)`."
        )
    return str(select.compile(connection))
