"""Row policies on PostgreSQL, and the `on_begin` hook that sets what they read."""

import uuid

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster import BatchBackfill, EffectBackfill, Refused, RowBackfill, run_backfill
from backfill_dagster.doctor import examine
from backfill_dagster.engine.target import Deployment
from tests.engine.test_awkward_keys import assert_refused_everywhere, bump, execute, reflect, times_changed
from tests.engine.test_failures import retry
from tests.support.items import BumpRows, backfill

KINDS = [RowBackfill, BatchBackfill, EffectBackfill]
FORCE = "ALTER TABLE walked ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY"


@pytest.fixture
def owner(postgresql_url):
    """The URL of a role that owns a table of 20 rows, and is no superuser."""
    role = f"owner_{uuid.uuid4().hex[:8]}"
    execute(
        postgresql_url, f"CREATE ROLE {role} LOGIN PASSWORD 'own'", f"GRANT ALL ON SCHEMA public TO {role}"
    )
    url = sa.make_url(postgresql_url).set(username=role, password="own")
    execute(
        url,
        "CREATE TABLE walked (id int PRIMARY KEY, n int)",
        "INSERT INTO walked SELECT i, 0 FROM generate_series(1, 20) i",
    )
    yield url
    execute(postgresql_url, f"DROP OWNED BY {role} CASCADE", f"DROP ROLE {role}")


def test_a_role_that_policies_bind_is_refused(owner, postgresql_url):
    execute(owner, FORCE, "CREATE POLICY few ON walked USING (id <= 2)")
    cls = bump(reflect(owner), RowBackfill)
    assert_refused_everywhere(cls, owner, "Row policies apply to this role in walked")
    assert run_backfill(cls, postgresql_url).processed == 20


def test_policies_on_a_table_in_the_filter_are_refused_too(owner):
    execute(owner, "CREATE TABLE wanted AS SELECT id FROM walked", FORCE.replace("walked", "wanted"))
    select = sa.select(reflect(owner)).where(sa.text("id IN (SELECT id FROM wanted)"))
    with pytest.raises(Refused, match="a table that the collection reads"):
        run_backfill(backfill(select, lambda *_: {"n": 1}), owner)


@pytest.mark.parametrize("table", ["walked", "wanted"])
def test_policies_that_are_turned_on_during_the_walk_stop_it(table, owner, postgresql_url):
    def process(_, row):
        if row.id == 3:
            raise ValueError
        return {"n": 1}

    execute(owner, "CREATE TABLE wanted AS SELECT id FROM walked")
    select = sa.select(reflect(owner)).where(sa.text("id IN (SELECT id FROM wanted)"))
    cls = backfill(select, process, on_row_failed=lambda *_: execute(owner, FORCE.replace("walked", table)))
    with pytest.raises(Refused, match="Row policies apply"):
        run_backfill(cls, owner, batch_size=5)
    assert run_backfill(cls, postgresql_url, raise_on_error=False).processed == 19


@pytest.mark.parametrize("last_seen", [3, 5])
def test_new_policies_make_an_effect_skip_no_row(last_seen, owner, postgresql_url):
    execute(owner, "CREATE POLICY even ON walked USING (id % 2 = 0 AND id <> 4)")
    performed = []

    def perform(_, row):
        performed.append(row.id)
        if row.id == last_seen:
            execute(owner, FORCE)

    cls = backfill(sa.select(reflect(owner)), perform, EffectBackfill)
    with pytest.raises(Refused, match="Row policies apply"):
        run_backfill(cls, owner, batch_size=5)
    if not run_backfill(cls, postgresql_url, raise_on_error=False).done:
        assert retry(cls, postgresql_url).done
    assert sorted(performed) == list(range(1, 21))


@pytest.mark.parametrize(("kind", "concurrency"), [*((kind, 1) for kind in KINDS), (EffectBackfill, 3)])
def test_on_begin_opens_every_transaction_that_meets_the_rows(kind, concurrency, owner, postgresql_url):
    # Without the setting, this policy raises an error.
    execute(owner, FORCE, "CREATE POLICY own ON walked USING (id % 2 = current_setting('app.org')::int)")
    table, broken = reflect(owner), {7}

    def count(self):
        return self.session.scalar(sa.select(sa.func.count()).select_from(table))

    def process(self, row):
        assert row.id < 15 or count(self) == 10
        return {"n": "bad" if row.id in broken else row.n + 1}

    def process_batch(_, batch):
        batch.update(n="bad" if broken.intersection(batch.keys) else table.c.n + 1)

    cls = backfill(
        sa.select(table),
        process_batch if kind is BatchBackfill else process,
        kind,
        row_security=True,
        on_begin=lambda self: self.session.execute(sa.text("SET LOCAL app.org = 1")),
        **dict.fromkeys(["guard", "before_run", "after_run", "verify"], lambda self: count(self) == 10),
        **({"idempotent": True, "concurrency": concurrency} if kind is EffectBackfill else {}),
    )
    report = run_backfill(cls, owner, dry_run=True, samples=2).dry_run
    assert (report.rows, report.refusals, [s.outcome for s in report.samples]) == (10, [], ["changed"] * 2)
    assert not any("did not finish" in warning for warning in report.warnings)
    deployment = Deployment(owner)
    with deployment.databases:
        assert {f.level for f in examine([cls], deployment) if f.subject == "test"} == {"ok"}
    summary = run_backfill(cls, owner, shards=2, batch_size=3, raise_on_error=False)
    assert (summary.total, summary.processed) == (10, 9)
    broken.clear()
    assert (run_backfill(cls, owner) if kind is EffectBackfill else retry(cls, owner)).done
    assert execute(postgresql_url, "SELECT n FROM walked ORDER BY id") == [(1,), (0,)] * 10


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_that_is_seen_but_cannot_be_locked_is_listed(kind, owner, postgresql_url):
    execute(
        owner,
        FORCE,
        "CREATE POLICY reads ON walked FOR SELECT USING (true)",
        "CREATE POLICY writes ON walked FOR UPDATE USING (id % 4 = 0)",
    )
    cls = bump(reflect(owner), kind, row_security=True)
    assert run_backfill(cls, owner, dry_run=True, samples=1).dry_run.samples[0].outcome == "would fail"
    summary = run_backfill(cls, owner, batch_size=3, raise_on_error=False)
    assert (summary.done, summary.processed, summary.left_over) == (False, 5, 15)
    assert times_changed(postgresql_url) == {0: 15, 1: 5}
    if kind is not EffectBackfill:
        assert retry(cls, owner).failed == 15


@pytest.mark.filterwarnings("ignore:DELETE statement on table")
@pytest.mark.parametrize("kind", [RowBackfill, BatchBackfill])
def test_a_row_that_cannot_be_deleted_is_listed(kind, owner, postgresql_url):
    execute(
        owner,
        FORCE,
        "CREATE POLICY everything ON walked USING (true)",
        "CREATE POLICY deletes ON walked AS RESTRICTIVE FOR DELETE USING (id <> 7)",
    )
    orm.registry().map_imperatively(walked := type("Walked", (), {}), reflect(owner))

    def delete(self, given):
        given.delete() if kind is BatchBackfill else self.session.delete(given)

    summary = run_backfill(
        backfill(sa.select(walked), delete, kind, row_security=True), owner, raise_on_error=False
    )
    assert (summary.processed, summary.failed) == (19, 1)
    assert execute(postgresql_url, "SELECT id FROM walked") == [(7,)]


def test_on_begin_precedes_each_batch_on_every_database(url, table):
    calls = []

    class Noted(BumpRows):
        def on_begin(self):
            calls.append(self.session.scalar(sa.select(sa.literal("begin"))))

        def before_batch(self):
            calls.append("batch")

    table.fill(4)
    assert run_backfill(Noted, url, dry_run=True).dry_run.rows == 4
    calls.clear()
    assert run_backfill(Noted, url, batch_size=2).done
    assert [calls[at - 1] for at, call in enumerate(calls) if call == "batch"] == ["begin"] * 2
