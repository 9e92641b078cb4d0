import logging
import threading
import time
from datetime import UTC, datetime, timedelta

import pydantic
import pytest
import sqlalchemy as sa

from backfill_dagster import BackfillError, EventKind, Refused, Status, StopCode, run_backfill
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.launch import Launch
from backfill_dagster.spec import LaunchSpec
from backfill_dagster.state import tables
from tests.support import engine_for
from tests.support.items import (
    BUMPS,
    BumpBatches,
    BumpObjects,
    BumpRows,
    Items,
    ask,
    items,
    notes,
    statements,
    target_of,
)
from tests.support.waiting import wait_until


def run(cls, url, **settings):
    return run_backfill(cls, url, raise_on_error=False, **settings)


def retry(cls, url, keys=(), limit=None):
    spec = LaunchSpec(retry_failed=True, retry_keys=keys, retry_limit=limit)
    return ask(lambda target: failed_rows.retry_failed(Launch(target, spec)), cls, url)


@pytest.mark.parametrize("base", BUMPS)
def test_failed_rows_are_retried_resolved_or_forgotten_with_exact_counters(base, url, table):
    class Named(base):
        def collection(self):
            return super().collection().where(items.c.name == "item")

    table.fill(20, n=lambda i: 999 * (i <= 6))
    assert run(Named, url).failed == 6
    table.execute(items.update().where(items.c.id <= 3).values(n=0))
    table.execute(items.delete().where(items.c.id == 4))
    table.execute(items.update().where(items.c.id == 5).values(name="other"))

    assert retry(Named, url, ["2"]).failed == 5
    assert retry(Named, url, ["1", "3"], 1).failed == 4
    with pytest.raises(Refused, match="no row failed with the key 7"):
        retry(Named, url, ["7"])
    summary = retry(Named, url)
    assert (summary.processed, summary.failed, summary.done) == (17, 1, False)
    [row] = ask(failed_rows.listed_rows, Named, url, in_doubt=False)
    assert (row.key, row.attempts, "n_is_small" in row.error, "File" in row.trace) == ("6", 2, True, True)

    assert ask(failed_rows.forget_rows, Named, url, "ada") == 1
    assert run(Named, url).done
    assert table.column() == [1, 1, 1, 999, 999] + [1] * 14


def test_a_retry_reads_only_the_failed_rows(url, table):
    table.fill(3000, n=lambda i: 999 * (i % 1000 == 0))
    run(BumpRows, url)
    table.execute(items.update().where(items.c.n == 999).values(n=0))
    with statements() as seen:
        assert retry(BumpRows, url).done
    assert all(" IN (" in s or "LIMIT" in s for s in seen if "FROM items" in s)
    assert not any("items.id >" in s for s in seen)
    assert table.column() == [1] * 3000


def test_rows_that_a_fresh_run_has_met_again_are_not_retried(url, table):
    table.fill(2, n=999)
    run(BumpRows, url)
    table.execute(items.update().values(n=0))
    run(BumpRows, url, fresh=True)
    assert retry(BumpRows, url).done
    assert table.column() == [1, 1]


def test_the_breaker_pauses_and_a_fixed_run_finishes(url, table):
    class Broken(BumpRows):
        def process(self, row):
            raise ValueError("bug")

    table.fill(200)
    paused = run(Broken, url, batch_size=20)
    assert (paused.status, paused.stop_code, paused.automatic, paused.failed) == (
        "paused",
        "breaker",
        True,
        60,
    )
    with pytest.raises(Refused, match="circuit breaker"):
        run(BumpRows, url)

    class NearlyFixed(BumpRows):
        def process(self, row):
            return {"n": 1000 if row.id == 70 else 1}

    assert run(NearlyFixed, url, resume=True, batch_size=20).status is Status.COMPLETED
    assert retry(BumpRows, url).done


def test_the_breaker_trips_on_failures_that_begin_late(url, table):
    table.fill(4000, n=lambda i: 999 * (i > 3000))
    summary = run(BumpRows, url, batch_size=50)
    assert summary.stop_code is StopCode.BREAKER
    assert summary.failed <= 100


class Flaky(BumpRows):
    """Its hook fails on the calls that are listed."""

    batch_size, backoff = 2, 0

    @classmethod
    def failing(cls, when, **attributes):
        return type("Flaky", (cls,), {"when": staticmethod(when), "calls": [], "told": [], **attributes})

    def before_batch(self):
        self.calls.append(1)
        if self.when(len(self.calls)):
            raise RuntimeError("hook broke")

    def on_failure(self, error):
        self.told.append(str(error))


def test_a_run_out_of_attempts_fails_once_and_keeps_its_cursor(url, table):
    table.fill(6)
    cls, events = Flaky.failing(lambda call: call > 1, backoff=[0.01, 0.02], tries=lambda self: 4), []
    failed = run(cls, url, subscribers=[events.append])
    assert (failed.status, failed.processed, failed.attempts, cls.told) == ("failed", 2, 4, ["hook broke"])
    assert [event.data["delay"] for event in events if event.kind is EventKind.RETRYING] == [0.01, 0.02, 0.02]
    assert "RuntimeError: hook broke (at test_failures.py:" in failed.stop_reason

    with target_of(cls, url) as target:
        assert [summary.run_id for summary in failed_rows.failed_runs([target])] == [failed.run_id]
        failed_rows.forget_run(target, "ada", failed.run_id)
        assert failed_rows.failed_runs([target]) == []
        assert control.prune([target], hours=0) > 0
    assert run(BumpRows, url).run_id == failed.run_id
    ask(lambda target: control.prune([target], hours=0), cls, url)
    assert run(BumpRows, url).run_id == failed.run_id
    assert table.column() == [1] * 6


@pytest.mark.parametrize(
    ("limits", "when", "status"),
    [
        ({"tries": 2}, lambda call: call % 2 == 0, "completed"),  # progress starts the count again
        ({"tries": 0}, lambda call: call < 6, "completed"),
        ({"tries": 2, "max_exceptions": 2}, lambda call: call % 2 == 0, "failed"),
        (
            {"tries": 1, "retry_until": datetime.now(UTC) + timedelta(days=1)},
            lambda call: call < 4,
            "completed",
        ),
        (
            {"tries": 0, "retry_until": lambda self: datetime.now(UTC) + timedelta(seconds=0.3)},
            bool,
            "failed",
        ),
    ],
)
def test_limits_on_attempts(limits, when, status, sqlite_url):
    Items(engine_for(sqlite_url)).fill(8)
    assert run(Flaky.failing(when, **limits), sqlite_url).status == status


SLEEPS = {
    "sqlite": "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) SELECT max(x) FROM c",
    "postgresql": "SELECT pg_sleep(600)",
    "mysql": "UPDATE items SET n = SLEEP(600) WHERE id = 1",
}


@pytest.mark.parametrize("where", ["python", "sql"])
def test_timeout_cuts_off_a_hung_batch(where, url, table):
    class Hangs(BumpObjects):
        def process(self, item):
            item.n += 1
            try:
                if where == "python":
                    time.sleep(600)
                self.session.execute(sa.text(SLEEPS[table.engine.name]))
            except Exception:
                pass

    table.fill(2)
    summary = run(Hangs, url, timeout=0.3, tries=2, backoff=0)
    assert (summary.status, summary.attempts, summary.failed, table.column()) == ("failed", 2, 0, [0, 0])
    assert "longer than `timeout`" in summary.stop_reason


def test_a_statement_timeout_narrows_the_batch(url, table):
    class Heavy(BumpBatches):
        def process_batch(self, batch):
            if len(batch.keys) > 4:
                self.session.execute(sa.text(SLEEPS[table.engine.name]))
            batch.update(n=items.c.n + 1)

    table.fill(10)
    summary = run(Heavy, url, statement_timeout=0.5, batch_size=10, tries=1)
    assert (summary.done, table.column()) == (True, [1] * 10)


def test_a_real_deadlock_marks_no_row_bad(server_url):
    table = Items(engine_for(server_url, poolclass=sa.NullPool))
    table.fill(3)
    table.execute(notes.insert(), [{"id": i, "item_id": 3} for i in range(1, 200)])
    holding = threading.Event()

    def application():
        with table.engine.begin() as connection:
            connection.execute(
                notes.update().values(text="app")
            )  # the heavier transaction, so MySQL spares it
            holding.set()
            connection.execute(items.update().where(items.c.id == 1).values(name="app"))

    thread, errors = threading.Thread(target=application), []

    class Crosses(BumpRows):
        def process(self, row):
            if not thread.ident:
                thread.start()
                holding.wait()
            try:
                self.session.execute(notes.update().where(notes.c.id == 1).values(text="ours"))
            except sa.exc.DBAPIError as error:
                errors.append(error)
                raise ValueError("wrapped") from None
            return super().process(row)

    summary = run(Crosses, server_url, tries=1)
    thread.join()
    assert errors
    assert (summary.done, summary.processed, table.column()) == (True, 3, [1, 1, 1])
    assert table.column("name")[0] == "app"


@pytest.mark.parametrize("base", BUMPS)
def test_neither_a_secret_nor_a_rows_text_is_stored_or_logged(base, url, table, monkeypatch, caplog):
    class Private(base):
        class Params(pydantic.BaseModel):
            token: pydantic.SecretStr

        def process(self, row):
            token = self.params.token.get_secret_value()
            self.log.warning("using %s", token)
            if row.id == 1:
                raise ValueError(f"{token} was refused by https://app:hunter2@example.com")
            return {"name": None} if row.id == 2 else {"slug": "diagnosis-2"}

        def process_batch(self, batch):
            for row in batch.rows():
                batch.update(**self.process(row))

    monkeypatch.setenv("TOKEN", "s3cret-value")
    table.fill(3, slug=lambda i: f"diagnosis-{i}")
    events = []
    with caplog.at_level(logging.INFO):
        assert run(Private, url, params={"token": "env:TOKEN"}, subscribers=[events.append]).failed == 3
    stored = [table.execute(sa.select(state)) for state in tables.metadata.tables.values()]
    everything = repr([[list(map(tuple, rows)) for rows in stored], events]) + caplog.text
    traceless = everything.replace('"diagnosis-2"}', "").replace('hunter2@example.com")', "")  # source lines
    assert not [text for text in ("s3cret-value", "hunter2", "diagnosis") if text in traceless]
    errors = {row.key: row.error for row in ask(failed_rows.listed_rows, Private, url, in_doubt=False)}
    assert "name" in errors["2"]
    assert any(code in errors["2"] for code in ("23502", "1048", "NOTNULL"))


def test_on_row_failed_hears_after_the_commit(url, table):
    heard = []

    class Listens(BumpRows):
        def on_row_failed(self, key, error):
            heard.append((key, type(error), ask(control.status, BumpRows, url).failed))

    table.fill(2, n=lambda i: 999 * (i == 2))
    run(Listens, url)
    [(key, kind, failed)] = wait_until(lambda: heard)
    assert (key, issubclass(kind, sa.exc.DBAPIError), failed) == ("2", True, 1)


def test_the_breaker_trips_on_the_last_batch_too(url, table):
    table.fill(60, n=999)
    with pytest.raises(BackfillError, match=r"circuit breaker.*Row \d+: .*n_is_small"):
        run_backfill(BumpRows, url)
    table.execute(items.update().values(n=0))
    retry(BumpRows, url)
    assert run(BumpRows, url, resume=True).done


def test_rows_are_forgotten_without_their_runs_secret(url, table, monkeypatch):
    class Keyed(BumpRows):
        class Params(pydantic.BaseModel):
            token: pydantic.SecretStr

    table.fill(1, n=999)
    monkeypatch.setenv("TOKEN", "s3cret")
    run(Keyed, url, params={"token": "env:TOKEN"})
    monkeypatch.delenv("TOKEN")
    assert ask(failed_rows.forget_rows, Keyed, url, "ada") == 1
    assert ask(control.status, Keyed, url).done
