"""Rows that failed or are in doubt. Each function that changes them returns how the counters move."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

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
    connection: sa.Connection, run_id: str, failed: Sequence[Failure], *, new_attempt: bool = True
) -> Tally:
    """List these rows, in place of any entries that they have already."""
    if not failed:
        return Tally()
    identities = [failure.identity for failure in failed]
    attempts = attempts_of(connection, run_id, identities)
    replaced = clear(connection, run_id, list(attempts))
    rows = [
        {
            "run_id": run_id,
            "key_digest": keys.digest(failure.identity),
            "row_key": keys.encode(failure.identity),
            "label": scrub(keys.label(failure.identity)),
            "in_doubt": failure.in_doubt,
            "error": failure.error,
            "trace": failure.trace,
            "attempts": attempts.get(failure.identity, 0) + new_attempt,
            "failed_at": now(),
        }
        for failure in failed
    ]
    connection.execute(failures.insert(), rows)
    in_doubt = sum(failure.in_doubt for failure in failed)
    return replaced + Tally(failed=len(failed) - in_doubt, in_doubt=in_doubt)


def clear(connection: sa.Connection, run_id: str, identities: Sequence[KeyValue]) -> Tally:
    """Drop these rows from the list, where they are on it."""
    removed: list[bool] = []
    for chunk in chunks(list(map(keys.digest, identities))):
        named = sa.and_(failures.c.run_id == run_id, failures.c.key_digest.in_(chunk))
        removed += connection.scalars(sa.select(failures.c.in_doubt).where(named))
        connection.execute(failures.delete().where(named))
    return Tally(failed=-removed.count(False), in_doubt=-removed.count(True))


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
        by_digest[digest]: attempts
        for chunk in chunks(list(by_digest))
        for digest, attempts in connection.execute(select.where(failures.c.key_digest.in_(chunk)))
    }


def page(
    connection: sa.Connection, where: sa.ColumnElement[bool], limit: int | None, offset: int
) -> list[FailedRow]:
    columns = ["run_id", "label", "error", "trace", "attempts", "failed_at", "in_doubt"]
    order, key = [failures.c.failed_at, failures.c.key_digest], [failures.c.run_id, failures.c.key_digest]
    # The keys first, so that a late page does not read the traces of all the rows before it.
    chosen = sa.select(*key).where(where).order_by(*order).limit(limit).offset(offset).subquery()
    listed = failures.join(chosen, sa.and_(*(column == chosen.c[column.name] for column in key)))
    select = sa.select(*(failures.c[name] for name in columns)).select_from(listed).order_by(*order)
    return [FailedRow(*row) for row in connection.execute(select)]


def chunks(values: Sequence[str]) -> Iterator[Sequence[str]]:
    return (values[start : start + 1_000] for start in range(0, len(values), 1_000))
