"""Finds the first rows that a real run would work on. This takes no locks."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from backfill_dagster.database import faults
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.windows import Window, windows_for
from backfill_dagster.dry_run.outlook import Stretch
from backfill_dagster.dry_run.rehearsal import Rehearsal

SECONDS = 1.5
LEDGER_SECONDS = 0.5  # for counting skipped rows, once there are enough to try
WANTED = 200
LEDGER_WINDOW = 2_000


@dataclass
class Scouted:
    rows: list[tuple[KeyValue, Window]] = field(default_factory=list)  # each with a window of its own
    stretches: list[Stretch] = field(default_factory=list)  # from the first window that has a row
    in_ledger: int = 0


def scout(rehearsal: Rehearsal) -> Scouted:
    found, outlook, collection = Scouted(), rehearsal.outlook, rehearsal.collection
    ledger = rehearsal.ledger if rehearsal.target.store.version() else None
    retries_doubts = getattr(rehearsal.backfill, "idempotent", False)
    started = time.monotonic()
    for position, (first, last) in enumerate(outlook.stretches):
        windows, cursor, ended = windows_for(collection, last), first, False
        while not ended:
            elapsed, enough = time.monotonic() - started, len(found.rows) >= max(1, outlook.settings.samples)
            seen_all = outlook.count.exact and len(found.rows) + found.in_ledger >= outlook.count.rows
            if seen_all or (enough and (not ledger or elapsed > LEDGER_SECONDS)):
                return found
            try:
                if elapsed > SECONDS:
                    raise TimeoutError(f"gave up after {SECONDS:g} s")
                with rehearsal.database.reading(replace(rehearsal.limits, lock=SECONDS)) as connection:
                    window = windows.after(connection, cursor, LEDGER_WINDOW if ledger else WANTED)
                    identities = list(dict.fromkeys(map(tuple, connection.execute(window.identities))))
                    claimed = ledger.confirmed(connection, identities) if ledger else {}
            except (TimeoutError, sa.exc.DBAPIError) as error:
                if elapsed <= SECONDS and faults.classify(rehearsal.dialect, error) not in faults.PASSING:
                    raise
                rehearsal.warn(
                    f"The search for rows to try was cut off ({rehearsal.target.describe(error)})."
                )
                return found
            due = [i for i in identities if i not in claimed or (retries_doubts and not claimed[i])]
            found.in_ledger += len(identities) - len(due)
            if due and not found.rows:
                found.stretches = [(cursor, last), *outlook.stretches[position + 1 :]]
            found.rows += [
                (identity, replace(window, bounds=collection.identity.equal_to(identity), size=1))
                for identity in due[: WANTED - len(found.rows)]
            ]
            cursor, ended = window.upper, window.last
    return found
