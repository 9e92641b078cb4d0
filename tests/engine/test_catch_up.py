"""`catch_up` passes over the collection until nothing matches, and never repeats a row."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from random import Random

import pytest
import sqlalchemy as sa

from backfill_dagster import (
    BatchBackfill,
    DatabaseResource,
    EffectBackfill,
    NotPerformed,
    RowBackfill,
    build_definitions,
    run_backfill,
)
from backfill_dagster.engine import failed_rows
from backfill_dagster.policy.catching_up import falls_behind
from backfill_dagster.status import Status, StopCode
from tests.engine.test_gates import on_sqlite, refusal
from tests.support.items import Item, ask, backfill
from tests.support.workers import kill_at, trap


class Stale:
    """Rows whose name is "item" are stale, and `n` counts how often each was handled."""

    name, catch_up, batch_size = "stale", True, 2

    def collection(self):
        return sa.select(Item).where(Item.name == "item")


class Rows(Stale, RowBackfill):
    def process(self, item):
        trap(f"row {item.id}")
        item.n, item.name = item.n + 1, "done"


class Batches(Stale, BatchBackfill):
    def process_batch(self, batch):
        trap(f"row {batch.keys[0]}")
        batch.update(n=Item.n + 1, name="done")


class Effects(Stale, EffectBackfill):
    idempotent = True

    def perform(self, item):
        trap(f"row {item.id}")
        return {"n": item.n + 1, "name": "done"}


every_kind = pytest.mark.parametrize("cls", [Rows, Batches, Effects])


def before_passes(table, *arrivals):
    """A subscriber that inserts rows as the run starts, and as each pass does."""
    waiting = iter(arrivals)

    def insert(event):
        if event.message.startswith(("Started", "Catching up")) and (ids := next(waiting, None)):
            table.fill(ids)

    return [insert]


def passes(table):
    found = table.execute("SELECT message FROM backfill_events ORDER BY position")
    return [int(message.split()[3]) for (message,) in found if message.startswith("Catching up")]


@every_kind
def test_rows_that_arrive_during_any_pass_are_handled_once(cls, url, table):
    table.fill(range(10, 16))
    subscribers = before_passes(table, [20, 21, 22], [30, 31], [40])
    summary = run_backfill(cls, url, shards=2, subscribers=subscribers)
    assert (summary.done, summary.processed, summary.total) == (True, 12, 12)
    assert (table.column(), passes(table)) == ([1] * 12, [3, 2, 1])


@every_kind
@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_a_descending_walk_of_two_columns_catches_up_beside_a_writer(cls, url, table):
    table.execute("ALTER TABLE items ADD part int NOT NULL DEFAULT 0, ADD UNIQUE (part, id)")
    parts = sa.table("items", *map(sa.column, ["id", "part", "n", "name"]))
    handlers = {"process_batch": lambda _, batch: batch.update(n=parts.c.n + 1, name="done")}
    handlers |= dict.fromkeys(["process", "perform"], lambda _, row: {"n": row.n + 1, "name": "done"})
    newest_first = backfill(
        sa.select(parts).where(parts.c.name == "item"),
        handlers[cls._handler],
        cls,
        key=("part", "id"),
        descending=True,
        batch_size=7,
    )
    ids = Random(1).sample(range(1_000), 120)
    table.fill(ids[:60])
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(lambda: [(table.fill([i]), time.sleep(0.01)) for i in ids[60:]])
        run_backfill(newest_first, url, shards=3, raise_on_error=False)
        writing.result()
    table.fill([-1, 2_000])
    assert (run_backfill(newest_first, url).processed, table.column()) == (122, [1] * 122)


@every_kind
def test_a_kill_in_a_pass_repeats_and_skips_nothing(cls, url, table):
    table.fill(range(10, 16))
    first = run_backfill(cls, url, max_batches=2)
    table.fill([1, 2, 3, 4, 30])
    kill_at("row 3", cls, url)
    assert table.column()[:4] == [1, 1, 0, 0]
    summary = run_backfill(cls, url)
    assert (summary.done, summary.run_id, table.column()) == (True, first.run_id, [1] * 11)


@on_sqlite
@every_kind
def test_a_later_launch_and_the_gate_look_again(cls, url, table, engine):
    hooks = []
    hooked = type("Hooked", (cls,), {"after_run": lambda _: hooks.append("after_run")})
    table.fill([5, 6])
    first = run_backfill(hooked, url)
    table.fill([1, 2, 3, 8, 9])
    assert "still has 5 rows" in refusal(engine, cls)
    assert run_backfill(hooked, url, dry_run=True).total == 5

    assert run_backfill(hooked, url, max_batches=1).stop_code is StopCode.MAX_BATCHES
    assert "is paused" in refusal(engine, "stale")
    summary = run_backfill(hooked, url)

    assert (summary.done, summary.run_id, hooks) == (True, first.run_id, ["after_run"])
    assert (refusal(engine, cls), run_backfill(hooked, url).done, table.column()) == (None, True, [1] * 7)


@on_sqlite
@every_kind
def test_a_failed_row_is_not_tried_again(cls, url, table):
    tried = []

    def handle(self, given):
        if (given.keys if cls is Batches else [given.id]) == [2]:
            tried.append(2)
            raise NotPerformed("no") if cls is Effects else ValueError("no")
        return getattr(cls, cls._handler)(self, given)

    table.fill(3)
    failing = type("Failing", (cls,), {cls._handler: handle, "batch_size": 1})
    run_backfill(failing, url, subscribers=before_passes(table, [8]), raise_on_error=False)
    table.fill([9])
    summary = run_backfill(failing, url, raise_on_error=False)
    assert (summary.status, summary.done, summary.failed) == (Status.COMPLETED, False, 1)
    assert (tried, table.column()) == ([2], [1, 0, 1, 1, 1])


@pytest.mark.parametrize("cls", [Rows, Batches])
def test_a_row_that_still_matches_is_rolled_back_and_listed(cls, url, table):
    class Odd(cls):
        batch_size = 4

        def collection(self):
            return sa.select(Item).where((Item.name == "item") | (Item.id == 3))

    table.fill(6)
    assert "still matches" in run_backfill(Odd, url, dry_run=True, samples=6).dry_run.text()
    summary = run_backfill(Odd, url, raise_on_error=False)
    [row] = ask(failed_rows.listed_rows, Odd, url, in_doubt=False)
    assert (summary.done, row.key, "still matches" in row.error) == (False, "3", True)
    assert table.column() == [1, 1, 0, 1, 1, 1]


@on_sqlite
def test_a_handler_that_empties_nothing_trips_the_breaker(url, table):
    table.fill(30)
    adding = type("Adding", (Rows,), {"process": lambda _, item: {"n": item.n + 1}})
    summary = run_backfill(adding, url, breaker_min_rows=5, raise_on_error=False)
    assert (summary.stop_code, table.column()) == (StopCode.BREAKER, [0] * 30)


@on_sqlite
def test_an_effect_whose_row_still_matches_is_listed_and_not_repeated(url, table):
    table.fill(3)
    sent = []
    sending = type("Sending", (Effects,), {"perform": lambda _, item: sent.append(item.id)})
    summary = run_backfill(sending, url, raise_on_error=False)
    assert (summary.done, summary.failed, sent) == (False, 3, [1, 2, 3])


@on_sqlite
def test_an_application_that_keeps_ahead_ends_the_run_not_done(url, table):
    table.fill(2)
    ids = count(10)
    arrivals = [[next(ids) for _ in range(rows)] for rows in range(1, 9)]
    summary = run_backfill(Batches, url, subscribers=before_passes(table, *arrivals), raise_on_error=False)
    assert (summary.done, passes(table)) == (False, [1, 2, 3])
    assert "still has 4 rows" in summary.facts()


def test_passes_go_on_only_while_they_gain():
    assert not any(map(falls_behind, [[5], [1, 2, 3], [1] * 10, range(100, 0, -1), [9, 20, 30, 8]]))
    assert all(map(falls_behind, [[1, 2, 3, 4], [1] * 11, [1, *[3, 2] * 5]]))


@on_sqlite
def test_a_job_catches_up(url, table):
    table.fill(4)
    subscribers = before_passes(table, [8, 9], [10])
    defs = build_definitions([Rows], database=DatabaseResource(url=url), subscribers=subscribers)
    result = defs.resolve_job_def("stale").execute_in_process()
    assert (len(result.get_asset_materialization_events()), table.column()) == (1, [1] * 7)


@on_sqlite
@pytest.mark.parametrize("arrivals", [[], [8]])
def test_a_gate_that_cannot_look_again_stays_closed(url, table, engine, arrivals):
    table.fill(2)
    assert run_backfill(Batches, url, subscribers=before_passes(table, arrivals)).done
    table.fill([1_000])
    assert "Give `require_done` the class" in refusal(engine, "stale")


@on_sqlite
def test_a_catch_up_that_falls_behind_gives_its_count_beside_failed_rows(url, table):
    table.fill(2, n=lambda i: 999 * (i == 1))
    ids = count(10)
    arrivals = [[next(ids) for _ in range(rows)] for rows in range(1, 9)]
    heard = []
    subscribers = [*before_passes(table, *arrivals), heard.append]
    summary = run_backfill(Batches, url, subscribers=subscribers, raise_on_error=False)
    assert (summary.done, summary.failed) == (False, 1)
    assert any("4 new rows" in event.message for event in heard)
