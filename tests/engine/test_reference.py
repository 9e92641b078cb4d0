"""Any handler, at any batch size, leaves the tables as the reference loop does.

BACKFILL_TEST_HANDLERS sets how many handlers each database gets, and BACKFILL_TEST_SEED which.
"""

import itertools
import os

import pytest
import sqlalchemy as sa
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from sqlalchemy import orm

from backfill_dagster import EventKind, run_backfill
from tests.engine import handlers
from tests.engine.handlers import Handler

COUNT = int(os.environ.get("BACKFILL_TEST_HANDLERS", "60"))


@pytest.fixture
def compare(url, engine):
    if engine.name == "sqlite":
        sa.event.listen(engine, "connect", lambda driver, _: driver.execute("PRAGMA foreign_keys = ON"))
        # Left to itself, the driver lets a savepoint commit.
        sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    handlers.metadata.create_all(engine)
    names = (f"generated_{i}" for i in itertools.count())

    def after(run):
        with engine.begin() as connection:
            handlers.seed(connection)
        failed = run()
        with engine.connect() as connection:
            return handlers.contents(connection) | {"failed": failed}

    def backfill(handler, size, **attributes):
        events = []
        options = {"batch_size": size, "raise_on_error": False, "subscribers": [events.append], "tries": 1}
        summary = run_backfill(type("Job", (handler.backfill(next(names)),), attributes), url, **options)
        assert summary.status == "completed", summary.sentence()
        return sorted(int(event.data["key"]) for event in events if event.kind is EventKind.ROW_FAILED)

    def compare(handler, sizes, **attributes):
        with engine.begin() as connection:
            handlers.set_trigger(connection, handler.trigger)
        expected = after(lambda: handlers.reference_loop(engine, handler))
        for size in sizes:
            assert after(lambda size=size: backfill(handler, size, **attributes)) == expected, (
                f"{handler}, size {size}"
            )

    return compare


@pytest.mark.timeout(240 + COUNT * 3)
def test_generated_handlers_end_as_the_reference_loop_does(compare):
    @seed(int(os.environ.get("BACKFILL_TEST_SEED", "1")))
    @settings(
        max_examples=COUNT,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(handlers.handlers, st.integers(1, 5))
    def check(handler, size):
        compare(handler, [size, None])

    check()


def test_so_they_do_in_a_session_whose_listeners_await_the_commit(compare):
    class Own(orm.Session):
        def __init__(self, **options):
            super().__init__(**options)
            self.commits = 0

    def count(session):
        session.commits += 1
        counts.add(session.commits)

    counts = set()
    sa.event.listen(Own, "after_commit", count)

    @seed(int(os.environ.get("BACKFILL_TEST_SEED", "1")))
    @settings(
        max_examples=max(1, COUNT // 6),
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(handlers.handlers)
    def check(handler):
        compare(handler, [None], session_factory=Own)

    check()
    assert counts == {1}


@pytest.mark.parametrize("rows", ["plain", "core"])
def test_each_step_beside_a_failing_row_ends_as_the_reference_loop_does(rows, compare):
    for step in handlers.STEPS:
        steps = [("own_column", None), (step, None), ("raise_error", 6)]
        compare(Handler(steps, rows, where="own column"), [None])


@pytest.mark.parametrize(
    ("steps", "where"),
    [
        (["savepoint_rolled_back_after_a_flush", "change_owner"], "all"),
        (["add_owner", "move_to_the_next_rows_owner", "flush"], "all"),
        (["be_rejected", "flush", "own_column", "insert_by_sql"], "all"),
        (["own_document", "flush", "own_document"], "all"),
        (["add_linked", "flush", "add_to_collection", "own_column"], "all"),
        (["insert_by_sql", "own_column"], "logs"),
    ],
)
def test_what_could_tell_that_rows_are_read_early_or_written_late(steps, where, compare):
    compare(Handler([(step, None) for step in steps], where=where), [None])
