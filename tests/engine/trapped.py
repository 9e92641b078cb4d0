"""Backfills that a worker process can be made to stop in."""

import os
import smtplib

import sqlalchemy as sa

from backfill_dagster import EffectBackfill
from tests.support.items import BumpBatches, BumpObjects, BumpRows, Item, items
from tests.support.workers import trap


class Traps:
    batch_size = 10

    def before_batch(self):
        trap(f"before {self._written()}")

    def after_batch(self):
        trap(f"after {self._written()}")

    def _written(self):
        return self.session.scalar(sa.select(sa.func.sum(items.c.n)))


class Objects(Traps, BumpObjects):
    pass


class Rows(Traps, BumpRows):
    pass


class PlainLane:
    def process(self, row):
        self.session.flush()
        trap(f"row {row.id}")
        return super().process(row)


class PlainObjects(PlainLane, Objects):
    pass


class PlainRows(PlainLane, Rows):
    pass


class Batches(Traps, BumpBatches):
    pass


class Mail(EffectBackfill):
    name = "mail"

    def collection(self):
        return sa.select(Item)

    def perform(self, item):
        self._trap_at_commit(item)
        trap(f"claimed {item.id}")
        with smtplib.SMTP("127.0.0.1", int(os.environ["SMTP_PORT"]), local_hostname="test") as server:
            server.sendmail("a@example.com", "b@example.com", f"{item.id} {self.idempotency_key(item)}")
        trap(f"sent {item.id}")
        item.n += 1

    def _trap_at_commit(self, item):
        """The next three commits are this row's confirmation, the next row's claim, and what follows."""
        points = [f"confirming {item.id}", f"claiming {item.id + 1}"]
        sa.event.listen(self.session.get_bind(), "commit", lambda _: points and trap(points.pop(0)))


class IdempotentMail(Mail):
    idempotent = True
