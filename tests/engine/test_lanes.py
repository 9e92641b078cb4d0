"""Which lane a handler takes, and the right result of handlers that depend on other rows."""

import dataclasses
import json
import re
from decimal import Decimal

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster import BatchBackfill, EventKind, Refused, run_backfill
from backfill_dagster.database.statements import statement
from backfill_dagster.policy.lock_budget import HOLD_SECONDS, LockBudget
from tests.engine import handlers
from tests.engine.handlers import Handler
from tests.support import engine_for
from tests.support.items import Item, Items, Note, backfill, items, notes, statements


@pytest.fixture
def nodes(engine):
    handlers.metadata.create_all(engine)
    with engine.begin() as connection:
        handlers.seed(connection)
    return Items(engine)


def every_row(*steps, **options):
    return Handler([(step, None) for step in steps], **options)


def run(cls, url, **options):
    """Returns the summary, and the notes and failed rows that were announced."""
    events = []
    summary = run_backfill(cls, url, raise_on_error=False, subscribers=[events.append], **options)
    said = [event.message for event in events if event.kind in {EventKind.NOTE, EventKind.ROW_FAILED}]
    return summary, " ".join(said)


LANES = [
    (every_row("own_column", "own_document", "state_on_own_object"), "fast lane"),
    (every_row("read_owner", "read_region", "read_parts", "query_owners", "add_linked"), "fast lane"),
    (every_row("read_region", "add", rows="core"), "fast lane"),
    (every_row("read_owner", "read_parts", rows="version", eager=True), "fast lane"),
    (every_row("own_column", rows="event", trigger="own row"), "fast lane"),
    (every_row("read_owner", rows="version"), "each flush before a query shows"),
    (every_row("own_column", trigger="owner"), "sets off on_nodes"),
    (every_row("own_column", where="siblings"), "the collection reads nodes"),
    (every_row("add", where="logs"), "adds rows to logs, which the batch also reads"),
    (every_row("read_boss"), "the handler reads nodes"),
    (every_row("change_owner"), "changes another object"),
    (every_row("state_on_owner"), "`Owner.memory` is kept"),
    (every_row("query_by_text"), "textual SQL"),
    (every_row("reverse_a_shared_collection"), "reorders a collection"),
    (every_row("add_then_find"), "adds rows to parts"),
    (every_row("refresh_owner"), "`session.refresh`"),
    (every_row("write_by_raw_cursor"), "`session.connection`"),
]


def test_a_run_says_which_lane_it_takes_and_why(url, engine, nodes):
    for number, (handler, expected) in enumerate(LANES):
        with engine.begin() as connection:
            handlers.set_trigger(connection, handler.trigger)
            handlers.seed(connection)
        summary, said = run(handler.backfill(f"lane_{number}"), url)
        assert (summary.done, expected in said) == (True, True), (handler, said)


def test_a_dry_run_reports_the_lane_its_cost_and_a_faster_way(url, nodes):
    fast = run_backfill(every_row("own_column").backfill("a"), url, dry_run=True).dry_run
    assert (fast.lane.name, fast.lane.reason, fast.lane.statements_per_row < 1) == ("fast", None, True)
    plain = run_backfill(every_row("change_owner").backfill("b"), url, dry_run=True).dry_run
    assert (plain.lane.name, plain.lane.statements_per_row >= 2) == ("plain", True)
    assert "because the handler changes another object" in plain.text()
    assert "`batch.rows()` in a BatchBackfill" in plain.text()


def test_lazy_relationships_are_loaded_for_the_whole_window(url, table):
    table.fill(200, n=lambda i: i)
    table.execute(notes.insert(), [{"item_id": i % 200 + 1} for i in range(600)])

    def count(self, item):
        item.n = len(item.notes)

    with statements() as seen:
        assert run_backfill(backfill(sa.select(Item), count), url, batch_size=200).done
    assert (table.column(), sum("notes" in sql for sql in seen)) == ([3] * 200, 3)


def test_prefetching_keeps_to_the_memory_of_a_batch(url, table, monkeypatch):
    monkeypatch.setattr("backfill_dagster.engine.batches.outcome.BATCH_BYTES", 100_000)  # 100 objects
    table.fill(40)
    table.execute(notes.insert(), [{"item_id": i % 40 + 1} for i in range(1200)] + [{"item_id": 9}] * 300)
    held = []

    def count(self, item):
        item.n = len(item.notes)
        held.append(sum(isinstance(instance, Note) for instance in self.session.identity_map.values()))

    assert run_backfill(backfill(sa.select(Item), count), url, batch_size=40).done
    assert table.column() == [30] * 8 + [330] + [30] * 31
    assert (len(held), max(held) <= 100 + 330 + 30) == (40, True)


def test_a_large_collection_that_rows_share_is_loaded_once(url, nodes, monkeypatch):
    monkeypatch.setattr("backfill_dagster.engine.batches.outcome.BATCH_BYTES", 100_000)
    nodes.execute("UPDATE nodes SET owner_id = 1")
    nodes.execute(handlers.logs.insert(), [{"owner_id": 1}] * 500)
    select = sa.select(handlers.MODELS["plain"]["Node"])
    with statements() as seen:
        run_backfill(backfill(select, lambda self, node: {"n": len(node.owner.logs)}), url, batch_size=9)
    assert nodes.execute("SELECT DISTINCT n FROM nodes") == [(500,)]
    assert sum(sql.startswith("SELECT logs.id") for sql in seen) == 1


@pytest.mark.parametrize("step", ["own_column", "change_owner"])
def test_a_batch_that_runs_out_of_time_commits_the_rows_that_it_reached(step, url, table, monkeypatch):
    monkeypatch.setattr("backfill_dagster.policy.lock_budget.LockBudget.hold_seconds", 1e-9)

    def bump(self, item):
        item.n += 1
        if step == "change_owner":
            self.session.flush()

    table.fill(35)
    summary = run_backfill(backfill(sa.select(Item), bump), url)
    assert (summary.processed, table.column()) == (35, [1] * 35)
    assert summary.batches == (4 if step == "own_column" else 35)


@pytest.mark.parametrize(
    ("steps", "query", "expected"),
    [
        (["change_owner_by_expression"], "SELECT score FROM owners ORDER BY id", [4, 5, 6]),
        (["refresh_owner", "change_owner"], "SELECT score FROM owners ORDER BY id", [19, 14, 18]),
        (["expire_all", "own_column"], "SELECT sum(n) FROM nodes", [144]),
        (["own_column", "expunge_all"], "SELECT sum(n) FROM nodes", [144]),
        (["add_once"], "SELECT count(*) FROM logs", [3]),
        (["state_on_own_object", "flush"], "SELECT sum(n) FROM nodes", [144]),
    ],
    ids=lambda value: "+".join(value) if isinstance(value[0], str) and isinstance(value, list) else "",
)
def test_earlier_rows_of_a_batch_are_neither_lost_nor_misread(steps, query, expected, url, nodes):
    assert run_backfill(every_row(*steps).backfill("test"), url).done
    assert [row[0] for row in nodes.execute(query)] == expected


@pytest.mark.parametrize("rows", ["plain", "core"])
def test_a_document_is_copied_when_its_handler_returns(rows, url, nodes):
    run_backfill(every_row("shared_document", rows=rows).backfill("test"), url)
    stored = nodes.execute(sa.select(handlers.nodes.c.doc).order_by("id"))
    assert [doc["inner"]["id"] for (doc,) in stored] == list(range(1, 10))


def test_a_row_that_is_handled_again_gets_a_new_object(url, nodes):
    steps = [("state_on_own_object", None), ("flush", None), ("raise_error", 5)]
    assert run(Handler(steps).backfill("test"), url)[0].failed == 1
    assert [n for (n,) in nodes.execute("SELECT n FROM nodes ORDER BY id")] == [
        4,
        7,
        10,
        13,
        5,
        19,
        22,
        25,
        28,
    ]


def test_a_change_in_place_is_rolled_back_with_its_savepoint(url, nodes):
    assert run_backfill(every_row("savepoint_rolled_back", "own_column").backfill("test"), url).done
    assert [doc for (doc,) in nodes.execute(sa.select(handlers.nodes.c.doc))] == [{"n": 0}] * 9


def test_a_row_is_read_after_a_trigger_has_changed_it(url, engine, nodes):
    if engine.name == "mysql":
        pytest.skip("A trigger cannot write to its own table.")
    with engine.begin() as connection:
        handlers.set_trigger(connection, "next row")
    run_backfill(backfill(sa.select(handlers.nodes), lambda self, row: {"n": 0, "m": row.m + 1}), url)
    assert [m for (m,) in nodes.execute("SELECT m FROM nodes ORDER BY id")] == [1] + [101] * 8


@pytest.fixture
def on_server(server_url):
    return Items(engine_for(server_url, poolclass=sa.NullPool))


def test_a_function_that_writes_is_seen_and_counted(server_url, on_server):
    body = "BEGIN UPDATE items SET n = n + 100 WHERE id = k; RETURN 1; END"
    language = "DETERMINISTIC {}" if server_url.startswith("mysql") else "LANGUAGE plpgsql AS $$ {} $$"
    on_server.execute("CREATE FUNCTION credit(k int) RETURNS int " + language.format(body))
    on_server.fill(3)

    def credit(self, row):
        self.session.execute(sa.select(sa.func.credit(row.id + 1)))
        return {"n": row.n + 1} if row.id > 1 else None

    summary, said = run(backfill(sa.select(items), credit), server_url)
    assert (summary.changed, on_server.column(), "uses credit" in said) == (3, [0, 101, 101], True)


def test_a_view_of_the_walked_table_shows_earlier_rows(url, table):
    table.execute("CREATE VIEW highest AS SELECT max(n) AS n FROM items")
    table.fill(4)
    highest = sa.select(sa.table("highest", sa.column("n")))
    run_backfill(backfill(sa.select(items), lambda self, row: {"n": self.session.scalar(highest) + 1}), url)
    assert table.column() == [1, 2, 3, 4]


def test_a_cascade_from_a_changed_column_reaches_later_rows(url, engine, table):
    if engine.name == "mysql":
        pytest.skip("InnoDB does not cascade an update into its own table.")
    table.execute(
        "CREATE TABLE t (id INT PRIMARY KEY, code INT UNIQUE, up INT REFERENCES t (code) ON UPDATE CASCADE)"
    )
    table.execute("INSERT INTO t VALUES (1, 10, NULL), (2, 20, 10)")
    select = sa.select(sa.Table("t", sa.MetaData(), autoload_with=engine))
    run_backfill(backfill(select, lambda self, row: {"code": row.code + (row.up or 1)}), url)
    assert table.execute("SELECT code FROM t ORDER BY id") == [(11,), (31,)]


def test_rows_compete_for_a_unique_value_in_key_order(url, table):
    table.fill(range(6, 0, -1), slug=str)  # They lie on disk in the other order.
    summary, _ = run(backfill(sa.select(items), lambda self, row: {"slug": str(row.id + 1)}), url)
    assert (summary.failed, table.column("slug")) == (5, list("123457"))


@pytest.mark.parametrize("kind", ["rows", "batches"])
def test_a_composite_survives_a_write_by_sql(kind, url, table):
    @dataclasses.dataclass
    class Label:
        name: str
        slug: str

    class Labelled:
        pass

    label = orm.composite(Label, items.c.name, items.c.slug)
    orm.registry().map_imperatively(Labelled, items, properties={"label": label})

    def handler(self, given):
        for item in given.rows() if kind == "batches" else [given]:
            self.session.execute(notes.insert().values(item_id=item.id))
            item.n = 1
            item.label = Label(item.label.name, f"slug {item.id}")

    table.fill(3)
    extra = [BatchBackfill] if kind == "batches" else []
    assert run_backfill(backfill(sa.select(Labelled), handler, *extra), url).changed == 3
    assert (table.column(), table.column("slug")) == ([1] * 3, ["slug 1", "slug 2", "slug 3"])


@pytest.mark.parametrize("returned", [True, False])
@pytest.mark.parametrize("objects", [True, False])
def test_a_mysql_set_changed_in_place_is_saved(objects, returned, mysql_url):
    table = Items(engine_for(mysql_url, poolclass=sa.NullPool))
    table.execute("CREATE TABLE t (id INT PRIMARY KEY, tags SET('a', 'b'))")
    table.execute("INSERT INTO t VALUES (1, 'a'), (2, '')")
    source = sa.Table("t", sa.MetaData(), autoload_with=table.engine)
    if objects:
        source = orm.registry().map_imperatively(type("T", (), {}), source).class_

    def tag(self, row):
        row.tags.add("b")
        return {"tags": row.tags} if returned else None

    assert run_backfill(backfill(sa.select(source), tag), mysql_url).changed == 2
    assert table.execute("SELECT tags FROM t ORDER BY id") == [("a,b",), ("b",)]


@pytest.mark.parametrize("plain_lane", [False, True])
@pytest.mark.parametrize("source", [Item, items], ids=["objects", "rows"])
def test_long_numbers_in_a_document_keep_their_digits_or_fail_the_row(source, plain_lane, url, engine, table):
    table.fill(2)
    on_mysql = engine.name == "mysql" and not engine.dialect.is_mariadb
    document = """'{"city": "Ayr", "total": 90071992547409.93}'"""
    if on_mysql:
        document = "JSON_OBJECT('city', 'Ayr', 'total', 90071992547409.93)"
    table.execute(f"UPDATE items SET doc = {document}")

    def move(self, row):
        if plain_lane:
            self.session.flush()
        assert row.doc["total"] + 1 > 9e13
        row.doc["town"] = row.doc.pop("city")

    cls = backfill(sa.select(source), move)
    report = run_backfill(cls, url, dry_run=True).dry_run.text()
    summary, said = run(cls, url)
    stored = table.execute(sa.select(sa.cast(items.c.doc, sa.Text)))
    assert {json.loads(text, parse_float=Decimal)["total"] for (text,) in stored} == {
        Decimal("90071992547409.93")
    }
    if on_mysql:
        assert (summary.failed, "column doc would lose digits" in said) == (2, True)
    else:
        assert (summary.changed, report.count("90071992547409.93")) == (2, 4)


def test_an_error_of_another_database_is_the_rows_own(url, table, tmp_path):
    other = engine_for(f"sqlite:///{tmp_path}/other.db", connect_args={"timeout": 0}, poolclass=sa.NullPool)
    table.fill(3)

    def copy(self, row):
        with other.begin() as connection:
            connection.exec_driver_sql("CREATE TABLE t (n)" if row.id == 2 else "SELECT 1")
        return {"n": 1}

    with other.connect() as holder:
        holder.exec_driver_sql("BEGIN IMMEDIATE")
        summary, said = run(backfill(sa.select(items), copy), url)
    assert (summary.status, table.column(), "Row 2 failed" in said) == ("completed", [1, 0, 1], True)


@pytest.mark.parametrize("kind", ["fast", "plain", "batches"])
def test_a_table_may_be_named_as_in_a_migration(kind, url, table):
    table.fill(5)
    light = sa.table("items", sa.column("id"), sa.column("n"))

    def bump(self, given):
        if kind == "batches":
            return given.update(n=light.c.n + 1)
        if kind == "plain":
            self.session.flush()
        return {"n": given.n + 1}

    cls = backfill(sa.select(light), bump, *[BatchBackfill] * (kind == "batches"), key=("id",))
    assert [sample.outcome for sample in run_backfill(cls, url, dry_run=True).dry_run.samples] == [
        "changed"
    ] * 5
    assert run_backfill(cls, url, batch_size=2).changed == 5
    assert table.column() == [1] * 5


@pytest.mark.parametrize("changed_in", ["process", "after_batch"])
def test_a_change_to_an_object_from_an_earlier_row_is_refused(changed_in, url, table):
    def remember(self, item):
        vars(self).setdefault("first", item)
        if changed_in == "process":
            self.first.n += 1

    def after_batch(self):
        self.first.n += 1

    table.fill(3)
    hooks = {"after_batch": after_batch} if changed_in == "after_batch" else {}
    with pytest.raises(Refused, match="kept from an earlier row"):
        run_backfill(backfill(sa.select(Item), remember, **hooks), url)
    assert table.column() == [0] * 3


def test_an_added_object_may_be_changed_after_its_flush(url, table):
    def note(self, item):
        self.session.add(added := Note(item_id=str(item.id) if url.startswith("sqlite") else item.id))
        self.session.flush()
        added.text = "later"

    table.fill(3)
    assert run_backfill(backfill(sa.select(Item), note), url).changed == 3
    assert table.execute("SELECT DISTINCT text FROM notes") == [("later",)]


def test_a_row_does_not_fail_for_a_relationship_that_was_loaded_ahead(url, nodes):
    def adopt(self, node):
        node.owner_id = node.owner_id or 1
        return {"n": node.owner.score}

    nodes.execute("UPDATE nodes SET owner_id = NULL WHERE id > 1")
    assert run_backfill(backfill(sa.select(handlers.MODELS["plain"]["Node"]), adopt), url).done
    assert nodes.execute("SELECT sum(n) FROM nodes") == [(10,)]


def test_a_shared_parent_is_filled_anew_for_each_row_by_contains_eager(url, nodes):
    node, owner, log = (handlers.MODELS["plain"][name] for name in ("Node", "Owner", "Log"))
    nodes.execute("UPDATE nodes SET owner_id = 1")
    nodes.execute(handlers.logs.insert(), [{"owner_id": 1, "amount": i} for i in range(1, 10)])
    select = sa.select(node).join(node.owner).join(owner.logs).where(log.amount == node.id)
    select = select.options(orm.contains_eager(node.owner).contains_eager(owner.logs))
    run_backfill(backfill(select, lambda self, row: {"m": row.owner.logs[0].amount}), url)
    assert nodes.execute("SELECT count(*) FROM nodes WHERE m = id") == [(9,)]


def test_a_default_that_queries_sees_the_objects_of_earlier_rows(url, engine, table):
    def next_turn(context):
        return context.connection.scalar(sa.text("SELECT count(*) + 1 FROM turns"))

    turn = sa.Column("turn", sa.Integer, default=next_turn)
    turns = sa.Table("turns", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), turn)
    turns.create(engine)
    cls = orm.registry().map_imperatively(type("Turn", (), {}), turns).class_
    table.fill(3)
    run_backfill(backfill(sa.select(items), lambda self, row: self.session.add(cls())), url)
    assert table.execute("SELECT turn FROM turns ORDER BY id") == [(1,), (2,), (3,)]


def test_the_parent_of_a_walked_partition_shows_earlier_rows(postgresql_url):
    table = Items(engine_for(postgresql_url, poolclass=sa.NullPool))
    table.execute(
        "CREATE TABLE whole (id int PRIMARY KEY, n int) PARTITION BY RANGE (id); "
        "CREATE TABLE part PARTITION OF whole DEFAULT; INSERT INTO whole SELECT generate_series(1, 3), 0"
    )
    whole, part = (sa.table(name, sa.column("id"), sa.column("n")) for name in ("whole", "part"))
    highest = sa.select(sa.func.max(whole.c.n))
    run_backfill(
        backfill(sa.select(part), lambda self, _: {"n": self.session.scalar(highest) + 1}), postgresql_url
    )
    assert table.execute("SELECT n FROM whole ORDER BY id") == [(1,), (2,), (3,)]


def test_objects_of_a_relationship_to_an_alias_can_be_changed(url, table):
    registry = orm.registry()
    note = orm.aliased(registry.map_imperatively(type("N", (), {}), notes).class_, notes.alias())
    link = orm.relationship(note, primaryjoin=orm.foreign(note.item_id) == items.c.id, viewonly=True)
    cls = registry.map_imperatively(type("I", (), {}), items, properties={"latest": link}).class_
    table.fill(3)
    table.execute(notes.insert(), [{"item_id": i} for i in (1, 2, 3)])
    run_backfill(backfill(sa.select(cls), lambda self, item: setattr(item.latest[0], "text", "seen")), url)
    assert table.execute("SELECT DISTINCT text FROM notes") == [("seen",)]


def test_a_column_named_like_its_table_keeps_the_fast_lane(url, table):
    table.execute("CREATE TABLE city (id INT PRIMARY KEY, city VARCHAR(9))")
    table.execute("INSERT INTO city VALUES (1, 'ayr')")
    city = sa.table("city", sa.column("id"), sa.column("city"))
    _, said = run(backfill(sa.select(city), lambda self, row: {"city": row.city.title()}), url)
    assert ("fast lane" in said, table.execute("SELECT city FROM city")) == (True, [("Ayr",)])


def test_a_returned_value_replaces_what_the_handlers_own_sql_wrote(url, nodes):
    run_backfill(every_row("write_own_row_by_text", "same_value", rows="core").backfill("test"), url)
    assert nodes.execute("SELECT count(*) FROM nodes WHERE n = id") == [(9,)]


def test_a_random_filter_is_refused_where_rows_are_checked_again(url, table):
    table.fill(40)
    random = sa.func.rand() if url.startswith("mysql") else sa.func.random()
    cls = backfill(sa.select(items).where(random != 2), lambda self, row: self.session.flush())
    with pytest.raises(Refused, match="filter is random"):
        run_backfill(cls, url)


@pytest.mark.parametrize(
    ("sql", "mentions", "calls", "may_write"),
    [
        ("SELECT t.n FROM t WHERE t.s = 'from t' FOR NO KEY UPDATE OF t", 1, set(), False),
        ('SELECT (SELECT 1 FROM public."T") FROM `t` -- t\n', 2, {"select"}, False),
        ("SELECT s.f (%(t)s) /* t */", 0, {"f"}, False),
        ("WITH d AS (DELETE FROM t RETURNING 1) SELECT 1", 1, {"as"}, True),
        (r"SELECT 'a\' FROM t --'", 0, set(), True),
        ("SELECT /*! f() */ $$ t $$", 1, {"f"}, True),
    ],
)
def test_a_statement_shows_its_tables_and_calls_or_is_not_trusted(sql, mentions, calls, may_write):
    words = statement(sql).words
    assert (words.names["t"], words.calls, words.may_write) == (mentions, calls, may_write)


def test_naming_the_lane_is_not_taken_for_a_write_by_the_application(sqlite_url, monkeypatch):
    table, budgets, gap_after = Items(engine_for(sqlite_url, poolclass=sa.NullPool)), [], LockBudget.gap_after
    table.fill(6)

    def note_budget(budget, *arguments):
        budgets.append(budget)
        return gap_after(budget, *arguments)

    monkeypatch.setattr(LockBudget, "gap_after", note_budget)
    run_backfill(backfill(sa.select(Item), lambda self, item: {"n": 1}), sqlite_url, batch_size=2)
    assert budgets[-1].hold_seconds >= HOLD_SECONDS


@pytest.mark.parametrize("step", ["change_owner", "change_parts", "insert_by_sql", "add_to_collection"])
def test_the_plain_lane_reads_and_writes_its_rows_together_while_nothing_can_tell(step, url, nodes):
    with statements() as seen:
        assert run_backfill(every_row("own_column", step).backfill("a"), url, batch_size=9).changed == 9
    assert sum(bool(re.match(r"UPDATE .*\bnodes\b", sql)) for sql in seen) == 1


def spreading(way, server):
    """Statements after which a write to `tags` changes the `label` of the next post."""
    if way == "trigger":
        body = "UPDATE posts SET label = 'b' WHERE id = NEW.id + 1"
        if server != "postgresql":
            return [f"CREATE TRIGGER t AFTER UPDATE ON tags FOR EACH ROW BEGIN {body}; END"]
        return [
            f"CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NEW; END $$",
            "CREATE TRIGGER t AFTER UPDATE ON tags FOR EACH ROW EXECUTE FUNCTION f()",
        ]
    return []


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("way", ["trigger", "ON UPDATE CASCADE", "ON DELETE SET NULL"])
def test_a_later_row_shows_what_a_write_to_another_table_did_to_it(way, listed, url, engine):
    execute = Items(engine).execute
    link = "" if way == "trigger" else f", FOREIGN KEY (label) REFERENCES tags (code) {way}"
    execute("CREATE TABLE tags (id INTEGER PRIMARY KEY, code VARCHAR(9) UNIQUE)")
    execute(f"CREATE TABLE posts (id INTEGER PRIMARY KEY, label VARCHAR(9), seen VARCHAR(9){link})")
    execute("INSERT INTO tags VALUES (1, 'a'), (2, 'c')")
    execute("INSERT INTO posts VALUES (1, 'c', NULL), (2, 'a', NULL), (3, 'c', NULL)")
    for sql in spreading(way, engine.name):
        execute(sql)
    posts = sa.Table("posts", sa.MetaData(), autoload_with=engine)
    write = "DELETE FROM tags WHERE id = 1" if "DELETE" in way else "UPDATE tags SET code = 'b' WHERE id = 1"

    def note(self, post):
        if post.id == 1:
            self.session.execute(sa.text(write))
        return {"seen": post.label or "none"}

    select = sa.select(posts).where(
        posts.c.label.in_(["b", "c", *map(str, range(600))]) if listed else sa.true()
    )
    assert run_backfill(backfill(select, note), url).done
    second = "b" if "DELETE" not in way else None if listed else "none"
    assert execute("SELECT seen FROM posts ORDER BY id") == [("c",), (second,), ("c",)]
