"""Work that cannot be rolled back: `backfill run order_receipts --param "order_ids=5, 10, 15"`."""

from typing import Any, Literal

import pydantic
import sqlalchemy as sa

from backfill_dagster import EffectBackfill, Ids
from backfills.schema import Order, User, now

WORDING = {
    "formal": "Dear {name},\n\nWe confirm the refund of order {order}.",
    "friendly": "Hi {name}!\n\nThe money for order {order} is on its way back to you.",
}


class OrderReceipts(EffectBackfill):
    """Re-issue refund receipts."""

    name = "order_receipts"
    operator_runnable = True
    recurring = True
    required_resource_keys = ("mailer",)

    class Params(pydantic.BaseModel):
        order_ids: Ids = pydantic.Field(
            title="Order IDs", description="Refunded orders that have no receipt yet.", max_length=50_000
        )
        tone: Literal["formal", "friendly"] = "formal"

    params: Params

    def collection(self) -> sa.Select[Any]:
        return sa.select(Order).where(
            Order.id.in_(self.params.order_ids), Order.status == "refunded", Order.receipt_sent_at.is_(None)
        )

    def perform(self, order: Order) -> None:
        user = self.session.get_one(User, order.user_id)
        self.resources.mailer.send(
            to=user.email,
            subject=f"Your refund for order {order.id}",
            body=WORDING[self.params.tone].format(name=user.name, order=order.id),
            key=self.idempotency_key(order),
        )
        order.receipt_sent_at = now()
