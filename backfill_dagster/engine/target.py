"""A target is a backfill, for one tenant, in that tenant's database. Its hooks are called from here."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import sqlalchemy as sa

from backfill_dagster.backfill import Backfill, check_class, in_app_context, overrides
from backfill_dagster.database import faults
from backfill_dagster.database.access import BY_URL, Access
from backfill_dagster.database.connect import STATE_LIMITS, Database, Databases
from backfill_dagster.database.dialects.base import Limits
from backfill_dagster.database.health import HealthCheck
from backfill_dagster.database.reading import row_policies
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.database.writing.application import as_the_session_reads, refuse_reading_elsewhere
from backfill_dagster.database.writing.commit_listeners import telling_listeners
from backfill_dagster.database.writing.on_begin import call_on_begin
from backfill_dagster.database.writing.session import (
    BatchSession,
    batch_session,
    run_hook,
)
from backfill_dagster.database.writing.statement_guard import StatementGuard
from backfill_dagster.errors import InvalidBackfill, InvalidInput, Refused
from backfill_dagster.events import Event, Subscriber
from backfill_dagster.params import load, secret_values
from backfill_dagster.privacy import ScrubbedLog
from backfill_dagster.settings import suggest
from backfill_dagster.state.store import StateTransaction, Store
from backfill_dagster.status import Scope

HOOK_LIMITS = Limits(statement=0, idle=0)  # `before_run`, `after_run` and `verify` may take their time.


class LagSource(Protocol):
    """A lag monitor as the engine sees it. It may also have any field of `ThrottleSettings`."""

    def lag_seconds(self) -> float | None: ...


@dataclass
class Deployment:
    """What the backfills of one database share. `of` leads to the code location's other databases.

    Close `databases` when done with it, which serves those too.
    """

    url: str | sa.URL
    production: bool = False
    state_schema: str | None = None
    access: Access = BY_URL
    name: str | None = None  # What its backfills have for `database`.
    fields_of: Callable[[str | None], Mapping[str, Any]] | None = None  # What differs in another database.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    session_factory: Any = None  # These two serve the backfills that have none of their own.
    app_context: Callable[[], Any] | None = None
    lag_monitor: LagSource | None = None
    health_checks: Sequence[HealthCheck] = ()
    subscribers: Sequence[Subscriber] = ()
    resources: Mapping[str, Any] = field(default_factory=dict)
    log: logging.Logger = field(default_factory=lambda: logging.getLogger("backfill"))
    databases: Databases = field(default_factory=Databases)
    _stores: dict[Database, Store] = field(default_factory=dict, init=False, repr=False)
    _others: dict[str | None, Deployment] = field(default_factory=dict, init=False, repr=False)

    def of(self, name: str | None) -> Deployment:
        """Each is looked up on first use, so that one whose URL is not set holds up no other."""
        if name == self.name or self.fields_of is None:
            return self
        if name not in self._others:
            self._others.setdefault(name, replace(self, **self.fields_of(name)))
        return self._others[name]

    @cached_property
    def database(self) -> Database:
        return self.open(self.url)

    def open(self, url: str | sa.URL, schema: str | None = None) -> Database:
        return self.databases.get(url, schema, self.state_schema, self.access)

    def store_of(self, database: Database) -> Store:
        return self._stores.setdefault(database, Store(database))


class _Resources:
    """A backfill's `self.resources`. Outside a Dagster run, a resource is built when it is first used."""

    def __init__(self, resources: Mapping[str, Any]) -> None:
        self._resources = resources

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._resources:
            raise AttributeError(f"there is no resource {name!r}; add it to `required_resource_keys`")
        return self._resources[name]


class Target:
    def __init__(self, cls: type[Backfill], deployment: Deployment, tenant: Any = None) -> None:
        """`tenant` is a value that `tenants()` gave. Use `open_target` for one that a person typed."""
        self.cls, self._opened_from, self.tenant = cls, deployment, tenant
        self.scope = Scope(cls.name, "" if tenant is None else str(tenant))
        self.secrets: list[str] = []
        self.siblings: list[Target] = []  # every tenant's target, where they were listed

    @cached_property
    def deployment(self) -> Deployment:
        return self._opened_from.of(self.cls.database)

    @cached_property
    def database(self) -> Database:
        return self.deployment.open(*self.address)

    @cached_property
    def store(self) -> Store:
        return self.deployment.store_of(self.database)

    @cached_property
    def address(self) -> tuple[str | sa.URL, str | None]:
        """The URL and schema of the tenant's data."""
        if self.tenant is None:
            return self.deployment.url, None
        backfill = self.instance()
        with (
            refusing_errors(self.deployment.database, f"Locating {self.scope}", self.secrets),
            in_app_context(backfill),
        ):
            return backfill.tenant_url() or self.deployment.url, backfill.tenant_schema()

    def instance(self, params: Mapping[str, Any] | None = None, *, need_secrets: bool = True) -> Backfill:
        backfill = self.cls()
        if params is not None:
            backfill.params = load(self.cls.Params, params, need_secrets=need_secrets)
            self.secrets += [text for text in secret_values(backfill.params) if text not in self.secrets]
        if not overrides(backfill, "session_factory"):
            backfill.session_factory = self.deployment.session_factory
        if self.deployment.app_context and not overrides(backfill, "app_context"):
            vars(backfill)["app_context"] = self.deployment.app_context
        backfill.tenant = self.tenant
        backfill.resources = _Resources(self.deployment.resources)
        backfill.log = ScrubbedLog(self.deployment.log, self.secrets)  # type: ignore[assignment]
        return backfill

    def describe(self, error: BaseException) -> str:
        return faults.describe(self.database.dialect, error, self.secrets)

    @contextmanager
    def transaction(self, limits: Limits = STATE_LIMITS) -> Iterator[StateTransaction]:
        """Change the target's state. Subscribers hear the recorded events after the commit."""
        with ExitStack() as afterwards, self.store.writing(self.scope, limits) as state:
            afterwards.enter_context(telling_listeners(state.connection, self.log_errors))
            yield state
        for event in state.recorded:
            self.announce(event)

    def announce(self, event: Event) -> None:
        for subscriber in self.deployment.subscribers:
            with self.log_errors(f"A subscriber to {event.kind} events"):
                subscriber(event)

    @contextmanager
    def log_errors(self, what: str) -> Iterator[None]:
        """For subscribers and hooks that are only informed. An error in one never fails a run."""
        try:
            yield
        except Exception as error:
            self.deployment.log.warning("%s failed: %s", what, self.describe(error))


@contextmanager
def session_on(
    backfill: Backfill,
    database: Database,
    connection: sa.Connection,
    *,
    ddl: bool = False,
    begins: bool = True,
) -> Iterator[BatchSession]:
    """Give the backfill a session in the connection's transaction, for a hook outside any batch."""
    guard = StatementGuard(connection, database.dialect)
    guard.allow_ddl = ddl
    if database.dialect.rolled_back_unseen(connection):
        connection.exec_driver_sql("BEGIN")  # Without this, SQLite would commit a hook's write at once.
    if begins:
        call_on_begin(backfill, guard)
    with batch_session(backfill, guard) as session:
        backfill.session = session
        yield session


def ask(backfill: Backfill, database: Database, hook: str) -> Any:
    """Call a hook that only reads."""
    with database.reading() as connection, session_on(backfill, database, connection) as session:
        return run_hook(session, getattr(backfill, hook))


def objection_in(answer: object) -> str | None:
    """What the answer of `guard` or `verify` holds against the run, if anything."""
    if isinstance(answer, str):
        return answer or None
    return None if answer is None or answer else "it returned a false value"


def read_collection(target: Target, backfill: Backfill) -> Collection:
    database = target.database
    with (
        refusing_errors(database, f"Reading the collection of {target.scope}", target.secrets),
        database.reading() as connection,
        session_on(backfill, database, connection) as session,
    ):
        select = as_the_session_reads(session, run_hook(session, backfill.collection))
        collection = Collection(
            connection, database.dialect, select, backfill.key, descending=backfill.descending
        )
        refuse_reading_elsewhere(session, collection.mapper, select)
        collection.preserve(backfill.preserve)
        collection.has_policies = row_policies.check_statement(connection, collection)
    if collection.has_policies and not backfill.row_security:
        raise row_policies.refusal(collection)
    if session.recipe.given and backfill.database and not overrides(backfill, "session_factory"):
        _refuse_session_of_another_database(target, session)

    def on_begin(connection: sa.Connection) -> None:
        with session_on(backfill, database, connection):
            pass

    if overrides(backfill, "on_begin"):
        collection.on_begin = on_begin
    return collection


def _refuse_session_of_another_database(target: Target, session: BatchSession) -> None:
    """The default session would carry its own database's models into this one."""
    database = target.deployment.database
    with refusing_errors(database, "Comparing databases", target.secrets), database.reading() as connection:
        if session.recipe.is_bound_elsewhere(connection):
            raise InvalidBackfill(
                f"The `session_factory` of `build_definitions` is not bound to {target.cls.database!r}, the "
                f"database of {target.cls.name}. Give the class its own, or `session_factory = None`."
            )


@contextmanager
def refusing_errors(database: Database, doing: str, secrets: list[str]) -> Iterator[None]:
    """Before any row has changed, an error is reported as a refusal, without a traceback."""
    try:
        yield
    except Refused:
        raise
    except Exception as error:
        place = faults.place(error)
        problem = (
            f"{doing} failed{place and f' at {place}'}: {faults.describe(database.dialect, error, secrets)}."
        )
        if faults.classify(database.dialect, error) in faults.PASSING:
            raise Refused(f"{problem} The database is busy: try again.") from None
        raise InvalidBackfill(f"{problem} Mend the backfill or the schema, and launch it again.") from None


def has_tenants(cls: type[Backfill]) -> bool:
    return overrides(cls, "tenants")


def all_targets(cls: type[Backfill], deployment: Deployment) -> list[Target]:
    """One target for each tenant, or the only one."""
    if not has_tenants(cls):
        return [Target(cls, deployment)]
    backfill, database = Target(cls, deployment).instance(), deployment.of(cls.database).database
    with (
        refusing_errors(database, f"Listing the tenants of {cls.name}", []),
        database.reading() as connection,
        session_on(backfill, database, connection, begins=False) as session,  # There is no tenant yet.
    ):
        tenants = {str(tenant): tenant for tenant in run_hook(session, lambda: list(backfill.tenants()))}
    for text, tenant in tenants.items():
        if (
            tenant is None
            or isinstance(tenant, sa.Row | tuple)
            or not 0 < len(text) <= 200
            or text != text.strip()
        ):
            raise InvalidBackfill(
                f"`tenants` of {cls.name} gave {tenant!r}. A tenant is one value of 1 to 200 characters, "
                "with no space at either end."
            )
    targets = [Target(cls, deployment, tenant) for tenant in tenants.values()]
    for target in targets:
        target.siblings = targets
    return targets


def open_target(cls: type[Backfill], deployment: Deployment, tenant: Any = None) -> Target:
    check_class(cls)
    if not has_tenants(cls):
        if tenant is not None:
            raise InvalidInput(f"{cls.name} has no tenants. Launch it without one.", {"tenant": "not used"})
        return Target(cls, deployment)
    targets = {target.scope.tenant: target for target in all_targets(cls, deployment)}
    if tenant is None or str(tenant) not in targets:
        problem = (
            "needs a tenant (in Dagster, a partition)" if tenant is None else f"has no tenant {tenant!r}"
        )
        raise InvalidInput(
            f"{cls.name} {problem}. {suggest(str(tenant or ''), targets)}", {"tenant": problem}
        )
    return targets[str(tenant)]
