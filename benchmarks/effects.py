"""Effects against the send-and-mark loop, which keeps no ledger, and against a slow receiver."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from backfill_dagster import EffectBackfill
from benchmarks.data import Bench, users
from benchmarks.timing import Job, product, timed
from tests.support import engine_for

RECEIVER_SECONDS, CONCURRENCY = 0.2, 32


class Marks(EffectBackfill):
    name = "effects"

    def collection(self) -> sa.Select[Any]:
        return sa.select(users)


class OneAtATime(Marks):
    def perform(self, row: Any) -> dict[str, Any]:
        return {"n": row.n + 1}


class Idempotent(OneAtATime):
    idempotent = True


class InBulk(Marks):
    batch_size = 500

    def perform_batch(self, rows: list[Any]) -> list[dict[str, Any]]:
        return [{"n": row.n + 1} for row in rows]


class SlowReceiver(OneAtATime):
    concurrency = CONCURRENCY

    def perform(self, row: Any) -> dict[str, Any]:
        time.sleep(RECEIVER_SECONDS)
        return super().perform(row)


def send_and_mark(url: str) -> None:
    mark = users.update().where(users.c.id == sa.bindparam("row"))
    with engine_for(url).connect() as connection:
        for row in connection.execute(sa.select(users).order_by(users.c.id)).all():
            connection.execute(mark, {"row": row.id, "n": row.n + 1})
            connection.commit()


def effects(bench: Bench, repeats: int) -> Iterator[str]:
    def rows_per_second(job: Job, rows: int) -> float:
        rates = []
        for _ in range(repeats):
            bench.fill_users(rows)
            rates.append(rows / timed(job, bench.url).seconds)
            bench.expect_changed(rows)
        return statistics.median(rates)

    loop = rows_per_second(send_and_mark, 4_000)
    yield f"send-and-mark loop: {loop:,.0f}/s"
    for what, cls, rows in (
        ("one call at a time", OneAtATime, 2_000),
        ("idempotent", Idempotent, 40_000),
        ("perform_batch of 500", InBulk, 40_000),
    ):
        rate = rows_per_second(product(cls), rows)
        yield f"{what}: {rate:,.0f}/s, {rate / loop:.2f} times the loop"
    rate, possible = rows_per_second(product(SlowReceiver), 3_840), CONCURRENCY / RECEIVER_SECONDS
    yield f"a 200 ms receiver, concurrency={CONCURRENCY}: {rate:.0f}/s of the possible {possible:.0f}"
