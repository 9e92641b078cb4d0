"""Handlers that reach beyond their row, against the loops that people write by hand."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster import RowBackfill
from benchmarks.data import Bench, numbers
from benchmarks.timing import Job, product, rate, timed
from tests.support import engine_for

Change = Callable[[orm.Session, Any], None]

ORDERS_PER_CUSTOMER = 2
ITEMS_PER_ORDER = 3


class Base(orm.DeclarativeBase):
    id = orm.mapped_column(sa.Integer, primary_key=True)


class Region(Base):
    __tablename__ = "regions"
    rate = orm.mapped_column(sa.Integer)


class Customer(Base):
    __tablename__ = "customers"
    region_id = orm.mapped_column(sa.ForeignKey(Region.id), index=True)
    score = orm.mapped_column(sa.Integer)
    region = orm.relationship(Region)


class Order(Base):
    __tablename__ = "orders"
    customer_id = orm.mapped_column(sa.ForeignKey(Customer.id), index=True)
    total = orm.mapped_column(sa.Integer)
    n = orm.mapped_column(sa.Integer)
    customer = orm.relationship(Customer)
    items = orm.relationship("Item")


class Item(Base):
    __tablename__ = "items"
    order_id = orm.mapped_column(sa.ForeignKey(Order.id), index=True)
    price = orm.mapped_column(sa.Integer)


class Audit(Base):
    __tablename__ = "audits"
    order_id = orm.mapped_column(sa.Integer)
    note = orm.mapped_column(sa.String(40))


def reads_customer(_session: orm.Session, order: Order) -> None:
    order.total = order.customer.score


def sums_items(_session: orm.Session, order: Order) -> None:
    order.total = sum(item.price for item in order.items)


def reads_region(_session: orm.Session, order: Order) -> None:
    order.total = order.customer.region.rate


def adds_audit(session: orm.Session, order: Order) -> None:
    session.add(Audit(order_id=order.id, note="seen"))


def inserts_by_sql(session: orm.Session, order: Order) -> None:
    session.execute(Audit.__table__.insert(), {"order_id": order.id, "note": "seen"})


def changes_customer(_session: orm.Session, order: Order) -> None:
    order.customer.score += 1


def changes_items(_session: orm.Session, order: Order) -> None:
    for item in order.items:
        item.price += 1


def handle(change: Change, session: orm.Session, order: Order) -> None:
    change(session, order)
    order.n += 1


def reference_loop(change: Change, url: str) -> None:
    engine = engine_for(url)
    with engine.connect() as connection:
        ids = connection.scalars(sa.select(Order.id).order_by(Order.id)).all()
    for order_id in ids:
        with orm.Session(engine) as session, session.begin():
            handle(change, session, session.get_one(Order, order_id, with_for_update=True))


def lazy_loop(change: Change, url: str, options: Sequence[Any] = ()) -> None:
    """With options it is the tuned loop."""
    engine, cursor = engine_for(url), 0
    while True:
        with orm.Session(engine) as session, session.begin():
            due = sa.select(Order).where(Order.id > cursor).order_by(Order.id).limit(1000)
            if not (batch := session.scalars(due.options(*options)).all()):
                return
            cursor = batch[-1].id
            for order in batch:
                handle(change, session, order)


def backfill(change: Change) -> Job:
    class Orders(RowBackfill):
        name = "orders"

        def collection(self) -> sa.Select[Any]:
            return sa.select(Order)

        def process(self, order: Order) -> None:
            handle(change, self.session, order)

    return product(Orders)


@dataclass(frozen=True)
class Entry:
    job: Job
    rows: int  # The slow ones get fewer, and are compared by rate.


def entries() -> Iterator[tuple[str, dict[str, Entry]]]:
    for change, option in (
        (reads_customer, orm.selectinload(Order.customer)),
        (sums_items, orm.selectinload(Order.items)),
        (reads_region, orm.selectinload(Order.customer).selectinload(Customer.region)),
    ):
        loops = {
            "lazy loop": Entry(partial(lazy_loop, change), 3_000),
            "tuned loop": Entry(partial(lazy_loop, change, options=[option]), 15_000),
        }
        yield change.__name__, {"product": Entry(backfill(change), 40_000), **loops}
    lazy = Entry(partial(lazy_loop, adds_audit), 10_000)
    yield adds_audit.__name__, {"product": Entry(backfill(adds_audit), 40_000), "lazy loop": lazy}
    for change in (inserts_by_sql, changes_customer, changes_items):
        reference = Entry(partial(reference_loop, change), 1_500)
        yield change.__name__, {"product": Entry(backfill(change), 5_000), "reference loop": reference}


def rows_per_second(bench: Bench, entry: Entry) -> float:
    bench.clear()
    Base.metadata.create_all(bench.engine)
    customers = entry.rows // ORDERS_PER_CUSTOMER
    for cls, rows, values in (
        (Region, 200, lambda i: {"rate": i}),
        (Customer, customers, lambda i: {"region_id": i % 200 + 1, "score": i}),
        (Order, entry.rows, lambda i: {"customer_id": i * 7919 % customers + 1, "n": sa.literal(0)}),
        (Item, entry.rows * ITEMS_PER_ORDER, lambda i: {"order_id": i % entry.rows + 1, "price": i % 97}),
    ):
        i = numbers(rows).c.i
        columns = {"id": i} | {name: value.label(name) for name, value in values(i).items()}
        bench.execute(sa.insert(cls).from_select(list(columns), sa.select(*columns.values()).order_by(i)))
        bench.settle(cls.__table__)
    seconds = timed(entry.job, bench.url).seconds
    bench.expect_changed(entry.rows, Order.__table__)
    return entry.rows / seconds


def related(bench: Bench, repeats: int) -> Iterator[str]:
    for name, contest in entries():
        rounds = [
            {who: rows_per_second(bench, entry) for who, entry in contest.items()} for _ in range(repeats)
        ]
        ours, *loops = ([found[who] for found in rounds] for who in contest)
        against = (
            f"{statistics.median(ours) / statistics.median(rates):.2f}x the {who} ({rate(rates)})"
            for who, rates in zip(list(contest)[1:], loops, strict=True)
        )
        yield f"{name.replace('_', ' ')}: {rate(ours)} = {', '.join(against)}"
