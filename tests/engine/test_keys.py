import random
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pydantic
import pytest
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.dialects import mysql

from backfill_dagster import BatchBackfill, Ids, Refused, RowBackfill, run_backfill
from tests.support import engine_for
from tests.support.items import (
    BUMPS,
    BumpBatches,
    BumpObjects,
    BumpRows,
    Item,
    Note,
    items,
    notes,
    statements,
)

START = datetime(2020, 1, 1)


def make(engine, rows, *columns, **options):
    table = sa.Table("walked", sa.MetaData(), *columns, sa.Column("n", sa.Integer, default=0), **options)
    table.create(engine)
    with engine.begin() as connection:
        connection.execute(table.insert(), rows)
    return table


def bump(table, key=None, kind=RowBackfill):
    class Bump(kind):
        name = "bump"

        def collection(self):
            return sa.select(table)

        def process(self, row):
            return {"n": row.n + 1}

        def process_batch(self, batch):
            assert batch.keys
            batch.update(n=table.c.n + 1)

    Bump.key = key
    return Bump


def counts(engine, table):
    with engine.connect() as connection:
        return list(connection.scalars(sa.select(table.c.n)))


def run_in_slices(cls, url, size):
    """Each launch reads the cursor back from its stored form."""
    while not (summary := run_backfill(cls, url, batch_size=size, max_batches=1)).done:
        pass
    return summary


KEYS = {
    "text": (sa.String(20), ["", "a", "B", "c d", "é", "_", "10", "9"]),
    "uuid": (sa.Uuid, [uuid.UUID(int=random.Random(i).getrandbits(128)) for i in range(7)]),
    "binary": (
        sa.LargeBinary().with_variant(sa.BINARY(16), "mysql"),
        [bytes([i * 50]) + bytes(15) for i in range(5)],
    ),
    "date": (sa.Date, [date(2020, 1, i) for i in range(1, 6)]),
    "time": (sa.Time, [time(i, 30) for i in range(5)]),
    "datetime": (
        sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), "mysql"),
        [(START + timedelta(microseconds=i)).replace(tzinfo=UTC) for i in range(5)],
    ),
    "decimal": (sa.Numeric(12, 3), [Decimal(i) / 10 for i in range(-2, 4)]),
    "big": (sa.BigInteger, [-(2**63), -1, 0, 2**53 + 1, 2**63 - 1]),
}


@pytest.mark.parametrize("kind", [RowBackfill, BatchBackfill])
@pytest.mark.parametrize("name", KEYS)
def test_every_key_type_is_walked_once(name, kind, url, engine):
    column_type, values = KEYS[name]
    table = make(
        engine,
        [{"id": v} for v in values],
        sa.Column("id", column_type, primary_key=True, autoincrement=False),
    )
    assert run_in_slices(bump(table, kind=kind), url, 2).processed == len(values)
    assert run_backfill(bump(table, kind=kind), url, fresh=True).processed == len(values)
    assert counts(engine, table) == [2] * len(values)


@pytest.mark.parametrize("kind", [RowBackfill, BatchBackfill])
def test_a_composite_key_is_walked_once(kind, url, engine):
    rows = [{"a": a, "b": b, "c": c} for a in (1, 2) for b in "xyz" for c in (1, 2)]
    columns = [sa.Column("a", sa.Integer), sa.Column("b", sa.String(5)), sa.Column("c", sa.Integer)]
    table = make(engine, rows, *columns, sa.PrimaryKeyConstraint("a", "b", "c"))
    run_in_slices(bump(table, kind=kind), url, 5)
    assert counts(engine, table) == [1] * 12


@pytest.mark.parametrize(("kind", "values"), [(sa.Date, [date(2020, 1, 1)] * 5), (sa.String(5), [*"bBbBa"])])
def test_a_key_that_is_not_unique_gets_the_primary_key_appended(kind, values, url, engine):
    columns = sa.Column("id", sa.Integer, primary_key=True), sa.Column("day", kind, nullable=False)
    table = make(engine, [{"day": value} for value in values], *columns)
    run_in_slices(bump(table, ("day",)), url, 2)
    assert counts(engine, table) == [1] * 5


def test_sqlite_datetimes_with_a_t_are_walked_once(sqlite_url):
    engine = engine_for(sqlite_url)
    table = make(engine, [{"id": START}], sa.Column("id", sa.DateTime, primary_key=True))
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "INSERT INTO walked VALUES (?, 0)", [(f"2020-01-01T0{i}:00:00",) for i in range(5)]
        )
    run_in_slices(bump(table), sqlite_url, 4)
    assert counts(engine, table) == [1] * 6


@pytest.mark.parametrize(
    ("column", "reason"),
    [
        (lambda: sa.Column("k", sa.Integer), "nullable"),
        (lambda: sa.Column("k", sa.JSON, nullable=False), "its type is"),
        (lambda: sa.Column("k", sa.Integer, nullable=False, onupdate=1), "onupdate"),
    ],
)
def test_an_unsafe_key_is_refused(column, reason, url, engine):
    table = make(engine, [{"k": 1}], sa.Column("id", sa.Integer, primary_key=True), column())
    with pytest.raises(Refused, match=f"walked.k is not a safe key.*{reason}"):
        run_backfill(bump(table, ("k",)), url)
    assert not sa.inspect(engine).has_table("backfill_runs")


@pytest.mark.parametrize(("kind", "value"), [(mysql.BIT(1), 1), (sa.Enum("z", "a"), "a")])
def test_mysql_types_that_do_not_sort_as_they_compare_are_refused(kind, value, mysql_url):
    columns = sa.Column("id", sa.Integer, primary_key=True), sa.Column("k", kind, primary_key=True)
    table = make(engine_for(mysql_url, poolclass=sa.NullPool), [{"id": 1, "k": value}], *columns)
    with pytest.raises(Refused, match=r"its type is (BIT|ENUM)"):
        run_backfill(bump(table), mysql_url)


def test_a_table_that_cannot_roll_back_is_refused(mysql_url):
    engine = engine_for(mysql_url, poolclass=sa.NullPool)
    table = make(engine, [{"id": 1}], sa.Column("id", sa.Integer, primary_key=True), mysql_engine="MyISAM")
    with pytest.raises(Refused, match="MyISAM, which cannot roll back"):
        run_backfill(bump(table), mysql_url)


@pytest.mark.parametrize("how", ["object", "dict", "batch", "core", "text"])
def test_a_handler_that_changes_the_key_is_refused(how, url, table):
    class Touch({"object": BumpObjects, "batch": BumpBatches}.get(how, BumpRows)):
        key = ("name", "id")

        def process(self, row):
            if how == "core":
                self.session.execute(items.update().values(n=sa.func.abs(1), name="z"))
            if how == "text":
                self.session.execute(sa.text("update items set n = (select 1 where 1 = 1), name='z'"))
            return {"n": 1, "name": "z"} if how in {"object", "dict"} else None

        def process_batch(self, batch):
            batch.update(n=1, name="z")

    table.fill(5)
    with pytest.raises(Refused, match=r"changes items\.name"):
        run_backfill(Touch, url)
    assert table.column() == [0] * 5


@pytest.mark.parametrize(
    ("select", "message"),
    [
        (sa.select(items).limit(5), "LIMIT"),
        (sa.select(items.c.n).group_by(items.c.n), "GROUP BY"),
        (sa.union(sa.select(items), sa.select(items)), "union"),
        (sa.select(items, sa.func.row_number().over()), "window function"),
        (sa.select(items).where(notes.c.text == "x"), "does not join"),
        (sa.select(orm.aliased(Item)), "not an alias"),
        (sa.select(items).where(sa.text("nope = 1")), "nope"),
        (sa.select(sa.Table("itemz", sa.MetaData(), sa.Column("id", sa.Integer))), "no table itemz"),
        (sa.select(sa.text("1"), items), "literal_column"),
        (None, "must return a SELECT"),
    ],
)
def test_a_collection_that_cannot_be_walked_is_refused(select, message, url, table):
    class Odd(BumpRows):
        def collection(self):
            return select

    with pytest.raises(Refused, match=message):
        run_backfill(Odd, url)


COLLECTIONS = {
    "join": lambda source: sa.select(source).join(notes).order_by(notes.c.id.desc()).distinct(),
    "implicit join": lambda source: sa.select(source).where(notes.c.item_id == items.c.id),
    "exists": lambda source: sa.select(source).where(sa.exists().where(notes.c.item_id == items.c.id)),
    "own table": lambda source: sa.select(source).where(
        items.c.id.in_(sa.select(items.c.id).where(items.c.id % 2 == 0))
    ),
    "text": lambda source: sa.select(source).where(sa.text("id = 2 OR id = 4 OR id = 6")),
}


@pytest.mark.parametrize("base", BUMPS)
@pytest.mark.parametrize("shape", COLLECTIONS)
def test_filters_and_joins_reach_each_matching_row_once(shape, base, url, table):
    class Filtered(base):
        def collection(self):
            return COLLECTIONS[shape](Item if base is BumpObjects else items)

    table.fill(7)
    table.execute(notes.insert(), [{"item_id": i} for i in (2, 2, 2, 4, 6, 6)])
    summary = run_backfill(Filtered, url, batch_size=2)
    assert (summary.total, summary.processed, table.column()) == (3, 3, [0, 1, 0, 1, 0, 1, 0])


def test_eager_loading_and_selected_columns(url, table):
    class Count(BumpObjects):
        def collection(self):
            return sa.select(Item).options(orm.joinedload(Item.notes))

        def process(self, item):
            item.n = len(item.notes)

    class Columns(BumpRows):
        name = "columns"

        def collection(self):
            return sa.select(Note.item_id).join(Item).where(Item.n == 2)

        def process(self, row):
            return {"text": repr(tuple(row))}

    table.fill(3)
    table.execute(notes.insert(), [{"item_id": i} for i in (2, 2, 3)])
    run_backfill(Count, url, batch_size=2)
    run_backfill(Columns, url)
    assert table.column() == [0, 2, 1]
    assert table.execute("SELECT text FROM notes ORDER BY id") == [("(2,)",), ("(2,)",), ("note",)]


@pytest.mark.parametrize("kind", [RowBackfill, BatchBackfill])
def test_single_table_inheritance_keeps_to_its_class(kind, url, engine):
    class Base(orm.DeclarativeBase):
        pass

    class Animal(Base):
        __tablename__ = "animals"
        id = orm.mapped_column(sa.Integer, primary_key=True)
        kind = orm.mapped_column(sa.String(9))
        n = orm.mapped_column(sa.Integer, default=0)
        __mapper_args__ = {"polymorphic_on": kind, "polymorphic_identity": "animal"}

    class Cat(Animal):
        __mapper_args__ = {"polymorphic_identity": "cat"}

    class Cats(bump(Animal.__table__, kind=kind)):
        def collection(self):
            return sa.select(Cat)

    Base.metadata.create_all(engine)
    with orm.Session(engine) as session, session.begin():
        session.add_all([Cat(id=1), Animal(id=2), Cat(id=3)])
    assert run_backfill(Cats, url).total == 2
    assert sorted(counts(engine, Animal.__table__)) == [0, 1, 1]


def test_a_gap_in_the_keys_costs_a_handful_of_queries(url, table):
    class Sparse(BumpRows):
        def collection(self):
            return sa.select(items).where(items.c.n == 0)

    table.fill([1, 2, 900_000], n=lambda i: int(i < 3))
    with statements() as seen:
        run_backfill(Sparse, url, batch_size=2)
    assert table.column() == [1, 1, 1]
    assert sum("FROM items" in statement for statement in seen) < 12


def test_an_unindexed_sparse_filter_is_searched_in_bounded_steps(url, table, monkeypatch):
    class Sparse(BumpBatches):
        def collection(self):
            return sa.select(items).where(items.c.name == "rare")

    monkeypatch.setattr("backfill_dagster.database.reading.windows.SCAN_ROWS", 100)
    table.fill(1000, name=lambda i: "rare" if i in {100, 101, 1000} else "common")
    with statements() as seen:
        assert run_backfill(Sparse, url, batch_size=2).processed == 3
    assert sum(statement.startswith("UPDATE items") for statement in seen) >= 10
    assert sum(table.column()) == 3


def test_rows_added_after_the_start_are_left_alone(url, table):
    table.fill(4)
    run_backfill(BumpRows, url, batch_size=2, max_batches=1)
    table.fill([5])
    run_backfill(BumpRows, url)
    assert table.column() == [1, 1, 1, 1, 0]


@pytest.mark.parametrize("base", [BumpObjects, BumpBatches])
def test_a_long_id_list_is_not_sent_with_every_batch(base, url, table):
    class Listed(base):
        class Params(pydantic.BaseModel):
            ids: Ids

        def collection(self):
            return sa.select(Item).where(Item.id.in_(self.params.ids), Item.n == 0)

    table.fill(3000)
    with statements() as seen:
        summary = run_backfill(Listed, url, params={"ids": list(range(2, 140_001, 2))}, batch_size=100)
    assert table.column() == [0, 1] * 1500
    assert len(summary.unmatched_ids["ids"]) == 70_000 - 1500
    assert sum(len(statement) > 100_000 for statement in seen) <= 5


def test_ids_that_match_no_row_are_listed(url, table):
    class Listed(BumpRows):
        class Params(pydantic.BaseModel):
            slugs: Ids[str]

        def collection(self):
            return sa.select(items).where(items.c.slug.in_(self.params.slugs))

    table.fill(2, slug=lambda i: ["0042", "43"][i - 1])
    upload = '\ufeffid,note\r\n0042,"two\r\nlines"\r\n0043,x'.encode()
    summary = run_backfill(Listed, url, params={"slugs": upload})
    assert (table.column(), summary.unmatched_ids) == ([1, 0], {"slugs": ["0043"]})


def rows_read(connection):
    """A counter of the server's own work."""
    if connection.dialect.name == "mysql":
        status = connection.exec_driver_sql("SHOW SESSION STATUS LIKE 'Handler_read%%'")
        return sum(int(value) for _, value in status)
    if connection.dialect.name == "postgresql":
        return connection.scalar(sa.text("SELECT pg_stat_get_xact_blocks_fetched('walked_pkey'::regclass)"))
    return connection.info["steps"]


def test_the_last_batch_of_a_composite_key_reads_as_little_as_the_first(url, engine):
    table = make(engine, [{"a": 0, "b": 0}], *(sa.Column(n, sa.Integer, primary_key=True) for n in "ab"))
    with engine.begin() as connection:
        connection.execute(table.insert(), [{"a": 1, "b": b} for b in range(1, 1000)])
        for step in (1, 2, 4, 8, 16, 32, 64):
            copies = sa.select(table.c.a, table.c.b + step * 1000, table.c.n)
            connection.execute(table.insert().from_select(["a", "b", "n"], copies))
        copies = sa.select(table.c.a + 2, table.c.b, table.c.n).where(table.c.b < 72_000)
        connection.execute(table.insert().from_select(["a", "b", "n"], copies))
    costs = []

    class Measured(bump(table, kind=BatchBackfill)):
        def before_batch(self):
            connection = self.session.connection()
            if connection.dialect.name == "sqlite" and "steps" not in connection.info:
                info = connection.info
                info["steps"] = 0
                connection.connection.set_progress_handler(lambda: info.update(steps=info["steps"] + 1), 100)
            self.before = rows_read(connection)

        def process_batch(self, batch):
            batch.update(n=1)

        def after_batch(self):
            costs.append(rows_read(self.session.connection()) - self.before)

    assert run_backfill(Measured, url, batch_size=5000).processed == 200_000
    assert len(costs) >= 40
    assert max(costs[-3:]) < 2 * costs[0]


def test_a_table_large_enough_to_be_explained_may_have_a_typed_id(url, engine):
    rows = [{"id": uuid.UUID(int=i)} for i in range(6000)]
    table = make(engine, rows, sa.Column("id", sa.Uuid, primary_key=True))
    assert run_backfill(bump(table), url).processed == 6000
