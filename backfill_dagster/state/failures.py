"""Rows that failed or are in doubt. Each function that changes them returns how the counters move."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database import keys
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.privacy import scrub
from backfill_dagster.state.columns import now
from backfill_dagster.state.tables import failures
from backfill_dagster.state.tally import Tally


@dataclass(frozen=True)
class Failure:
    identity: KeyValue
    error: str
    trace: str = ""
    in_doubt: bool = False
    exception: BaseException | None = None


@dataclass(frozen=True)
class FailedRow:
    run_id: str
    key: str
    error: str
    trace: str
    attempts: int
    failed_at: datetime
    in_doubt: bool


def record(
    connection: sa.Connection,
    run_id: str,
    failed: Sequence[Failure],
    attempts: Mapping[str, int] | None = None,
) -> Tally:
    if not failed:
        return Tally()
    rows = [
        {
            "run_id": run_id,
            "key_digest": (digest := keys.digest(failure.identity)),
            "row_key": keys.encode(failure.identity),
            "label": scrub(keys.label(failure.identity)),
            "in_doubt": failure.in_doubt,
            "error": failure.error,
            "trace": failure.trace,
            "attempts": (attempts or {}).get(digest, 0) + 1,
            "failed_at": now(),
        }
        for failure in failed
    ]
    connection.execute(failures.insert(), rows)
    in_doubt = sum(failure.in_doubt for failure in failed)
    return Tally(failed=len(failed) - in_doubt, in_doubt=in_doubt)


def clear(connection: sa.Connection, run_id: str, digests: Sequence[str]) -> tuple[Tally, dict[str, int]]:
    """Drop these rows from the list. Also returns how often each had been tried."""
    removed: list[sa.Row[Any]] = []
    for chunk in chunks(digests):
        named = sa.and_(failures.c.run_id == run_id, failures.c.key_digest.in_(chunk))
        found = sa.select(failures.c.key_digest, failures.c.attempts, failures.c.in_doubt).where(named)
        if rows := connection.execute(found).all():
            connection.execute(failures.delete().where(named))
            removed += rows
    in_doubt = sum(row.in_doubt for row in removed)
    return Tally(failed=in_doubt - len(removed), in_doubt=-in_doubt), {row[0]: row[1] for row in removed}


def matching(run_id: str, *, in_doubt: bool) -> sa.ColumnElement[bool]:
    return sa.and_(failures.c.run_id == run_id, failures.c.in_doubt == in_doubt)


def chosen(
    connection: sa.Connection, where: sa.ColumnElement[bool], labels: Sequence[str] = ()
) -> dict[KeyValue, int]:
    """The identity and attempts of each listed row, or of those with these labels."""
    found = connection.execute(
        sa.select(failures.c.label, failures.c.row_key, failures.c.attempts).where(where)
    )
    wanted = set(labels)
    return {
        keys.decode(row_key): attempts for label, row_key, attempts in found if not wanted or label in wanted
    }


def attempts_of(
    connection: sa.Connection, run_id: str, identities: Sequence[KeyValue]
) -> dict[KeyValue, int]:
    by_digest = {keys.digest(identity): identity for identity in identities}
    select = sa.select(failures.c.key_digest, failures.c.attempts).where(failures.c.run_id == run_id)
    return {
        by_digest[row[0]]: row[1]
        for row in connection.execute(select.where(failures.c.key_digest.in_(by_digest)))
    }


def page(
    connection: sa.Connection, where: sa.ColumnElement[bool], limit: int | None, offset: int
) -> list[FailedRow]:
    columns = ["run_id", "label", "error", "trace", "attempts", "failed_at", "in_doubt"]
    select = sa.select(*(failures.c[name] for name in columns)).where(where)
    ordered = select.order_by(failures.c.failed_at, failures.c.key_digest).limit(limit).offset(offset)
    return [FailedRow(*row) for row in connection.execute(ordered)]


def chunks(values: Sequence[str]) -> Iterator[Sequence[str]]:
    return (values[start : start + 1_000] for start in range(0, len(values), 1_000))
