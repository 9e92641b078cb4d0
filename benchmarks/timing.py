"""Times a job in a process of its own, alone or beside an application."""

import multiprocessing
import random
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from backfill_dagster import run_backfill
from benchmarks.data import users
from tests.support import engine_for

Job = Callable[[str], object]

PROCESSES = multiprocessing.get_context("fork")
WRITES_PER_SECOND = 100


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_mb: float


def product(cls: Any, **options: Any) -> Job:
    """Default settings. `force` only passes the row ceiling."""
    return lambda url: run_backfill(cls, url, force=True, raise_on_error=False, **options)


def timed(job: Job, url: str) -> Timing:
    def measure() -> Timing:
        started = time.perf_counter()
        job(url)
        return Timing(
            time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        )

    with _in_a_process(measure) as result:
        return result()  # type: ignore[no-any-return]


@contextmanager
def application(url: str, rows: int) -> Iterator[list[float]]:
    """Writes to random rows during the block. Afterwards the list has each write's milliseconds."""
    ready, finished, latencies = PROCESSES.Event(), PROCESSES.Event(), []

    def write() -> list[float]:
        chance, taken = random.Random(1), []
        with engine_for(url).connect() as connection:
            ready.set()
            while not finished.wait(chance.expovariate(WRITES_PER_SECOND)):
                row, started = users.c.id == chance.randint(1, rows), time.perf_counter()
                connection.execute(users.update().where(row).values(visits=users.c.visits + 1))
                connection.commit()
                taken.append((time.perf_counter() - started) * 1000)
        return taken

    with _in_a_process(write) as result:
        ready.wait()
        try:
            yield latencies
        finally:
            finished.set()
        latencies += result()


def latency(milliseconds: list[float]) -> str:
    ordered = sorted(milliseconds)
    return f"p99 {ordered[int(len(ordered) * 0.99)]:.0f} ms, max {ordered[-1]:.0f} ms"


def rate(rates: list[float]) -> str:
    median = statistics.median(rates)
    return f"{median / 1000:.{int(median < 10_000)}f}k/s"


@contextmanager
def _in_a_process(function: Callable[[], Any]) -> Iterator[Callable[[], Any]]:
    receiver, sender = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=lambda: sender.send(function()))
    process.start()
    sender.close()
    try:
        yield receiver.recv
    finally:
        process.kill()
        process.join()
