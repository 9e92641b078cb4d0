"""Records rows that failed or are in doubt. Each change returns how the run's counters move."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database import keys
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.privacy import scrub
from backfill_dagster.state.columns import now
from backfill_dagster.state.counters import Counters
from backfill_dagster.state.tables import failures


@dataclass(frozen=True)
class Failure:
    identity: KeyValue
    error: str
    trace: str = ""
    in_doubt: bool = False
    exception: BaseException | None = None


def label(identity: KeyValue) -> str:
    """The key as it is listed. Its columns are quoted as in CSV where one holds a comma."""
    parts = [scrub(keys.label((value,))) for value in identity]
    if len(parts) > 1 and any("," in part for part in parts):
        parts = ['"' + part.replace('"', '""') + '"' if {",", '"'} & set(part) else part for part in parts]
    return ",".join(parts)


def record(
    connection: sa.Connection, run_id: str, failed: Sequence[Failure], *, new_attempt: bool = True
) -> Counters:
    """List these rows, in place of any entries that they have already."""
    if not failed:
        return Counters()
    identities = [failure.identity for failure in failed]
    earlier = _entries(connection, run_id, identities)
    replaced = clear(connection, run_id, list(earlier))
    rows = [
        {
            "run_id": run_id,
            "key_digest": keys.digest(failure.identity),
            "row_key": keys.encode(failure.identity),
            "label": label(failure.identity),
            "in_doubt": failure.in_doubt,
            "error": failure.error,
            "trace": failure.trace,
            "attempts": (entry.attempts if entry else 0) + new_attempt,
            "released": entry.released if entry else None,
            "failed_at": now(),
        }
        for failure, entry in zip(failed, map(earlier.get, identities), strict=True)
    ]
    connection.execute(failures.insert(), rows)
    in_doubt = sum(failure.in_doubt for failure in failed)
    return replaced + Counters(failed=len(failed) - in_doubt, in_doubt=in_doubt)


def clear(connection: sa.Connection, run_id: str, identities: Sequence[KeyValue]) -> Counters:
    """Drop these rows from the list, where they are on it."""
    removed: list[bool] = []
    for chunk in chunks(list(map(keys.digest, identities))):
        named = sa.and_(failures.c.run_id == run_id, failures.c.key_digest.in_(chunk))
        removed += connection.scalars(sa.select(failures.c.in_doubt).where(named))
        connection.execute(failures.delete().where(named))
    return Counters(failed=-removed.count(False), in_doubt=-removed.count(True))


def attempts_of(
    connection: sa.Connection, run_id: str, identities: Sequence[KeyValue]
) -> dict[KeyValue, int]:
    return {identity: entry.attempts for identity, entry in _entries(connection, run_id, identities).items()}


def _entries(
    connection: sa.Connection, run_id: str, identities: Sequence[KeyValue]
) -> dict[KeyValue, sa.Row[Any]]:
    by_digest = {keys.digest(identity): identity for identity in identities}
    select = sa.select(failures.c.key_digest, failures.c.attempts, failures.c.released)
    return {
        by_digest[entry.key_digest]: entry
        for chunk in chunks(list(by_digest))
        for entry in connection.execute(
            select.where(failures.c.run_id == run_id, failures.c.key_digest.in_(chunk))
        )
    }


def chunks(values: Sequence[str]) -> Iterator[Sequence[str]]:
    return (values[start : start + 1_000] for start in range(0, len(values), 1_000))
