"""A row that is changed without a lock, and so may be changed by the application meanwhile."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from backfill_dagster.database.keys import KeyValue, raw
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.writing.values import is_expression


class ChangedMeanwhile(Exception):
    pass


class UnlockedRow:
    def __init__(self, connection: sa.Connection, collection: Collection, identity: KeyValue) -> None:
        """Notes the stored values. Make it before the row is loaded, so that no write falls in between."""
        self._connection, self._collection = connection, collection
        self._columns = list(
            {collection.columns[name]: None for name in collection.positions} or collection.key.columns
        )
        self._select = sa.select(*map(raw, self._columns)).where(collection.identity.equal_to(identity))
        self._before = self._read(self._select)

    def lock(self) -> None:
        collection = self._collection
        self._locked = self._read(collection.dialect.locking(self._select, [collection.table], wait=True))

    def refuse_overwriting(self, values: dict[str, Any]) -> None:
        """With the row locked: refuse new values for columns that the application changed first."""
        for name, value in values.items() if self._locked else ():
            column = self._collection.columns.get(name)
            if not is_expression(type(value)) and self._locked.get(column) != self._before.get(column):
                raise ChangedMeanwhile(f"the application changed `{name}` meanwhile, and its value was kept")

    def _read(self, select: sa.Select[Any]) -> dict[object, Any]:
        row = self._connection.execute(select).first() or ()
        return dict(zip(self._columns, map(repr, row), strict=False))  # as text, a NaN equals itself
