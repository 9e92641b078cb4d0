"""The lists of failed rows and rows in doubt that people see, across all the runs of a scope.

A row in doubt is listed until a person settles it, whatever became of its run. A failed row is not listed
once its run is abandoned, unless a person released it: that effect is known to be owed.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from backfill_dagster.advice import NextStep
from backfill_dagster.database import keys
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.errors import InvalidInput
from backfill_dagster.privacy import scrub
from backfill_dagster.state.bulk import chunks
from backfill_dagster.state.connection import Condition, StateConnection, in_scope
from backfill_dagster.state.counters import Counters
from backfill_dagster.state.failures import label
from backfill_dagster.state.ledger import Ledger
from backfill_dagster.state.runs import IS_LATEST, Run, Runs
from backfill_dagster.state.shards import Shards
from backfill_dagster.state.tables import failures, runs, shards
from backfill_dagster.status import Scope, Status

RowsByRun = list[tuple[Run, dict[KeyValue, int]]]  # each row with its attempts so far, oldest run first


@dataclass(frozen=True)
class FailedRow:
    run_id: str
    key: str
    error: str
    trace: str
    attempts: int
    failed_at: datetime
    in_doubt: bool


@dataclass
class LeftBehind:
    by_earlier_runs: int = 0
    by_cancelled_latest: int = 0


class FailedRows:
    """`shared_ledger` says that the scope's runs share their claims, so their doubts about a row are one."""

    def __init__(self, state: StateConnection) -> None:
        self._state, self._runs, self._shards = state, Runs(state), Shards(state)

    def page(
        self, scope: Scope, *, in_doubt: bool, shared_ledger: bool, limit: int | None, offset: int
    ) -> list[FailedRow]:
        listed = self._listed(scope, self._runs_with_rows(scope, in_doubt), in_doubt, shared_ledger)
        order, key = [failures.c.failed_at, failures.c.key_digest], [failures.c.run_id, failures.c.key_digest]
        # The keys first, so that a late page does not read the traces of all the rows before it.
        chosen = sa.select(*key).where(listed).order_by(*order).limit(limit).offset(offset).subquery()
        joined = failures.join(chosen, sa.and_(*(column == chosen.c[column.name] for column in key)))
        found = self._state.rows(self._state.select(failures).select_from(joined).order_by(*order))
        identities = {row.row_key: keys.decode(row.row_key) for row in found}
        printed = Counter(map(label, identities.values()))
        names = {text: label(i) if printed[label(i)] == 1 else _exact(i) for text, i in identities.items()}
        return [
            FailedRow(r.run_id, names[r.row_key], r.error, r.trace, r.attempts, r.failed_at, r.in_doubt)
            for r in found
        ]

    def counts(self, scope: Scope, *, shared_ledger: bool) -> Counters:
        """The length of each list. A run's counter stands in for its failed rows, which may be millions."""

        def count(found: Sequence[Run], in_doubt: bool) -> int:
            if not found:
                return 0
            listed = self._listed(scope, found, in_doubt, shared_ledger)
            return int(self._state.rows(sa.select(sa.func.count()).select_from(failures).where(listed))[0][0])

        with_failed = self._runs_with_rows(scope, in_doubt=False)
        failed = sum(self._shards.total(run.id).failed for run in with_failed if not run.abandoned)
        failed += count([run for run in with_failed if run.abandoned], in_doubt=False)
        return Counters(
            failed=failed, in_doubt=count(self._runs_with_rows(scope, in_doubt=True), in_doubt=True)
        )

    def of_ended_runs(self, shared_ledgers: Collection[str]) -> dict[Scope, LeftBehind]:
        """For every scope, the listed rows of runs that no launch will continue."""
        # The counters find the few runs that matter, without a search through every failed row.
        counted = sa.exists().where(
            shards.c.run_id == runs.c.id, (shards.c.failed != 0) | (shards.c.in_doubt != 0)
        )
        cancelled = runs.c.status == Status.CANCELLED.value
        select = sa.select(runs.c.id, IS_LATEST.label("is_latest")).where(counted, ~IS_LATEST | cancelled)
        if not (is_latest := dict(self._state.rows(select))):
            return {}
        in_doubt = failures.c.in_doubt == sa.true()
        listed = sa.or_(in_doubt, ~cancelled & (runs.c.superseded == sa.false()), self._released())
        repeated = sa.and_(in_doubt, runs.c.name.in_(shared_ledgers), _doubted_by_another(later=True))
        run = [runs.c.id, runs.c.name, runs.c.tenant]
        counts = sa.select(*run, sa.func.count()).join_from(runs, failures, failures.c.run_id == runs.c.id)
        counts = counts.where(failures.c.run_id.in_(list(is_latest)), listed, ~repeated).group_by(*run)
        found: dict[Scope, LeftBehind] = defaultdict(LeftBehind)
        for run_id, name, tenant, rows in self._state.rows(counts):
            left = found[Scope(name, tenant)]
            left.by_cancelled_latest += rows if is_latest[run_id] else 0
            left.by_earlier_runs += 0 if is_latest[run_id] else rows
        return found

    def choose(self, scope: Scope, labels: Sequence[str], *, in_doubt: bool) -> RowsByRun:
        """Every listed row, or those that the labels name. A label must name exactly one key."""
        chosen = [
            (run, self._attempts(self._listed(scope, [run], in_doubt, shared_ledger=False)))
            for run in self._runs_with_rows(scope, in_doubt)
        ]
        if labels:
            named = _named(scope, labels, {i for _, rows in chosen for i in rows}, in_doubt)
            chosen = [(run, {i: n for i, n in rows.items() if i in named}) for run, rows in chosen]
        return [(run, rows) for run, rows in chosen if rows]

    def keys_of(self, run_id: str) -> list[KeyValue]:
        return list(self._attempts(failures.c.run_id == run_id))

    def doubts_of(self, run_id: str) -> dict[KeyValue, int]:
        return self._attempts(sa.and_(failures.c.run_id == run_id, failures.c.in_doubt == sa.true()))

    def mark_released(self, run_id: str, identities: Sequence[KeyValue]) -> None:
        for chunk in chunks(list(map(keys.digest, identities))):
            named = [failures.c.run_id == run_id, failures.c.key_digest.in_(chunk)]
            self._state.write(failures.update().where(*named).values(released=True))

    def give_back_released(self, cancelled: Run) -> None:
        """List again the released rows that this run took over and never claimed."""
        taken, connection = failures.c.released == sa.false(), self._state.connection
        has_some = sa.exists().where(failures.c.run_id == runs.c.id, taken)
        for run in self._runs.where(
            in_scope(runs, cancelled.scope), runs.c.superseded == sa.true(), has_some
        ):
            rows = list(self._attempts(sa.and_(failures.c.run_id == run.id, taken)))
            # The state does not say which `ledger_scope` the class has.
            claims = Ledger(run, "backfill").find(connection, rows)
            if _without_direction(run.signature) == _without_direction(cancelled.signature):
                claims |= Ledger(cancelled, "run").find(connection, rows)
            self.mark_released(run.id, [identity for identity in rows if identity not in claims])

    def _attempts(self, which: Condition) -> dict[KeyValue, int]:
        found = self._state.rows(sa.select(failures.c.row_key, failures.c.attempts).where(which))
        return {keys.decode(row_key): attempts for row_key, attempts in found}

    def _runs_with_rows(self, scope: Scope, in_doubt: bool) -> list[Run]:
        has_rows = sa.exists().where(failures.c.run_id == runs.c.id, failures.c.in_doubt == in_doubt)
        return self._runs.where(in_scope(runs, scope), has_rows)[::-1]

    def _listed(self, scope: Scope, found: Sequence[Run], in_doubt: bool, shared_ledger: bool) -> Condition:
        conditions = [failures.c.run_id.in_([run.id for run in found]), failures.c.in_doubt == in_doubt]
        if not in_doubt and (abandoned := [run.id for run in found if run.abandoned]):
            conditions.append(sa.or_(failures.c.run_id.not_in(abandoned), self._released()))
        if in_doubt and shared_ledger and len(found) > 1:
            # The earliest entry is kept, since it has the error that caused the doubt.
            repeats = sa.exists().where(runs.c.id == failures.c.run_id, _doubted_by_another(later=False))
            conditions.append(~repeats)
        # A row whose effect a live worker is performing right now is not in doubt yet.
        if workers := [shard.worker for shard in self._shards.live(scope) if shard.in_flight]:
            conditions.append(sa.func.coalesce(failures.c.claimed_by, "").not_in(workers))
        return sa.and_(*conditions)

    def _released(self) -> Condition:
        if self._state.version > 1:
            return failures.c.released == sa.true()
        run = runs.alias()  # Version 1 marks them only by their error.
        current = sa.exists().where(run.c.id == failures.c.run_id, run.c.superseded == sa.false())
        return failures.c.error.startswith("Released by") & current.correlate(failures)


def _doubted_by_another(*, later: bool) -> Condition:
    """Whether a later or an earlier run of the same scope has this key in doubt too."""
    run, entry = runs.alias(), failures.alias()
    same_scope = sa.and_(run.c.name == runs.c.name, run.c.tenant == runs.c.tenant)
    order = run.c.number > runs.c.number if later else run.c.number < runs.c.number
    same_row = sa.and_(entry.c.run_id == run.c.id, entry.c.key_digest == failures.c.key_digest)
    found = sa.exists().where(same_scope, order, same_row, entry.c.in_doubt == sa.true())
    return found.correlate(runs, failures)


def _without_direction(signature: str) -> object:
    return json.loads(signature) | {"descending": None}


def _exact(identity: KeyValue) -> str:
    """A name for a key that prints like another, as 1 and '1' do."""
    return f"{label(identity)}#{keys.digest(identity)[:8]}"


def _named(scope: Scope, labels: Sequence[str], listed: set[KeyValue], in_doubt: bool) -> set[KeyValue]:
    """A key answers to its label and its exact name, and without its quotes where that is unambiguous."""
    by_name: dict[str, set[KeyValue]] = defaultdict(set)
    for identity in listed:
        for name in (label(identity), _exact(identity), scrub(keys.label(identity))):
            by_name[name].add(identity)
    step = NextStep.SETTLE_DOUBTS if in_doubt else NextStep.RETRY_FAILED_ROWS
    for text in labels:
        if not (found := by_name[text]):
            problem = f"{scope} has no row {'in doubt' if in_doubt else 'failed'} with the key {text}."
            raise InvalidInput(problem, advice=[scope.advice(step)])
        if len(found) > 1:
            names = sorted(label(i) if len(by_name[label(i)]) == 1 else _exact(i) for i in found)
            raise InvalidInput(f"Several keys of {scope} print as {text}. Name one: {' or '.join(names)}")
    return {identity for text in labels for identity in by_name[text]}
