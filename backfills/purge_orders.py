"""SQL for each batch: `backfill run purge_orders`."""

from typing import Any

import sqlalchemy as sa

from backfill_dagster import Batch, BatchBackfill
from backfills.schema import Order, OrderItem


class PurgeOrders(BatchBackfill):
    """Delete abandoned orders and their items."""

    name = "purge_orders"

    def collection(self) -> sa.Select[Any]:
        return sa.select(Order).where(Order.status == "abandoned")

    def process_batch(self, batch: Batch) -> None:
        self.session.execute(sa.delete(OrderItem).where(OrderItem.order_id.in_(batch.keys)))
        batch.delete()
