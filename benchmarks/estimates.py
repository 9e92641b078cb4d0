"""The dry run's estimate of the duration, against the real run from its start to its end."""

import time
from collections.abc import Iterator

from backfill_dagster import Event, run_backfill
from benchmarks import jobs, shapes
from benchmarks.data import Bench


def estimates(bench: Bench, _repeats: int) -> Iterator[str]:
    moments: dict[str, float] = {}

    def note(event: Event) -> None:
        moments[event.kind] = time.perf_counter()

    for what, cls, rows, changed, settings in (
        ("ORM objects", jobs.objects(jobs.plain), 300_000, 300_000, {}),
        ("Core rows", jobs.Rows, 500_000, 500_000, {}),
        ("BatchBackfill", jobs.Batches, 1_000_000, 1_000_000, {}),
        ("BatchBackfill with sleep", jobs.Batches, 300_000, 300_000, {"batch_size": 2_000, "sleep_ms": 10}),
        ("250 rows in 1M, no index", shapes.Sparse, 1_000_000, 250, {}),
        ("effects", shapes.Effects, 1_000, 1_000, {}),
    ):
        bench.fill_users(rows)
        estimate = run_backfill(cls, bench.url, dry_run=True, **settings).dry_run.duration.seconds
        run_backfill(cls, bench.url, subscribers=[note], **settings)
        bench.expect_changed(changed)
        real = moments["completed"] - moments["started"]
        yield f"{what}: estimated {estimate:.2f} s, took {real:.2f} s: {estimate / real - 1:+.0%}"
