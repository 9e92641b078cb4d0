"""No write of the application's is lost, and nothing commits apart from the cursor."""

import threading

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster import BatchBackfill, EventKind, Refused, RowBackfill, run_backfill
from tests.support import engine_for
from tests.support.items import Item, Items, Note, backfill, items, notes
from tests.support.waiting import wait_until_blocked

pytestmark = pytest.mark.usefixtures("whole_windows")


@pytest.fixture
def table(server_url):
    return Items(engine_for(server_url, poolclass=sa.NullPool))


@pytest.fixture
def mysql(mysql_url):
    return Items(engine_for(mysql_url, poolclass=sa.NullPool))


def once(action):
    pending = [action]
    return lambda: pending and pending.pop()()


@pytest.mark.parametrize("kind", [RowBackfill, BatchBackfill])
@pytest.mark.parametrize("reached_by", ["relationship", "query"])
@pytest.mark.parametrize("column", ["n", "doc"])
def test_a_write_to_a_parent_between_its_read_and_its_change(column, reached_by, kind, server_url, table):
    table.fill(1, doc={"ours": 0})
    table.execute(notes.insert(), [{"item_id": 1}] * 3)
    edit = once(lambda: table.execute(items.update().values(n=items.c.n + 100, doc={"ours": 0, "theirs": 1})))

    def count(self, given):
        self.session.flush()  # So that the first call is the one that counts.
        for note in given.rows() if kind is BatchBackfill else [given]:
            item = note.item if reached_by == "relationship" else self.session.scalar(sa.select(Item))
            edit()
            if column == "n":
                item.n += 1
            else:
                item.doc["ours"] += 1

    assert run_backfill(backfill(sa.select(Note), count, kind), server_url).done
    assert table.column(column) == ([103] if column == "n" else [{"ours": 3, "theirs": 1}])


@pytest.mark.parametrize("forgotten_by", ["expire", "refresh", "expunge"])
@pytest.mark.parametrize(("column", "then"), [("n", None), ("doc", None), ("n", "flush"), ("n", "sql")])
def test_a_write_to_a_parent_whose_first_read_was_forgotten(column, then, forgotten_by, server_url, table):
    table.fill(1, doc={"ours": 0})
    table.execute(notes.insert(), [{"item_id": 1}] * 3)
    edit = once(lambda: table.execute(items.update().values(n=items.c.n + 100, doc={"ours": 0, "theirs": 1})))

    def count(self, note):
        self.session.flush()
        item = self.session.get(Item, 1)
        new = item.n + 1 if column == "n" else item.doc | {"ours": item.doc["ours"] + 1}
        edit()
        getattr(self.session, forgotten_by)(item)
        item = note.item
        if then == "flush":
            item.name = "renamed"
            self.session.flush()
        elif then == "sql":
            self.session.execute(items.update().values(name="renamed"))
        setattr(item, column, new)

    assert run_backfill(backfill(sa.select(Note), count), server_url).done
    assert table.column(column) == ([103] if column == "n" else [{"ours": 3, "theirs": 1}])


@pytest.mark.parametrize("change", ["link", "delete"])
def test_a_decision_about_another_object_is_made_again_if_the_application_changed_it(
    change, server_url, table
):
    table.fill(3)
    table.execute(notes.insert().values(id=1, item_id=2))
    edit = once(lambda: table.execute(notes.update().values(item_id=3)))

    def adopt(self, item):
        self.session.flush()
        note = self.session.get(Note, 1)
        if note.item_id == 2:
            edit()
            if change == "link":
                note.item = item
            else:
                self.session.delete(note)

    assert run_backfill(backfill(sa.select(Item).filter_by(id=1), adopt), server_url).done
    assert table.noted() == [3]


def test_a_batch_gives_way_to_an_application_that_holds_a_parent_and_wants_the_row(server_url, table):
    table.fill(1)
    table.execute(notes.insert().values(id=1, item_id=1))
    with table.engine.connect() as connection:
        connection.execute(items.update().values(n=100))

        def finish():
            connection.execute(notes.update().values(text="theirs"))
            connection.commit()

        application = threading.Thread(target=finish)
        meet = once(lambda: (application.start(), wait_until_blocked(application, table.engine)))

        def count(self, note):
            meet()
            note.item.n += 1

        assert run_backfill(backfill(sa.select(Note), count), server_url).done
        application.join()
    assert (table.column(), table.execute("SELECT text FROM notes")) == ([101], [("theirs",)])


def test_a_lone_update_counts_what_the_holder_of_its_row_added(server_url, table, monkeypatch):
    monkeypatch.setattr("backfill_dagster.database.dialects.postgresql.PostgreSQL.short_lock_wait", 30)
    table.fill(3)
    table.execute(notes.insert(), [{"item_id": 2}] * 4)
    count = sa.select(sa.func.count()).where(notes.c.item_id == items.c.id).scalar_subquery()
    cls = backfill(sa.select(items), lambda self, batch: batch.update(n=count), BatchBackfill)
    with table.engine.connect() as application:
        application.execute(items.update().where(items.c.id == 2).values(n=items.c.n + 1))
        application.execute(notes.insert().values(item_id=2))
        worker = threading.Thread(target=run_backfill, args=(cls, server_url))
        worker.start()
        wait_until_blocked(worker, table.engine)
        application.commit()
    worker.join()
    assert table.column() == [0, 5, 0]


@pytest.mark.parametrize("how", ["batch.rows()", "deferred column", "query"])
def test_reads_are_current_under_statement_based_replication(how, mysql_url, mysql, server):
    def in_batches(self, batch):
        for item in batch.rows():
            item.n += 1

    def by_query(self, item):
        item.n = self.session.scalar(sa.select(items.c.n).where(items.c.id == item.id)) + 1

    select = sa.select(Item).options(orm.defer(Item.n))
    cls = {
        "batch.rows()": backfill(sa.select(Item), in_batches, BatchBackfill),
        "deferred column": backfill(select, lambda self, item: {"n": item.n + 1}),
        "query": backfill(select, by_query),
    }[how]
    mysql.fill(3)
    edit = once(lambda: mysql.execute("UPDATE items SET n = 100 WHERE id = 2"))
    cls.before_batch = lambda self: (self.session.execute(sa.select(notes)), edit())
    server.execute("SET GLOBAL binlog_format = 'STATEMENT'")
    try:
        assert run_backfill(cls, mysql_url).done
    finally:
        server.execute("SET GLOBAL binlog_format = 'ROW'")
    assert mysql.column() == [1, 101, 1]


@pytest.mark.parametrize("length", [500, 501])
@pytest.mark.parametrize("column", ["id", "name"])
def test_a_row_that_starts_to_match_a_list_ahead_of_the_cursor_is_handled(column, length, url, engine):
    table = Items(engine)
    table.fill([*range(1, 40), 41], name=lambda i: "other" if i == 30 else str(i // 3))

    def edit(event):
        if event.kind is EventKind.BATCH and not table.execute("SELECT 1 FROM items WHERE id = 40"):
            table.fill([40], name="0")
            table.execute("UPDATE items SET name = '1' WHERE id IN (25, 30)")

    listed = items.c[column].in_([i if column == "id" else str(i) for i in range(length)])
    cls = backfill(sa.select(items).where(listed), lambda self, row: {"n": row.n + 1})
    assert run_backfill(cls, url, batch_size=10, subscribers=[edit]).processed == 41
    assert table.column() == [1] * 41


def test_a_row_that_is_inserted_under_a_listed_text_key_is_handled(url, engine):
    table = Items(engine)
    codes = sa.Table(
        "codes", sa.MetaData(), sa.Column("code", sa.String(9), primary_key=True), sa.Column("n", sa.Integer)
    )
    codes.create(engine)
    table.execute(codes.insert(), [{"code": f"k{i}", "n": 0} for i in range(700) if i != 55])
    insert = once(lambda: table.execute(codes.insert().values(code="k55", n=0)))
    select = sa.select(codes).where(codes.c.code.in_([f"k{i}" for i in range(600)]))
    cls = backfill(select, lambda self, row: {"n": row.n + 1})
    subscribers = [lambda event: event.kind is EventKind.BATCH and insert()]
    run_backfill(cls, url, batch_size=50, max_batches=2, subscribers=subscribers)
    assert run_backfill(cls, url, batch_size=50).processed == 600
    assert table.execute("SELECT n, count(*) FROM codes GROUP BY n ORDER BY n") == [(0, 100), (1, 600)]


def test_a_row_that_the_handler_adds_to_a_long_list_is_handled(url, engine):
    def invite_next(self, row):
        self.session.execute(items.update().where(items.c.id == row.id + 1).values(name="7"))
        return {"n": row.n + 1}

    table = Items(engine)
    table.fill(4, name=lambda i: "1" if i in {1, 4} else "other")
    select = sa.select(items).where(items.c.name.in_(list(map(str, range(600)))))
    run_backfill(backfill(select, invite_next), url)
    assert table.column() == [1] * 4


@pytest.mark.parametrize("kind", [RowBackfill, BatchBackfill])
@pytest.mark.parametrize("commits", [True, False])
def test_a_procedure_may_write_but_not_commit(commits, kind, mysql_url, mysql):
    end = "COMMIT;" * commits
    mysql.execute(f"CREATE PROCEDURE credit(k int) BEGIN UPDATE items SET n = n + 1 WHERE id = k; {end} END")
    mysql.fill(5, n=lambda i: 999 * (i == 4))

    def call(self, given):
        for key in given.keys if kind is BatchBackfill else [given.id]:
            self.session.execute(sa.text("CALL credit(:k)"), {"k": key})

    cls = backfill(sa.select(items), call, kind)
    if commits:
        with pytest.raises(Refused, match="in a procedure"):
            run_backfill(cls, mysql_url)
        assert mysql.column() == [0, 0, 0, 999, 0]
    else:
        assert run_backfill(cls, mysql_url, raise_on_error=False).failed == 1
        assert mysql.column() == [1, 1, 1, 999, 1]


def test_a_commit_on_the_drivers_connection_stops_the_run_at_once(server_url, table):
    def bump(self, row):
        self.session.execute(items.update().where(items.c.id == row.id).values(n=items.c.n + 1))
        self.session.connection().connection.commit()

    table.fill(3)
    with pytest.raises(Refused, match="may have been changed without the cursor moving"):
        run_backfill(backfill(sa.select(items), bump), server_url)
    assert table.column() == [1, 0, 0]


def test_a_copied_id_of_zero_is_not_renumbered(mysql_url, mysql):
    def archive(self, batch):
        copied = sa.select(items.c.id, items.c.id, items.c.name).where(items.c.id.in_(batch.keys))
        self.session.execute(notes.insert().from_select(["id", "item_id", "text"], copied))

    mysql.fill([0, 5])
    run_backfill(backfill(sa.select(items), archive, BatchBackfill), mysql_url)
    assert mysql.execute("SELECT id FROM notes ORDER BY id") == [(0,), (5,)]


def test_a_role_that_is_not_shown_triggers_takes_the_plain_lane_to_read(mysql_url, mysql, server):
    url = sa.make_url(mysql_url)
    mysql.fill(3)
    mysql.execute(
        "CREATE TRIGGER t AFTER UPDATE ON items FOR EACH ROW INSERT INTO notes (item_id, text) VALUES (1, '')"
    )
    user, rights = url.database, "SELECT, INSERT, UPDATE, DELETE, CREATE, ALTER, INDEX, REFERENCES"
    server.execute(
        f"CREATE USER {user} IDENTIFIED BY 'secret'", f"GRANT {rights} ON {url.database}.* TO {user}"
    )
    count = sa.select(sa.func.count()).select_from(notes)
    cls = backfill(sa.select(items), lambda self, row: {"n": self.session.scalar(count) + 1})
    assert run_backfill(cls, url.set(username=user, password="secret")).done
    assert mysql.column() == [1, 2, 3]
