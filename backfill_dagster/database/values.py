"""Refuses a new value that the server would change without a word."""

from __future__ import annotations

from datetime import datetime
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database.collection import Collection
from backfill_dagster.errors import InvalidBackfill

ALWAYS_SAFE = {int, str, bool, dict, type(None)}  # or else the server rejects them


def is_expression(kind: type) -> bool:
    return issubclass(kind, sa.ClauseElement) or hasattr(kind, "__clause_element__")


def check_value(collection: Collection, column: sa.ColumnElement[Any], value: Any) -> None:
    if is_expression(type(value)):
        _refuse_other_tables(collection, value)
    elif type(value) not in ALWAYS_SAFE and not isinstance(column.type, sa.TypeDecorator):
        stored = collection.stored.columns.get(column.name.lower(), {}).get("type", column.type)
        if isinstance(value, bytes) and isinstance(stored, sa.String) and isinstance(column.type, sa.String):
            raise ValueError(f"column {column.name} holds text, and the new value is bytes: decode it")
        if loss := _loss(stored, value):
            raise ValueError(f"column {column.name} would lose {loss}")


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


def _refuse_other_tables(collection: Collection, expression: Any) -> None:
    for source in sa.select(expression).columns_clause_froms:
        if source._deannotate() is not collection.table:
            raise InvalidBackfill(
                f"A new value reads {source.description} without a join, so all rows would get the same. "
                "Use a correlated subquery: `sa.select(other.c.x).where(...).scalar_subquery()`."
            )
