"""Rows in doubt and failed rows, across runs and under keys that print alike."""

import pytest
import sqlalchemy as sa

from backfill_dagster import EffectBackfill, NotPerformed, Refused, run_backfill
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.launch import Launch
from tests.support import engine_for
from tests.support.items import ask, items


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


def test_a_fresh_run_takes_over_a_released_row(url, table):
    cls = cancelled_with_a_released_row(url, table)
    cls.error = None
    assert run(cls, url, fresh=True).done
    assert (cls.sent, listed(cls, url, in_doubt=False)) == ([(1,), (2,), (3,)], [])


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


def test_runs_with_a_ledger_each_owe_an_effect_each(url, table):
    table.fill(1)
    cls = sender(ledger_scope="run")
    run(cls, url)
    run(cls, url, fresh=True)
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
