"""What SQLAlchemy users write in handlers, beyond setting their own row's columns."""

import enum
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from decimal import Decimal

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster import BatchBackfill, EffectBackfill, Refused, RowBackfill, run_backfill
from backfill_dagster.engine import failed_rows
from tests.support import engine_for
from tests.support.items import BumpRows, Item, Items, Note, ask, backfill, items, notes

pytestmark = pytest.mark.usefixtures("whole_windows")


def run(url, *parts, **attributes):
    return run_backfill(backfill(*parts, **attributes), url, raise_on_error=False)


def delete_duplicates(self, item):
    for other in self.session.scalars(sa.select(Item).where(Item.name == item.name, Item.id != item.id)):
        self.session.delete(other)


def bump_group(self, item):
    for member in self.session.scalars(sa.select(Item).where(Item.name == item.name)):
        member.n += 1


def bump_next_object(self, row):
    if row.id == 1:
        self.session.get(Item, 2).n += 10
    return {"n": row.n + 1}


def bump_next_in_bulk(self, item):
    if item.id == 1:
        self.session.bulk_update_mappings(Item, [{"id": 2, "n": 10}])
    item.n += 1


def note_the_group(self, item):
    item.n += 1
    self.session.add(Note(item_id=item.id, text=item.name))


other = orm.aliased(Item)
LATER_ROWS = {
    "delete": (sa.select(Item), delete_duplicates, [0, 0]),
    "stop matching": (sa.select(Item).where(Item.n == 0), bump_group, [1] * 4),
    "object beside core rows": (sa.select(items), bump_next_object, [1, 11, 1, 1]),
    "bulk": (sa.select(Item), bump_next_in_bulk, [1, 11, 1, 1]),
    "add": (sa.select(Item).where(~sa.exists().where(Note.text == Item.name)), note_the_group, [1, 0, 1, 0]),
    "own column": (
        sa.select(Item).where(~sa.exists().where(other.name == Item.name, other.n > 0)),
        lambda self, item: {"n": 1},
        [1, 0, 1, 0],
    ),
}


@pytest.mark.parametrize("case", LATER_ROWS)
def test_a_handler_that_affects_later_rows_gets_the_result_of_one_row_at_a_time(case, url, table):
    select, handler, expected = LATER_ROWS[case]
    table.fill(4, name=lambda i: "ab"[i > 2])
    assert run(url, select, handler).done
    assert table.column() == expected


@pytest.mark.parametrize("kind", [RowBackfill, EffectBackfill])
def test_an_object_changed_beside_a_core_row_is_saved_and_counted(kind, url, table):
    def handler(self, row):
        self.session.get(Item, row.id).n += 1

    table.fill(3)
    assert run(url, sa.select(Item.id), handler, kind).changed == 3
    assert table.column() == [1] * 3


def test_documents_held_across_a_write_or_reached_later_are_saved(url, table):
    def handler(self, item):
        doc = item.doc
        if item.id == 2:
            self.session.get(Item, 1).doc["seen by"] = 2
        if item.id == 3:
            self.session.execute(items.update().values(n=1))
        assert item.notes == []
        doc["own"] = item.id

    table.fill(3, doc={})
    assert run(url, sa.select(Item), handler).done
    assert table.column("doc") == [{"own": 1, "seen by": 2}, {"own": 2}, {"own": 3}]


@pytest.mark.parametrize("how", ["raw cursor", "bind", "merge"])
def test_a_failed_row_leaves_no_trace_by_any_route(how, url, table):
    def handler(self, item):
        if item.id == 2:
            if how == "merge":
                self.session.merge(Item(id=3, name="trace"))
            else:
                connection = self.session.get_bind() if how == "bind" else self.session.connection()
                connection.connection.cursor().execute("UPDATE items SET name = 'trace'")
            raise ValueError

    table.fill(3)
    assert run(url, sa.select(Item), handler).failed == 1
    assert table.column("name") == ["item"] * 3


def test_a_row_may_be_returned_whole_with_its_key(url, table):
    table.fill(2)
    assert run(url, sa.select(items), lambda self, row: {**row._mapping, "n": 1}).changed == 2


def test_a_batch_takes_values_from_its_join_unless_a_row_has_several(url, table):
    def handler(self, batch):
        batch.update(n=1)
        batch.update(name=Note.text, slug=None, n=Item.n + Note.id)

    table.fill(4)
    texts = [(1, "a"), (1, "hidden"), (2, "b"), (3, "c"), (3, "d")]
    table.execute(notes.insert(), [{"item_id": item, "text": text} for item, text in texts])
    select = sa.select(items).join(notes).where(notes.c.text != "hidden", items.c.n == 0)
    cls = backfill(select, handler, BatchBackfill)
    assert run_backfill(cls, url, raise_on_error=False).processed == 2
    assert (table.column("name"), table.column()) == (["a", "b", "item", "item"], [2, 4, 0, 0])
    [row] = ask(failed_rows.listed_rows, cls, url, in_doubt=False)
    assert (row.key, "several matches" in row.error) == ("3", True)


@pytest.mark.parametrize("select", [sa.select(items), sa.select(items).join(notes)], ids=["alone", "joined"])
def test_a_value_from_a_table_that_is_not_joined_is_refused(select, url, table):
    table.fill(2)
    table.execute(notes.insert(), [{"item_id": 1}, {"item_id": 2}])
    stranger = notes.alias()
    with pytest.raises(Refused, match="correlated subquery"):
        run(url, select, lambda self, batch: batch.update(name=stranger.c.text), BatchBackfill)


late = sa.select(items.c.id).where(items.c.id > 2).cte()


@pytest.mark.parametrize(
    "select",
    [
        sa.select(items).where(items.c.id.in_(sa.select(late.c.id))),
        sa.select(items).where(sa.literal_column("id > 2 OR id > 3")),
        sa.select(items).where(sa.text("id > :least")).params(least=2),
        sa.select(Item).options(orm.with_loader_criteria(Item, Item.id > 2)),
    ],
    ids=["cte", "literal", "params", "criteria"],
)
def test_a_lone_update_keeps_to_the_filter_and_the_window(select, url, table):
    table.fill(6)
    summary = run(url, select, lambda self, batch: batch.update(n=items.c.n + 1), BatchBackfill, batch_size=2)
    assert (summary.processed, table.column()) == (4, [0, 0, 1, 1, 1, 1])


class Base(orm.DeclarativeBase):
    pass


class Sealed(sa.TypeDecorator):
    impl, cache_ok = sa.String(50), True

    def process_bind_param(self, value, dialect):
        return value and f"v2:{value}"

    def process_result_value(self, value, dialect):
        return value and value.removeprefix("v2:")


class Thing(Base):
    __tablename__ = "things"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    kind = orm.mapped_column(sa.String(10))
    meta = orm.mapped_column("metadata", sa.String(10))
    colour = orm.mapped_column(sa.Enum(enum.Enum("Colour", "red"), native_enum=False, length=30))
    secret = orm.mapped_column(Sealed)
    price = orm.mapped_column(sa.Numeric(10, 2))
    at = orm.mapped_column(sa.DateTime)
    __mapper_args__ = {"polymorphic_on": kind, "polymorphic_identity": "thing"}


class Tool(Thing):
    __tablename__ = "tools"
    id = orm.mapped_column(sa.ForeignKey("things.id"), primary_key=True)
    uses = orm.mapped_column(sa.Integer, default=0)
    __mapper_args__ = {"polymorphic_identity": "tool"}


@pytest.fixture
def things(engine, table):
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session, session.begin():
        session.add_all([*(Thing(id=i) for i in range(1, 5)), Tool(id=5)])
    return table


@pytest.mark.parametrize("source", [Thing, Thing.__table__], ids=["objects", "rows"])
def test_a_returned_column_is_written_whatever_its_name_or_type(source, url, things):
    things.execute("UPDATE things SET secret = 'plain'")
    run(url, sa.select(source), lambda self, row: {"secret": row.secret, "metadata": "set"})
    assert things.execute("SELECT DISTINCT secret, metadata FROM things") == [("v2:plain", "set")]


def test_a_row_that_cannot_be_loaded_fails_alone_and_is_not_quoted(url, things):
    things.execute("UPDATE things SET colour = 'private' WHERE id = 3")
    cls = backfill(sa.select(Thing), lambda self, thing: None)
    assert run_backfill(cls, url, raise_on_error=False).processed == 4
    [row] = ask(failed_rows.listed_rows, cls, url, in_doubt=False)
    assert (row.key, row.error) == ("3", "LookupError: a stored value does not suit its column's type")


@pytest.mark.parametrize(
    ("values", "failed"),
    [
        ({"price": Decimal("1.239")}, 5),
        ({"price": 1.005}, 5),
        ({"metadata": b"bytes"}, 5),
        ({"at": datetime(2020, 1, 1, tzinfo=timezone(timedelta(hours=5)))}, 5),
        ({"price": Decimal("1.2300"), "at": datetime(2020, 1, 1, tzinfo=timezone(timedelta()))}, 0),
        ({"price": 0.1 + 0.2}, 0),
    ],
)
def test_a_value_that_would_be_coerced_fails_its_row(values, failed, url, things):
    assert run(url, sa.select(Thing), lambda self, thing: values).failed == failed


def test_a_subclasss_own_table_is_locked_too(url, engine, things):
    if engine.name == "sqlite":
        pytest.skip("SQLite has one lock for everything.")
    locked = []

    def handler(self, thing):
        with engine.begin() as application, suppress(sa.exc.OperationalError):
            locked.append(True)
            application.execute(sa.select(Tool.__table__).with_for_update(nowait=True))
            locked.pop()

    run(url, sa.select(Thing), handler)
    assert locked == [True] * 5


def test_a_computed_key_is_refused(url, engine, table):
    table.execute("CREATE TABLE t (id INT PRIMARY KEY, n INT, twice INT GENERATED ALWAYS AS (n * 2) STORED)")
    with pytest.raises(Refused, match="it is computed"):
        run(
            url,
            sa.select(sa.Table("t", sa.MetaData(), autoload_with=engine)),
            lambda *_: None,
            key=("twice",),
        )


@pytest.fixture
def postgresql(postgresql_url):
    return Items(engine_for(postgresql_url, poolclass=sa.NullPool))


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
@pytest.mark.parametrize("kind", [RowBackfill, EffectBackfill])
def test_no_row_is_skipped_when_the_clocks_go_back(kind, driver, postgresql_url, postgresql):
    url = sa.make_url(postgresql_url).set(drivername=f"postgresql+{driver}")
    postgresql.execute(f"ALTER DATABASE {url.database} SET timezone = 'Europe/Berlin'")
    postgresql.execute("CREATE TABLE t (at timestamptz, tag bytea, n int, PRIMARY KEY (at, tag))")
    postgresql.execute(
        "INSERT INTO t SELECT generate_series('2024-10-26 22:00Z'::timestamptz, "
        "'2024-10-27 03:00Z', '1 hour'), 'a', 0"
    )
    select = sa.select(sa.Table("t", sa.MetaData(), autoload_with=postgresql.engine))
    assert run(url, select, lambda self, row: {"n": row.n + 1}, kind).processed == 6
    assert postgresql.execute("SELECT DISTINCT n FROM t") == [(1,)]


def test_a_text_in_an_array_is_not_cut_short(postgresql_url, postgresql):
    postgresql.execute(
        "CREATE TABLE t (id serial PRIMARY KEY, tags varchar(5)[]); INSERT INTO t DEFAULT VALUES"
    )
    select = sa.select(sa.Table("t", sa.MetaData(), autoload_with=postgresql.engine))
    assert run(postgresql_url, select, lambda self, row: {"tags": ["much too long"]}).failed == 1


@pytest.mark.parametrize("code", ["U0001", "42501"])
def test_a_trigger_that_rejects_one_row_fails_that_row(code, postgresql_url, postgresql):
    postgresql.fill(3)
    postgresql.execute(
        "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN IF new.id = 2 THEN "
        f"RAISE 'frozen' USING errcode = '{code}'; END IF; RETURN new; END $$; "
        "CREATE TRIGGER g BEFORE UPDATE ON items FOR EACH ROW EXECUTE FUNCTION f()"
    )
    assert run_backfill(BumpRows, postgresql_url, raise_on_error=False).failed == 1
    assert postgresql.column() == [1, 0, 1]
