"""Makes each effect happen at most once: commit a claim, perform holding no lock, then settle.

A claim also lists the row as in doubt and moves the pass, so a kill leaves nothing to repair. A row whose
call is put off gets its claim undone, and the pass moves back to just before it. Rows beyond it that were
settled meanwhile are in the ledger or on the run's list, so a later batch knows to pass over them.

With quick calls one at a time, round trips set the pace. A step then first tries a shortcut: it assumes that
the shard's row is as the last step left it, which the checkpoint verifies, and it loads the rows that it
claims. If anything goes wrong, that is rolled back and the step is taken the plain way.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter

import sqlalchemy as sa

from backfill_dagster.database import keys
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.database.reading.windows import Window
from backfill_dagster.engine.batches.calls import Effect, Group
from backfill_dagster.engine.batches.catch_up import CatchUp
from backfill_dagster.engine.batches.effects import keys_in
from backfill_dagster.engine.batches.worker import BatchResult, Worker
from backfill_dagster.state import failures
from backfill_dagster.state.counters import Counters
from backfill_dagster.state.failures import Failure
from backfill_dagster.state.lease import Checkpoint
from backfill_dagster.state.ledger import Ledger

EARLIER_DOUBT = "An earlier run left this row in doubt."
STILL_MATCHES = "The effect was performed, but the row matches the collection, which `catch_up` must empty."
UNSAVED = "The effect was performed, but its changes were not saved: "


@dataclass
class Step:
    """One transaction, which settles some rows and claims others. It is tried until it commits."""

    ended: Mapping[Group, Sequence[Effect]] = field(default_factory=dict)  # With the rows to settle.
    starting: Sequence[Group] = ()  # The first of the rows that are due.
    load: Callable[[Group], None] | None = None  # Giving this allows the shortcut.
    # These are what the latest try came to.
    following: Checkpoint | None = None  # What the next fence will show, unless something intervenes.
    may_have_committed: bool = False
    claimed: bool = False
    position: int = 0
    conflicts: dict[Effect, Exception] = field(default_factory=dict)
    skipped: int = 0

    @cached_property
    def claiming(self) -> list[Effect]:
        return [effect for group in self.starting for effect in group.effects]

    @cached_property
    def settling(self) -> list[Effect]:
        return [effect for effects in self.ended.values() for effect in effects]


class WindowClaims:
    def __init__(self, worker: Worker, ledger: Ledger, window: Window, cursor: KeyValue | None) -> None:
        self._worker, self._ledger, self._run_id = worker, ledger, worker.run.id
        found = keys_in(worker.connection, window)
        self.identities, self._keys = list(found), [cursor or (), *found.values()]
        self._retrying, self._catching_up = bool(window.retried), isinstance(worker.pass_, CatchUp)
        self._position = self._passed_to = 0  # The pass stands before this row.
        self._passed: dict[int, bool] = {}  # Whether an earlier run's claim is confirmed, by position.
        self.due: deque[Effect] = deque()
        self._expected: Checkpoint | None = None
        # Where reads come from a snapshot, the shortcut's checkpoint would lock the run's row.
        self._may_assume = not (
            self._retrying or worker.database.dialect.reads_from_snapshot(worker.connection)
        )
        claims = ledger.find(worker.connection, self.identities)
        entries = failures.entries(worker.connection, self._run_id, self.identities)
        idempotent = getattr(worker.backfill, "idempotent", False)
        for position, (identity, key) in enumerate(found.items()):
            claim, entry = claims.get(identity), entries.get(identity)
            claimed_here = claim and claim.run_id == self._run_id and not self._catching_up
            if not self._retrying and (entry or claimed_here):
                continue  # This run has counted it.
            if claim and (claim.confirmed or not idempotent):
                self._passed[position] = claim.confirmed
            else:
                digest = keys.digest(identity)
                own = claim or ledger.new_claim(digest)
                self.due.append(Effect(identity, key, position, digest, own, claim is not None, entry))

    @property
    def rows_left_to_pass(self) -> bool:
        return not self.due and self._position < len(self.identities)

    @property
    def rows_behind(self) -> int:
        return self._position

    def take(self, step: Step, may_claim: Callable[[Checkpoint], bool]) -> None:
        """Try the step. Afterwards, call `committed`."""
        expected, self._expected = self._expected, None
        if expected and step.load:
            try:
                self._take(step, may_claim, expected)
                return
            except Exception:
                step.starting[0].loaded_ahead = None
                if step.may_have_committed:
                    raise
        self._take(step, may_claim, None)

    def _take(self, step: Step, may_claim: Callable[[Checkpoint], bool], assumed: Checkpoint | None) -> None:
        worker, connection = self._worker, self._worker.connection
        with worker.transaction(worker.waiting_limits):
            worker.on_begin()
            if step.may_have_committed and self._did_commit(step):
                return
            step.may_have_committed, step.following = False, None
            # Every transaction locks the application's rows before the shard, so none deadlocks with a call.
            conflicts: dict[Effect, Exception] = {}
            for group, effects in step.ended.items():
                conflicts |= group.write_values(connection, effects)
            opened = assumed or worker.lease.open(connection)
            step.claimed = bool(step.claiming) and may_claim(opened)
            step.conflicts, step.position, step.skipped = conflicts, self._position, 0
            if step.settling or step.claimed or not step.claiming:
                self._write(step, opened)
                if assumed and step.claimed and step.load:
                    step.load(step.starting[0])
                step.may_have_committed = True

    def committed(self, step: Step) -> BatchResult:
        self._expected = step.following if self._may_assume else None
        for effect, conflict in step.conflicts.items():
            effect.fail(conflict, "saving")
        for _ in step.claiming if step.claimed else ():
            self.due.popleft().error = None
        if put_off := [effect for effect in step.settling if effect.state == "due"]:
            self.due = deque(sorted([*put_off, *self.due], key=attrgetter("position")))
        self._position, self._passed_to = step.position, self._passed_by(step.position)
        result = self.result_of(step.settling)
        result.counters.skipped = max(0, step.skipped)
        result.rows += result.counters.skipped
        return result

    def result_of(self, effects: Sequence[Effect]) -> BatchResult:
        done = [effect for effect in effects if effect.state == "performed"]
        failed = [self._failure(effect) for effect in effects if effect.state == "failed"]
        counters = Counters(processed=len(done), changed=sum(effect.changed for effect in done))
        return BatchResult(counters, failed, rows=len(done) + len(failed))

    def confirm_in(self, connection: sa.Connection, effects: Sequence[Effect]) -> int:
        """Confirm calls in their own transaction, from any thread. Returns the number of its commit."""
        opened, self._expected = self._worker.lease.open(connection), None
        counters = self._settle(connection, effects)
        self._worker.lease.close(connection, opened, counters, in_flight=opened.in_flight - len(effects))
        return opened.sequence

    def is_claimed(self, connection: sa.Connection, effect: Effect) -> bool:
        """The fence comes first, since it waits for a commit that the server may still be making."""
        self._worker.lease.open(connection)
        return failures.is_claimed(connection, self._run_id, self._worker.lease.worker, effect.identity)

    def _did_commit(self, step: Step) -> bool:
        """Whether an earlier try committed, and only its answer was lost."""
        if step.settling:
            return not self.is_claimed(self._worker.connection, step.settling[0])
        return self.is_claimed(self._worker.connection, step.claiming[0])

    def _write(self, step: Step, opened: Checkpoint) -> None:
        worker, connection = self._worker, self._worker.connection
        settling = [replace(effect) if effect in step.conflicts else effect for effect in step.settling]
        for copy, effect in zip(settling, step.settling, strict=True) if step.conflicts else ():
            if effect in step.conflicts:  # The conflict may be gone if the step is tried again.
                copy.fail(step.conflicts[effect], "saving")
        claiming = step.claiming if step.claimed else ()
        counters = self._settle(connection, settling)
        if claiming:
            self._ledger.claim(connection, [effect.claim for effect in claiming if not effect.claimed_before])
            rows = {effect.digest: (effect.identity, effect.entry) for effect in claiming}
            counters += failures.list_claimed(connection, self._run_id, worker.lease.worker, rows)
        put_off = [effect.position for effect in settling if effect.state == "due"]
        next_due = self.due[len(claiming)].position if len(self.due) > len(claiming) else len(self.identities)
        step.position = min([next_due, *put_off])
        passed, rows_passed = self._pass_over(self._passed_by(step.position))
        step.skipped, in_flight = passed.skipped, opened.in_flight + len(claiming) - len(settling)
        step.following = replace(opened, sequence=opened.sequence + 1, in_flight=in_flight, assumed=True)
        worker.advance(
            opened,
            counters + passed,
            self._keys[step.position] if step.position != self._position else None,
            len(claiming) - len(put_off) + rows_passed,
            in_flight=in_flight,
        )

    def _settle(self, connection: sa.Connection, effects: Sequence[Effect]) -> Counters:
        if not effects:
            return Counters()
        result = self.result_of(effects)
        self._ledger.confirm(connection, [effect.claim for effect in effects if effect.state == "performed"])
        unsent = [
            e for e in effects if e.state in {"due", "gone"} or (e.state == "failed" and not e.in_doubt)
        ]
        self._ledger.release(connection, [effect.claim for effect in unsent if not effect.claimed_before])
        digests = [effect.digest for effect in effects if effect.state != "failed"]
        earlier = [effect.entry for effect in unsent if effect.state == "due" and effect.entry]
        counters = result.counters + failures.drop_claimed(connection, self._run_id, digests, earlier)
        if result.failed:
            counters += failures.record(connection, self._run_id, result.failed, new_attempt=False)
        return counters

    def _passed_by(self, position: int) -> int:
        """A retry takes the rows that it passes off its list, so it never meets them again."""
        return max(position, self._passed_to) if self._retrying else position

    def _pass_over(self, end: int) -> tuple[Counters, int]:
        """Count rows that are in the ledger already. One that is in doubt there is in doubt here too."""
        start, connection = self._passed_to, self._worker.connection
        between = [at for at in range(min(start, end), max(start, end)) if at in self._passed]
        confirmed = [self.identities[at] for at in between if self._passed[at]]
        # An effect can be neither undone nor repeated, so catching up lists a row that still matches.
        stuck, confirmed = (confirmed, []) if self._catching_up else ([], confirmed)
        if end <= start or not between:
            return Counters(skipped=-len(confirmed)), 0
        doubts = [
            Failure(self.identities[at], EARLIER_DOUBT, in_doubt=True)
            for at in between
            if not self._passed[at]
        ]
        listed = doubts + [Failure(identity, STILL_MATCHES) for identity in stuck]
        counters = Counters(skipped=len(confirmed)) + failures.record(connection, self._run_id, listed)
        return counters + failures.clear(connection, self._run_id, confirmed * self._retrying), len(between)

    def _failure(self, effect: Effect) -> Failure:
        assert effect.error is not None
        failure = self._worker.failure(
            effect.identity, effect.error, effect.private(), in_doubt=effect.in_doubt
        )
        return replace(failure, error=UNSAVED + failure.error) if effect.stage == "saving" else failure
