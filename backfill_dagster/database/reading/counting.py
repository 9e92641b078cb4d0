"""Questions about the whole collection, asked once when a run starts."""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm.util import LoaderCriteriaOption

from backfill_dagster.database import faults
from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.connect import Database
from backfill_dagster.database.dialects.base import Fault, Limits
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.windows import fetch_key, nth_key
from backfill_dagster.policy.guards import RowCount

SAMPLE_ROWS = 2_000


def count(database: Database, collection: Collection, seconds: float, ceiling: int) -> RowCount:
    """An exact count if the server gives one in time, or else an estimate."""
    refuse_zero_dates(database, collection, seconds)
    exact = _within(database, collection, seconds, count_of(collection, sa.true()))
    if exact is not None:
        return RowCount(exact[0], exact=True, at_most=exact[0])
    with collection.reading(database) as connection:
        table_rows = database.dialect.estimate_rows(connection, collection.table)
        sample_end = fetch_key(connection, nth_key(collection, None, None, SAMPLE_ROWS, matching=False))
    at_most = None
    if table_rows <= ceiling * 2:  # statistics can be stale, so only a count proves that the table is small
        some = sa.select(sa.literal_column("1")).select_from(collection.table).limit(ceiling + 1).subquery()
        counted = _within(database, collection, max(seconds, 1), sa.select(sa.func.count()).select_from(some))
        if counted and counted[0] <= ceiling:
            table_rows = at_most = counted[0]
    sampled = sample_end and _within(
        database, collection, seconds / 6, count_of(collection, collection.key.between(None, sample_end))
    )
    share = sampled[0] / SAMPLE_ROWS if sampled and sampled[0] else 1
    return RowCount(round(table_rows * share), exact=False, at_most=at_most)


def refuse_zero_dates(database: Database, collection: Collection, seconds: float) -> None:
    """Reading such a key refuses it. If the search is cut off, the walk does that when it meets one."""
    key, identity = collection.key, collection.identity
    if rejected := [*key.rejected, *identity.rejected]:
        select = sa.select(*(column.label(None) for column in (*key.raw, *identity.raw)))
        _within(database, collection, seconds, select.where(sa.or_(*rejected)).limit(1))


def split(database: Database, collection: Collection, rows: int, shards: int) -> list[KeyValue]:
    """The keys that cut the collection into parts of about equal rows. Few rows give fewer parts."""
    cuts: list[KeyValue] = []
    while len(cuts) < min(shards, rows) - 1:
        ahead = nth_key(collection, cuts[-1] if cuts else None, None, max(1, rows // shards), matching=True)
        if (cut := _within(database, collection, 120, ahead)) is None:
            break
        cuts.append(cut)
    return cuts


def unmatched_ids(
    connection: sa.Connection, collection: Collection, id_lists: Mapping[str, Sequence[Any]]
) -> dict[str, list[str]]:
    """For each id list that filters the collection, the ids that match none of its rows."""
    unmatched = {}
    for name, ids in id_lists.items():
        listed = next((found for found in collection.lists if found.values == list(ids)), None)
        if listed is None:
            continue
        matched = connection.scalars(collection.only(collection.select, [listed.column]).distinct())
        found = set(map(str, matched))
        # A row that came back in another spelling was matched by the column's collation.
        loosely = {text.casefold() for text in found - set(map(str, ids))}
        if missing := [
            text for text in map(str, ids) if text not in found and text.casefold() not in loosely
        ]:
            unmatched[name] = missing
    return unmatched


def count_of(collection: Collection, bounds: sa.ColumnElement[bool]) -> sa.Select[Any]:
    rows = collection.only(collection.select.where(bounds), collection.identity.columns)
    counted = sa.select(sa.func.count()).select_from(
        (rows.distinct() if collection.joined else rows).subquery()
    )
    # Options count only on the outermost statement.
    return counted.options(
        *(o for o in compat.options_of(collection.select) if isinstance(o, LoaderCriteriaOption))
    )


def _within(
    database: Database, collection: Collection, seconds: float, select: sa.Select[Any]
) -> KeyValue | None:
    """The first row, or None if there is none or the server cut the statement off."""
    try:
        with collection.reading(database, Limits(statement=seconds)) as connection:
            return fetch_key(connection, select)
    except sa.exc.DBAPIError as error:
        if faults.classify(database.dialect, error) in {Fault.SLOW, Fault.LOCKED}:
            return None
        raise
