"""Times the pages with 1,000 tenants and 100,000 failed rows: `python -m tests.console.measure [KIND...]`."""

import gc
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack

import sqlalchemy as sa

from backfill_dagster import DatabaseResource, build_definitions, run_backfill
from backfill_dagster.console import Person, board, create_console
from backfill_dagster.state import failures, tables, tally
from tests.console import tasks
from tests.console.pages import Client, serving
from tests.support import engine_for
from tests.support.items import Items
from tests.support.servers import SERVERS

TENANTS, FAILED, REPEATS = 1_000, 100_000, 15
PATHS = [
    "/",
    "/metrics",
    "/backfills/per_shop?tenant=1",
    "/backfills/per_shop/failed?tenant=1",
    "/backfills/per_shop/failed?tenant=1&page=2000",
    "/operator/per_shop/launch",
]


def fill(url):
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
            tally.adjust(connection, run_id, failures.record(connection, run_id, failed))
    table.execute("ANALYZE TABLE backfill_failures, backfill_runs" if url.startswith("mysql") else "ANALYZE")
    table.engine.dispose()


def role_by_path(request):
    return Person("Sam", "operator" if request.url.path.startswith("/operator") else "engineer")


def measure(kind):
    with ExitStack() as stack:
        if kind == "sqlite":
            url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/test.db"
        else:
            url = stack.enter_context(SERVERS[kind]()).create_database()
        fill(url)
        defs = build_definitions(tasks.ALL, database=DatabaseResource(url=url))
        address = stack.enter_context(serving(create_console(defs, authenticate=role_by_path)))
        client = stack.enter_context(Client(address))
        gc.freeze()  # as `backfill console` does
        for path in PATHS:
            times = []
            for _ in range(REPEATS):
                started = time.perf_counter()
                client.get(path).raise_for_status()
                times.append(1000 * (time.perf_counter() - started))
            print(
                f"{kind:11}{path:50}median {statistics.median(times):4.0f} ms, slowest {max(times):4.0f} ms"
            )


if __name__ == "__main__":
    board.SLOW_SECONDS = float("inf")  # or a slow moment would switch to timing a stored reading
    for kind in sys.argv[1:] or ["sqlite", *SERVERS]:
        measure(kind)
