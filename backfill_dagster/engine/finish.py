"""The last step of a launch: complete the run once every shard is finished, and verify it."""

from backfill_dagster.backfill import overrides
from backfill_dagster.database import keys
from backfill_dagster.database.reading import windows
from backfill_dagster.database.writing.session import run_hook
from backfill_dagster.engine import verification
from backfill_dagster.engine.batches.worker import HeldShard, Slice
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.plan import changed_walk, refuse
from backfill_dagster.engine.shard import WHOLE_RUN, attempt, retry_rows, walk
from backfill_dagster.engine.start import run_of
from backfill_dagster.engine.target import HOOK_LIMITS, read_collection, session_on
from backfill_dagster.events import EventKind
from backfill_dagster.policy.catching_up import falls_behind
from backfill_dagster.state import failures
from backfill_dagster.state.counters import Counters
from backfill_dagster.state.ledger import Ledger
from backfill_dagster.state.store import StateTransaction
from backfill_dagster.status import Status, Stop, Summary, counted


def finish(launch: Launch) -> Summary:
    run, slice_ = run_of(launch), Slice()
    while True:
        with launch.target.store.reading() as state:
            walked = all(shard.finished for shard in state.shards.of_run(run.id))
        if walked and not run.verified:
            attempt(launch, run, WHOLE_RUN if run.status is Status.COMPLETED else 0, _complete)
        elif run.passes and not walked:
            walk(launch, 0, slice_)
        run = run_of(launch)
        if not (run.passes and run.status is Status.RUNNING and not run.stop_request):
            break
    summary = launch.summary_of(run.id)
    if summary.status is Status.COMPLETED:
        launch.answer_request()
    return summary


def verify(held: HeldShard) -> None:
    """A completed run with no rows left over is done once `verify` passes."""
    target = held.launch.target
    with target.store.reading() as state:
        run = state.runs.get(held.run.id)
        if run.status is not Status.COMPLETED or run.verified or state.shards.total(run.id).left_over:
            return
    problem = verification.problem_with(target, held.backfill)
    with target.transaction() as state:
        state.runs.update(run, verified=not problem, verify_problem=problem)
        _record_completion(state, state.summaries.of_run(run.id, params=False), held.launch)


def _complete(held: HeldShard) -> Stop | None:
    target, backfill = held.launch.target, held.backfill
    idempotent = getattr(backfill, "idempotent", False)
    with target.store.reading() as state:
        doubts = state.failed_rows.doubts_of(held.run.id) if idempotent else {}
    if stop := retry_rows(held, doubts):
        return stop
    if backfill.catch_up and held.run.status is Status.RUNNING and _begin_pass(held):
        return None
    with target.transaction(HOOK_LIMITS) as state:
        run = state.runs.get(held.run.id)
        going_on = run.status is Status.RUNNING and not run.stop_request
        if going_on and held.lease.note(state.connection, in_flight=None):  # This is the fence.
            if overrides(backfill, "after_run") and not run.reopened:
                with session_on(backfill, target.database, state.connection, ddl=True) as session:
                    run_hook(session, backfill.after_run)
            # An empty list tells a gate without the class that this run catches up.
            passes = (run.passes or []) if backfill.catch_up else None
            state.runs.change_status(run, Status.COMPLETED, passes=passes)
            if idempotent:
                _clear_answered_doubts(state, getattr(backfill, "ledger_scope", ""))
            summary = state.summaries.of_run(run.id, params=False)
            if summary.left_over:  # Otherwise `verify` records the completion.
                _record_completion(state, summary, held.launch)
    verify(held)
    return None


def _begin_pass(held: HeldShard) -> bool:
    """Give the first shard the whole collection again, unless it has no new row or the application wins."""
    target, run = held.launch.target, held.run
    collection = read_collection(target, held.backfill)
    refuse(changed_walk(run, collection))
    with target.store.reading() as state:
        listed = state.failed_rows.keys_of(run.id)
    if not (rows := verification.matching_rows(target, collection, without=listed)):
        return False
    if falls_behind(passes := [*(run.passes or ()), rows]):
        with target.transaction() as state:
            message = (
                f"The application keeps ahead, so catching up ends with {counted(rows, 'new row')} left."
            )
            state.record_event(EventKind.NOTE, run.id, message)
        return False
    with target.transaction() as state:
        collection.on_begin(state.connection)
        last = windows.last_key(state.connection, collection)
        whole = {"cursor_key": None, "last_key": last and keys.encode(last), "finished": False}
        if not (last and held.lease.note(state.connection, **whole)):
            return False
        counts = state.shards.total(run.id)
        state.runs.update(run, passes=passes, total=counts.tried + counts.skipped + rows)
        message = f"Catching up with {counted(rows, 'row')} in pass {len(passes)}."
        state.record_event(EventKind.NOTE, run.id, message)
    return True


def _clear_answered_doubts(state: StateTransaction, ledger_scope: str) -> None:
    """This run may have performed rows again that an earlier run still has in doubt."""
    for run, rows in state.failed_rows.choose(state.scope, (), in_doubt=True):
        claims = Ledger(run, ledger_scope).find(state.connection, list(rows))
        if answered := [identity for identity, claim in claims.items() if claim.confirmed]:
            moved = failures.clear(state.connection, run.id, answered) + Counters(skipped=len(answered))
            state.shards.adjust(run.id, moved)


def _record_completion(state: StateTransaction, summary: Summary, launch: Launch) -> None:
    state.record_event(
        EventKind.COMPLETED,
        summary.run_id,
        summary.facts(),
        advice=summary.advice(),
        done=summary.done,
        processed=summary.processed,
        launch_id=launch.id,
    )
