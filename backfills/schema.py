"""The demo shop's tables, in demo.db or in the database that DATABASE_URL names."""

from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

DEFAULT_URL = str(sa.URL.create("sqlite", database=str(Path(__file__).parents[1] / "demo.db")))


def now() -> datetime:
    """The shop stores UTC without a zone."""
    return datetime.now(UTC).replace(tzinfo=None)


class Base(DeclarativeBase):
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False, sort_order=-1)
    made_by_demo_seed: Mapped[bool | None]  # its presence tells the seed's tables from anyone else's


class User(Base):
    __tablename__ = "demo_users"

    name: Mapped[str] = mapped_column(sa.String(80))
    email: Mapped[str] = mapped_column(sa.String(120))
    slug: Mapped[str | None] = mapped_column(sa.String(100))
    reset_token: Mapped[str | None] = mapped_column(sa.String(40))
    reset_expires_at: Mapped[datetime | None] = mapped_column(index=True)


class Order(Base):
    __tablename__ = "demo_orders"
    __table_args__ = (sa.Index("demo_orders_by_shop", "shop", "id"),)

    user_id: Mapped[int] = mapped_column(sa.ForeignKey(User.id))
    shop: Mapped[str] = mapped_column(sa.String(20))
    status: Mapped[str] = mapped_column(sa.String(20))
    total_cents: Mapped[int | None]
    receipt_sent_at: Mapped[datetime | None]


class OrderItem(Base):
    __tablename__ = "demo_order_items"

    order_id: Mapped[int] = mapped_column(sa.ForeignKey(Order.id), index=True)
    cents: Mapped[int]
