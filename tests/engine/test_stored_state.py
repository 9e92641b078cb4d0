"""State stored by a release opens, whole, in every later one. Never edit the fixture or these values."""

import json
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import dagster as dg
import pydantic
import pytest
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations

from backfill_dagster import EffectBackfill, Ids, Refused, require_done, run_backfill
from backfill_dagster.database import keys
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.launch import Launch
from backfill_dagster.state.versions import v1
from tests.engine.released_state import ROWS, Count, Letters, Recalled, restore
from tests.orchestration.conftest import Location
from tests.support.items import Item, ask

FIXTURE = Path(__file__).with_name("state_v1.json")


class Receipts(EffectBackfill):
    """The fixture's run did rows 1 and 4, failed 2, left 3 in doubt, and was paused by a person."""

    name = "receipts"
    sent = {}
    errors = {}

    class Params(pydantic.BaseModel):
        ids: Ids

    def collection(self):
        return sa.select(Item).where(Item.id.in_(self.params.ids))

    def perform(self, item):
        if item.id in self.errors:
            raise self.errors[item.id]
        self.sent[item.id] = self.idempotency_key(item)
        item.n += 1


def load_fixture(engine):
    with engine.begin() as connection:
        v1.upgrade(Operations(MigrationContext.configure(connection)))
        for name, rows in json.loads(FIXTURE.read_text()).items():
            table = sa.Table(name, sa.MetaData(), autoload_with=connection)
            moments = [column.name for column in table.columns if isinstance(column.type, sa.DateTime)]
            for row in rows:
                connection.execute(
                    table.insert(), row | {n: row[n] and datetime.fromisoformat(row[n]) for n in moments}
                )


def test_a_version_1_run_opens_and_finishes(url, engine, table):
    Receipts.sent = {}
    table.fill(7, n=lambda i: int(i in {1, 4}))
    load_fixture(engine)
    stored = ask(control.status, Receipts, url)
    assert (stored.status, stored.processed, stored.failed, stored.in_doubt) == ("paused", 2, 1, 1)
    with pytest.raises(Refused, match="Paused by ada"):
        run_backfill(Receipts, url, params={"ids": "6 5 4 3 2 1"})

    run_backfill(Receipts, url, resume=True, raise_on_error=False)
    ask(failed_rows.confirm_doubts, Receipts, url, "ada", ["3"])
    summary = ask(lambda target: failed_rows.retry_failed(Launch(target)), Receipts, url)
    assert (summary.run_id, summary.done, summary.processed) == (stored.run_id, True, 6)
    assert run_backfill(Receipts, url, params={"ids": [1, 3, 7]}).skipped == 2
    assert (list(Receipts.sent), table.column()) == ([5, 6, 2, 7], [1, 1, 0, 1, 1, 1, 1])
    assert Receipts.sent[2] == "ad94fe72-5e2a-5610-84a8-610dc0a81471"


def keys_of(cls, url, *, in_doubt):
    return [row.key for row in ask(failed_rows.listed_rows, cls, url, in_doubt=in_doubt)]


def retry(cls, url):
    return ask(lambda target: failed_rows.retry_failed(Launch(target)), cls, url)


def test_released_state_is_read_without_being_changed(url, engine, table):
    restore(engine)
    stored = ask(control.status, Letters, url)
    assert (stored.status, stored.processed, stored.params) == ("paused", 2, {"greeting": "ahoy"})
    assert "kim is queued" in stored.queued
    assert [keys_of(Letters, url, in_doubt=kind) for kind in (False, True)] == [["2"], ["3"]]
    assert ask(failed_rows.counts, Letters, url).left_over == 2
    assert keys_of(Recalled, url, in_doubt=False) == ["1"]
    assert "is paused after 2 rows" in run_backfill(Letters, url, resume=True, dry_run=True).dry_run.launch
    with engine.connect() as connection, pytest.raises(Refused, match="letters is paused"):
        require_done(connection, "letters", params={"greeting": "ahoy"})
    assert table.execute("SELECT version FROM backfill_schema") == [(1,)]


def test_released_state_is_continued_to_the_end(url, engine, table, monkeypatch):
    monkeypatch.setattr(Letters, "sent", {})
    restore(engine)
    runs = {cls: ask(control.status, cls, url).run_id for cls in (Letters, Count)}
    with dg.DagsterInstance.ephemeral() as instance:
        location = Location(instance, url, [Letters])
        [request] = location.tick().run_requests
        location.launch(request)
        assert not location.tick().run_requests
    assert ask(failed_rows.confirm_doubts, Letters, url, "ada", ["3"]) == 1
    assert (retry(Letters, url).run_id, ask(control.status, Letters, url).done) == (runs[Letters], True)
    assert run_backfill(Letters, url, fresh=True).skipped == ROWS
    assert list(Letters.sent) == [5, 6, 7, 8, 2]
    assert {greeting for greeting, _ in Letters.sent.values()} == {"ahoy"}

    assert run_backfill(Count, url, raise_on_error=False).failed == 1
    assert (retry(Count, url).run_id, ask(control.status, Count, url).done) == (runs[Count], True)
    assert table.column() == [1] * ROWS

    assert keys_of(Recalled, url, in_doubt=False) == ["1"]
    retry(Recalled, url)
    assert table.column("name") == ["recalled"] + ["item"] * (ROWS - 1)


def test_keys_keep_their_stored_form():
    key = (
        1,
        "é",
        uuid.UUID(int=1),
        b"\0",
        Decimal("1.50"),
        0.1,
        date(2020, 1, 2),
        time(3),
        timedelta(seconds=1),
    )
    key += (datetime(2020, 1, 2, tzinfo=UTC),)
    stored = (
        '[1,"\\u00e9",{"uuid":"00000000-0000-0000-0000-000000000001"},{"bytes":"00"},{"decimal":"1.50"},'
        '{"float":"0.1"},{"date":"2020-01-02"},{"time":"03:00:00"},{"duration":"1000000"},'
        '{"datetime":"2020-01-02T00:00:00+00:00"}]'
    )
    assert (keys.encode(key), keys.decode(stored)) == (stored, key)
