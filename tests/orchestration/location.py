"""A code location for tests that need processes of their own. TRAPS is a folder that steers it."""

import os
import time
from pathlib import Path

import dagster as dg

from backfill_dagster import DatabaseResource, LagMonitor, build_definitions
from tests.support.items import BumpRows
from tests.support.waiting import wait_until


class Traps:
    """A worker that reaches a trapped row leaves its process id, and waits until the trap is lifted."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def set(self, *rows):
        for row in rows:
            (self.folder / f"trap-{row}").touch()

    def caught(self, row):
        note = self.folder / f"caught-{row}"
        return int(wait_until(lambda: note.exists() and note.read_text(), timeout=120))

    def workers(self):
        return {int(text) for note in self.folder.glob("caught-*") if (text := note.read_text())}

    def lift(self, *rows):
        for row in rows:
            (self.folder / f"trap-{row}").unlink()

    def pass_by(self, row):
        trap = self.folder / f"trap-{row}"
        if trap.exists():
            (self.folder / f"caught-{row}").write_text(str(os.getpid()))
            wait_until(lambda: not trap.exists(), timeout=200)


class Bump(BumpRows):
    """Add one to every item's counter."""

    name = "bump"
    batch_size = 10
    lease_seconds = 1

    def process(self, row):
        Traps(os.environ["TRAPS"]).pass_by(row.id)
        return super().process(row)


class Flaky(Bump):
    name = "flaky"
    backoff = [0.5, 1.5]

    def before_batch(self):
        calls = Path(os.environ["TRAPS"], "calls")
        with calls.open("a") as file:
            print(time.time(), file=file)
        if len(calls.read_text().split()) in {3, 4}:
            raise RuntimeError("not now")


class Scripted(LagMonitor):
    def lag_seconds(self):
        return 12.0 if Path(os.environ["TRAPS"], "lagging").exists() else 0.0


def executor():
    if broker := os.environ.get("BROKER"):
        from dagster_celery import celery_executor

        return celery_executor.configured({"broker": broker, "backend": broker})
    return None


defs = build_definitions(
    [Bump, Flaky],
    database=DatabaseResource(url=dg.EnvVar("DATABASE_URL")),
    lag_monitor=Scripted(slow_batch_multiplier=0),
    executor=executor(),
)
