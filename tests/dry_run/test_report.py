import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest
import sqlalchemy as sa

from backfill_dagster import BatchBackfill, EffectBackfill, run_backfill
from backfill_dagster.dry_run import DryRunReport, dry_run
from backfill_dagster.engine import control
from backfill_dagster.engine.launch import Launch
from backfill_dagster.errors import Refused
from backfill_dagster.spec import LaunchSpec
from tests.dry_run.helpers import backfill, bump, dry, outcomes
from tests.support.items import BUMPS, BumpRows, Item, Note, items, notes, target_of

on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)
on_servers = pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)


def diffs(report):
    return {s.key: [(c.column, c.before, c.after) for c in s.changes] for s in report.samples}


def test_each_kind_shows_what_its_real_run_then_does(url, table):
    table.fill(12, n=lambda i: i * 10)
    for cls in [*BUMPS, backfill(bump, EffectBackfill)]:
        before, report = table.column(), dry(cls, url, samples=3, fresh=True)
        real = run_backfill(cls, url, fresh=True)
        after = table.column()
        assert diffs(report) == {str(i + 1): [("n", str(before[i]), str(after[i]))] for i in range(3)}
        assert (report.rows, report.rows_is_estimate) == (real.processed, False)
        assert ("`fresh` run would process them again" in report.text()) == (cls in BUMPS)


def test_a_failure_does_not_spoil_the_next_sample(url, table, monkeypatch):
    monkeypatch.setattr("backfill_dagster.dry_run.samples.HOLD_SECONDS", 60)  # Rows 4 and 5 have to meet.
    table.fill(6)

    def process(self, item):
        if item.id == 1:
            item.name = None
        elif item.id == 2:
            self.session.delete(item)
        elif item.id == 3:
            raise ValueError("no good")
        elif item.id in {4, 5}:
            item.slug = "same"
            self.session.add_all([Note(item_id=6), Note(item_id=6)])

    report = dry(backfill(process, where=Item.slug.is_(None)), url, samples=6)
    assert outcomes(report) == ["would fail", "deleted", "would fail", "changed", "would fail", "no change"]
    assert "name" in report.samples[0].error
    assert "ValueError: no good (at test_report.py:" in report.samples[2].error
    assert report.samples[3].other_writes == {"inserted into notes": 2}
    assert "fresh" not in report.text()
    assert run_backfill(backfill(process), url, raise_on_error=False).failed == 3


@on_sqlite
def test_it_says_when_nothing_changed_or_matched(url, table):
    idle = backfill(lambda self, item: None)
    assert "No row needs any work" in dry(idle, url).text()
    table.fill(3)
    assert dry(idle, url).warnings == ["Nothing changed in any sampled row."]


@pytest.mark.parametrize("url", ["sqlite", "postgresql"], indirect=True)
def test_deferred_constraints_and_cascades_show(url, table):
    table.fill(3)
    table.execute(
        "CREATE TABLE links (id int REFERENCES items (id) ON DELETE CASCADE DEFERRABLE INITIALLY DEFERRED)"
    )
    table.execute("INSERT INTO links VALUES (2), (2)")

    def process_batch(self, batch):
        if 1 in batch.keys:
            self.session.execute(sa.text("INSERT INTO links VALUES (99)"))
        batch.delete()

    report = dry(backfill(process_batch, BatchBackfill), url)
    assert outcomes(report) == ["would fail", "deleted", "deleted"]
    assert report.samples[1].other_writes == {"written by triggers, cascades or functions": 2}


@on_sqlite
def test_a_statement_without_a_where_shows_its_other_rows(url, table):
    table.fill(9)
    cls = backfill(lambda self, item: self.session.execute(sa.update(items).values(n=5)) and None)
    assert dry(cls, url, samples=1).samples[0].other_writes == {"updated in items": 8}


def test_the_report_holds_only_changed_values_cut_short_and_no_secret(url, table, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    table.fill(2, name="private", doc={"text": "a" * 500 + "old" + "z" * 500})

    class Params(pydantic.BaseModel):
        token: pydantic.SecretStr

    def process(self, item):
        token = self.params.token.get_secret_value()
        if item.id == 2:
            raise ValueError(f"<b>[x](y)\x1b {token}")
        item.slug = f"`{token}"
        item.doc = {"text": item.doc["text"].replace("old", f"new{token}")}

    report = dry(backfill(process, Params=Params), url, params={"token": "env:TOKEN"})
    slug, doc = report.samples[0].changes
    assert slug.after == "'`***'"
    assert doc.after == "…" + "a" * 20 + "new***" + "z" * 54 + "…"
    for shown in (report.text(), report.markdown(), report.model_dump_json()):
        assert not [text for text in ("hunter2", "private", "\x1b") if text in shown]
    assert r"\<b\>\[x\](y)" in report.markdown()
    assert "`` slug: NULL → '`***' ``" in report.markdown()


@on_sqlite
def test_it_names_the_guards_that_would_refuse(url, table):
    table.fill(5)
    cls = backfill(bump, max_rows=3, guard=lambda self: "not today")
    guard, ceiling = dry(cls, url).refusals
    assert "not today" in guard
    assert "over the ceiling of 3" in ceiling
    assert dry(cls, url, force=True).refusals == [guard]


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_a_count_that_is_cut_off_is_marked(url, table):
    table.fill(30)
    slow = sa.cast(sa.func.pg_sleep(0.003 + Item.n), sa.Text) == ""
    report = dry(backfill(bump, where=slow), url, count_timeout=0.05, samples=1)
    assert report.rows_is_estimate
    assert "an estimate" in report.text()


def test_it_starts_where_a_real_launch_would(url, table):
    table.fill(10)
    run_backfill(BumpRows, url, batch_size=4, max_batches=1)
    report = dry(BumpRows, url, samples=2)
    assert "continue from its cursor" in report.launch
    assert (report.rows, diffs(report)) == (6, {"5": [("n", "0", "1")], "6": [("n", "0", "1")]})
    assert dry(BumpRows, url, fresh=True).samples[0].key == "1"
    run_backfill(BumpRows, url)
    assert "already completed" in dry(BumpRows, url).launch


def test_effects_in_the_ledger_are_skipped_and_keys_are_the_real_ones(url, table):
    table.fill(3)
    seen = []

    def perform(self, item):
        seen.append((item.id, self.idempotency_key(item)))

    cls = backfill(perform, EffectBackfill, recurring=True)
    run_backfill(cls, url)
    table.fill([4, 5])
    seen.clear()
    report = dry(cls, url)
    assert (report.already_in_ledger, list(diffs(report))) == (3, ["4", "5"])
    tried = set(seen)
    seen.clear()
    run_backfill(cls, url)
    assert tried == set(seen)


def test_it_works_beside_a_live_run(url, table):
    table.fill(40)
    reached, go_on = threading.Event(), threading.Event()

    def perform(self, item):
        if item.id == 4 and threading.current_thread() is not threading.main_thread():
            reached.set()
            go_on.wait(60)
        item.n += 1

    cls = backfill(perform, EffectBackfill)
    with ThreadPoolExecutor(1) as pool:
        live = pool.submit(run_backfill, cls, url)
        assert reached.wait(60)
        try:
            report = dry(cls, url)
        finally:
            go_on.set()
        assert live.result().done
    assert "already running" in report.refusals[0]
    assert (report.rows, list(diffs(report).values())) == (36, [[("n", "0", "1")]] * 5)
    assert table.column() == [1] * 40


@on_servers
def test_it_passes_over_a_row_that_the_application_holds(url, engine, table):
    table.fill(20)
    with engine.begin() as application:
        application.execute(sa.update(items).where(items.c.id == 2).values(n=5))
        report = dry(BumpRows, url, samples=3)
    assert list(diffs(report)) == ["1", "3", "4"]
    assert "passed over 1 row" in report.warnings[0]


@on_sqlite
def test_a_handler_that_hangs_is_cut_off(url, table):
    table.fill(1)
    report = dry(backfill(lambda self, item: threading.Event().wait(60)), url, timeout=0.2)
    assert "cut off" in report.samples[0].error


@on_sqlite
def test_the_duration_allows_for_the_sleep(url, table):
    table.fill(100)
    duration = dry(BumpRows, url, batch_size=10, sleep_ms=60_000).duration
    assert (duration.batches, duration.sleep_seconds) == (10, 540)
    assert duration.seconds > 540


@on_sqlite
def test_a_queued_request_gets_the_report_or_the_refusal(url, table):
    table.fill(2)

    def answered(target):
        with target.store.reading() as state:
            return state.queue.find(request.id)

    with target_of(BumpRows, url) as target:
        request = control.enqueue(Launch(target, LaunchSpec(settings={"dry_run": True})))
        report = dry_run(Launch(target, request_id=request.id)).dry_run
        assert DryRunReport.model_validate(answered(target).report) == report
        notes.drop(table.engine)
        items.drop(table.engine)
        request = control.enqueue(Launch(target, LaunchSpec(settings={"dry_run": True})))
        with pytest.raises(Refused, match="no table items"):
            dry_run(Launch(target, request_id=request.id))
        assert "no table items" in answered(target).refusal
