"""Rows in doubt and failed rows, across runs and under keys that print alike."""

import pydantic
import pytest
import sqlalchemy as sa

from backfill_dagster import EffectBackfill, NotPerformed, Refused, run_backfill
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.launch import Launch
from tests.support import engine_for
from tests.support.items import BumpRows, Items, ask, items
from tests.support.waiting import wait_until
from tests.support.workers import kill_at, trap


class Send(EffectBackfill):
    name = "send"
    walked = items

    def collection(self):
        return sa.select(self.walked)

    def perform(self, row):
        if self.error:
            raise self.error
        self.sent.append(tuple(row)[: len(self.walked.primary_key)])


def sender(**attributes):
    return type("Send", (Send,), {"sent": [], "error": TimeoutError("no answer"), **attributes})


def run(cls, url, **settings):
    return run_backfill(cls, url, raise_on_error=False, **settings)


def listed(cls, url, *, in_doubt):
    keys = sorted(row.key for row in ask(failed_rows.listed_rows, cls, url, in_doubt=in_doubt))
    counts = ask(failed_rows.counts, cls, url)
    assert (counts.in_doubt if in_doubt else counts.failed) == len(keys)
    return keys


def retry(cls, url):
    return ask(lambda target: failed_rows.retry_failed(Launch(target)), cls, url)


def cancelled_with_a_released_row(url, table):
    table.fill(3)
    cls = sender()
    run(cls, url, batch_size=1, max_batches=1)
    ask(control.cancel, cls, url, "ada")
    assert ask(failed_rows.release_doubts, cls, url, "ada") == 1
    return cls


def test_a_row_released_from_a_cancelled_run_is_listed_until_it_is_performed(url, table):
    cls = cancelled_with_a_released_row(url, table)
    assert listed(cls, url, in_doubt=False) == ["1"]
    cls.error = NotPerformed("still down")
    retry(cls, url)
    assert listed(cls, url, in_doubt=False) == ["1"]
    cls.error = None
    retry(cls, url)
    assert (cls.sent, listed(cls, url, in_doubt=False)) == ([(1,)], [])


def test_a_released_row_that_a_run_in_the_other_direction_performed_is_not_owed(url, table):
    table.fill(3)
    cls = sender(ledger_scope="run", batch_size=1)
    run(cls, url)
    ask(failed_rows.release_doubts, cls, url, "ada")
    cls.error, cls.descending = None, True
    run(cls, url, fresh=True, max_batches=1)
    ask(control.cancel, cls, url, "ada")
    assert listed(cls, url, in_doubt=False) == ["1", "2"]


def test_a_fresh_run_takes_over_a_released_row(url, table):
    cls = cancelled_with_a_released_row(url, table)
    cls.error = None
    assert run(cls, url, fresh=True).done
    assert (cls.sent, listed(cls, url, in_doubt=False)) == ([(1,), (2,), (3,)], [])


@pytest.mark.parametrize("ledger_scope", ["backfill", "run"])
def test_a_released_row_is_owed_until_some_fresh_run_has_performed_it(ledger_scope, url, table):
    table.fill(4)
    cls = sender(ledger_scope=ledger_scope, batch_size=1)
    run(cls, url, max_batches=3)
    ask(failed_rows.release_doubts, cls, url, "ada")
    cls.error = None
    run(cls, url, fresh=True, max_batches=1)
    assert listed(cls, url, in_doubt=False) == []
    ask(control.cancel, cls, url, "ada")
    assert listed(cls, url, in_doubt=False) == ["2", "3"]
    run(cls, url, fresh=True, max_batches=2)
    assert listed(cls, url, in_doubt=False) == []
    ask(control.cancel, cls, url, "ada")
    assert listed(cls, url, in_doubt=False) == ["3"]
    cls.sent.clear()
    retry(cls, url)
    assert (cls.sent, listed(cls, url, in_doubt=False)) == ([(3,)], [])


def test_a_released_row_that_a_completed_run_no_longer_matched_does_not_come_back(url, table):
    cls = cancelled_with_a_released_row(url, table)
    table.execute(items.delete().where(items.c.id == 1))
    cls.error = None
    assert run(cls, url, fresh=True).done
    run(cls, url, fresh=True, batch_size=1, max_batches=1)
    ask(control.cancel, cls, url, "ada")
    assert listed(cls, url, in_doubt=False) == []


def test_the_other_failed_rows_of_a_cancelled_run_are_never_retried(url, table):
    table.fill(3)
    cls = sender(error=NotPerformed("wrong template"))
    run(cls, url, batch_size=1, max_batches=1)
    ask(control.cancel, cls, url, "ada")
    cls.error = None
    retry(cls, url)
    assert (cls.sent, listed(cls, url, in_doubt=False)) == ([], [])


def test_a_row_in_doubt_has_one_entry_after_a_fresh_run(url, table):
    table.fill(1)
    cls = sender()
    run(cls, url)
    cls.error = None
    assert run(cls, url, fresh=True).in_doubt == 1
    assert listed(cls, url, in_doubt=True) == ["1"]
    assert "no answer" in ask(failed_rows.listed_rows, cls, url, in_doubt=True)[0].error
    ask(failed_rows.release_doubts, cls, url, "ada", ["1"])
    assert (listed(cls, url, in_doubt=True), listed(cls, url, in_doubt=False)) == ([], ["1"])
    assert retry(cls, url).done
    assert (cls.sent, listed(cls, url, in_doubt=False)) == ([(1,)], [])


def test_a_doubt_that_a_fresh_idempotent_run_has_answered_is_listed_no_more(url, table):
    table.fill(1)
    cls = sender(idempotent=True)
    assert run(cls, url).in_doubt == 1
    cls.error = None
    assert run(cls, url, fresh=True).done
    assert (cls.sent, listed(cls, url, in_doubt=True)) == ([(1,)], [])


def test_recurring_runs_with_a_ledger_each_owe_an_effect_each(url, table):
    table.fill(1)
    cls = sender(ledger_scope="run", recurring=True)
    run(cls, url)
    run(cls, url)
    assert listed(cls, url, in_doubt=True) == ["1", "1"]
    ask(failed_rows.release_doubts, cls, url, "ada")
    assert listed(cls, url, in_doubt=False) == ["1", "1"]


def test_keys_that_print_alike_are_settled_one_by_one(url, engine):
    columns = (sa.Column(name, sa.String(10), primary_key=True) for name in "ab")
    pairs = sa.Table("pairs", sa.MetaData(), *columns)
    with engine.begin() as connection:
        pairs.create(connection)
        connection.execute(pairs.insert(), [{"a": "a,b", "b": "c"}, {"a": "a", "b": "b,c"}])
    cls = sender(walked=pairs)
    run(cls, url)
    with pytest.raises(Refused, match='Name one: "a,b",c or a,"b,c"'):
        ask(failed_rows.release_doubts, cls, url, "ada", ["a,b,c"])
    assert listed(cls, url, in_doubt=True) == ['"a,b",c', 'a,"b,c"']
    assert ask(failed_rows.release_doubts, cls, url, "ada", ['"a,b",c']) == 1
    cls.error = None
    retry(cls, url)
    assert (cls.sent, listed(cls, url, in_doubt=True)) == ([("a,b", "c")], ['a,"b,c"'])
    assert ask(failed_rows.confirm_doubts, cls, url, "ada", ["a,b,c"]) == 1


def test_keys_that_differ_only_in_what_is_masked_get_names_of_their_own(sqlite_url):
    links = sa.Table("links", sa.MetaData(), sa.Column("address", sa.String(40), primary_key=True))
    with engine_for(sqlite_url).begin() as connection:
        links.create(connection)
        connection.execute(links.insert(), [{"address": f"/in?password={word}"} for word in ("one", "two")])
    cls = sender(walked=links)
    run(cls, sqlite_url)
    first, second = listed(cls, sqlite_url, in_doubt=True)
    assert first != second
    assert ask(failed_rows.confirm_doubts, cls, sqlite_url, "ada", [first]) == 1
    assert len(listed(cls, sqlite_url, in_doubt=True)) == 1


def test_a_launch_that_would_repeat_rows_in_doubt_asks_the_guard(url, table):
    table.fill(1)
    cls = sender(idempotent=True)
    assert run(cls, url).in_doubt == 1
    assert "perform its rows in doubt again" in run(cls, url, dry_run=True).dry_run.launch
    cls.error, cls.guard = None, lambda _: "the mailer is off"
    with pytest.raises(Refused, match="the mailer is off"):
        run(cls, url)
    assert cls.sent == []


def test_a_row_that_a_run_and_its_fresh_successor_both_doubt_is_sent_once(url, table):
    table.fill(1)
    cls = sender(ledger_scope="run")
    run(cls, url)
    run(cls, url, fresh=True)
    ask(failed_rows.release_doubts, cls, url, "ada")
    cls.error = None
    retry(cls, url)
    assert cls.sent == [(1,)]


class Ranged(BumpRows):
    Params = pydantic.create_model("Params", first=(int, ...))
    batch_size = 1

    def collection(self):
        return sa.select(items).where(items.c.id.between(self.params.first, self.params.first + 1))

    def process(self, row):
        if self.broken:
            raise ValueError
        return super().process(row)


@pytest.mark.parametrize(
    ("stop", "slice_", "status"), [(control.pause, None, "completed"), (control.cancel, 1, "cancelled")]
)
def test_a_stop_during_the_retry_of_an_earlier_run_reaches_the_later_one(stop, slice_, status, server_url):
    table = Items(engine_for(server_url, poolclass=sa.NullPool))
    table.fill([1, 3, 4])
    cls = type("Ranged", (Ranged,), {"broken": True})
    run(cls, server_url, params={"first": 1})
    run(cls, server_url, params={"first": 3}, max_batches=slice_)
    cls.broken, cls.after_batch = False, lambda _: ask(stop, cls, server_url, "ada")
    retry(cls, server_url)
    assert (table.column(), ask(control.status, cls, server_url).status) == ([1, 0, 0], status)


class FailsThenDies(BumpRows):
    def process(self, row):
        trap(f"row {row.id}")
        return {"n": 1 // (row.id > 1)}


def test_a_retry_leaves_a_run_whose_worker_died_interrupted(url, table):
    table.fill(4)
    kill_at("row 3", FailsThenDies, url, batch_size=1)
    wait_until(lambda: ask(control.status, BumpRows, url).status == "interrupted")
    retry(BumpRows, url)
    assert (ask(control.status, BumpRows, url).status, table.column()) == ("interrupted", [1, 1, 0, 0])
    assert run_backfill(BumpRows, url).done
