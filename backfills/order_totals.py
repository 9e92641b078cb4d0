"""A run for each tenant: `backfill run order_totals --all-tenants`, or `--tenant north`."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from backfill_dagster import Batch, BatchBackfill
from backfills.schema import Order, OrderItem


class OrderTotals(BatchBackfill):
    """Store each order's total, shop by shop."""

    name = "order_totals"

    def tenants(self) -> Iterable[str]:
        return self.session.scalars(sa.select(Order.shop).distinct().order_by(Order.shop))

    def collection(self) -> sa.Select[Any]:
        return sa.select(Order).where(Order.shop == self.tenant, Order.total_cents.is_(None))

    def process_batch(self, batch: Batch) -> None:
        total = sa.select(sa.func.sum(OrderItem.cents)).where(OrderItem.order_id == Order.id)
        batch.update(total_cents=sa.func.coalesce(total.scalar_subquery(), 0))
