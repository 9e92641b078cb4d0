"""An assertion for your own tests."""

from collections.abc import Callable, Collection
from typing import Any

import sqlalchemy as sa

from backfill_dagster.api import run_backfill
from backfill_dagster.backfill import Backfill
from backfill_dagster.engine.target import Deployment, open_target
from backfill_dagster.state.store import include_name
from backfill_dagster.status import Summary, counted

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
        raise AssertionError(
            f"There was nothing to interrupt. Give {cls.name} more than {counted(batch_size, 'row')}."
        )

    summary = run_backfill(cls, url := new_database(), max_batches=1, **options)
    while summary.stop_code and summary.stop_code.rule.green:
        summary = run_backfill(cls, url, max_batches=1, **options)

    found = _contents(cls, url, options.get("tenant"), ignore)
    if differing := [column for column, values in expected.items() if values != found.get(column)]:
        raise AssertionError(
            f"{cls.name} leaves {', '.join(differing)} different when it is interrupted. Either it "
            "keeps state in memory from one batch to the next, or these are random or depend on the time, "
            f"in the backfill or in the seed. In that case pass `ignore={differing}`."
        )
    if (counts := summary.model_dump(include=COUNTERS)) != control.model_dump(include=COUNTERS):
        raise AssertionError(f"The interrupted run ended with {counts}. {control.sentence()}")
    return summary


def _contents(
    cls: type[Backfill], url: str | sa.URL, tenant: Any, ignore: Collection[str]
) -> dict[str, list[str]]:
    """Each column's values, with the rows in an order that does not depend on when they were written."""
    deployment, metadata = Deployment(url), sa.MetaData()
    contents: dict[str, list[str]] = {}
    with deployment.databases, open_target(cls, deployment, tenant).database.reading() as connection:
        metadata.reflect(connection, only=lambda name, _: include_name(name, "table"))
        for name, table in metadata.tables.items():
            kept = [c for c in table.columns if c.name not in ignore and f"{name}.{c.name}" not in ignore]
            kept.sort(key=lambda column: not column.primary_key)
            rows = (
                sorted(list(map(repr, row)) for row in connection.execute(sa.select(*kept))) if kept else []
            )
            contents |= {f"{name}.{column.name}": [row[i] for row in rows] for i, column in enumerate(kept)}
    return contents
