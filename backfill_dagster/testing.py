"""An assertion for your own tests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import sqlalchemy as sa

from backfill_dagster.api import run_backfill
from backfill_dagster.backfill import Backfill
from backfill_dagster.engine.target import Deployment, open_target
from backfill_dagster.state.tables import include_name
from backfill_dagster.status import SLICE_ENDS, Summary

COUNTERS = {"status", "done", "processed", "changed", "failed", "skipped", "in_doubt"}


def assert_resumable(
    cls: type[Backfill],
    new_database: Callable[[], str | sa.URL],
    *,
    ignore: Collection[str] = (),
    batch_size: int = 2,
    **options: Any,
) -> Summary:
    """Assert that the backfill, interrupted after every batch, ends as an undisturbed run does.

    `new_database` is called twice, and each time returns the URL of a database with the same fresh rows.
    `ignore` names columns that may differ, such as `"updated_at"` or `"users.token"`. The other options go
    to `run_backfill`. Returns the interrupted run's summary.
    """
    options |= {"batch_size": batch_size, "raise_on_error": False}
    control = run_backfill(cls, url := new_database(), **options)
    expected = _contents(cls, url, options.get("tenant"), ignore)
    if control.status != "completed":
        raise AssertionError(f"The undisturbed run did not complete. {control.sentence()}")
    if control.batches < 2:
        raise AssertionError(f"There was nothing to interrupt. Give {cls.name} more than {batch_size} rows.")

    summary = run_backfill(cls, url := new_database(), max_batches=1, **options)
    while summary.stop_code in SLICE_ENDS:
        summary = run_backfill(cls, url, max_batches=1, **options)

    found = _contents(cls, url, options.get("tenant"), ignore)
    for table, rows in expected.items():
        if rows != found.get(table):
            others = found.get(table, Counter())
            raise AssertionError(
                f"{cls.name} leaves {table} different when it is interrupted. Does it keep state in memory "
                f"from one batch to the next?\n  undisturbed: {list(rows - others)[:3]}\n"
                f"  interrupted: {list(others - rows)[:3]}\nName columns that may differ in `ignore`."
            )
    if (counted := summary.model_dump(include=COUNTERS)) != control.model_dump(include=COUNTERS):
        raise AssertionError(f"The interrupted run ended with {counted}. {control.sentence()}")
    return summary


def _contents(
    cls: type[Backfill], url: str | sa.URL, tenant: Any, ignore: Collection[str]
) -> dict[str, Counter[str]]:
    deployment, metadata, contents = Deployment(url), sa.MetaData(), {}
    with deployment.databases, open_target(cls, deployment, tenant).database.reading() as connection:
        metadata.reflect(connection, only=lambda name, _: include_name(name, "table"))
        for name, table in metadata.tables.items():
            kept = [c for c in table.columns if c.name not in ignore and f"{name}.{c.name}" not in ignore]
            contents[name] = Counter(repr(row._asdict()) for row in connection.execute(sa.select(*kept)))
    return contents
