"""Calls that have to wait: for a connection, for their turn, or for SQLite's one lock."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sqlalchemy as sa

from backfill_dagster import RetryLater, StopCode
from backfill_dagster.engine import control
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.shard import walk
from backfill_dagster.engine.start import start
from backfill_dagster.spec import LaunchSpec
from tests.engine.test_effects import Effect, run
from tests.engine.test_state import limited_role  # noqa: F401
from tests.support import engine_for
from tests.support.items import Items, ask, notes, target_of
from tests.support.waiting import wait_until


@pytest.mark.parametrize("settings", [{}, {"rate_limit": 200}])
def test_a_full_server_gets_connections_back(settings, server_url, limited_role, caplog):  # noqa: F811
    def application_connects():
        with suppress(sa.exc.OperationalError), engine_for(limited, poolclass=sa.NullPool).connect():
            return True

    def action(self, item):
        wait_until(lambda: "Going on with" in caplog.text)
        if item.id == 30:
            wait_until(application_connects)
            expiry = table.execute("SELECT expires FROM backfill_heartbeats")
            wait_until(lambda: table.execute("SELECT expires FROM backfill_heartbeats") != expiry)

    table, limited, grant = limited_role
    table.fill(40)
    run(Effect.doing(name="makes_the_state_tables"), server_url, batch_size=1, max_batches=1)
    table.execute("UPDATE items SET n = 0")
    grant()
    limit = "WITH MAX_USER_CONNECTIONS" if server_url.startswith("mysql") else "CONNECTION LIMIT"
    table.execute(f"ALTER USER {limited.username} {limit} 10")
    summary = run(Effect.doing(action, concurrency=16, tries=1), limited, lease_seconds=2, **settings)
    assert (summary.done, table.column()) == (True, [1] * 40)


def test_a_hold_reaches_the_calls_of_other_shards_that_wait_for_their_turn(url, table):
    def action(self, item):
        calls.append(time.time())
        if len(calls) == 1:
            # Each turn takes 2.1 seconds, so this shows that the other shard has reserved the next.
            wait_until(lambda: table.execute("SELECT next_call_at FROM backfill_runs")[0][0] > calls[0] + 3)
            raise RetryLater(3)

    def work(shard):
        with target_of(cls, url) as target:
            walk(Launch(target, spec, id="one"), shard)

    table.fill(2)
    calls, cls, spec = [], Effect.doing(action), LaunchSpec({}, {"shards": 2, "rate_limit": 0.5})
    with target_of(cls, url) as target:
        shards = start(Launch(target, spec, id="one")).shards
    with ThreadPoolExecutor() as pool:
        assert len(list(pool.map(work, shards))) == 2
    assert calls[1] - calls[0] >= 3
    assert table.column() == [1, 1]


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_row_waits_for_its_turn_unclaimed_and_a_pause_ends_the_wait(concurrency, url, table):
    def reserved_until():
        return table.execute("SELECT next_call_at FROM backfill_runs")

    table.fill(2)
    cls = Effect.doing(rate_limit=0.001, concurrency=concurrency)
    run(cls, url, batch_size=1, max_batches=1)
    before = reserved_until()
    with ThreadPoolExecutor() as pool:
        launch = pool.submit(run, cls, url, resume=True)
        wait_until(lambda: reserved_until() != before)
        claims = table.execute("SELECT count(*) FROM backfill_ledger")
        ask(control.pause, cls, url, "ada")
    summary = launch.result()
    assert (claims, summary.stop_code, summary.in_doubt, cls.sent) == ([(1,)], StopCode.PAUSED, 0, [1])


def test_calls_that_write_first_queue_for_sqlite(tmp_path):
    def action(self, item):
        self.session.execute(notes.insert().values(item_id=item.id))
        time.sleep(0.3)  # The last call waits for longer than either timeout.

    url = f"sqlite:///{tmp_path / 'app.db'}"
    table = Items(engine_for(url, poolclass=sa.NullPool))
    table.fill(10)
    summary = run(Effect.doing(action, concurrency=8, tries=1, lock_timeout=0.1, timeout=1.5), url)
    assert (summary.done, table.noted()) == (True, [*range(1, 11)])
