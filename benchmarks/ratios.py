"""The product against hand-written loops and a single UPDATE, interleaved."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks import jobs
from benchmarks.data import Bench, User
from benchmarks.timing import Job, application, latency, product, rate, timed
from tests.support.proxy import Proxy


@dataclass(frozen=True)
class Entry:
    job: Job
    rows: int  # the slow ones get fewer, and are compared by rate
    failing: bool = False
    against: str | None = None


def savepoint_loop(change: jobs.Change, *, failing: bool = False) -> Entry:
    return Entry(partial(jobs.keyset_loop, change=change, savepoints=True), 3_000, failing)


ENTRIES = {
    "single UPDATE": Entry(jobs.single_update, 1_000_000),
    "BatchBackfill": Entry(product(jobs.Batches), 1_000_000, against="single UPDATE"),
    "BatchBackfill, two shards": Entry(product(jobs.Batches, shards=2), 1_000_000, against="single UPDATE"),
    "flush loop": Entry(partial(jobs.keyset_loop, change=jobs.plain, savepoints=False), 40_000),
    "ORM objects": Entry(product(jobs.objects(jobs.plain)), 200_000, against="flush loop"),
    "Core rows": Entry(product(jobs.Rows), 300_000, against="flush loop"),
    "savepoint loop, 1% raise": savepoint_loop(jobs.raising, failing=True),
    "ORM objects, 1% raise": Entry(
        product(jobs.objects(jobs.raising)), 100_000, True, "savepoint loop, 1% raise"
    ),
    "savepoint loop, 1% rejected": savepoint_loop(jobs.violating, failing=True),
    "ORM objects, 1% rejected": Entry(
        product(jobs.objects(jobs.violating)), 30_000, True, "savepoint loop, 1% rejected"
    ),
    "savepoint loop, query per row": savepoint_loop(jobs.querying),
    "ORM objects, query per row": Entry(
        product(jobs.objects(jobs.querying)), 10_000, False, "savepoint loop, query per row"
    ),
}


def rows_per_second(
    bench: Bench, entry: Entry, url: str | None = None, latencies: list[float] | None = None
) -> float:
    bench.fill_users(entry.rows)
    if latencies is None:
        timing = timed(entry.job, url or bench.url)
    else:
        with application(bench.url, entry.rows) as taken:
            timing = timed(entry.job, bench.url)
        latencies += taken
    bench.expect_changed(entry.rows - entry.failing * (entry.rows // jobs.REJECT_BAD_ROWS))
    return entry.rows / timing.seconds


def ratios(bench: Bench, repeats: int) -> Iterator[str]:
    entries = {name: e for name, e in ENTRIES.items() if not ("shards" in name and bench.name == "sqlite")}
    rates: dict[str, list[float]] = {name: [] for name in entries}
    for _ in range(repeats):
        for name, entry in entries.items():
            rates[name].append(rows_per_second(bench, entry))
    for name, entry in entries.items():
        line = f"{name}: {rate(rates[name])}"
        if entry.against:
            ratio = statistics.median(rates[name]) / statistics.median(rates[entry.against])
            latencies: list[float] = []
            busy = rows_per_second(bench, entry, latencies=latencies)
            line += f" = {ratio:.2f}x; beside an application {rate([busy])}, {latency(latencies)}"
        yield line


def own_row(bench: Bench, repeats: int) -> Iterator[str]:
    """A handler that changes only its own row, where a flush or the server adds to the change."""
    rows = 100_000
    for name, cls, then in (
        ("plainly", User, []),
        ("with a version counter", jobs.Versioned, []),
        ("with a mapper event", jobs.Stamped, []),
        ("with an updated_at trigger", User, jobs.STAMPING_TRIGGER[bench.name]),
    ):
        rates = []
        for _ in range(repeats):
            bench.fill_users(rows, *then)
            rates.append(rows / timed(product(jobs.objects(jobs.plain, cls)), bench.url).seconds)
            bench.expect_changed(rows)
        yield f"own row {name}: {rate(rates)}"


def round_trips(bench: Bench, repeats: int) -> Iterator[str]:
    """Both go through the proxy, so that only the delay differs."""
    for name in ("BatchBackfill", "ORM objects") if bench.name != "sqlite" else ():
        rates: dict[float, list[float]] = {0: [], 0.005: []}
        for _ in range(repeats):
            for delay, found in rates.items():
                with Proxy(bench.url, delay=delay) as proxy:
                    found.append(rows_per_second(bench, ENTRIES[name], proxy.url))
        kept = statistics.median(rates[0.005]) / statistics.median(rates[0])
        yield f"{name} with 5 ms round trips: {rate(rates[0.005])} = {kept:.2f}x of {rate(rates[0])}"
