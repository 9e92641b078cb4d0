"""Failed rows, rows in doubt and failed runs: listing, retrying and settling them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Literal

from backfill_dagster.advice import NextStep
from backfill_dagster.backfill import Backfill
from backfill_dagster.database.keys import KeyValue
from backfill_dagster.engine import control
from backfill_dagster.engine.batches.worker import HeldShard, Slice
from backfill_dagster.engine.finish import verify
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.plan import guard_objections, refuse
from backfill_dagster.engine.shard import WHOLE_RUN, AttemptFailed, attempt, owes_after_batch, retry_rows
from backfill_dagster.engine.target import Target
from backfill_dagster.engine.verification import can_be_asked
from backfill_dagster.errors import BackfillError, Refused
from backfill_dagster.events import EventKind
from backfill_dagster.privacy import scrub
from backfill_dagster.spec import LaunchSpec
from backfill_dagster.state import failures
from backfill_dagster.state.counters import Counters
from backfill_dagster.state.failed_rows import FailedRow, RowsByRun
from backfill_dagster.state.failures import Failure
from backfill_dagster.state.ledger import Ledger
from backfill_dagster.state.runs import Run
from backfill_dagster.state.store import StateTransaction
from backfill_dagster.status import Status, Stop, Summary, counted

Verdict = Literal["forgot", "confirmed", "released"]


def shares_ledger(cls: type[Backfill]) -> bool:
    """Whether an effect that one run has claimed is claimed for every run."""
    return getattr(cls, "ledger_scope", None) == "backfill"


def listed_rows(
    target: Target, *, in_doubt: bool, limit: int | None = None, offset: int = 0
) -> list[FailedRow]:
    with target.store.reading() as state:
        return state.failed_rows.page(
            target.scope,
            in_doubt=in_doubt,
            shared_ledger=shares_ledger(target.cls),
            limit=limit,
            offset=offset,
        )


def counts(target: Target) -> Counters:
    """How many rows `listed_rows` has of each kind."""
    with target.store.reading() as state:
        return state.failed_rows.counts(target.scope, shared_ledger=shares_ledger(target.cls))


def failed_runs(targets: Sequence[Target]) -> list[Summary]:
    """Runs that are out of attempts and have not been forgotten."""
    found, scopes = [], {target.scope for target in targets}
    for store in {target.store for target in targets}:
        with store.reading() as state:
            found += [summary for summary in state.summaries.failed() if summary.scope in scopes]
    return sorted(found, key=lambda summary: str(summary.scope))


def retry_failed(launch: Launch) -> Summary:
    """Process only the failed rows, each with its own run's parameters."""
    target, limit, results = launch.target, launch.spec.retry_limit, []
    launch.take_up_request()
    with launch.answering_errors(BackfillError, unless=AttemptFailed):
        with target.store.reading() as state:
            due = state.failed_rows.choose(target.scope, launch.spec.retry_keys, in_doubt=False)
        stop, slice_ = None, Slice()
        for run, rows in due:
            chosen = dict(islice(rows.items(), limit))
            limit = limit and limit - len(chosen)
            if chosen and not (stop or launch.interruption()):
                stop = attempt(launch, run, WHOLE_RUN, partial(_retry, rows=chosen, slice_=slice_))
            summary = launch.summary_of(run.id)
            if summary.status is not Status.CANCELLED or summary.left_over:  # A cancelled run is never done.
                results.append(summary)
    launch.answer_request()
    return _combined(results) if results else control.status(target)


def forget_rows(target: Target, actor: str, labels: Sequence[str] = ()) -> int:
    """Accept failed rows as they are: those with these keys, or all."""
    return _settle(target, actor, labels, "forgot")


def confirm_doubts(target: Target, actor: str, labels: Sequence[str] = ()) -> int:
    """Record that these rows' effects did happen."""
    return _settle(target, actor, labels, "confirmed")


def release_doubts(target: Target, actor: str, labels: Sequence[str] = ()) -> int:
    """Record that they did not. The rows become failed rows, which `retry_failed` performs."""
    return _settle(target, actor, labels, "released")


def forget_run(target: Target, actor: str, run_id: str) -> None:
    """Drop a failed run from the list. It keeps its cursor, so a launch still continues it."""
    with target.transaction() as state:
        state.runs.update(state.runs.get(run_id), forgotten=True)
        message = f"{actor} dropped the run from the list of failed runs."
        state.record_event(EventKind.REQUESTED, run_id, message, actor)


def _combined(results: Sequence[Summary]) -> Summary:
    """The run that fared worst, with the counts of them all."""
    counts = {name: sum(getattr(one, name) for one in results) for name in (*vars(Counters()), "total")}
    return min(results, key=lambda summary: summary.done).model_copy(update=counts)


def _retry(held: HeldShard, rows: dict[KeyValue, int], slice_: Slice) -> Stop | None:
    target, actor = held.launch.target, held.launch.actor
    refuse(guard_objections(target, held.backfill))
    with target.transaction() as state:
        message = f"{actor} is retrying {counted(len(rows), 'failed row')}."
        state.record_event(EventKind.REQUESTED, held.run.id, message, actor)
    return _retry_and_verify(replace(held, slice=slice_), rows)


def _retry_and_verify(held: HeldShard, rows: dict[KeyValue, int]) -> Stop | None:
    if stop := retry_rows(held, rows):
        return stop
    verify(held)
    return None


def _settle(target: Target, actor: str, labels: Sequence[str], verdict: Verdict) -> int:
    if not target.store.version():  # A mistaken command creates no tables.
        return 0
    scope = target.scope
    with target.transaction() as state:
        due = state.failed_rows.choose(scope, labels, in_doubt=verdict != "forgot")
        has_worker = bool(state.shards.live(scope))
        if due and verdict != "forgot" and has_worker:
            facts = f"{scope} is running, so its rows in doubt cannot be settled now."
            raise Refused(facts, advice=[scope.advice(NextStep.WAIT_OR_PAUSE)])
        state.revoke_dead_workers()
        for run, rows in due:
            _settle_rows(
                state, Ledger(run, getattr(target.cls, "ledger_scope", "")), run, rows, actor, verdict
            )
        if verdict == "released":
            _keep_listed(state, due, target.cls)
    for run, _ in due:
        if not (run.status.rule.unfinished or has_worker):
            with target.log_errors(f"Finishing run {run.id}"):  # The rows stay settled if this fails.
                _finish_ended_run(target, actor, run)
    return len({identity for _, rows in due for identity in rows})


def _finish_ended_run(target: Target, actor: str, run: Run) -> None:
    """No launch need follow, so end the batch that a kill left open and verify the run now."""
    batch_open = owes_after_batch(target, run)
    if batch_open or run.status is Status.COMPLETED:
        launch = Launch(target, LaunchSpec(settings={"tries": 1}), actor)  # A person is waiting.
        needed = batch_open or can_be_asked(target.cls)
        attempt(launch, run, WHOLE_RUN, partial(_retry_and_verify, rows={}), need_secrets=needed)


def _settle_rows(
    state: StateTransaction, ledger: Ledger, run: Run, rows: dict[KeyValue, int], actor: str, verdict: Verdict
) -> None:
    connection = state.connection
    # This takes the shard's lock, and so waits for a batch that is retrying these rows.
    state.shards.adjust(run.id, Counters())
    listed = list(failures.attempts_of(connection, run.id, list(rows)))
    if verdict == "released":
        error = f"Released by {actor}: the effect did not happen."
        moved = failures.record(connection, run.id, [Failure(i, error) for i in listed], new_attempt=False)
    else:
        moved = failures.clear(connection, run.id, listed)
        moved += Counters(processed=len(listed) if verdict == "confirmed" else 0)
    if verdict != "forgot":
        claims = list(ledger.find(connection, listed).values())
        (ledger.confirm if verdict == "confirmed" else ledger.release)(connection, claims)
    state.shards.adjust(run.id, moved)
    shown = ", ".join(map(failures.label, islice(rows, 10))) + (", …" if len(rows) > 10 else "")
    message = scrub(f"{actor} {verdict} {counted(len(rows), 'row')}: {shown}.")
    state.record_event(EventKind.REQUESTED, run.id, message, actor)


def _keep_listed(state: StateTransaction, released: RowsByRun, cls: type[Backfill]) -> None:
    """Mark one entry for each effect that is now owed, so that it is listed even if its run is abandoned."""
    marked: set[KeyValue] = set()
    for run, rows in sorted(released, key=lambda pair: (pair[0].abandoned, -pair[0].number)):
        # Where each run has its own ledger, a fresh run still takes over what its predecessor owed.
        taken = marked if shares_ledger(cls) or (run.superseded and not cls.recurring) else set()
        state.failed_rows.mark_released(run.id, [identity for identity in rows if identity not in taken])
        marked.update(rows)
