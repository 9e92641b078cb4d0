"""Seeded, time-bounded faults against live backfills and an application that keeps writing.

python -m tests.soak [--faults 1000] [--minutes 60] [--seed 1] [--databases sqlite postgresql mysql]
"""

import argparse
import itertools
import multiprocessing
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import sqlalchemy as sa

from backfill_dagster import BackfillError, EffectBackfill, run_backfill
from backfill_dagster.engine import control, failed_rows
from tests.support import engine_for
from tests.support.items import BumpBatches, BumpObjects, BumpRows, Item, Items, ask, items
from tests.support.proxy import Proxy
from tests.support.servers import SERVERS

FAULTS_PER_ROUND = 20
SETTINGS = {"lease_seconds": 0.5, "tries": 0, "backoff": 0.05, "batch_size": 20, "raise_on_error": False}
# Forked from a process that has the imports but no threads or connections.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["backfill_dagster", "psycopg", "pymysql", "tests.support.items"])


class Lingers:
    """Most faults should land inside a transaction."""

    def after_batch(self):
        time.sleep(0.02)


class Objects(Lingers, BumpObjects):
    def process(self, item):
        item.n += 1
        item.doc["backfill"] += 1  # shares a column with the application's writes


class Rows(Lingers, BumpRows):
    pass


class Batches(Lingers, BumpBatches):
    pass


class Effects(EffectBackfill):
    name = "bump"
    required_resource_keys = {"outbox"}

    def collection(self):
        return sa.select(Item)

    def perform(self, item):
        with self.resources.outbox.open("a") as outbox:
            outbox.write(f"{item.id}\n")
        item.n += 1


def launch(cls, url, outbox, shards, resume):
    with suppress(BackfillError):
        run_backfill(cls, url, resources={"outbox": outbox}, shards=shards, resume=resume, **SETTINGS)


class Application(threading.Thread):
    """Adds 1 to a random row's document, and knows which of its writes must have landed."""

    def __init__(self, engine, rows, seed):
        super().__init__(daemon=True)
        self.engine, self.rows, self.random = engine, rows, random.Random(seed)
        self.sure, self.unsure, self.finished = Counter(), Counter(), threading.Event()

    def run(self):
        while not self.finished.wait(0.01):
            key = self.random.randint(1, self.rows)
            row = items.c.id == key
            self.unsure[key] += 1
            with suppress(sa.exc.DBAPIError):
                with self.engine.begin() as connection:
                    connection.execute(items.update().where(row).values(name="app"))
                    doc = connection.scalar(sa.select(items.c.doc).where(row).with_for_update())
                    connection.execute(items.update().where(row).values(doc=doc | {"app": doc["app"] + 1}))
                self.sure[key] += 1
                self.unsure[key] -= 1


class Round:
    """One backfill from start to finish, with faults until it is nearly done."""

    def __init__(self, cls, url, server, proxy, folder, chance):
        self.cls, self.url, self.server, self.proxy, self.chance = cls, url, server, proxy, chance
        self.rows, self.shards = 1500 if cls is Effects else 6000, chance.choice([1, 1, 3])
        self.table = Items(engine_for(url, pool_pre_ping=True))
        self.table.fill(self.rows, doc={"app": 0, "backfill": 0})
        self.outbox = Path(folder) / "outbox"
        self.outbox.touch()
        self.workers, self.faults = [], Counter()

    def play(self):
        application = Application(self.table.engine, self.rows, self.chance.random())
        application.start()
        kinds = ["kill"] * 4 + ["freeze", "pause", "compete", "sigterm"] * 2
        kinds += ["cut", "cut", "cut at commit", "cut at commit", "restart"] if self.server else []
        try:
            while self.faults.total() < FAULTS_PER_ROUND and (worker := self.working()):
                time.sleep(self.chance.uniform(0, 0.06))
                kind = self.chance.choice(kinds)
                getattr(self, kind.replace(" ", "_"))(worker)
                self.faults[kind] += 1
            self.finish()
        finally:
            for worker in self.workers:
                worker.kill()
            application.finished.set()
            application.join()
        self.check(application)
        self.table.engine.dispose()
        return self.faults

    def status(self):
        return ask(control.status, self.cls, self.url)

    def start(self, resume):
        url = self.proxy.url if self.proxy else self.url
        worker = PROCESSES.Process(target=launch, args=(self.cls, url, self.outbox, self.shards, resume))
        worker.start()
        self.workers.append(worker)

    def working(self):
        """A worker that has just made progress, or None once the run is completed."""
        before, deadline = self.status().processed, time.monotonic() + 120
        while (summary := self.status()).status != "completed":
            assert time.monotonic() < deadline, f"The run is stuck: {summary!r}"
            self.workers = [worker for worker in self.workers if worker.is_alive()]
            holders = [worker for worker in self.workers if f"process {worker.pid} " in str(summary.workers)]
            if holders and summary.processed > before:
                return holders[0]
            if not self.workers:
                self.start(resume=summary.run_id is not None)
            time.sleep(0.02)
        return None

    def kill(self, worker):
        worker.kill()
        worker.join()

    def sigterm(self, worker):
        worker.terminate()

    def freeze(self, worker):
        with suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGSTOP)
            self.start(resume=True)
            time.sleep(self.chance.uniform(0.3, 1.5))
            os.kill(worker.pid, signal.SIGCONT)

    def pause(self, worker):
        with suppress(BackfillError):
            ask(control.pause, self.cls, self.url, "soak")
        if self.chance.random() < 0.5:
            self.kill(worker)

    def compete(self, worker):
        self.start(resume=False)
        self.start(resume=True)
        if self.chance.random() < 0.5:
            self.kill(worker)

    def cut(self, _worker):
        self.proxy.cut_all()

    def cut_at_commit(self, _worker):
        self.proxy.cut_at_commit(b"backfill_shards", deliver=self.chance.random() < 0.5).wait(5)

    def restart(self, _worker):
        self.server.restart(crash=self.chance.random() < 0.5)

    def finish(self):
        while self.working():
            pass
        for worker in self.workers:
            worker.join(120)
            assert not worker.is_alive(), "A worker is stuck."

    def check(self, application):
        summary = run_backfill(self.cls, self.url, resources={"outbox": self.outbox}, **SETTINGS)
        doubts = {int(row.key) for row in ask(failed_rows.listed_rows, self.cls, self.url, in_doubt=True)}
        assert len(doubts) == summary.in_doubt <= self.faults.total() * self.shards, summary
        assert (summary.processed + len(doubts), summary.failed) == (self.rows, 0), summary
        assert self.table.execute("SELECT COUNT(*) FROM backfill_runs") == [(1,)]
        sent = Counter(map(int, self.outbox.read_text().split()))
        for key, n, doc in self.table.execute(sa.select(items.c.id, items.c.n, items.c.doc)):
            assert n == (key not in doubts), f"Row {key} was changed {n} times."
            assert doc["backfill"] == (self.cls is Objects), f"Row {key} lost the backfill's change."
            assert 0 <= doc["app"] - application.sure[key] <= application.unsure[key], (
                f"Row {key} lost a write."
            )
            assert self.cls is not Effects or n <= sent[key] <= 1, f"Row {key} was sent {sent[key]} times."


def play_round(cls, server, chance):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if server is None:
            return Round(cls, f"sqlite:///{folder}/soak.db", None, None, folder, chance).play()
        url = server.create_database()
        stack.callback(server.drop_database, url)
        return Round(cls, url, server, stack.enter_context(Proxy(url)), folder, chance).play()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--databases", nargs="+", default=["sqlite", *SERVERS])
    options = parser.parse_args()
    chance, faults, deadline = random.Random(options.seed), Counter(), time.monotonic() + options.minutes * 60
    with ExitStack() as stack:
        # Durable, or a crash would lose commits that the server had confirmed.
        servers = {
            name: stack.enter_context(SERVERS[name](durable=True))
            for name in options.databases
            if name in SERVERS
        }
        for cls, name in itertools.cycle(
            itertools.product([Objects, Effects, Batches, Rows], options.databases)
        ):
            if faults.total() >= options.faults or time.monotonic() > deadline:
                break
            faults += play_round(cls, servers.get(name), chance)
            print(f"{name} {cls.__name__}: exact, {faults.total()} faults so far", flush=True)
    print(f"{faults.total()} faults, nothing lost or repeated: {dict(faults)}")


if __name__ == "__main__":
    main()
