"""Whether cost follows the job: 8 million rows, a few rows among them, and very wide rows."""

import random
from collections.abc import Iterator
from typing import Any

import pydantic
import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from backfill_dagster import Ids, RowBackfill
from benchmarks import jobs
from benchmarks.data import Bench, numbers, users
from benchmarks.timing import product, rate, timed

LARGE = 8_000_000

wide = sa.Table(
    "wide",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("n", sa.Integer),
    sa.Column("body", sa.Text().with_variant(mysql.LONGTEXT(), "mysql")),
)


class Listed(jobs.Rows):
    name = "listed"

    class Params(pydantic.BaseModel):
        ids: Ids

    def collection(self) -> sa.Select[Any]:
        return sa.select(users).where(users.c.id.in_(self.params.ids))


class OneTenant(jobs.Rows):
    name = "one_tenant"

    def collection(self) -> sa.Select[Any]:
        return sa.select(users).where(users.c.tenant == 7)


class Rewrite(RowBackfill):
    name = "rewrite"

    def collection(self) -> sa.Select[Any]:
        return sa.select(wide)

    def process(self, row: Any) -> dict[str, Any]:
        return {"body": row.body.upper(), "n": row.n + 1}


def scale(bench: Bench, _repeats: int) -> Iterator[str]:
    for cls in (jobs.Batches, jobs.Rows):
        rates = []
        for rows in (1_000_000, LARGE):
            bench.fill_users(rows)
            timing = timed(product(cls), bench.url)
            bench.expect_changed(rows)
            rates.append(rows / timing.seconds)
        yield (
            f"{cls.__name__} at 8M: {rate(rates[1:])} = {rates[1] / rates[0]:.2f}x of "
            f"{rate(rates[:1])} at 1M, peak {timing.peak_mb:.0f} MB"
        )


def selective(bench: Bench, _repeats: int) -> Iterator[str]:
    bench.fill_users(LARGE, "CREATE INDEX users_tenant ON users (tenant)")
    others = random.Random(1).sample(range(8, LARGE, 4), 50_200)  # none is tenant 7's
    changed = 0
    yield f"dry run of 8M: {timed(product(jobs.Rows, dry_run=True), bench.url).seconds:.2f} s"
    for what, job, rows in (
        ("200 ids", product(Listed, params={"ids": others[:200]}), 200),
        ("50,000 ids", product(Listed, params={"ids": others[200:]}), 50_000),
        ("one indexed tenant of 2,000 rows", product(OneTenant), 2_000),
    ):
        seconds = timed(job, bench.url).seconds
        bench.expect_changed(changed := changed + rows)
        yield f"{what} in 8M: {seconds:.2f} s"


def wide_rows(bench: Bench, _repeats: int) -> Iterator[str]:
    body = sa.literal(random.Random(1).randbytes(50_000).hex())
    for what, narrow in (("100 kB rows", 0), ("100 kB rows after 20,000 narrow ones", 20_000)):
        source = numbers(rows := narrow + 5_000)
        bodies = sa.case((source.c.i > narrow, body), else_="a")
        bench.fill(wide, source, [source.c.i, sa.literal(0), bodies])
        timing = timed(product(Rewrite), bench.url)
        bench.expect_changed(rows, wide)
        yield f"{what}: {rate([rows / timing.seconds])}, peak {timing.peak_mb:.0f} MB"
