import pytest

from backfill_dagster import BatchBackfill, run_backfill
from backfill_dagster.database.connect import dialect_for
from tests.dry_run.helpers import backfill, dry
from tests.support.items import Item

ROWS = 12_000


def walking(*key, where=True):
    return backfill(lambda self, batch: batch.update(doc=1), BatchBackfill, where, key=key)


def analyze(table):
    table.execute("ANALYZE TABLE items" if table.engine.name == "mysql" else "ANALYZE items")


def cure(table, statement):
    with table.engine.connect() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql(statement)
    analyze(table)


def notes_of_a_real_run(cls, url):
    events = []
    run_backfill(cls, url, subscribers=[events.append], max_batches=1, fresh=True)
    return [event.message for event in events if "index" in event.message.lower()]


def test_a_tiny_table_raises_no_false_alarm(url, table):
    table.fill(3)
    analyze(table)
    assert dry(walking(where=Item.slug.is_(None)), url).index.ok
    assert "CREATE INDEX" in dry(walking("n"), url).index.cure


def test_a_missing_index_is_reported_with_a_cure_that_works(url, table):
    table.fill(ROWS, n=lambda i: i % 900)
    analyze(table)
    assert dry(walking(where=Item.name == "item"), url).index.ok
    index = dry(walking("n"), url).index
    assert not index.ok
    assert notes_of_a_real_run(walking("n"), url) == [str(index)]
    cure(table, index.cure)
    assert dry(walking("n"), url, fresh=True).index.ok
    assert notes_of_a_real_run(walking("n"), url) == []


def test_a_cursor_predicate_that_cannot_seek_is_caught(url, table, monkeypatch):
    """Each server scans, without sorting, for the form of comparison that suits the others."""
    table.fill(ROWS, n=lambda i: i % 900)
    cure(table, "CREATE INDEX by_n ON items (n, id)")
    own = type(dialect_for(url))
    monkeypatch.setattr(own, "seeks_on_tuples", not own.seeks_on_tuples)
    assert not dry(walking("n"), url).index.ok


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_an_index_that_serves_the_filter_but_not_the_order_is_extended(url, table):
    table.fill(ROWS)
    table.execute("CREATE INDEX by_name ON items (name, slug)")
    cls = walking("n", where=Item.name == "item")
    index = dry(cls, url).index
    assert index.cure.endswith("ON items (name, n, id)")
    table.execute(index.cure)
    assert dry(cls, url).index.ok
