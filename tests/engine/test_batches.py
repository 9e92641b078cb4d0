import pytest
import sqlalchemy as sa

from backfill_dagster import BatchBackfill, Refused, run_backfill
from backfill_dagster.engine import failed_rows
from tests.support.items import BumpBatches, Item, Note, ask, items, notes, statements


class Zeroes(BatchBackfill):
    name = "zeroes"

    def collection(self):
        return sa.select(items).where(items.c.n == 0)


def test_a_lone_delete_sends_no_key_to_python(url, table):
    class Purge(Zeroes):
        def process_batch(self, batch):
            batch.delete()

    table.fill(40, n=lambda i: i % 2)
    with statements() as seen:
        assert run_backfill(Purge, url, batch_size=10).processed == 20
    assert table.column() == [1] * 20
    walked = [s for s in seen if s.startswith(("SELECT items.id", "DELETE FROM items"))]
    assert all(" IN " not in s and ("LIMIT" in s or s.startswith("DELETE")) for s in walked)


@pytest.mark.parametrize("first", ["update", "sql"])
def test_a_batch_stays_the_same_rows_after_the_filter_turns_false(first, url, table):
    class TwoSteps(Zeroes):
        def process_batch(self, batch):
            if first == "update":
                batch.update(n=1)
            else:
                self.session.execute(items.update().where(items.c.id.in_([1, 2, 3, 4])).values(n=1))
            assert {row.n for row in batch.rows()} == {1}
            batch.update(name="second")
            self.session.execute(notes.insert(), [{"item_id": key} for key in batch.keys])

    table.fill(5, n=lambda i: 7 * (i == 5))
    assert run_backfill(TwoSteps, url).processed == 4
    assert table.column("name") == ["second"] * 4 + ["item"]
    assert table.noted() == [1, 2, 3, 4]


def test_objects_of_a_batch_are_saved(url, table):
    class Objects(BumpBatches):
        def collection(self):
            return sa.select(Item)

        def process_batch(self, batch):
            rows = batch.rows()
            batch.update(n=Item.n + 10)
            for item in rows:
                item.n += 1
                item.doc["seen"] = True
                self.session.add(Note(item=item))

    table.fill(3, doc={})
    assert run_backfill(Objects, url).changed == 3
    assert (table.column(), table.column("doc"), table.noted()) == ([11] * 3, [{"seen": True}] * 3, [1, 2, 3])


@pytest.mark.parametrize("fails_in", ["python", "database"])
def test_a_failing_batch_is_narrowed_to_its_bad_rows(fails_in, url, table):
    class Picky(BumpBatches):
        def process_batch(self, batch):
            super().process_batch(batch)
            if fails_in == "python" and {3, 4, 60} & set(batch.keys):
                raise ValueError("no good")

    table.fill(60, n=lambda i: 999 * (fails_in == "database" and i in {3, 4, 60}))
    summary = run_backfill(Picky, url, raise_on_error=False)
    assert (summary.status, summary.processed, summary.failed) == ("completed", 57, 3)
    assert table.column().count(1) == 57
    assert {row.key for row in ask(failed_rows.listed_rows, Picky, url, in_doubt=False)} == {"3", "4", "60"}


def test_a_handler_never_sees_an_empty_batch(url, table):
    class Never(Zeroes):
        def process_batch(self, batch):
            self.session.execute(notes.insert().values(item_id=min(batch.keys)))

    table.fill(3, n=1)
    summary = run_backfill(Never, url)
    assert (summary.done, summary.processed, table.noted()) == (True, 0, [])


def test_a_missing_column_fails_the_run_at_once_and_blames_no_row(url, table):
    events = []

    class Typo(Zeroes):
        def process_batch(self, batch):
            self.session.execute(sa.text("UPDATE items SET nn = 1"))

    table.fill(3)
    summary = run_backfill(Typo, url, raise_on_error=False, subscribers=[events.append])
    assert (summary.status, summary.failed) == ("failed", 0)
    assert "retrying" not in [event.kind for event in events]
    assert "nn" in summary.stop_reason


def test_a_returned_statement_is_refused(url, table):
    class Returns(Zeroes):
        def process_batch(self, batch):
            return items.update().values(n=1)

    table.fill(3)
    with pytest.raises(Refused, match="returned a value"):
        run_backfill(Returns, url)
