import threading

import pytest
import sqlalchemy as sa

from backfill_dagster import Refused, Status, StopCode, run_backfill
from backfill_dagster.engine import control
from backfill_dagster.events import EventKind
from tests.engine.trapped import Batches, Objects, PlainObjects, PlainRows, Rows
from tests.support import engine_for
from tests.support.items import BUMPS, BumpObjects, BumpRows, Item, Items, ask, items
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until, wait_until_blocked
from tests.support.workers import Worker, kill_at, trap


@pytest.mark.parametrize("cls", [Objects, PlainObjects, Rows, PlainRows, Batches])
def test_a_kill_inside_a_batch_repeats_and_skips_nothing(cls, url, table):
    table.fill(50)
    kill_at("after 30", cls, url)
    wait_until(lambda: ask(control.status, cls, url).status is Status.INTERRUPTED)
    killed = ask(control.status, cls, url)
    assert killed.processed == sum(table.column()) == 20

    summary = run_backfill(cls, url)
    assert (summary.run_id, summary.processed, table.column()) == (killed.run_id, 50, [1] * 50)


@pytest.mark.parametrize("cls", [PlainObjects, PlainRows])
def test_a_kill_between_two_flushed_rows_repeats_and_skips_nothing(cls, url, table):
    table.fill(30)
    kill_at("row 20", cls, url)
    assert sum(table.column()) == 10
    assert (run_backfill(cls, url).processed, table.column()) == (30, [1] * 30)


def test_a_launch_straight_after_a_kill_takes_over(url, table):
    table.fill(30)
    kill_at("after 20", Rows, url, lease_seconds=3)
    assert run_backfill(Rows, url).done
    assert table.column() == [1] * 30


@pytest.mark.parametrize("point", ["after 20", "row 20", "between batches"])
def test_a_frozen_worker_woken_after_a_takeover_changes_nothing(point, url, table):
    table.fill(50)
    cls = {"after 20": Rows, "row 20": PlainObjects, "between batches": FreezesBetweenBatches}[point]
    with Worker(cls, url, at=point, send="SIGSTOP", lease_seconds=1) as frozen:
        frozen.frozen()
        if url.startswith("sqlite"):
            with pytest.raises(Refused, match="already running: it is held by"):
                run_backfill(Rows, url)
            frozen.wake()
            assert frozen.result()["done"]
        else:
            assert run_backfill(Rows, url, max_batches=1).processed == 20
            frozen.wake()
            assert "taken for dead" in frozen.result()["refused"]
            assert sum(table.column()) == 20
            assert run_backfill(Rows, url).processed == 50
    assert table.column() == [1] * 50


class FreezesBetweenBatches(Rows):
    def process(self, row):
        if row.id == 1:
            sa.event.listen(self.session.get_bind(), "begin", lambda _: trap("between batches"))
        return super().process(row)


def test_of_launches_at_once_on_an_empty_database_one_does_the_work(url, table):
    table.fill(60)
    start, refusals, release = threading.Barrier(4), [], threading.Event()

    class Slow(BumpRows):
        def process(self, row):
            if not url.startswith("sqlite"):  # there, the others would wait for the write lock
                release.wait(60)
            return super().process(row)

    def hold_the_lease(event):
        if event.kind is EventKind.BATCH:
            release.wait(60)

    def launch():
        start.wait()
        try:
            run_backfill(Slow, url, batch_size=5, subscribers=[hold_the_lease])
        except Refused as refusal:
            refusals.append(str(refusal))
            if len(refusals) == 3:
                release.set()

    threads = [threading.Thread(target=launch) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert table.column() == [1] * 60
    assert table.execute("SELECT COUNT(*) FROM backfill_runs") == [(1,)]
    assert all("already running" in refusal for refusal in refusals)
    assert len(refusals) == 3


@pytest.mark.parametrize("deliver", [True, False])
@pytest.mark.parametrize("cls", [*BUMPS, PlainObjects])
def test_a_connection_cut_at_commit(cls, deliver, server_url):
    table = Items(engine_for(server_url, poolclass=sa.NullPool))
    table.fill(30)
    with Proxy(server_url) as proxy:
        cut = proxy.cut_at_commit(after=b"processed=(backfill_shards", deliver=deliver)
        summary = run_backfill(cls, proxy.url, batch_size=10)
    assert cut.is_set()
    assert (summary.processed, summary.batches, table.column()) == (30, 3, [1] * 30)


def test_a_rollback_hidden_from_us_is_caught_by_the_fence(server_url):
    table = Items(engine_for(server_url, poolclass=sa.NullPool))
    table.fill(4)
    once = [True]

    class Hides(BumpRows):
        def after_batch(self):
            if once and once.pop():
                self.session.connection().connection.rollback()

    assert run_backfill(Hides, server_url).processed == 4
    assert table.column() == [1] * 4


def test_a_server_restart_mid_run_ends_with_exact_counters(server_url, server):
    table = Items(engine_for(server_url, poolclass=sa.NullPool))
    table.fill(30)
    restart = threading.Thread(target=server.restart)

    class Restarts(BumpRows):
        def process(self, row):
            if row.id == 15 and not restart.ident:
                restart.start()
                restart.join()
            return super().process(row)

    summary = run_backfill(Restarts, server_url, batch_size=10, tries=1)
    assert (summary.processed, summary.failed, table.column()) == (30, 0, [1] * 30)


def test_an_application_write_during_a_batch_is_not_lost(url, table):
    table.fill(1, doc={"old": 1, "theme": "light"})

    def edit():
        with table.engine.begin() as connection:
            connection.execute(items.update().values(n=1))  # takes the row's lock, on SQLite too
            doc = connection.scalar(sa.select(items.c.doc).with_for_update())
            connection.execute(items.update().values(doc=doc | {"theme": "dark"}))

    application = threading.Thread(target=edit)

    class Rename(BumpObjects):
        def process(self, item: Item):
            application.start()
            wait_until_blocked(application, table.engine)
            item.doc["new"] = item.doc.pop("old")

    run_backfill(Rename, url)
    application.join()
    assert table.column("doc") == [{"new": 1, "theme": "dark"}]


@pytest.mark.parametrize(("sent", "code"), [("SIGTERM", StopCode.SIGTERM), ("SIGINT", StopCode.CTRL_C)])
def test_a_signal_finishes_the_batch_in_flight(sent, code, url, table):
    table.fill(50)
    with Worker(Rows, url, at="before 10", send=sent) as worker:
        result = worker.result()
    assert (result["status"], result["stop_code"], result["processed"]) == ("paused", code, 20)
    assert run_backfill(Rows, url).done
    assert table.column() == [1] * 50


def test_a_pause_outlives_a_worker_that_never_saw_it(url, table):
    table.fill(50)
    with Worker(FreezesBetweenBatches, url, at="between batches", send="SIGSTOP", lease_seconds=3) as worker:
        worker.frozen()
        ask(control.pause, Rows, url, "ada")
    wait_until(lambda: ask(control.status, Rows, url).status is Status.PAUSED)
    with pytest.raises(Refused, match=r"Paused by ada.*backfill resume bump"):
        run_backfill(Rows, url)
    assert run_backfill(Rows, url, resume=True).done
    assert table.column() == [1] * 50


def test_the_count_of_attempts_survives_kills(url, table):
    table.fill(20)
    for attempts in (1, 2):
        kill_at("after 10", Rows, url)
        assert ask(control.status, Rows, url).attempts == attempts


def test_the_heartbeat_outlives_an_error_from_the_driver(server_url):
    Items(engine_for(server_url, poolclass=sa.NullPool)).fill(1)
    broken, beats = [], []

    def sabotage(_connection, _cursor, statement, *_):
        if "backfill_heartbeats SET" in statement:
            (beats if broken else broken).append(1)
            if not beats:
                raise OSError("not one of SQLAlchemy's errors")

    class Waits(BumpRows):
        def before_batch(self):
            wait_until(lambda: beats)

    sa.event.listen(sa.Engine, "before_cursor_execute", sabotage)
    try:
        assert run_backfill(Waits, server_url, lease_seconds=0.5, tries=1).done
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", sabotage)
