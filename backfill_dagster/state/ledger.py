"""The record of which rows' effects have been claimed and confirmed. Pruning never touches it."""

from __future__ import annotations

import hashlib
import json
import uuid
from collections.abc import Sequence

import sqlalchemy as sa

from backfill_dagster.database import keys
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.state.columns import now
from backfill_dagster.state.failures import chunks
from backfill_dagster.state.runs import Run
from backfill_dagster.state.tables import ledger


class Ledger:
    def __init__(self, run: Run, ledger_scope: str) -> None:
        self._run_id = run.id
        # Receivers remember the idempotency keys made from this, so its form must never change.
        spanned = [run.name, run.tenant, run.id if ledger_scope == "run" else ""]
        self._scope = hashlib.sha256(json.dumps(spanned).encode()).hexdigest()[:32]

    def idempotency_key(self, identity: KeyValue) -> str:
        return str(uuid.uuid5(uuid.UUID(self._scope), keys.digest(identity)))

    def confirmed(self, connection: sa.Connection, identities: Sequence[KeyValue]) -> dict[KeyValue, bool]:
        """For each of these rows that has been claimed, whether its effect is known to have happened."""
        by_digest = {keys.digest(identity): identity for identity in identities}
        select = sa.select(ledger.c.key_digest, ledger.c.confirmed).where(
            ledger.c.scope_digest == self._scope
        )
        return {
            by_digest[digest]: confirmed
            for chunk in chunks(list(by_digest))
            for digest, confirmed in connection.execute(select.where(ledger.c.key_digest.in_(chunk)))
        }

    def claim(self, connection: sa.Connection, identity: KeyValue) -> None:
        entry = {"scope_digest": self._scope, "key_digest": keys.digest(identity), "run_id": self._run_id}
        connection.execute(ledger.insert(), {**entry, "confirmed": False, "claimed_at": now()})

    def confirm(self, connection: sa.Connection, identity: KeyValue) -> None:
        connection.execute(ledger.update().where(self._entry(identity)).values(confirmed=True))

    def release(self, connection: sa.Connection, identity: KeyValue) -> None:
        connection.execute(ledger.delete().where(self._entry(identity), sa.not_(ledger.c.confirmed)))

    def _entry(self, identity: KeyValue) -> sa.ColumnElement[bool]:
        return sa.and_(ledger.c.scope_digest == self._scope, ledger.c.key_digest == keys.digest(identity))
