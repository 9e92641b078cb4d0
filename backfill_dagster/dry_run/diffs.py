"""What one row's handler did: its row before and after, and its writes elsewhere."""

import json
import operator
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database import json_numbers
from backfill_dagster.database.key_columns import KeyColumn
from backfill_dagster.database.keys import Key, KeyValue
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.private_columns import HIDDEN, PrivateColumns
from backfill_dagster.database.rollback_only import RollbackOnlyTransaction
from backfill_dagster.dry_run.report import Change
from backfill_dagster.privacy import scrub

LONGEST_VALUE = 80
_CONTEXT = 20
_WRITE = re.compile(
    r"(?:\s|/\*.*?\*/|--[^\n]*)*(?:with\b.*?[()]\s*)?(insert|replace|update|delete|merge)\s+"
    r"(?:(?:or\s+\w+|ignore|into|from|only)\s+)*([^\s(]+)",
    re.IGNORECASE | re.DOTALL,
)
_PHRASES = {"insert": "inserted into", "update": "updated in", "delete": "deleted from"}


def stored_row(connection: sa.Connection, collection: Collection, identity: KeyValue) -> dict[str, Any]:
    """Every column as the driver gives it, declared or not. Empty if the row is gone."""
    keyed = {collection.table: collection.identity}
    for table in collection.mapper.tables if collection.mapper else ():
        if isinstance(table, sa.Table) and len(table.primary_key) == len(identity):
            keyed.setdefault(table, Key(collection.dialect, list(map(KeyColumn, table.primary_key))))
    row: dict[str, Any] = {}
    for table, key in keyed.items():
        select = sa.select(sa.text("*")).select_from(table).where(key.equal_to(identity))
        row |= connection.execute(select).mappings().first() or {}
    return row


def changes_between(
    before: dict[str, Any], after: dict[str, Any], private: PrivateColumns, secrets: list[str]
) -> list[Change]:
    """The changes as a report may show them."""
    secrets = [*secrets, *private.texts_in(before), *private.texts_in(after)]
    secrets += [json.dumps(secret, ensure_ascii=plain)[1:-1] for secret in secrets for plain in (True, False)]
    changes = []
    for column, value in after.items():
        old, new = _shown(before.get(column)), _shown(value)
        if old != new and private.hides(column, before.get(column), value):
            changes.append(Change(column=column, before=HIDDEN, after=HIDDEN))
        elif old != new:
            old, new = scrub(old, secrets), scrub(new, secrets)
            # Two long values that begin alike are shown from where they part.
            alike = sum(1 for _ in takewhile(bool, map(operator.eq, old, new, strict=False)))
            start = alike - _CONTEXT if alike > LONGEST_VALUE - _CONTEXT else 0
            changes.append(Change(column=column, before=cut(old, start), after=cut(new, start)))
    return changes


def cut(text: str, start: int = 0, length: int = LONGEST_VALUE) -> str:
    return "…" * (start > 0) + text[start : start + length] + "…" * (len(text) > start + length)


def _shown(value: Any) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, dict | list):
        return json_numbers.dumps(value, default=str, ensure_ascii=False)
    if isinstance(value, memoryview):
        value = bytes(value)
    return repr(value) if isinstance(value, str | bytes) else str(value)


@contextmanager
def counting_writes(transaction: RollbackOnlyTransaction, collection: Collection) -> Iterator[Counter[str]]:
    """Count the rows written during the block, apart from the one row that is being worked on."""
    connection, writes = transaction.connection, Counter[str]()
    own_tables = {
        collection.table.name,
        *(t.name for t in (collection.mapper.tables if collection.mapper else ())),
    }
    pending: list[tuple[str, str, Any, int]] = []
    direct, at_start = 0, transaction.rows_written()

    def note(_connection: object, cursor: Any, statement: str, *_: object) -> None:
        if found := _WRITE.match(statement):
            table = re.sub(r"[`\"]", "", found[2]).rpartition(".")[2]
            pending.append((found[1].lower(), table, cursor, cursor.rowcount))

    def settle(*_: object) -> None:
        nonlocal direct
        while pending:
            verb, table, cursor, counted = pending.pop()
            rows = max(counted, cursor.rowcount, 0)  # SQLite counts RETURNING rows once they are fetched
            direct += rows
            if (others := rows - (table in own_tables and verb != "insert")) > 0:
                writes[f"{_PHRASES.get(verb, 'written to')} {table}"] += others

    listeners: dict[str, Any] = {"before_cursor_execute": settle, "after_cursor_execute": note}
    for event, listener in listeners.items():
        sa.event.listen(connection, event, listener)
    try:
        yield writes
        settle()
    finally:
        for event, listener in listeners.items():
            sa.event.remove(connection, event, listener)
    if at_start is not None and (indirect := (transaction.rows_written() or 0) - at_start - direct) > 0:
        writes["written by triggers, cascades or functions"] = indirect
