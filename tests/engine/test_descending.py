"""`descending = True` walks from the highest key down, whatever the kind, lane or window."""

import pytest
import sqlalchemy as sa

from backfill_dagster import BatchBackfill, EffectBackfill, Refused, RowBackfill, run_backfill
from backfill_dagster.engine.batches import passes
from tests.engine.test_awkward_keys import execute, reflect
from tests.engine.test_failures import retry
from tests.support.items import BumpRows, Item, backfill, items, notes


def recording(way, select, seen, **attributes):
    def process(self, item):
        seen.append(item.id)
        if way == "plain lane":
            self.session.execute(sa.text("SELECT count(*) FROM items"))
        if way == "shortcut":
            self.session.execute(notes.insert().values(item_id=item.id))
        item.n += 1

    def process_batch(_, batch):
        seen.extend(batch.keys)
        batch.update(n=items.c.n + 1)

    kind = {"batch": BatchBackfill, "effect": EffectBackfill}.get(way, RowBackfill)
    return backfill(select, process_batch if way == "batch" else process, kind, descending=True, **attributes)


@pytest.mark.parametrize("way", ["fast lane", "shortcut", "plain lane", "batch", "effect"])
def test_every_kind_walks_down_and_continues_from_its_cursor(way, url, table):
    table.fill(12, name=lambda i: "ab"[i % 2])
    seen = []
    cls = recording(way, sa.select(Item).where(Item.id != 5), seen, key=("name",))
    assert run_backfill(cls, url, batch_size=4, max_batches=1).total == 11
    assert run_backfill(cls, url, batch_size=4).done
    assert list(dict.fromkeys(seen)) == [11, 9, 7, 3, 1, 12, 10, 8, 6, 4, 2]
    assert table.column() == [int(i != 5) for i in range(1, 13)]


@pytest.mark.parametrize("listed", ["id", "slug", "slug as the key"])
def test_shards_and_long_lists_reach_each_row_once(listed, sqlite_url):
    execute(
        sqlite_url,
        "CREATE TABLE walked (id integer PRIMARY KEY, slug text NOT NULL UNIQUE, n int)",
        "INSERT INTO walked VALUES " + ", ".join(f"({i}, 's{i:04}', 0)" for i in range(1, 1_201)),
    )
    table, wanted, batches = reflect(sqlite_url), range(0, 1_300, 2), []
    condition = table.c.id.in_(wanted) if listed == "id" else table.c.slug.in_([f"s{i:04}" for i in wanted])

    def process_batch(_, batch):
        batches.append(batch.keys)
        batch.update(n=table.c.n + 1)

    key = ("slug",) if "key" in listed else None
    cls = backfill(sa.select(table).where(condition), process_batch, BatchBackfill, descending=True, key=key)
    run_backfill(cls, sqlite_url, shards=3, batch_size=70, max_batches=2)
    assert run_backfill(cls, sqlite_url, batch_size=70).done
    assert execute(sqlite_url, "SELECT count(*) FROM backfill_shards") == [(3,)]
    assert execute(sqlite_url, "SELECT n FROM walked ORDER BY id") == [(0,), (1,)] * 600
    assert all(keys == sorted(keys, reverse=True) for keys in batches)


def test_a_chain_is_purged_from_its_newest_link(url):
    execute(
        url,
        "CREATE TABLE walked (id int PRIMARY KEY, prior int, FOREIGN KEY (prior) REFERENCES walked (id))",
        "CREATE INDEX walked_prior ON walked (prior)",
        "INSERT INTO walked VALUES "
        + ", ".join(f"({i}, {'NULL' if i in {1, 1_501} else i - 1})" for i in range(1, 1_601)),
    )
    table = reflect(url)
    old = sa.select(table).where(table.c.id <= 1_500)
    cls = backfill(old, lambda _, batch: batch.delete(), BatchBackfill, descending=True)
    summary = run_backfill(cls, url, batch_size=500)
    assert (summary.processed, summary.batches) == (1_500, 3)
    assert execute(url, "SELECT count(*) FROM walked") == [(100,)]


def test_failed_rows_are_retried_from_the_highest(url, table, monkeypatch):
    monkeypatch.setattr(passes, "MOST_KEYS", 4)
    table.fill(9, n=999)
    seen = []
    cls = recording("fast lane", sa.select(Item), seen)
    assert run_backfill(cls, url, raise_on_error=False).failed == 9
    table.execute(items.update().values(n=0))
    seen.clear()
    assert retry(cls, url).done
    assert seen == list(range(9, 0, -1))


@pytest.mark.parametrize("at_first", [False, True])
def test_a_run_cannot_turn_round(at_first, url, table):
    table.fill(4)
    run_backfill(type("One", (BumpRows,), {"descending": at_first}), url, batch_size=2, max_batches=1)
    turned = type("Other", (BumpRows,), {"descending": not at_first})
    with pytest.raises(Refused, match=r"descending.*its cursor has no meaning"):
        run_backfill(turned, url)
    assert "its cursor has no meaning" in run_backfill(turned, url, dry_run=True).dry_run.refusals[0]
    assert sum(table.column()) == 2


def test_a_dry_run_follows_the_direction_and_says_that_it_dropped_the_order(url, table):
    table.fill(9)
    cls = recording("fast lane", sa.select(Item).order_by(Item.name), [])
    run_backfill(cls, url, batch_size=3, max_batches=1)
    report = run_backfill(cls, url, dry_run=True, samples=2).dry_run
    assert (report.rows, [sample.key for sample in report.samples]) == (6, ["6", "5"])
    assert "ORDER BY is dropped. Rows are walked by id, from the highest down." in " ".join(report.warnings)
    unordered = recording("fast lane", sa.select(Item), [])
    assert "ORDER BY" not in " ".join(run_backfill(unordered, url, dry_run=True).dry_run.warnings)


def test_catching_up_finds_keys_beyond_either_end(sqlite_url):
    execute(
        sqlite_url,
        "CREATE TABLE walked (id integer PRIMARY KEY, n int)",
        "INSERT INTO walked VALUES (4, 0), (5, 0), (6, 0)",
    )
    table = reflect(sqlite_url)
    cls = backfill(
        sa.select(table).where(table.c.n == 0), lambda *_: {"n": 1}, descending=True, catch_up=True
    )
    run_backfill(cls, sqlite_url, batch_size=2, max_batches=1)
    execute(sqlite_url, "INSERT INTO walked VALUES (1, 0), (9, 0)")
    assert run_backfill(cls, sqlite_url).done
    assert execute(sqlite_url, "SELECT n FROM walked") == [(1,)] * 5
