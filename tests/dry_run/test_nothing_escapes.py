import json
import threading
import urllib.request
from contextlib import suppress
from uuid import uuid4

import pytest
import sqlalchemy as sa

from backfill_dagster import BatchBackfill, EffectBackfill, run_backfill
from tests.dry_run import escapes as ways
from tests.dry_run.helpers import backfill, bump, dry, dump, outcomes
from tests.dry_run.listeners import wait_until
from tests.support.items import BUMPS, Note, items, notes
from tests.support.processes import free_port

on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


@on_sqlite
@pytest.mark.parametrize("case", ways.CASES, ids=lambda case: case.name)
def test_an_escape_arrives_in_a_real_run_and_not_in_a_dry_run(at, case, url, table):
    table.fill(1)
    tried, real = uuid4().hex, uuid4().hex

    def sending(token):
        def perform(self, item):
            with suppress(Exception):
                send(token)
            item.n += 1

        return backfill(perform, EffectBackfill)

    with case.open(at) as send:
        report = dry(sending(tried), url)
        assert run_backfill(sending(real), url).changed == 1
        wait_until(lambda: at.saw(real))
    assert not at.saw(tried)
    assert [(effect.kind, effect.total) for effect in report.side_effects] == [(case.kind, 1)]
    assert outcomes(report) == ["changed"]


@pytest.mark.parametrize(
    ("url", "driver"),
    [(d.database, d) for d in ways.DRIVERS],
    ids=[d.name for d in ways.DRIVERS],
    indirect=["url"],
)
def test_a_write_through_another_connection_arrives_only_in_a_real_run(url, driver, table):
    table.fill(1)
    with ways.opened_earlier(driver, sa.make_url(url)) as execute:
        cls = backfill(lambda self, item: execute("INSERT INTO notes VALUES (1, 1, 'x')"), EffectBackfill)
        report = dry(cls, url)
        assert (outcomes(report), table.noted()) == (["blocked"], [])
        assert [effect.kind for effect in report.side_effects] == ["database"]
        run_backfill(cls, url)
    assert table.noted() == [1]


@on_sqlite
def test_hooks_are_guarded_and_totals_are_scaled_to_the_run(at, url, table):
    table.fill(300)
    token = uuid4().hex

    def mail(self, *_):
        ways.smtp_over_tls(at, token)

    def process(self, item):
        if item.id % 3 == 0:
            ways.urllib_over_tls(at, token)

    hooks = dict.fromkeys(["guard", "before_run", "after_run", "verify"], mail)
    report = dry(backfill(process, **hooks), url)
    totals = {effect.kind: effect.total for effect in report.side_effects}
    assert totals == {"mail": 4, "http": pytest.approx(100, rel=0.35)}
    assert "Make it an EffectBackfill" in report.text()
    assert not at.saw(token)


def test_the_database_is_the_same_afterwards(url, engine, table):
    table.fill(30)

    def add_note(self, *_):
        self.session.add(Note(item_id=30))

    def purge(self, batch):
        self.session.execute(sa.delete(notes).where(notes.c.item_id.in_(batch.keys)))
        batch.delete()

    hooks = dict.fromkeys(["guard", "before_run", "before_batch", "after_batch", "after_run"], add_note)
    classes = [*BUMPS, backfill(bump, EffectBackfill, **hooks), backfill(purge, BatchBackfill, **hooks)]
    for _ in ("without state tables", "with them"):
        before, threads = dump(engine), set(threading.enumerate())
        for cls in classes:
            assert set(outcomes(dry(cls, url))) <= {"changed", "deleted"}
        assert dump(engine) == before
        assert set(threading.enumerate()) <= threads
        run_backfill(BUMPS[0], url, max_batches=1, batch_size=5)


def raw(self):
    return self.session.connection().connection.dbapi_connection


def write_and_commit_after_a_rollback(self):
    for step in (raw(self).rollback, lambda: raw(self).cursor().execute("UPDATE items SET n = 9")):
        with suppress(Exception):
            step()
    raw(self).commit()


ENDINGS = [
    lambda self: self.session.commit(),
    lambda self: self.session.execute(sa.text("COMMIT")),
    lambda self: self.session.execute(sa.text("CREATE TABLE made (id int)")),
    lambda self: raw(self).commit(),
    lambda self: raw(self).cursor().execute("COMMIT"),
    write_and_commit_after_a_rollback,
]


def test_a_commit_or_ddl_in_the_handler_makes_nothing_permanent(url, engine, table):
    table.fill(2)
    before = dump(engine)
    for ending in ENDINGS:

        def process(self, item, ending=ending):
            self.session.execute(sa.update(items).values(n=7))
            with suppress(Exception):
                ending(self)

        report = dry(backfill(process), url)
        assert outcomes(report) == ["would fail"] * 2
        assert "commit" in report.samples[0].error
        assert dump(engine) == before
    dry(backfill(lambda self, item: raw(self).cursor().execute("DROP TABLE notes") and None), url)
    assert dump(engine) == before


@pytest.mark.parametrize("url", ["mysql"], indirect=True)
def test_a_write_to_a_table_that_cannot_roll_back_is_blocked(url, table):
    table.fill(1)
    table.execute("CREATE TABLE audit (id int) ENGINE=MyISAM")

    def process(self, item):
        self.session.execute(sa.text("INSERT INTO audit VALUES (1)"))

    report = dry(backfill(process), url)
    assert outcomes(report) == ["blocked"]
    assert "audit" in report.side_effects[0].target
    assert table.execute("SELECT * FROM audit") == []


def test_before_run_prepares_the_samples_and_is_rolled_back(url, engine, table):
    table.fill(2)

    def before_run(self):
        self.session.add(Note(item_id=1))

    def after_run(self):
        self.session.execute(sa.text("DROP TABLE notes"))

    def process(self, item):
        item.n = self.session.scalar(sa.select(sa.func.count()).select_from(notes))

    before = dump(engine)
    report = dry(backfill(process, before_run=before_run, after_run=after_run), url)
    assert [sample.changes[0].after for sample in report.samples] == ["1", "1"]
    assert "`after_run` did not finish" in report.warnings[0]
    assert dump(engine) == before


@on_sqlite
def test_a_sample_that_trips_over_a_stand_in_reply_is_explained(url, table):
    def perform(self, item):
        with urllib.request.urlopen(f"http://127.0.0.1:{free_port()}/") as reply:
            item.name = json.load(reply)["id"]

    table.fill(1)
    assert any(
        "stand-in reply" in warning for warning in dry(backfill(perform, EffectBackfill), url).warnings
    )
