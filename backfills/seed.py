"""Creates and fills the demo tables. It never drops, updates or deletes anything."""

import os
from collections.abc import Iterator
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any

import click
import sqlalchemy as sa

from backfill_dagster import Refused
from backfill_dagster.database.connect import Databases, dialect_for
from backfills.schema import DEFAULT_URL, Base, Order, OrderItem, User, now

SHOPS = ["north", "south", "west"]
STATUSES = ["paid", "paid", "paid", "abandoned", "refunded"]
Rows = Iterator[dict[str, Any]]


@click.command(help=__doc__)
@click.option("--users", type=click.IntRange(10), default=300_000, help="One order comes with every ten.")
def main(users: int) -> None:
    try:
        click.echo(seed(os.environ.get("DATABASE_URL") or DEFAULT_URL, users))
    except Refused as refusal:
        raise click.ClickException(str(refusal)) from None


def seed(url: str, users: int) -> str:
    address, orders = dialect_for(url).url, users // 10
    if address.get_backend_name() == "sqlite" and address.database:
        Path(address.database).touch()
    with Databases() as databases, (database := databases.get(url)).writing() as connection:
        _refuse_strangers(connection)
        Base.metadata.create_all(connection)
        if connection.scalar(sa.select(User.id).limit(1)):
            return f"{database} is seeded already. To start over, delete it or name another in DATABASE_URL."
        for model, rows in ((User, _users(users)), (Order, _orders(orders)), (OrderItem, _items(orders))):
            while chunk := list(islice(rows, 10_000)):
                connection.execute(sa.insert(model), chunk)
    return f"Seeded {database} with {users:,} users and {orders:,} orders."


def _refuse_strangers(connection: sa.Connection) -> None:
    inspector = sa.inspect(connection)
    for table in filter(inspector.has_table, Base.metadata.tables):
        if "made_by_demo_seed" not in {column["name"] for column in inspector.get_columns(table)}:
            raise Refused(
                f"The table {table} is not the demo's, so nothing was changed. "
                "Name another database in DATABASE_URL, or unset it to use demo.db."
            )


def _users(count: int) -> Rows:
    yesterday, tomorrow = now() - timedelta(days=1), now() + timedelta(days=1)
    for n in range(1, count + 1):
        expires = {0: yesterday, 1: tomorrow}.get(n % 20)
        yield {
            "id": n,
            "name": f"Café Customer {n}",
            "email": f"customer{n}@example.com",
            "reset_token": expires and f"token-{n}",
            "reset_expires_at": expires,
        }


def _orders(count: int) -> Rows:
    for n in range(1, count + 1):
        yield {"id": n, "user_id": n, "shop": SHOPS[n % 3], "status": STATUSES[(n - 1) % 5]}


def _items(orders: int) -> Rows:
    for n in range(2 * orders):
        yield {"id": n + 1, "order_id": n // 2 + 1, "cents": 250 * (n % 7 + 1)}


if __name__ == "__main__":
    main()
