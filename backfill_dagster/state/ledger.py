"""The record of which rows' effects have been claimed and confirmed. Pruning never touches it.

A claim is stored under the digest of the key's values, in the order in which its run had the key's columns.
A model may declare them in another order later, so a row is looked for in every order that a run has had.
Each later order has a scope of its own, where (1, 2) cannot be taken for the row that was (1, 2) before.
"""

import hashlib
import json
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from backfill_dagster.database import keys
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.state.bulk import insert_many, with_digests
from backfill_dagster.state.columns import now
from backfill_dagster.state.runs import Run
from backfill_dagster.state.tables import ledger, runs

Order = tuple[str, ...]

_IN_SCOPE = ledger.c.scope_digest == sa.bindparam("scope")
_SELECT = sa.select(ledger.c.key_digest, ledger.c.confirmed, ledger.c.run_id).where(_IN_SCOPE)
_CONFIRM = ledger.update().where(_IN_SCOPE).values(confirmed=sa.true())
_RELEASE = ledger.delete().where(_IN_SCOPE, sa.not_(ledger.c.confirmed))


class Claim(NamedTuple):
    scope: str
    digest: str
    confirmed: bool  # Its effect is known to have happened.
    run_id: str

    @property
    def idempotency_key(self) -> str:
        return str(uuid.uuid5(uuid.UUID(self.scope), self.digest))


class Ledger:
    def __init__(self, run: Run, ledger_scope: str) -> None:
        self._run, self._order = run, _order_in(run.signature)
        # Receivers remember the idempotency keys made from this, so its form must never change.
        self._scope = _digest([run.name, run.tenant, run.id if ledger_scope == "run" else ""])
        self._own_scope = self._scope
        # The order of each run that has this key's columns, oldest first.
        self._orders: dict[str, Order] | None = None if len(self._order) > 1 and ledger_scope != "run" else {}

    def find(self, connection: sa.Connection, identities: Sequence[KeyValue]) -> dict[KeyValue, Claim]:
        """The claims that these rows have. A confirmed one counts before any other."""
        orders, found = self._read_orders(connection), dict[KeyValue, Claim]()
        for order in dict.fromkeys([*orders.values(), self._order]):
            positions = [self._order.index(name) for name in order]
            by_digest = {keys.digest(tuple([row[at] for at in positions])): row for row in identities}
            for scope in dict.fromkeys([self._scope, self._scope_of(order)]):
                for result in with_digests(connection, _SELECT, ledger, list(by_digest), scope=scope):
                    for digest, confirmed, run_id in result:
                        if orders.get(run_id, order) == order and (
                            confirmed or by_digest[digest] not in found
                        ):
                            found[by_digest[digest]] = Claim(scope, digest, confirmed, run_id)
        return found

    def new_claim(self, digest: str) -> Claim:
        """For a row that `find` has no claim for."""
        return Claim(self._own_scope, digest, False, self._run.id)

    def claim(self, connection: sa.Connection, claims: Sequence[Claim]) -> None:
        shared = {"scope_digest": self._own_scope, "run_id": self._run.id, "confirmed": False}
        digests = [claim.digest for claim in claims]
        insert_many(connection, ledger, shared | {"claimed_at": now()}, {"key_digest": digests})

    def confirm(self, connection: sa.Connection, claims: Sequence[Claim]) -> None:
        _change(connection, _CONFIRM, claims)

    def release(self, connection: sa.Connection, claims: Sequence[Claim]) -> None:
        _change(connection, _RELEASE, claims)

    def _read_orders(self, connection: sa.Connection) -> dict[str, Order]:
        if self._orders is None:
            select = sa.select(runs.c.id, runs.c.signature).order_by(runs.c.number)
            select = select.where(runs.c.name == self._run.name, runs.c.tenant == self._run.tenant)
            orders = {run_id: _order_in(signature) for run_id, signature in connection.execute(select)}
            self._orders = {run_id: o for run_id, o in orders.items() if set(o) == set(self._order)}
            self._own_scope = self._scope_of(self._order)
        return self._orders

    def _scope_of(self, order: Order) -> str:
        first = next(iter((self._orders or {}).values()), order)
        return self._scope if order == first else _digest([self._scope, *order])


def _change(connection: sa.Connection, statement: Any, claims: Sequence[Claim]) -> None:
    for scope in {claim.scope for claim in claims}:
        with_digests(
            connection, statement, ledger, [c.digest for c in claims if c.scope == scope], scope=scope
        )


def _order_in(signature: str) -> Order:
    return tuple(name.lower() for name in json.loads(signature)["identity"])


def _digest(parts: list[str]) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
