"""What a launch would do. This only reads.

A start, the console's check, a dry run, the executor and a schedule all ask here, so they cannot disagree.
`plan` reads the stored runs. The slower questions are properties of the plan, asked once and only if needed.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import sqlalchemy as sa

from backfill_dagster.advice import Advice, NextStep
from backfill_dagster.backfill import Backfill, overrides
from backfill_dagster.database import keys
from backfill_dagster.database.reading import counting
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.private_columns import PrivateColumns
from backfill_dagster.engine.dependencies import waited_for
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.target import Target, ask, objection_in, read_collection, refusing_errors
from backfill_dagster.errors import InvalidInput, Refused
from backfill_dagster.params import Parameters, id_lists, validate
from backfill_dagster.policy import guards
from backfill_dagster.policy.guards import RowCount
from backfill_dagster.privacy import scrub
from backfill_dagster.settings import LaunchSettings
from backfill_dagster.state.columns import now
from backfill_dagster.state.elsewhere import rival_state
from backfill_dagster.state.runs import Run
from backfill_dagster.state.store import State
from backfill_dagster.status import Launcher, Scope, Status, Summary, may_continue


@dataclass(frozen=True)
class Objection:
    """A guard's reason to refuse a launch."""

    reason: str
    advice: Sequence[Advice] = ()

    @property
    def forceable(self) -> bool:
        return any(advice.step is NextStep.FORCE for advice in self.advice)


@dataclass
class LaunchPlan:
    launch: Launch
    action: Literal["start", "continue", "report", "repeat doubts"]  # The last two are for a completed run.
    params: Mapping[str, Any]
    run: Run | None = None  # the run to continue or report, or the unfinished one that a start cancels
    given: Parameters | None = None  # Only a start has these.
    refusal: Refused | None = None  # The stored runs forbid `action`.
    need_secrets: bool = True

    @cached_property
    def backfill(self) -> Backfill:
        return self.launch.target.instance(self.params, need_secrets=self.need_secrets)

    @cached_property
    def settings(self) -> LaunchSettings:
        return self.launch.settings_for(self.backfill, self.run if self.action == "continue" else None)

    @cached_property
    def collection(self) -> Collection:
        return read_collection(self.launch.target, self.backfill)

    @cached_property
    def private_columns(self) -> PrivateColumns:
        return PrivateColumns(self.collection, self.backfill.private_columns)

    @cached_property
    def count(self) -> RowCount:
        """The rows of a new run."""
        return self.count_rows(self.collection)

    @cached_property
    def unmatched_ids(self) -> dict[str, list[str]]:
        target = self.launch.target
        with (
            refusing_errors(target.database, f"Counting the rows of {target.scope}", target.secrets),
            self.collection.reading(target.database) as connection,
        ):
            return counting.unmatched_ids(connection, self.collection, id_lists(self.backfill.params))

    @cached_property
    def guard_objections(self) -> list[Objection]:
        return guard_objections(self.launch.target, self.backfill, new_run=self.action == "start")

    @cached_property
    def freeze(self) -> str | None:
        """A freeze holds back only a new run."""
        return None if self.action == "continue" else guards.frozen(self.settings.freeze_windows, now())

    @cached_property
    def forceable_objections(self) -> list[Objection]:
        """To a new run, whether or not the launch has `force`."""
        reasons = [self.freeze, guards.over_ceiling(self.count, self.settings.max_rows)]
        force = [self.launch.target.scope.advice(NextStep.FORCE)]
        return [Objection(reason, force) for reason in reasons if reason]

    @cached_property
    def changed_walk(self) -> list[Objection]:
        """Whether the stored keys would be taken for other rows than they were."""
        if self.run and self.action == "continue":
            return changed_walk(self.run, self.collection) or self._ambiguous_cursors(self.run)
        return self._changed_time_zone()

    def _ambiguous_cursors(self, run: Run) -> list[Objection]:
        target, key = self.launch.target, self.collection.key
        if key.is_plain or run.status is Status.COMPLETED:
            return []
        with target.store.reading() as state:
            shards = state.shards.of_run(run.id)
        cursors = [keys.decode(text) for s in shards for text in (s.cursor_key, s.last_key) if text]
        with self.collection.reading(target.database) as connection:
            cursor = next((found for found in cursors if key.is_ambiguous(connection, found)), None)
        if cursor is None:
            return []
        reason = (
            f"Release 0.1.0 stored the key {keys.label(cursor)} for run {run.id} of {run.scope}. That may "
            "mean either pass of an hour that repeats, or an infinity, so continuing could skip or repeat "
            "rows. Give the collection a filter that leaves out the rows that are done."
        )
        return [Objection(reason, [run.scope.advice(NextStep.START_FRESH)])]

    def _changed_time_zone(self) -> list[Objection]:
        """The claims of earlier runs hold for a new one, and name their rows by local time."""
        target = self.launch.target
        if getattr(target.cls, "ledger_scope", "run") == "run" or not (zone := self.collection.time_zone):
            return []
        with target.store.reading() as state:
            zones = {json.loads(run.signature).get("time_zone", zone) for run in state.runs.of(target.scope)}
        return [
            Objection(
                f"An earlier run of {target.scope} named its rows in the time zone {earlier}, and this "
                f"session is in {zone}, so effects would be sent again. Set the earlier zone, for instance "
                "with `init_command` in the URL."
            )
            for earlier in sorted(zones - {zone})
        ]

    @cached_property
    def rival_state(self) -> list[Objection]:
        with self.launch.target.database.reading() as connection:
            return self.rival_state_in(connection)

    def rival_state_in(self, connection: sa.Connection) -> list[Objection]:
        target = self.launch.target
        reason = rival_state(target.database, connection, target.scope, self.collection.table)
        return [Objection(reason)] if reason else []

    @property
    def objections(self) -> list[Objection]:
        """A guard that refuses is not followed by a count: the table may not be ready for one."""
        if self.action == "report":
            return []
        if objections := self.guard_objections or self.rival_state:
            return objections
        return self.changed_walk or (self.forceable_objections if self.given else [])

    def check(self) -> None:
        """Raise Refused unless the launch may go ahead."""
        if self.refusal:
            raise self.refusal
        force = self.launch.spec.choices.force
        refuse([objection for objection in self.objections if not (force and objection.forceable)])
        if self.action != "report":
            _ = self.private_columns  # It refuses a misspelt name.

    def shards_to_walk(self) -> int:
        if self.action == "start" or self.run is None:
            return self.settings.shards
        with self.launch.target.store.reading() as state:
            return sum(not shard.finished for shard in state.shards.of_run(self.run.id))

    def count_rows(self, collection: Collection) -> RowCount:
        target, settings = self.launch.target, self.settings
        with refusing_errors(target.database, f"Counting the rows of {target.scope}", target.secrets):
            return counting.count(target.database, collection, settings.count_timeout, settings.max_rows)


def plan(launch: Launch, *, need_secrets: bool = True) -> LaunchPlan:
    """Raises for bad input. What the stored runs hold against the launch is part of the plan."""
    launch.target.store.await_heartbeats(launch.target.scope)
    with launch.target.store.reading() as state:
        planned = plan_in(state, launch)
    planned.need_secrets = need_secrets
    return planned


def plan_in(state: State, launch: Launch) -> LaunchPlan:
    """The plan, as a transaction that is already open sees the stored runs."""
    scope, spec, cls = launch.target.scope, launch.spec, launch.target.cls
    if named := _named_run(state, launch):
        return _take_up(state, launch, named)

    given = validate(cls.Params, spec.params)
    same, unfinished = state.runs.latest_with(scope, given), state.runs.unfinished(scope)
    start = LaunchPlan(launch, "start", given.values, unfinished, given)
    if unfinished and (same is None or same.id != unfinished.id):
        other = state.summaries.of_run(unfinished.id, params=False)
        if other.status is not Status.CANCELLED:
            facts = f"{scope} has an unfinished run with other parameters: {other.run_id}, {other.status}."
            start.refusal = Refused(facts, other, advice=[scope.advice(NextStep.FINISH_OR_CANCEL)])
            return start
    if same is None or (same.status is Status.COMPLETED and cls.recurring) or spec.choices.fresh:
        if latest := unfinished or state.runs.latest(scope):
            start.refusal = _refusal_if_held(state.summaries.of_run(latest.id, params=False))
        return start
    return _take_up(state, launch, same)


def guard_objections(target: Target, backfill: Backfill, *, new_run: bool = False) -> list[Objection]:
    """The guards that hold for every launch, and that `force` does not pass.

    Only a new run has earlier backfills verified again, since its own work may undo what they check.
    """
    objections = []
    if _inside_migration():
        reason = (
            "A backfill cannot run inside an Alembic migration, whose transaction and locks would last "
            "until it ends. Run it between two deploys, and call `require_done` in the later migration."
        )
        objections.append(Objection(reason))
    for earlier in target.cls.after:
        if waiting := waited_for(earlier, target, look_again=new_run):
            reason = f"{target.scope} runs after {earlier.name}, which is not done. {waiting[0].facts()}"
            objections.append(Objection(reason, waiting[0].advice()))
    if overrides(backfill, "guard"):
        with refusing_errors(target.database, f"The guard of {target.scope}", target.secrets):
            answer = objection_in(ask(backfill, target.database, "guard"))
        if answer:
            objections.append(
                Objection(f"The guard of {target.scope} refused: {scrub(answer, target.secrets)}")
            )
    return objections


def changed_walk(run: Run, collection: Collection) -> list[Objection]:
    if collection.walks_as(run.signature):
        return []
    reason = (
        f"Run {run.id} of {run.scope} was walking {run.signature}, and the class now walks "
        f"{collection.signature}, so its cursor has no meaning. Restore those to continue it."
    )
    return [Objection(reason, [run.scope.advice(NextStep.START_FRESH)])]


def refuse(objections: Sequence[Objection]) -> None:
    if objections:
        advice = [advice for objection in objections for advice in objection.advice]
        raise Refused(" ".join(objection.reason for objection in objections), advice=advice)


def already_running(scope: Scope, holder: str | None, summary: Summary | None = None) -> Refused:
    facts = f"{scope} is already running: it is held by {holder}."
    return Refused(facts, summary, advice=[scope.advice(NextStep.WAIT_OR_PAUSE)])


def _named_run(state: State, launch: Launch) -> Run | None:
    """The run that the launch means whatever its parameters: by id, as a retry of itself, or by `resume`."""
    scope, spec = launch.target.scope, launch.spec

    def has_its_parameters(run: Run) -> bool:
        return state.runs.was_started_with(run, validate(launch.target.cls.Params, spec.params))

    if spec.run_id:
        run = state.runs.find(spec.run_id)
        if run is None or run.scope != scope:
            raise InvalidInput(
                f"{scope} has no run {spec.run_id}.", advice=[scope.advice(NextStep.SEE_STATUS)]
            )
        return run
    # A person may re-execute a launch with other parameters, and that is a new launch.
    run = state.runs.of_launch(scope, launch.origin or launch.id)
    if run and (spec.choices.resume or has_its_parameters(run)):
        return run
    if not spec.choices.resume:
        return None
    if (run := state.runs.latest(scope)) is None:
        raise Refused(f"{scope} has no run to resume.", advice=[scope.advice(NextStep.START)])
    if spec.params and not has_its_parameters(run):
        raise InvalidInput(f"`resume` uses the stored parameters of run {run.id}. Launch it without any.")
    return run


def _take_up(state: State, launch: Launch, run: Run) -> LaunchPlan:
    summary, params = state.summaries.of_run(run.id, params=False), state.runs.params(run.id)
    if summary.status is Status.COMPLETED and not _looks_again(state, launch, run):
        repeats = summary.in_doubt and getattr(launch.target.cls, "idempotent", False)
        return LaunchPlan(launch, "repeat doubts" if repeats else "report", params, run)
    if summary.status is Status.CANCELLED:
        advice = [run.scope.advice(NextStep.START_FRESH)]
        refusal = Refused(f"{run.scope} was cancelled. {summary.stop_reason}", summary, advice=advice)
        return LaunchPlan(launch, "start", params, refusal=refusal)
    planned = LaunchPlan(launch, "continue", params, run, refusal=_refusal_if_held(summary))
    if not (planned.refusal or may_continue(_launcher(state, launch), summary.stop_code)):
        planned.refusal = Refused.about(summary)
    return planned


def _looks_again(state: State, launch: Launch, run: Run) -> bool:
    """With `catch_up`, a completed run is done only while nothing matches, so a new launch continues it."""
    if not launch.target.cls.catch_up or launch.automatic or run.launch_id == launch.id:
        return False
    return not (run.superseded or state.runs.unfinished(run.scope))


def _launcher(state: State, launch: Launch) -> Launcher:
    if launch.launcher is not Launcher.PERSON:
        return launch.launcher
    request = state.queue.find(launch.request_id) if launch.request_id else None
    if request and request.automatic:
        return Launcher.OPERATOR
    return Launcher.PERSON_WITH_RESUME if launch.spec.choices.resume else Launcher.PERSON


def _refusal_if_held(summary: Summary) -> Refused | None:
    return already_running(summary.scope, ", ".join(summary.workers), summary) if summary.workers else None


def _inside_migration() -> bool:
    """Alembic points its `op` module at a running migration, and leaves it there after one has failed."""
    operations = getattr(sys.modules.get("alembic.op"), "_proxy", None)
    return operations is not None and not getattr(operations.get_bind(), "closed", False)
