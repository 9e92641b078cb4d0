"""Refuses a new value that the server would change without a word."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.json_numbers import has_long_number
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.errors import InvalidBackfill

ALWAYS_SAFE = {int, str, bool, type(None)}  # Or else the server rejects them.
IMMUTABLE = {*ALWAYS_SAFE, float, bytes, Decimal, UUID, date, datetime, time, timedelta}


def is_expression(kind: type) -> bool:
    return issubclass(kind, sa.ClauseElement) or hasattr(kind, "__clause_element__")


def check_object(collection: Collection, state: compat.State) -> None:
    """The stored types of other tables are not known, so only their documents are checked."""
    columns, is_walked = state.mapper.columns, collection.table in state.mapper.tables
    for name in compat.old_values(state):
        value = state.dict.get(name)
        if type(value) not in ALWAYS_SAFE and name in columns:
            (check_value if is_walked else _check_document)(collection, columns[name], value)


def check_value(collection: Collection, column: sa.ColumnElement[Any], value: Any) -> None:
    if is_expression(type(value)):
        if (other := other_table_in(collection, value)) is not None:
            raise InvalidBackfill(
                f"A new value reads {other.description} without a join, so all rows would get the same. "
                "Use a correlated subquery: `sa.select(other.c.x).where(...).scalar_subquery()`."
            )
    elif type(value) not in ALWAYS_SAFE:
        _check_document(collection, column, value)
        if isinstance(column.type, sa.TypeDecorator):
            return
        stored = collection.stored.type_of(column)
        if isinstance(value, bytes) and isinstance(stored, sa.String) and isinstance(column.type, sa.String):
            raise ValueError(f"column {column.name} holds text, and the new value is bytes: decode it")
        if loss := _loss(stored, value):
            raise ValueError(f"column {column.name} would lose {loss}")


def _check_document(collection: Collection, column: sa.ColumnElement[Any], value: Any) -> None:
    if collection.rounds_json_numbers and has_long_number(value):
        raise ValueError(
            f"column {column.name} would lose digits of a number in its document, which the server rounds "
            "when it is sent whole: change it by JSON_SET in a BatchBackfill"
        )


def _loss(kind: Any, value: Any) -> str | None:
    if isinstance(value, float | Decimal) and not isinstance(kind, sa.Float):
        places = 0 if isinstance(kind, sa.Integer) else getattr(kind, "scale", None)
        # A float has 15 digits; the rest is noise.
        exact = Decimal(f"{value:.15g}") if isinstance(value, float) and value % 1 else Decimal(value)
        if places is not None and len(f"{exact:f}".partition(".")[2].rstrip("0")) > places:
            return f"digits of the new value: round it to {places} places"
    if isinstance(value, datetime) and value.utcoffset() and not getattr(kind, "timezone", True):
        return "the new value's UTC offset: convert it to UTC or to a naive time"
    if isinstance(value, list | tuple) and isinstance(kind, sa.ARRAY):
        losses = (_loss(kind if isinstance(item, list | tuple) else kind.item_type, item) for item in value)
        return next(filter(None, losses), None)
    if isinstance(value, str) and len(value) > (getattr(kind, "length", None) or len(value)):
        return "the end of a text that is too long"  # in an array, which SQLAlchemy casts
    return None


def other_table_in(collection: Collection, expression: Any) -> sa.FromClause | None:
    """One that the expression reads outside any subquery."""
    sources = map(compat.core_element, sa.select(expression).columns_clause_froms)
    return next((source for source in sources if source is not collection.table), None)
