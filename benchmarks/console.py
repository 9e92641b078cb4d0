"""The console's pages with 1,000 tenants and 100,000 failed rows."""

import gc
import statistics
import time
from collections.abc import Iterator

import sqlalchemy as sa
from starlette.requests import Request

from backfill_dagster import DatabaseResource, build_definitions, run_backfill
from backfill_dagster.console import Person, create_console, site
from backfill_dagster.state import failures, tables
from benchmarks.data import Bench
from tests.console import tasks
from tests.console.pages import Client, serving
from tests.support import engine_for
from tests.support.items import Items

TENANTS, FAILED, REPEATS = 1_000, 100_000, 15
PATHS = [
    "/",
    "/metrics",
    "/backfills/per_shop?tenant=1",
    "/backfills/per_shop/failed?tenant=1",
    "/backfills/per_shop/failed?tenant=1&page=2000",
    "/operator/per_shop/launch",
]


def fill(url: str) -> None:
    """One real run, copied for each other tenant and then given the failed rows."""
    table = Items(engine_for(url))
    table.fill(TENANTS, name=str)
    run_id = run_backfill(tasks.PerShop, url, tenant="1").run_id
    others = list(map(str, range(2, TENANTS + 1)))
    with table.engine.begin() as connection:
        run, shard = (connection.execute(sa.select(t)).one()._asdict() for t in (tables.runs, tables.shards))
        connection.execute(tables.runs.insert(), [run | {"id": name, "tenant": name} for name in others])
        connection.execute(tables.shards.insert(), [shard | {"run_id": name} for name in others])
        for start in range(0, FAILED, 1_000):
            failed = [
                failures.Failure((key,), "ValueError: no", "x" * 300) for key in range(start, start + 1_000)
            ]
            failures.record(connection, run_id, failed)
        connection.execute(tables.shards.update().filter_by(run_id=run_id).values(failed=FAILED))
    table.execute("ANALYZE TABLE backfill_failures, backfill_runs" if url.startswith("mysql") else "ANALYZE")
    table.engine.dispose()


def role_by_path(request: Request) -> Person:
    return Person("Sam", "operator" if request.url.path.startswith("/operator") else "engineer")


def console(bench: Bench, _repeats: int) -> Iterator[str]:
    bench.clear()
    fill(bench.url)
    site.SLOW_SECONDS = float("inf")  # or a slow moment would switch to timing a stored reading
    defs = build_definitions(tasks.ALL, database=DatabaseResource(url=bench.url))
    with serving(create_console(defs, authenticate=role_by_path)) as address, Client(address) as client:
        gc.freeze()  # as `backfill console` does
        for path in PATHS:
            times = []
            for _ in range(REPEATS):
                started = time.perf_counter()
                client.get(path).raise_for_status()
                times.append(1000 * (time.perf_counter() - started))
            yield f"{path}: median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms"
        gc.unfreeze()
