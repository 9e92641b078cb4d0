"""Finds the first rows that a real run would work on. This takes no locks."""

import time
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from backfill_dagster.database import faults
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.windows import Window, windows_for
from backfill_dagster.dry_run.remaining_work import Stretch
from backfill_dagster.dry_run.runner import DryRunner

SECONDS = 1.5
LEDGER_SECONDS = 0.5  # for counting skipped rows, once there are enough to try
WANTED = 200
LEDGER_WINDOW = 2_000


@dataclass
class SampleRows:
    rows: list[tuple[KeyValue, Window]] = field(default_factory=list)  # each with a window of its own
    stretches: list[Stretch] = field(default_factory=list)  # from the first window that has a row
    in_ledger: int = 0


def find_sample_rows(runner: DryRunner) -> SampleRows:
    found, remaining, collection = SampleRows(), runner.remaining, runner.collection
    ledger = runner.ledger if runner.target.store.version() else None
    retries_doubts = getattr(runner.backfill, "idempotent", False)
    started = time.monotonic()
    for position, (first, last) in enumerate(remaining.stretches):
        windows, cursor, ended = windows_for(collection, last), first, False
        while not ended:
            elapsed, enough = time.monotonic() - started, len(found.rows) >= max(1, runner.settings.samples)
            seen_all = remaining.count.exact and len(found.rows) + found.in_ledger >= remaining.count.rows
            if seen_all or (enough and (not ledger or elapsed > LEDGER_SECONDS)):
                return found
            try:
                if elapsed > SECONDS:
                    raise TimeoutError(f"gave up after {SECONDS:g} s")
                with collection.reading(runner.database, replace(runner.limits, lock=SECONDS)) as connection:
                    window = windows.after(connection, cursor, LEDGER_WINDOW if ledger else WANTED)
                    identities = list(dict.fromkeys(map(tuple, connection.execute(window.identities))))
                    claimed = ledger.find(connection, identities) if ledger else {}
            except (TimeoutError, sa.exc.DBAPIError) as error:
                if elapsed <= SECONDS and faults.classify(runner.dialect, error) not in faults.PASSING:
                    raise
                runner.warn(f"The search for rows to try was cut off ({runner.target.describe(error)}).")
                return found
            due = [i for i in identities if i not in claimed or (retries_doubts and not claimed[i].confirmed)]
            found.in_ledger += len(identities) - len(due)
            if due and not found.rows:
                found.stretches = [(cursor, last), *remaining.stretches[position + 1 :]]
            found.rows += [
                (identity, replace(window, bounds=collection.identity.equal_to(identity), size=1))
                for identity in due[: WANTED - len(found.rows)]
            ]
            cursor, ended = window.upper, window.last
    return found
