"""Records rows that failed or are in doubt. Each change returns how the run's counters move."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from backfill_dagster.database import keys
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.privacy import scrub
from backfill_dagster.state.bulk import chunks, insert_many, with_digests
from backfill_dagster.state.columns import now
from backfill_dagster.state.counters import Counters
from backfill_dagster.state.tables import failures

CLAIMED = "The worker stopped after claiming this row and before confirming it."
Entry = sa.Row[Any]

_OF_RUN = failures.c.run_id == sa.bindparam("run")
_SELECT, _DELETE = sa.select(failures).where(_OF_RUN), failures.delete().where(_OF_RUN)


@dataclass(frozen=True)
class Failure:
    identity: KeyValue
    error: str
    trace: str = ""
    in_doubt: bool = False
    exception: BaseException | None = None


def label(identity: KeyValue) -> str:
    """The key as it is listed. Its columns are quoted as in CSV where one holds a comma."""
    if len(identity) == 1 and type(identity[0]) is int:
        return str(identity[0])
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
    earlier = entries(connection, run_id, identities)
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
    return {identity: entry.attempts for identity, entry in entries(connection, run_id, identities).items()}


def entries(connection: sa.Connection, run_id: str, identities: Sequence[KeyValue]) -> dict[KeyValue, Entry]:
    by_digest = {keys.digest(identity): identity for identity in identities}
    results = with_digests(connection, _SELECT, failures, list(by_digest), run=run_id)
    return {by_digest[entry.key_digest]: entry for result in results for entry in result}


def list_claimed(
    connection: sa.Connection, run_id: str, worker: str, rows: Mapping[str, tuple[KeyValue, Entry | None]]
) -> Counters:
    """List rows as in doubt until `worker` settles them. Each comes by its digest, with its entry so far."""
    earlier = [entry for _, entry in rows.values() if entry]
    with_digests(connection, _DELETE, failures, [entry.key_digest for entry in earlier], run=run_id)
    shared = {"run_id": run_id, "in_doubt": True, "error": CLAIMED, "trace": "", "claimed_by": worker}
    columns: dict[str, list[Any]] = {
        "key_digest": list(rows),
        "row_key": [keys.encode(identity) for identity, _ in rows.values()],
        "label": [label(identity) for identity, _ in rows.values()],
        "attempts": [entry.attempts + 1 if entry else 1 for _, entry in rows.values()],
        "released": [1 if entry and entry.released else None for _, entry in rows.values()],
    }
    insert_many(connection, failures, shared | {"failed_at": now()}, columns)
    doubts = sum(entry.in_doubt for entry in earlier)
    return Counters(failed=doubts - len(earlier), in_doubt=len(rows) - doubts)


def drop_claimed(
    connection: sa.Connection, run_id: str, digests: Sequence[str], restoring: Sequence[Entry] = ()
) -> Counters:
    """Undo `list_claimed`, and put back these of the entries that it replaced."""
    results = with_digests(connection, _DELETE, failures, digests, run=run_id)
    if restoring:
        connection.execute(failures.insert(), [entry._asdict() for entry in restoring])
    doubts = sum(entry.in_doubt for entry in restoring)
    return Counters(failed=len(restoring) - doubts, in_doubt=doubts - sum(r.rowcount for r in results))


def is_claimed(connection: sa.Connection, run_id: str, worker: str, identity: KeyValue) -> bool:
    return any(entry.claimed_by == worker for entry in entries(connection, run_id, [identity]).values())
