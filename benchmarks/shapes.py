"""Other tables and features, each beside a single UPDATE of the same table where that has a meaning."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import sqlalchemy as sa

from backfill_dagster import Batch, BatchBackfill, EffectBackfill, RowBackfill
from backfill_dagster.engine import failed_rows
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.target import Deployment, open_target
from benchmarks import jobs
from benchmarks.data import Bench, User, numbers, text, users
from benchmarks.timing import product, rate, timed

ROWS = 100_000


def shaped(*columns: Any) -> sa.Table:
    return sa.Table("shaped", sa.MetaData(), sa.Column("n", sa.Integer), *columns)


def key(name: str, kind: Any = sa.Integer) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def over(table: sa.Table, kind: Any) -> Any:
    class Shaped(kind):
        name = "shaped"

        def collection(self) -> sa.Select[Any]:
            return sa.select(table)

        def process(self, row: Any) -> dict[str, Any]:
            if "doc" in table.c:
                row.doc["tags"].append("new")
            return {"n": row.n + 1}

        def process_batch(self, batch: Batch) -> None:
            batch.update(n=table.c.n + 1)

    return Shaped


class Sparse(jobs.Rows):
    def collection(self) -> sa.Select[Any]:
        return sa.select(users).where(users.c.tenant == 7)


class Effects(EffectBackfill):
    name = "effects"

    def collection(self) -> sa.Select[Any]:
        return sa.select(User)

    def perform(self, user: User) -> None:
        user.n += 1


class FailsRarely(jobs.Rows):
    def process(self, row: Any) -> dict[str, Any]:
        if row.id % 5_000 == 0:
            raise ValueError("a bad row")
        return super().process(row)


def retry_failed(url: str) -> None:
    failed_rows.retry_failed(Launch(open_target(jobs.Rows, Deployment(url))))


def shapes(bench: Bench, _repeats: int) -> Iterator[str]:
    source = numbers(ROWS)
    i = source.c.i
    token = {
        "postgresql": "gen_random_uuid()",
        "mysql": "md5(i)",
        "sqlite": "lower(hex(randomblob(16)))",
    }
    document = sa.literal({"tags": ["a", "b"], "address": {"city": "Oslo", "zip": "0150"}}, sa.JSON)
    indexed = [sa.Column(f"c{k}", sa.String(40), index=True) for k in range(3)]
    for what, table, values in (
        ("UUID key", shaped(key("id", sa.Uuid)), [sa.literal_column(token[bench.name])]),
        ("composite key", shaped(key("a"), key("b", sa.String(20))), [i % 50, text("k", i)]),
        ("JSON changed in place", shaped(key("id"), sa.Column("doc", sa.JSON)), [i, document]),
        (
            "four indexes",
            shaped(key("id"), *indexed, sa.Index("by_n", "n")),
            [i, *(text(p, i % 9973) for p in "abc")],
        ),
    ):
        found = []
        for label, job in (
            (
                "UPDATE",
                partial(lambda table, _url: bench.execute(table.update().values(n=table.c.n + 1)), table),
            ),
            ("batches", product(over(table, BatchBackfill))),
            ("rows", product(over(table, RowBackfill))),
        ):
            bench.fill(table, source, [sa.literal(0), *values])
            found.append(f"{label} {rate([ROWS / timed(job, bench.url).seconds])}")
            bench.expect_changed(ROWS, table)
        yield f"{what}: {', '.join(found)}"

    bench.fill_users(1_000_000)
    yield f"250 rows in 1M by an unindexed filter: {timed(product(Sparse), bench.url).seconds:.2f} s"
    bench.expect_changed(250)
    bench.fill_users(1_000_000)
    timed(product(FailsRarely), bench.url)
    yield f"retrying 200 failed rows in 1M: {timed(retry_failed, bench.url).seconds:.2f} s"
    bench.expect_changed(1_000_000)
    bench.fill_users(2_000)
    performed, skipped = (timed(product(Effects, fresh=True), bench.url).seconds for _ in range(2))
    bench.expect_changed(2_000)
    yield f"effects: {rate([2_000 / performed])} performed, {rate([2_000 / skipped])} skipped by the ledger"
