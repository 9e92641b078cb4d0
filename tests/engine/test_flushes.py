"""What a flush does besides writing the row, which no quick way may leave out."""

from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster import run_backfill
from tests.support import engine_for
from tests.support.items import Items, backfill

pytestmark = pytest.mark.usefixtures("whole_windows")


def shop(url):
    """New classes for each test, so that its listeners end with it."""

    class Base(orm.DeclarativeBase):
        id = orm.mapped_column(sa.Integer, primary_key=True)
        n = orm.mapped_column(sa.Integer, server_default="0")
        code = orm.mapped_column(sa.String(9))

    class Owner(Base):
        __tablename__ = "owners"

    class Order(Base):
        __tablename__ = "orders"
        stamp = orm.mapped_column(sa.Integer, server_default="1", onupdate=99)
        owner_id = orm.mapped_column(sa.ForeignKey(Owner.id))
        owner = orm.relationship(Owner)

    engine = engine_for(url, poolclass=sa.NullPool)
    Base.metadata.create_all(engine)
    execute = Items(engine).execute
    execute("INSERT INTO owners (id, code) VALUES (1, 'o')")
    execute("INSERT INTO orders (id, code, owner_id) VALUES (1, 'a', 1), (2, 'b', 1), (3, 'c', 1)")

    def after(process, select):
        assert run_backfill(backfill(sa.select(Order), process), url).done
        return [value for (value,) in execute(f"{select} ORDER BY 1")]

    return SimpleNamespace(Owner=Owner, Order=Order, execute=execute, after=after)


def change_both(self, order):
    order.owner.n += 1
    order.n += 1


def test_another_objects_event_finds_the_row_unflushed(sqlite_url):
    it = shop(sqlite_url)

    @sa.event.listens_for(it.Owner, "before_update")
    def mark(_mapper, _connection, owner):
        for other in orm.object_session(owner).dirty:
            if other is not owner:
                other.code = str(owner.n)

    assert it.after(change_both, "SELECT code FROM orders") == ["1", "2", "3"]


def test_a_walked_row_is_not_attached_as_a_new_object_is(sqlite_url):
    def stamp(_session, instance):
        instance.code = "attached"

    sa.event.listen(orm.Session, "before_attach", stamp)
    try:
        assert shop(sqlite_url).after(change_both, "SELECT code FROM orders") == ["a", "b", "c"]
    finally:
        sa.event.remove(orm.Session, "before_attach", stamp)


def test_a_flush_with_nothing_to_write_leaves_onupdate_to_the_next(sqlite_url):
    def process(self, order):
        stamp, order.n = order.stamp, order.n
        order.owner.n += 1
        order.code, order.stamp = "x", stamp

    assert shop(sqlite_url).after(process, "SELECT stamp FROM orders") == [99] * 3


@pytest.mark.parametrize("also", [lambda self, order: None, change_both])
def test_a_changed_column_is_passed_on_to_a_link_table(also, sqlite_url):
    it = shop(sqlite_url)
    links = sa.Table("links", it.Order.metadata, sa.Column("code", sa.String), sa.Column("owner", sa.Integer))
    it.execute(sa.schema.CreateTable(links))
    it.execute("INSERT INTO links VALUES ('a', 1), ('b', 1)")
    it.Order.fans = orm.relationship(
        it.Owner,
        secondary=links,
        primaryjoin=it.Order.code == orm.foreign(links.c.code),
        secondaryjoin=it.Owner.id == orm.foreign(links.c.owner),
        passive_updates=False,
    )

    def process(self, order):
        also(self, order)
        order.code = order.code.upper()

    assert it.after(process, "SELECT code FROM links") == ["A", "B"]


@pytest.mark.parametrize("by", ["object", "sql"])
def test_a_default_that_reads_the_walked_table_sees_the_earlier_rows(by, postgresql_url):
    it = shop(postgresql_url)
    it.execute("CREATE FUNCTION total() RETURNS bigint LANGUAGE sql AS 'SELECT sum(n) FROM orders'")
    it.execute("ALTER TABLE owners ALTER n SET DEFAULT total()")

    def process(self, order):
        if by == "object":
            self.session.add(it.Owner(id=order.id + 1))
        else:
            self.session.execute(sa.insert(it.Owner).values(id=order.id + 1))
        order.n += 10

    assert it.after(process, "SELECT n FROM owners WHERE id > 1") == [0, 10, 20]


def test_the_handlers_own_sql_is_not_taken_for_the_applications(sqlite_url):
    it, calls = shop(sqlite_url), []

    def process(self, order):
        calls.append(order.id)
        owner = order.owner
        self.session.execute(sa.text("UPDATE owners SET n = n + 1"))
        self.session.refresh(owner)
        owner.n *= 2

    assert it.after(process, "SELECT n FROM owners") == [14]
    assert calls == [1, 1, 2, 3]  # The fast lane gives the first row up.
