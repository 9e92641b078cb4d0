"""What people ask about a run and ask of it: status, queueing, pause, cancel. None of it needs a worker."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import sqlalchemy as sa

from backfill_dagster.advice import NextStep
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.plan import plan
from backfill_dagster.engine.target import Target
from backfill_dagster.errors import NothingToDo, Refused
from backfill_dagster.events import EventKind
from backfill_dagster.params import validate
from backfill_dagster.privacy import scrub
from backfill_dagster.spec import Action
from backfill_dagster.state.columns import now
from backfill_dagster.state.queue import QueuedLaunch
from backfill_dagster.state.store import Store
from backfill_dagster.status import Launcher, Scope, Stop, StopCode, Summary


def status(target: Target) -> Summary:
    """The latest run, with its parameters and any request that is waiting."""
    with target.store.reading() as state:
        run = state.runs.latest(target.scope)
        summary = state.summaries.of_run(run.id) if run else Summary.not_started(target.scope)
        return _with_queue(summary, state.queue.open(target.scope))


def statuses(targets: Sequence[Target]) -> list[Summary]:
    """The latest run of each, without parameters, in a few queries for each database.

    A database that cannot be read spoils nothing else: its summaries carry the `problem`.
    """

    def read(store: Store | Refused, group: list[Target]) -> dict[Scope, Summary]:
        found = {target.scope: Summary.not_started(target.scope) for target in group}
        waiting = defaultdict(list)
        try:
            if isinstance(store, Refused):
                raise store
            with store.reading() as state:
                latest = state.summaries.latest({scope.name for scope in found})
                for request in state.queue.open():
                    waiting[request.scope].append(request)
        except (Refused, sa.exc.DBAPIError) as error:
            problem = str(error) if isinstance(error, Refused) else group[0].describe(error)
            return {scope: Summary.not_started(scope, problem) for scope in found}
        found |= {summary.scope: summary for summary in latest if summary.scope in found}
        return {scope: _with_queue(summary, waiting[scope]) for scope, summary in found.items()}

    groups = by_store(targets)
    with ThreadPoolExecutor(8) as pool:
        merged = {scope: s for found in pool.map(read, groups, groups.values()) for scope, s in found.items()}
    return [merged[target.scope] for target in targets]


def by_store(targets: Sequence[Target]) -> dict[Store | Refused, list[Target]]:
    """Targets grouped by where their state lives, or by why that cannot be told."""
    groups: dict[Store | Refused, list[Target]] = {}
    for target in targets:
        try:
            groups.setdefault(target.store, []).append(target)
        except Refused as refusal:
            groups[refusal] = [target]
    return groups


def enqueue(launch: Launch) -> QueuedLaunch:
    """Store a request for the sensor, after checking all that can be checked now.

    Asking again while it is open gives the same request, so a double click starts one run. With
    `launch.request_id` the request takes that id, and asking again gives it even after it has closed.
    """
    target, scope, spec = launch.target, launch.target.scope, launch.spec
    with target.store.reading() as state:
        if launch.request_id and (earlier := state.queue.find(launch.request_id)):
            return earlier
        run_is_queued = any(request.action is Action.RUN for request in state.queue.open(scope))
    values = {} if spec.uses_stored_params else validate(target.cls.Params, spec.params).values
    spec = replace(spec, params={name: value for name, value in values.items() if name in spec.params})
    if spec.action is Action.RUN and not run_is_queued:
        plan(launch, need_secrets=False).check()
    with target.transaction() as state:
        if launch.request_id and (earlier := state.queue.find(launch.request_id)):
            return earlier
        for request in state.queue.open(scope):
            if request.asks_for(spec):
                return request
            if Action.DRY_RUN not in {spec.action, request.action}:
                facts = f"{scope} already has a request by {request.requested_by} under way."
                raise Refused(facts, advice=[scope.advice(NextStep.WAIT_OR_WITHDRAW)])
        message = f"{launch.actor} queued a {spec.action.replace('_', ' ')}."
        state.record_event(EventKind.REQUESTED, None, message, launch.actor)
        by_operator = launch.launcher is Launcher.OPERATOR
        return state.queue.add(scope, spec, launch.actor, automatic=by_operator, request_id=launch.request_id)


def pause(target: Target, actor: str, why: str | None = None) -> Summary:
    """Stop the run until `resume`. A queued dry run changes nothing, so it stays."""
    stop = Stop(StopCode.PAUSED, _reason("Paused", actor, why), actor)
    return _stop(target, "pause", actor, stop.reason, {Action.RUN, Action.RETRY_FAILED}, stop)


def cancel(target: Target, actor: str, why: str | None = None) -> Summary:
    """End the run for good, and withdraw everything that is queued."""
    stop = Stop(StopCode.CANCELLED, _reason("Cancelled", actor, why), actor)
    return _stop(target, "cancel", actor, stop.reason, set(Action), stop)


def withdraw(
    target: Target, actor: str, why: str | None = None, actions: Collection[Action] = tuple(Action)
) -> Summary:
    """Withdraw what is queued, and leave the run as it is."""
    return _stop(target, "withdraw", actor, _reason("Withdrawn", actor, why), actions, None)


def prune(targets: Sequence[Target], hours: float) -> int:
    before, names = now() - timedelta(hours=hours), {target.scope.name for target in targets}
    return sum(store.prune(names, before) for store in {target.store for target in targets})


def _reason(what: str, actor: str, why: str | None) -> str:
    return scrub(f"{what} by {actor}{f': {why}' if why else ''}".rstrip(".") + ".")


def _stop(
    target: Target, verb: str, actor: str, reason: str, queued: Collection[Action], stop: Stop | None
) -> Summary:
    run_ids, withdrawn = [], 0
    if target.store.version():  # A mistaken command creates no tables.
        with target.transaction() as state:
            withdrawn = state.queue.withdraw(target.scope, queued, reason)
            if stop:  # A retry may be working on a run that has ended, beside one that has not.
                unfinished = state.runs.unfinished(target.scope)
                live = [shard.run_id for shard in state.shards.live(target.scope)]
                run_ids = list(dict.fromkeys([*live, unfinished.id] if unfinished else live))
            message = f"{actor} asked to {verb} {'it' if stop else 'what was queued'}."
            if withdrawn and not run_ids:
                state.record_event(EventKind.REQUESTED, None, message, actor)
            for run_id in run_ids:
                assert stop
                state.record_event(EventKind.REQUESTED, run_id, message, actor)
                state.stop(state.runs.get(run_id), stop)
    summary = status(target)
    if not (run_ids or withdrawn):
        raise NothingToDo(f"There is nothing to {verb}. {summary.facts()}", summary, advice=summary.advice())
    return summary


def _with_queue(summary: Summary, waiting: Sequence[QueuedLaunch]) -> Summary:
    if not waiting or summary.workers:
        return summary
    request = min(waiting, key=lambda request: request.action is Action.DRY_RUN)
    kind = "dry run" if request.action is Action.DRY_RUN else "request"
    sentence = f"A {kind} by {request.requested_by} is queued."
    if not request.launches:
        waited = round((now() - request.requested_at).total_seconds())
        sentence += (
            f" No daemon has picked it up in {waited:,} s. It needs `dagster dev` or `dagster-daemon run`."
        )
    return summary.model_copy(update={"queued": sentence})
