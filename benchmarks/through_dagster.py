"""What Dagster and the command line add, and the proof at full size: 20 kills in 8 million rows."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from backfill_dagster.database.connect import Databases
from backfill_dagster.state.store import Store
from benchmarks import jobs
from benchmarks.data import Bench, users
from benchmarks.timing import product, timed
from tests.support.waiting import wait_until

PROGRAMS = Path(sys.executable).parent
KILLS = 20


def job_execute(job: str, module: str = "benchmarks.definitions") -> list[str]:
    return [str(PROGRAMS / "dagster"), "job", "execute", "-m", module, "-j", job]


@contextmanager
def environment(bench: Bench) -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as home:
        (Path(home) / "dagster.yaml").write_text("telemetry: {enabled: false}\n")
        yield os.environ | {"DAGSTER_HOME": home, "DATABASE_URL": bench.url, "DAGSTER_DISABLE_TELEMETRY": "1"}


def wall_time(command: list[str], variables: dict[str, str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, env=variables, check=True, capture_output=True)
    return time.perf_counter() - started


def dagster(bench: Bench, repeats: int) -> Iterator[str]:
    launches = {
        "empty": (0, job_execute("empty", "benchmarks.empty_job")),
        "small": (100, job_execute("rows")),
        "later": (100, job_execute("rows")),
        "cli": (100, [str(PROGRAMS / "backfill"), "-m", "benchmarks.definitions", "run", "rows"]),
        "large": (1_000_000, job_execute("rows")),
    }
    found: dict[str, list[float]] = {name: [] for name in [*launches, "engine"]}
    with environment(bench) as variables:
        wall_time(launches["empty"][1], variables)  # creates the instance's storage
        for _ in range(repeats):
            for name, (rows, command) in launches.items():
                bench.fill_users(rows)
                if name != "small":  # which alone pays for creating the state tables
                    with Databases() as databases:
                        Store(databases.get(bench.url)).migrate()
                found[name].append(wall_time(command, variables))
                bench.expect_changed(rows)
            bench.fill_users(1_000_000)
            found["engine"].append(timed(product(jobs.Rows), bench.url).seconds)
    empty, first, small, cli, large, engine = (statistics.median(times) for times in found.values())
    yield f"100 rows by `job execute`: {small:.2f} s = {small / empty:.2f}x an empty job's {empty:.2f} s"
    yield f"the same on first use of a database: {first:.2f} s = {first / empty:.2f}x"
    yield f"100 rows by `backfill run`: {cli:.2f} s"
    yield f"1M rows: {large:.1f} s, {engine:.1f} s alone: {(large - small) / engine - 1:+.1%} past start-up"


def proof(bench: Bench, _repeats: int) -> Iterator[str]:
    rows, chance, restarts = 8_000_000, random.Random(1), []
    bench.fill_users(rows)

    def counter() -> int:
        if not sa.inspect(bench.engine).has_table("backfill_shards"):
            return 0
        return int(bench.execute("SELECT COALESCE(SUM(processed), 0) FROM backfill_shards"))

    with environment(bench) as variables:
        for kill in range(KILLS):
            before, started = counter(), time.perf_counter()
            target = before + chance.uniform(0, 1.5) * (rows - before) / (KILLS - kill + 2)
            with subprocess.Popen(job_execute("count"), env=variables, stderr=subprocess.DEVNULL) as worker:
                try:
                    wait_until(lambda: counter() > before)  # noqa: B023
                    restarts.append(time.perf_counter() - started)
                    wait_until(lambda: counter() > target, timeout=600)  # noqa: B023
                    time.sleep(chance.uniform(0, 0.06))
                finally:
                    worker.kill()
            with bench.engine.connect() as connection:  # one statement, so one snapshot
                stored = sa.text("(SELECT SUM(processed) FROM backfill_shards)")
                counted, written = connection.execute(sa.select(stored, sa.func.sum(users.c.n))).one()
            if counted != written or written == rows:
                raise AssertionError(
                    f"after kill {kill + 1} the counter is {counted} and {written} rows are written"
                )
        wall_time(job_execute("count"), variables)
    bench.expect_changed(rows)
    if (bench.execute("SELECT COUNT(*) FROM backfill_runs"), counter()) != (1, rows):
        raise AssertionError("expected one run that counted every row")
    yield f"{KILLS} kills in 8M rows: exact, one run; a relaunch commits within {max(restarts[1:]):.1f} s"
