"""Random keys, filters, batch sizes, bad rows and interruptions, against a plain in-memory model."""

import itertools

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from backfill_dagster import run_backfill
from backfill_dagster.engine import failed_rows
from tests.support.items import BUMPS, BumpBatches, ask, items, notes

NAMES = (f"model_{i}" for i in itertools.count())
ROWS = st.dictionaries(
    st.integers(-(2**31), 2**31 - 1) | st.integers(-5, 30),
    st.tuples(st.sampled_from("aAbc"), st.sampled_from([None, None, None, "python", "database"])),
    min_size=1,
    max_size=25,
)


class Killed(BaseException):
    pass


@seed(20)
@settings(max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    rows=ROWS,
    base=st.sampled_from(BUMPS),
    walk=st.sampled_from([None, ("name",)]),
    excluded=st.sampled_from("cz"),
    writes_notes=st.booleans(),
    shards=st.integers(1, 3),
    slices=st.lists(st.tuples(st.integers(1, 9), st.booleans()), max_size=4),
    last_size=st.none() | st.integers(1, 9),
)
def test_the_database_ends_as_the_model_does(  # noqa: C901
    url, table, rows, base, walk, excluded, writes_notes, shards, slices, last_size
):
    table.execute(notes.delete())
    table.execute(items.delete())
    table.fill(list(rows), name=lambda i: rows[i][0], n=lambda i: 999 * (rows[i][1] == "database"))
    kill = []

    class Modelled(base):
        name, key, breaker_ratio = next(NAMES), walk, 1

        def collection(self):
            return super().collection().where(items.c.name != excluded)

        def process(self, row):
            self._meddle([row.id])
            return super().process(row)

        def process_batch(self, batch):
            BumpBatches.process_batch(self, batch)
            if writes_notes or any(problem == "python" for _, problem in rows.values()):
                self._meddle(batch.keys)

        def _meddle(self, ids):
            if writes_notes:
                self.session.execute(notes.insert(), [{"item_id": i} for i in ids])
            if any(rows[i][1] == "python" for i in ids):
                raise ValueError

        def after_batch(self):
            if kill:
                raise Killed

    for size, killed in slices:
        kill[:] = [True] * killed
        try:
            run_backfill(Modelled, url, batch_size=size, max_batches=1, shards=shards, raise_on_error=False)
        except Killed:
            continue
    kill.clear()
    summary = run_backfill(Modelled, url, batch_size=last_size, shards=shards, raise_on_error=False)

    matching = sorted(i for i, (name, _) in rows.items() if name != excluded)
    good, bad = [i for i in matching if not rows[i][1]], [i for i in matching if rows[i][1]]
    assert table.column() == [999 * (rows[i][1] == "database") + (i in good) for i in sorted(rows)]
    assert table.noted() == (good if writes_notes else [])
    assert (summary.status, summary.processed, summary.failed) == ("completed", len(good), len(bad))
    assert sorted(int(row.key) for row in ask(failed_rows.listed_rows, Modelled, url, in_doubt=False)) == bad
