import itertools
import uuid
from datetime import date, datetime
from decimal import Decimal

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster import BackfillError, Refused, RowBackfill, Status, run_backfill
from backfill_dagster.engine import failed_rows
from tests.support.items import BUMPS, BumpObjects, BumpRows, Item, Note, ask, items, notes, statements

pytestmark = pytest.mark.usefixtures("whole_windows")

ROW_KINDS = [BumpObjects, BumpRows]


def run(cls, url, **settings):
    return run_backfill(cls, url, raise_on_error=False, **{"breaker_ratio": 1, "backoff": 0} | settings)


def failed_keys(cls, url):
    return sorted(int(row.key) for row in ask(failed_rows.listed_rows, cls, url, in_doubt=False))


@pytest.mark.parametrize("cls", BUMPS)
def test_changes_every_row_once_with_one_update_for_each_batch(cls, url, table):
    table.fill(250)
    with statements() as seen:
        summary = run_backfill(cls, url, batch_size=100)
    assert (summary.status, summary.done, summary.processed, summary.changed) == ("completed", True, 250, 250)
    assert table.column() == [1] * 250
    assert sum(s.startswith("UPDATE") and "backfill_" not in s for s in seen) == 3


@pytest.mark.parametrize("base", ROW_KINDS)
def test_unchanged_rows_are_not_written(base, url, table):
    class Some(base):
        def process(self, row):
            return {"n": row.id % 2}

    table.fill(10)
    summary = run(Some, url)
    assert (summary.processed, summary.changed) == (10, 5)


@pytest.mark.parametrize("base", ROW_KINDS)
@pytest.mark.parametrize("fails_in", ["python", "database"])
@pytest.mark.parametrize("touches", ["nothing", "query", "insert", "object"])
def test_a_failed_row_leaves_no_trace(base, fails_in, touches, url, table):
    bad = [1, 7, 8, 30]

    class Mixed(base):
        def process(self, row):
            if touches == "query":
                self.session.scalar(sa.select(sa.func.count()).select_from(items))
            if touches == "insert":
                self.session.execute(notes.insert().values(item_id=row.id))
            if touches == "object":
                self.session.add(Note(item_id=row.id))
            values = super().process(row)
            if row.id in bad and fails_in == "python":
                raise ValueError("no good")
            return {"n": 5000} if row.id in bad else values

    table.fill(30)
    summary = run(Mixed, url)
    good = [i for i in range(1, 31) if i not in bad]
    assert (summary.status, summary.done) == (Status.COMPLETED, False)
    assert (summary.processed, summary.changed, summary.failed) == (26, 26, 4)
    assert table.column() == [int(i in good) for i in range(1, 31)]
    assert table.noted() == (good if touches in {"insert", "object"} else [])
    assert failed_keys(Mixed, url) == bad


def test_a_failed_row_does_not_change_a_shared_object(url, table):
    class Tally(RowBackfill):
        name = "tally"

        def collection(self):
            return sa.select(Note)

        def process(self, note):
            note.item.n += 1
            if note.id == 3:
                raise ValueError

    table.fill(1)
    table.execute(notes.insert(), [{"item_id": 1}] * 6)
    assert run(Tally, url).failed == 1
    assert table.column() == [5]


@pytest.mark.parametrize("base", ROW_KINDS)
@pytest.mark.parametrize("query", ["orm", "core", "text"])
def test_a_handler_reads_its_earlier_writes(base, query, url, table):
    class UniqueSlugs(base):
        def process(self, row):
            for slug in (f"same-{i}" for i in itertools.count()):
                taken = {
                    "orm": sa.select(Item.id).where(Item.slug == slug),
                    "core": sa.select(items.c.id).where(items.c.slug == slug),
                    "text": sa.text("SELECT id FROM items WHERE slug = :slug").bindparams(slug=slug),
                }[query]
                if self.session.scalar(taken) is None:
                    return {"slug": slug}
            return None

    table.fill(8)
    assert run(UniqueSlugs, url).done
    assert table.column("slug") == [f"same-{i}" for i in range(8)]


@pytest.mark.parametrize("base", ROW_KINDS)
def test_sql_on_a_loaded_row_is_not_overwritten(base, url, table):
    class BumpNext(base):
        def process(self, row):
            self.session.execute(items.update().where(items.c.id == row.id + 1).values(n=items.c.n + 10))
            return super().process(row)

    table.fill(5)
    assert run(BumpNext, url).done
    assert table.column() == [1, 11, 11, 11, 11]


@pytest.mark.parametrize("base", ROW_KINDS)
@pytest.mark.parametrize("how", ["in place", "copied back", "around a write"])
def test_a_document_changed_in_place_is_saved(base, how, url, table):
    class Flag(base):
        def process(self, row):
            inner = row.doc["inner"]
            if how == "around a write":
                self.session.execute(notes.insert().values(item_id=row.id))
            inner["flag"] = True
            return {"doc": dict(row.doc)} if how == "copied back" else None

    table.fill(6, doc={"inner": {"flag": 1}})
    assert run(Flag, url).changed == 6
    assert [doc["inner"]["flag"] is True for doc in table.column("doc")] == [True] * 6


def test_a_related_objects_document_changed_in_place_is_saved(url, table):
    class Count(RowBackfill):
        name = "count"

        def collection(self):
            return sa.select(Note)

        def process(self, note):
            note.item.doc["notes"] += 1

    table.fill(1, doc={"notes": 0})
    table.execute(notes.insert(), [{"item_id": 1}] * 5)
    assert run(Count, url).done
    assert table.column("doc") == [{"notes": 5}]


@pytest.mark.parametrize("base", ROW_KINDS)
def test_a_swallowed_database_error_never_loses_the_neighbours(base, url, table):
    class Swallow(base):
        def process(self, row):
            try:
                if row.id == 3:
                    self.session.execute(notes.insert().values(item_id=row.id, text=None))
            except sa.exc.DBAPIError:
                pass
            return super().process(row)

    table.fill(5)
    summary = run(Swallow, url)
    aborted = url.startswith("postgresql")
    assert table.column() == [1, 1, int(not aborted), 1, 1]
    assert (summary.processed, summary.failed) == (5 - aborted, aborted)


def test_a_handler_may_use_its_own_savepoints(url, table):
    class Careful(BumpObjects):
        def process(self, item):
            try:
                with self.session.begin_nested():
                    item.slug = "only-one"
            except sa.exc.IntegrityError:
                item.slug = f"other-{item.id}"
            item.n += 1

    table.fill(100)
    assert run(Careful, url).done
    assert table.column() == [1] * 100
    assert table.column("slug")[:2] == ["only-one", "other-2"]


def test_postgresql_gets_fewer_than_64_savepoints_in_a_transaction(postgresql_url):
    from tests.support import engine_for
    from tests.support.items import Items

    table = Items(engine_for(postgresql_url, poolclass=sa.NullPool))
    table.fill(300, n=lambda i: 999 if i % 3 == 0 else 0)
    with statements() as seen:
        assert run(BumpObjects, postgresql_url, batch_size=300).failed == 100
    transactions = " ".join(s.split()[0] if "set_config" not in s else "|" for s in seen).split("|")
    assert 0 < max(transaction.count("SAVEPOINT") for transaction in transactions) < 64


@pytest.mark.parametrize(
    "commit",
    [
        lambda session: session.commit(),
        lambda session: session.rollback(),
        lambda session: session.connection().commit(),
        lambda session: session.execute(sa.text("/* done */ COMMIT")),
        lambda session: session.execute(sa.text("CREATE TABLE other (id INTEGER)")),
    ],
)
def test_a_commit_in_a_handler_is_refused_even_if_swallowed(commit, url, table):
    class Commits(BumpObjects):
        def process(self, item):
            item.n += 1
            try:
                if item.id == 3:
                    commit(self.session)
            except Exception:
                pass

    table.fill(5)
    with pytest.raises(Refused, match="A batch commits once"):
        run(Commits, url)
    assert table.column() == [0] * 5


@pytest.mark.parametrize(
    ("result", "message"), [("slug", "returned str"), ({"slugg": "a"}, "Did you mean 'slug'")]
)
@pytest.mark.parametrize("base", ROW_KINDS)
def test_a_wrong_return_value_is_refused(base, result, message, url, table):
    class Wrong(base):
        def process(self, row):
            return result

    table.fill(5)
    with pytest.raises(Refused, match=message):
        run(Wrong, url)


@pytest.mark.parametrize("rows", [1, 10])
@pytest.mark.parametrize("base", ROW_KINDS)
def test_no_value_is_cut_short_or_rounded(base, rows, url, table):
    class Lossy(base):
        def process(self, row):
            return {"n": 1.5} if self.lossy == "n" else {"name": "x" * 41}

    table.fill(rows)
    for Lossy.lossy in ["n"] if url.startswith("sqlite") else ["n", "name"]:
        assert run(Lossy, url, fresh=True).failed == rows
    assert (table.column("n"), table.column("name")) == ([0] * rows, ["item"] * rows)


class Reversed(sa.TypeDecorator):
    impl, cache_ok = sa.String(50), True

    def process_bind_param(self, value, dialect):
        return value and value[::-1]

    def process_result_value(self, value, dialect):
        return value and value[::-1]


VALUES = {
    "big": (sa.BigInteger, -(2**62)),
    "flag": (sa.Boolean, True),
    "real": (sa.Double, 0.1 + 0.2),
    "money": (sa.Numeric(12, 2), Decimal("1234567.89")),
    "words": (sa.Text, 'it\'s 100% \\ "é" 😀 %s :x\n' * 30),
    "null": (sa.String(10), "null"),
    "day": (sa.Date, date(2020, 2, 29)),
    "moment": (sa.DateTime, datetime(2020, 2, 29, 1, 2, 3)),
    "token": (sa.Uuid, uuid.UUID(int=7)),
    "blob": (sa.LargeBinary, b"\x00\xff'\\"),
    "doc": (sa.JSON, {"a": [1, None, "é\\"]}),
    "choice": (sa.Enum("a", "b", name="choice"), "b"),
    "custom": (Reversed, "abc"),
}


@pytest.mark.parametrize("name", VALUES)
def test_set_based_writes_keep_every_type_and_onupdate(name, url, engine):
    kind, value = VALUES[name]
    counter = itertools.count(1)
    wide = sa.Table(
        "wide",
        sa.MetaData(),
        sa.Column("id", sa.String(10), primary_key=True),
        sa.Column("order", kind, key="value"),
        sa.Column("serial", sa.Integer, onupdate=lambda: next(counter)),
        sa.Column("touched", sa.DateTime, onupdate=sa.func.now()),
    )
    wide.create(engine)
    with engine.begin() as connection:
        connection.execute(
            wide.insert(), [{"id": f"k{i}", "value": value if i == 0 else None} for i in range(6)]
        )

    class Fill(RowBackfill):
        name = "fill"

        def collection(self):
            return sa.select(wide)

        def process(self, row):
            return {"value": None if row.id == "k0" else value}

    assert run(Fill, url).changed == 6
    with engine.connect() as connection:
        rows = connection.execute(sa.select(wide).order_by(wide.c.id)).all()
    assert [row[1] for row in rows] == [None] + [value] * 5
    assert len({row.serial for row in rows}) == 6
    assert all(row.touched for row in rows)


def test_mapper_events_validators_versions_and_expressions_apply(url, engine):
    class Base(orm.DeclarativeBase):
        pass

    class Page(Base):
        __tablename__ = "pages"
        id = orm.mapped_column(sa.Integer, primary_key=True)
        title = orm.mapped_column("page_title", sa.String(20))
        seen = orm.mapped_column(sa.Integer, default=0)
        version = orm.mapped_column(sa.Integer, nullable=False)
        audited = orm.mapped_column(sa.Boolean, default=False)
        __mapper_args__ = {"version_id_col": version}

        @orm.validates("title")
        def shout(self, _key, title):
            return title.upper()

    sa.event.listen(Page, "before_update", lambda _mapper, _connection, page: setattr(page, "audited", True))
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session, session.begin():
        session.add_all(Page() for _ in range(5))

    class Retitle(RowBackfill):
        name = "retitle"

        def collection(self):
            return sa.select(Page)

        def process(self, page):
            return {"title": "new", "seen": Page.seen + 1}

    assert run(Retitle, url).changed == 5
    with orm.Session(engine) as session:
        assert set(session.execute(sa.select(Page.title, Page.seen, Page.version, Page.audited))) == {
            ("NEW", 1, 2, True)
        }


def test_a_deferred_constraint_fails_only_its_row(url, engine, table):
    if url.startswith("mysql"):
        pytest.skip("MySQL has no deferred constraints.")
    table.execute("CREATE TABLE links (target INTEGER REFERENCES items (id) DEFERRABLE INITIALLY DEFERRED)")

    class Link(BumpRows):
        def process(self, row):
            self.session.execute(
                sa.text("INSERT INTO links VALUES (:id)"), {"id": 99 if row.id == 4 else row.id}
            )
            return super().process(row)

    table.fill(6)
    assert run(Link, url).failed == 1
    assert table.column() == [1, 1, 1, 0, 1, 1]


def test_hooks_run_in_order_and_batch_hooks_share_the_transaction(url, table):
    calls = []

    class Hooked(BumpObjects):
        def before_run(self):
            calls.append("before_run")

        def before_batch(self):
            self.session.add(Note(item_id=1))

        def after_batch(self):
            calls.append(self.session.scalar(sa.select(sa.func.sum(Item.n))))
            if calls == ["before_run", 2, 3]:
                raise RuntimeError("once")

        def after_run(self):
            calls.append("after_run")

        def verify(self):
            calls.append("verify")

    table.fill(3)
    assert run(Hooked, url, batch_size=2).done
    assert calls == ["before_run", 2, 3, 3, "after_run", "verify"]
    assert (table.column(), table.noted()) == ([1, 1, 1], [1, 1])


def test_a_run_with_rows_left_over_raises_with_its_summary(url, table):
    table.fill(3, n=lambda i: 999 * (i == 2))
    with pytest.raises(BackfillError, match="backfill retry-failed bump") as raised:
        run_backfill(BumpRows, url)
    assert raised.value.summary.failed == 1


@pytest.mark.parametrize("base", ROW_KINDS)
def test_an_object_from_before_batch_stays_attached(base, url, table):
    class Marks(base):
        def before_batch(self):
            self.note = self.session.get(Note, 1)

        def process(self, row):
            self.note.text = f"saw {row.id}"
            if row.id == 3:
                raise ValueError

    table.fill(3)
    table.execute(notes.insert().values(id=1, item_id=1))
    assert run(Marks, url).failed == 1
    assert table.execute("SELECT text FROM notes") == [("saw 2",)]


def test_a_hook_that_only_reads_cannot_commit_a_write(url, table):
    class Meddles(BumpRows):
        def guard(self):
            self.session.execute(items.update().values(n=500))

        verify = guard

    table.fill(2)
    assert run(Meddles, url).done
    assert table.column() == [1, 1]


def test_wide_rows_after_narrow_ones_are_never_loaded_all_at_once(url, table, monkeypatch):
    monkeypatch.setattr("backfill_dagster.engine.batches.outcome.BATCH_BYTES", 100_000)
    table.fill(300, doc=lambda i: "x" * 5000 * (i > 250))
    wide = []

    class Counts(BumpObjects):
        def before_batch(self):
            wide.append(0)

        def process(self, item):
            wide[-1] += bool(item.doc)
            item.n += 1

    assert run(Counts, url).processed == 300
    assert 0 < max(wide) <= 8
