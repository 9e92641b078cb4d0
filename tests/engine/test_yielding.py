import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from backfill_dagster import StopCode, run_backfill
from backfill_dagster.engine import control
from tests.support import engine_for
from tests.support.items import BUMPS, BumpBatches, BumpRows, Items, ask, items
from tests.support.waiting import wait_until


@pytest.fixture
def table(server_url):
    table = Items(engine_for(server_url, poolclass=sa.NullPool))
    table.fill(100)
    return table


def rename(key):
    return items.update().where(items.c.id == key).values(name="app")


@pytest.mark.parametrize("cls", BUMPS)
def test_while_one_row_is_held_no_neighbour_is(cls, server_url, table):
    with ThreadPoolExecutor() as pool, table.engine.connect() as application:
        application.execute(rename(60))
        running = pool.submit(run_backfill, cls, server_url, lock_timeout=200)
        wait_until(lambda: ask(control.status, cls, server_url).processed == 59)
        # It now waits for row 60 alone, so taking its neighbours can be no deadlock.
        for key in (59, 61, 100):
            application.execute(rename(key))
        application.commit()
        assert running.result().done
    assert table.column() == [1] * 100
    assert table.column("name").count("app") == 4


@pytest.mark.parametrize("cls", BUMPS)
def test_a_row_held_past_the_timeout_pauses_the_run_and_is_named(cls, server_url, table):
    with table.engine.connect() as application:
        application.execute(rename(60))
        summary = run_backfill(cls, server_url, lock_timeout=0.3, raise_on_error=False)
    assert (summary.stop_code, summary.automatic, summary.processed) == (StopCode.LOCK_TIMEOUT, True, 59)
    assert "Row 60 of items" in summary.stop_reason
    assert run_backfill(cls, server_url).processed == 100


def test_a_constantly_hot_row_does_not_starve_the_run(server_url, table):
    done, busy = threading.Event(), threading.Event()

    def application():
        with table.engine.connect() as connection:
            while not done.is_set():
                connection.execute(rename(50))
                busy.set()
                done.wait(0.15)
                connection.commit()

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(application) for _ in range(2)]
        try:
            busy.wait()
            assert run_backfill(BumpRows, server_url).done
        finally:
            done.set()
    assert [writer.result() for writer in writers] == [None, None]
    assert table.column() == [1] * 100


def test_a_locked_sqlite_file_pauses_nothing_and_is_waited_for(sqlite_url):
    table = Items(engine_for(sqlite_url))
    table.fill(4)
    with table.engine.connect() as application:
        release = threading.Timer(0.5, application.commit)

        def lock(event):
            if event.kind == "batch" and not release.ident:
                application.execute(rename(1))
                release.start()

        assert run_backfill(BumpBatches, sqlite_url, batch_size=2, subscribers=[lock], tries=1).done
    assert table.column() == [1] * 4


def test_postgresql_timeouts_end_with_each_transaction(postgresql_url):
    Items(engine_for(postgresql_url, poolclass=sa.NullPool)).fill(1)
    seen = []

    class Looks(BumpRows):
        def before_batch(self):
            self.connection = self.session.get_bind()
            seen.append(self.session.scalar(sa.text("SHOW lock_timeout")))
            connections.append(self.connection)

    def after_commit(event):
        if event.kind == "batch":
            seen.append(connections[0].scalar(sa.text("SHOW lock_timeout")))
            connections[0].rollback()

    connections = []
    run_backfill(Looks, postgresql_url, subscribers=[after_commit])
    assert seen == ["50ms", "0"]
