"""Checks a deployment before its first real run. This writes nothing."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

import pydantic
import sqlalchemy as sa

from backfill_dagster.backfill import Backfill, check_class
from backfill_dagster.database import faults
from backfill_dagster.database.connect import Database
from backfill_dagster.database.dialects import replica_position
from backfill_dagster.database.dialects.base import Fault, Limits
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.reading.counting import refuse_zero_dates
from backfill_dagster.database.reading.index_check import SMALL, check_index
from backfill_dagster.database.reading.private_columns import PrivateColumns
from backfill_dagster.dry_run.rollback_only import rollback_only, rollback_only_deployment
from backfill_dagster.dry_run.side_effects import SideEffects
from backfill_dagster.engine.code_changes import earlier_code
from backfill_dagster.engine.pacing import replicas_of, throttle_settings
from backfill_dagster.engine.target import Deployment, Target, all_targets, read_collection
from backfill_dagster.errors import BackfillError, InvalidInput
from backfill_dagster.privacy import scrub
from backfill_dagster.settings import ThrottleSettings
from backfill_dagster.state import migrations
from backfill_dagster.state.elsewhere import rival_state
from backfill_dagster.state.replica_lag import READ_LIMITS, committed_sequence
from backfill_dagster.state.store import Store, empty_writes

Level = Literal["ok", "warning", "problem"]
Verdicts = Iterator[tuple[Level, str]]

CATCH_UP_SECONDS = 2.0
LIMITS = Limits(lock=2, statement=5)


class Finding(pydantic.BaseModel, frozen=True):
    subject: str
    level: Level
    message: str


class _AnyBackfill(Backfill):
    """Stands in for any backfill, since the throttle is the same for all in the main database."""

    name = "any"


def examine(
    classes: Iterable[type[Backfill]], deployment: Deployment, databases: Iterable[str | None] = ()
) -> list[Finding]:
    """Check these classes, their databases, and any other `databases` that are named."""
    classes, findings = list(classes), []
    for name in dict.fromkeys([*databases, *(cls.database for cls in classes)] or [deployment.name]):
        try:
            found = _examine([cls for cls in classes if cls.database == name], deployment.of(name))
        except BackfillError as error:
            found = [Finding(subject="database", level="problem", message=scrub(str(error)))]
        findings += [f.model_copy(update={"subject": f"{name}: {f.subject}"}) if name else f for f in found]
    return findings


def _examine(classes: Iterable[type[Backfill]], deployment: Deployment) -> list[Finding]:
    findings = _check("database", partial(_connection, deployment), deployment)
    if any(finding.level == "problem" for finding in findings):
        return findings
    findings += _check("state tables", partial(_state, deployment.database), deployment)
    examined = {deployment.database}
    for cls in classes:
        targets: list[Target] = []
        findings += _check(
            getattr(cls, "name", cls.__name__), partial(_list, cls, deployment, targets), deployment
        )
        for target in targets:
            findings += _check(str(target.scope), partial(_backfill, target), deployment)
            if findings[-1].level != "problem" and target.database not in examined:
                examined.add(target.database)
                findings += _check(
                    f"state tables in {target.database}", partial(_state, target.database), deployment
                )
    return findings + _check("replica lag", partial(_lag, deployment), deployment) + _health(deployment)


def _check(subject: str, check: Callable[[], Verdicts], deployment: Deployment) -> list[Finding]:
    """One failing check never hides the others."""
    verdicts: list[tuple[Level, str]] = []
    try:
        for verdict in check():
            verdicts.append(verdict)  # noqa: PERF402 - those before an error count too
    except BackfillError as error:
        verdicts.append(("problem", str(error)))
    except Exception as error:
        verdicts.append(("problem", faults.describe(deployment.database.dialect, error, [])))
    return [Finding(subject=subject, level=level, message=scrub(message)) for level, message in verdicts]


def _connection(deployment: Deployment) -> Verdicts:
    with deployment.database.reading(LIMITS) as connection:
        version = ".".join(map(str, connection.dialect.server_version_info or ()))
    yield "ok", f"Connected to {deployment.database}, version {version}."


def _state(database: Database) -> Verdicts:
    with Store(database).reading(LIMITS) as state:
        version = state.version
    if version < migrations.VERSION:
        found = (
            f"They are at version {version} of {migrations.VERSION}" if version else "They do not exist yet"
        )
        advice = "The first run sets them up if this role may. To be sure, run `backfill migrate` now."
        yield "warning", f"{found}. {advice}"
        return
    for table, statement in empty_writes():
        if refusal := _refusal_of(database, statement):
            yield "problem", f"This role cannot write to {table}: {refusal}. Grant it the right."
            return
    yield "ok", f"They are at version {version}, and this role may write to them."


def _refusal_of(
    database: Database, statement: sa.Executable, collection: Collection | None = None
) -> str | None:
    """Servers check the rights of a write even when it matches no row."""
    try:
        with rollback_only(database, LIMITS, write=True) as transaction:
            if collection:
                collection.on_begin(transaction.connection)
            transaction.connection.execute(statement)
    except sa.exc.DBAPIError as error:
        if faults.classify(database.dialect, error) is Fault.LOCKED:
            raise
        return faults.describe(database.dialect, error, [])
    return None


def _list(cls: type[Backfill], deployment: Deployment, into: list[Target]) -> Verdicts:
    """Tenants that share a database share its tables and indexes, so one of them stands for all."""
    check_class(cls)
    targets = all_targets(cls, deployment)
    into += {target.address: target for target in reversed(targets)}.values()
    into.reverse()
    if not targets:
        yield "warning", "`tenants` gave no tenant, so nothing would run."


def _backfill(real: Target) -> Verdicts:
    side_effects = SideEffects()
    verdicts: list[tuple[Level, str]]
    with rollback_only_deployment(real.deployment) as deployment, side_effects.guard("once"):
        target = Target(real.cls, deployment, real.tenant)
        try:
            backfill = target.instance({})
        except InvalidInput:
            command = f"`backfill run {target.scope.name} --dry-run`"
            verdicts = [
                ("warning", f"It needs parameters. To check its key and plan, give them to {command}.")
            ]
        else:
            verdicts = list(_walk(target, backfill))
    yield from verdicts
    for effect in side_effects.totals(0):
        yield (
            "warning",
            f"Its collection reaches outside ({effect.kind}: {effect.target}), which was stopped.",
        )


def _walk(target: Target, backfill: Backfill) -> Verdicts:
    collection = read_collection(target, backfill)
    refuse_zero_dates(target.database, collection, LIMITS.statement)
    index = check_index(target.database, collection, SMALL + 1)
    yield "ok" if index.ok else "warning", f"Its key is safe to walk. {index}"
    if collection.has_policies:
        yield "ok", "Row policies choose its rows, as `row_security` allows."
    locking = collection.locking(collection.only(collection.select, collection.identity.raw)).limit(0)
    if refusal := _refusal_of(target.database, locking, collection):
        yield "problem", f"This role cannot lock rows of {collection.table.name}: {refusal}. Grant it UPDATE."
    PrivateColumns(collection, backfill.private_columns)  # It refuses a misspelt name.
    with target.store.reading(LIMITS) as state:
        rival = rival_state(target.database, state.connection, target.scope, collection.table)
        run = state.runs.unfinished(target.scope)
        other_code = run and earlier_code(state, run, target.cls)
    if other_code:
        yield "warning", other_code
    if rival:
        yield "problem", rival


def _lag(deployment: Deployment) -> Verdicts:
    target, monitor = Target(_AnyBackfill, replace(deployment, fields_of=None)), deployment.lag_monitor
    settings = throttle_settings(target)
    if not settings.enabled:
        yield "warning", "The throttle is turned off, so runs ignore replica lag."
        return
    replicas = replicas_of(target, settings)
    for replica in replicas:
        try:
            yield _replica(deployment.database, replica)
        except (BackfillError, sa.exc.DBAPIError) as error:
            waits = settings.on_unreadable == "wait"
            cause, effect = faults.describe(replica.dialect, error, []), "wait for" if waits else "ignore"
            yield (
                "problem" if waits else "warning",
                f"Replica {replica} cannot be read, so a run would {effect} it. {cause}",
            )
    # The built-in monitor reads a run's checkpoints, so outside a run only a monitor of the user's answers.
    if monitor and (lag := monitor.lag_seconds()) is not None:
        yield _judged("The lag monitor", lag, settings)
    elif not replicas:
        with deployment.database.reading(LIMITS) as connection:
            seen = deployment.database.dialect.replica_lag(connection)
        if isinstance(seen, str):
            yield "ok", f"There is no lag to watch ({seen}), so runs go at full speed."
        else:
            yield _judged("The primary", seen, settings)


def _judged(source: str, lag: float, settings: ThrottleSettings) -> tuple[Level, str]:
    if lag < settings.lag_soft:
        return "ok", f"{source} reports {lag:.1f} s of lag."
    effect = "wait" if lag >= settings.lag_hard else "slow down"
    return "warning", f"{source} reports {lag:.1f} s of lag, so a run would {effect}."


def _replica(primary: Database, replica: Database) -> tuple[Level, str]:
    """The lag is the time until the replica shows what the primary has now."""
    with primary.reading(LIMITS) as connection:
        written = replica_position.position(connection)
    started = time.monotonic()
    with replica.reading(READ_LIMITS) as connection:
        if replica.dialect.promoted(connection):
            return "warning", f"Replica {replica} is not following a primary, so a run would not wait for it."
        committed_sequence(replica, connection, "", 0)  # a run must be allowed to read this
        lag = 0.0
        while (reached := replica_position.has_reached(connection, written)) is False:
            if (lag := time.monotonic() - started) > CATCH_UP_SECONDS:
                return "warning", f"Replica {replica} is over {CATCH_UP_SECONDS:g} s behind, or has stopped."
            time.sleep(0.02)
    if reached is None:
        return "ok", f"Replica {replica} can be read. Its lag shows once a run has written a checkpoint."
    return "ok", f"Replica {replica} has {lag:.1f} s of lag."


def _health(deployment: Deployment) -> list[Finding]:
    def ask(check: Callable[[sa.Connection], str | None]) -> Verdicts:
        with deployment.database.reading(LIMITS) as connection:
            problem = check(connection)
        yield ("warning", f"A run would wait: {problem}.") if problem else ("ok", "It passes.")

    return [
        finding
        for check in deployment.health_checks
        for finding in _check(
            getattr(check, "__name__", type(check).__name__), partial(ask, check), deployment
        )
    ]
