"""The table that most tests work on, and backfills over it that are not self-excluding."""

from contextlib import contextmanager

import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster import BatchBackfill, RowBackfill
from backfill_dagster.engine.target import Deployment, open_target


class Base(orm.DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"
    __table_args__ = (sa.CheckConstraint("n < 1000", name="n_is_small"),)

    id = orm.mapped_column(sa.Integer, primary_key=True, autoincrement=False)
    n = orm.mapped_column(sa.Integer, nullable=False, default=0)
    name = orm.mapped_column(sa.String(40), nullable=False, default="item")
    slug = orm.mapped_column(sa.String(40), unique=True)
    doc = orm.mapped_column(sa.JSON)


class Note(Base):
    __tablename__ = "notes"

    id = orm.mapped_column(sa.Integer, primary_key=True)
    item_id = orm.mapped_column(sa.ForeignKey("items.id"), nullable=False)
    text = orm.mapped_column(sa.String(40), nullable=False, default="note")
    item = orm.relationship(Item, backref="notes")


items, notes = Item.__table__, Note.__table__


class Items:
    def __init__(self, engine):
        self.engine = engine
        Base.metadata.create_all(engine)

    def fill(self, ids, **values):
        """Insert rows with these ids, or 1 to n. A value may be a function of the id."""
        ids = range(1, ids + 1) if isinstance(ids, int) else ids
        rows = [{"id": i, **{k: v(i) if callable(v) else v for k, v in values.items()}} for i in ids]
        self.execute(items.insert(), rows)

    def execute(self, statement, *parameters):
        with self.engine.begin() as connection:
            result = connection.execute(
                sa.text(statement) if isinstance(statement, str) else statement, *parameters
            )
            return result.all() if result.returns_rows else None

    def column(self, name="n"):
        return [row[0] for row in self.execute(sa.select(items.c[name]).order_by(items.c.id))]

    def noted(self):
        return [row[0] for row in self.execute(sa.select(notes.c.item_id).order_by(notes.c.item_id))]


class BumpObjects(RowBackfill):
    name = "bump"

    def collection(self):
        return sa.select(Item)

    def process(self, item):
        item.n += 1


class BumpRows(RowBackfill):
    name = "bump"

    def collection(self):
        return sa.select(items)

    def process(self, row):
        return {"n": row.n + 1}


class BumpBatches(BatchBackfill):
    name = "bump"

    def collection(self):
        return sa.select(items)

    def process_batch(self, batch):
        batch.update(n=items.c.n + 1)


BUMPS = [BumpObjects, BumpRows, BumpBatches]


def backfill(select, handler, kind=RowBackfill, **attributes):
    methods = {"collection": lambda _: select, kind._handler: handler}
    return type("Test", (kind,), {"name": "test", **methods, **attributes})


@contextmanager
def target_of(cls, url, tenant=None, **options):
    deployment = Deployment(url, **options)
    with deployment.databases:
        yield open_target(cls, deployment, tenant)


def ask(function, cls, url, *arguments, tenant=None, **options):
    """Call one of the engine's functions that take a target, as the command line does."""
    with target_of(cls, url, tenant) as target:
        return function(target, *arguments, **options)


@contextmanager
def statements():
    """Every statement that any engine sends during the block."""
    seen = []

    def note(_connection, _cursor, statement, *_):
        seen.append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        yield seen
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)
