"""On a schedule: Dagster's daemon launches it every night, and `backfill run expire_tokens` at once."""

from typing import Any

import sqlalchemy as sa

from backfill_dagster import Batch, BatchBackfill
from backfills.schema import User, now


class ExpireTokens(BatchBackfill):
    """Clear password-reset tokens that have expired."""

    name = "expire_tokens"
    recurring = True
    cron = "30 3 * * *"

    def collection(self) -> sa.Select[Any]:
        return sa.select(User).where(User.reset_expires_at < now())

    def process_batch(self, batch: Batch) -> None:
        batch.update(reset_token=None, reset_expires_at=None)
