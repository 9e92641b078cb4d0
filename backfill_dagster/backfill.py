"""The classes that users subclass."""

import difflib
import inspect
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from backfill_dagster.errors import InvalidBackfill
from backfill_dagster.settings import LaunchSettings, Settings, checked

if TYPE_CHECKING:
    import sqlalchemy as sa
    from sqlalchemy.orm import Session


class Batch(Protocol):
    """The same locked rows for every statement of one `process_batch` call."""

    @property
    def keys(self) -> list[Any]:
        """The rows' primary keys: plain values, or tuples where the key has several columns."""

    def rows(self) -> list[Any]:
        """The rows as the collection selects them, read now."""

    def update(self, **values: Any) -> None:
        """Set columns to values or SQL expressions in every row of the batch."""

    def delete(self) -> None:
        """Delete every row of the batch."""


class Backfill:
    """What the three kinds share. Any field of `Settings` may be a class attribute or a method."""

    name: ClassVar[str]
    key: ClassVar[Sequence[str] | None] = None  # the columns to walk; the primary key by default
    descending: ClassVar[bool] = False  # Walk from the highest key down.
    row_security: ClassVar[bool] = False  # The role's row policies are meant to choose the rows.
    preserve: ClassVar[Sequence[str]] = ()  # columns whose `onupdate` or `ON UPDATE` must not fire
    database: ClassVar[str | None] = None  # a key of `databases` in `build_definitions`
    Params: ClassVar[Any] = None  # a pydantic model
    recurring: ClassVar[bool] = False
    catch_up: ClassVar[bool] = False  # pass over the collection again until nothing matches
    private_columns: ClassVar[Sequence[str]] = ()  # no report shows their values
    cron: ClassVar[str | None] = None
    cron_timezone: ClassVar[str] = "UTC"
    after: ClassVar[Sequence[type[Backfill]]] = ()
    operator_runnable: ClassVar[bool] = False
    required_resource_keys: ClassVar[Iterable[str]] = ()
    session_factory: Any = None  # the application's `sessionmaker`, `scoped_session` or `Session` subclass

    starts_in_any_selection: ClassVar[bool] = False  # also when it is selected with other assets
    # These are Dagster's options for the asset. None takes the one that `build_definitions` was given.
    tags: ClassVar[Mapping[str, str] | None] = None
    owners: ClassVar[Sequence[str] | None] = None
    group_name: ClassVar[str | None] = None
    key_prefix: ClassVar[str | Sequence[str] | None] = None
    pool: ClassVar[str | None] = None
    automation_condition: ClassVar[Any] = None

    session: Session
    params: Any = None
    tenant: Any = None
    resources: Any = SimpleNamespace()
    log: logging.Logger = logging.getLogger("backfill")

    _handler: ClassVar[str]

    def collection(self) -> sa.Select[Any]:
        """A SELECT of the rows to work on."""
        raise NotImplementedError

    def app_context(self) -> AbstractContextManager[Any]:
        """A new context manager that surrounds the backfill's code, in every thread that runs it."""
        return nullcontext()

    def guard(self) -> bool | str | None:
        """Return False or a reason to refuse a launch. `force` does not pass it."""
        return None

    def on_begin(self) -> None:
        """Called first in every transaction that reads or writes the rows, for `SET LOCAL`."""

    def before_run(self) -> None:
        """Called once, in the transaction that creates the run."""

    def after_run(self) -> None:
        """Called once, in the transaction that marks the run completed."""

    def before_batch(self) -> None:
        """Called inside each batch's transaction, before its rows are locked."""

    def after_batch(self) -> None:
        """Called inside each batch's transaction, after its rows are written."""

    def on_row_failed(self, key: str, error: BaseException) -> None:
        """Called after the commit that recorded a failed row."""

    def on_failure(self, error: BaseException) -> None:
        """Called once, after the last attempt."""

    def verify(self) -> bool | str | None:
        """Return False or a reason, or raise, to say that a completed run is not done."""
        return None

    def tenants(self) -> Iterable[Any]:
        """Every tenant. Defining this gives each its own run, with `self.tenant` set."""
        raise NotImplementedError

    def tenant_url(self) -> str | None:
        """The URL of `self.tenant`'s own database."""
        return None

    def tenant_schema(self) -> str | None:
        """The name of `self.tenant`'s own schema."""
        return None


class RowBackfill(Backfill):
    _handler = "process"

    def process(self, row: Any) -> dict[str, Any] | None:
        """Change an ORM object, or return the new values of any row."""
        raise NotImplementedError


class BatchBackfill(Backfill):
    _handler = "process_batch"

    def process_batch(self, batch: Batch) -> None:
        """Change the batch's rows with set-based SQL."""
        raise NotImplementedError


# Calls in flight share their backfill, and each has a session of its own.
session_of_call: ContextVar[tuple[Backfill, Session] | None] = ContextVar("session_of_call", default=None)


class EffectBackfill(Backfill):
    _handler = "perform"

    idempotent: ClassVar[bool] = False  # the receiver drops repeats, so rows in doubt are retried
    ledger_scope: ClassVar[Literal["backfill", "run"]] = "backfill"

    idempotency_key: Callable[[Any], str]  # of a row being performed; the same on every attempt

    @property
    def session(self) -> Session:
        call = session_of_call.get()
        if session := call[1] if call and call[0] is self else vars(self).get("session"):
            return session
        raise AttributeError("`self.session` is there only in a hook, or in the thread that runs the call")

    @session.setter
    def session(self, session: Session) -> None:
        vars(self)["session"] = session

    def perform(self, row: Any) -> dict[str, Any] | None:
        """Do what cannot be rolled back. It may change the row as `process` does."""
        raise NotImplementedError

    def perform_batch(self, rows: list[Any]) -> Sequence[dict[str, Any] | Exception | None] | None:
        """In place of `perform`. Return None, or for each row None, its new values, or an exception."""
        raise NotImplementedError


KINDS = (RowBackfill, BatchBackfill, EffectBackfill)


def overrides(backfill: type[Backfill] | Backfill, hook: str) -> bool:
    cls = backfill if isinstance(backfill, type) else type(backfill)
    return any(hook in vars(base) for base in cls.__mro__ if base not in (Backfill, *KINDS))


_in_context = threading.local()


@contextmanager
def in_app_context(backfill: Backfill) -> Iterator[None]:
    """Enter the backfill's `app_context`, unless this thread is in it."""
    entered: set[int] = vars(_in_context).setdefault("backfills", set())
    if id(backfill) in entered:
        yield
        return
    context = backfill.app_context()
    if not isinstance(context, AbstractContextManager):
        raise InvalidBackfill(
            f"`app_context` of {backfill.name} must return a context manager, such as `app.app_context()`."
        )
    with context:
        entered.add(id(backfill))
        try:
            yield
        finally:
            entered.remove(id(backfill))


def application_problem(session_factory: object, app_context: object) -> str | None:
    if app_context is not None and not callable(app_context):
        return "needs a function for `app_context`, such as `app.app_context` without brackets"
    if session_factory is None:
        return None
    from sqlalchemy import orm  # A command that only shows its help does without it.

    maker = (
        session_factory.session_factory
        if isinstance(session_factory, orm.scoped_session)
        else session_factory
    )
    cls = maker.class_ if isinstance(maker, orm.sessionmaker) else maker
    if isinstance(cls, type) and issubclass(cls, orm.Session):
        return None
    return (
        "needs a `sessionmaker`, a `scoped_session` or a subclass of `Session` for `session_factory`, "
        "such as Flask-SQLAlchemy's `db.session`"
    )


def description(cls: type[Backfill]) -> str:
    return inspect.cleandoc(cls.__doc__ or "")


def class_settings(backfill: type[Backfill] | Backfill) -> dict[str, Any]:
    """The settings that a class declares. Methods are called on an instance, and left out on a class."""
    found = {name: getattr(backfill, name) for name in Settings.model_fields if hasattr(backfill, name)}
    if isinstance(backfill, type):
        return {name: v for name, v in found.items() if not callable(v) and not isinstance(v, property)}
    with in_app_context(backfill):
        return {name: value() if callable(value) else value for name, value in found.items()}


def check_class(cls: type[Backfill]) -> None:
    """Refuse a class that cannot work, without touching a database."""
    if not (isinstance(cls, type) and issubclass(cls, KINDS)):
        raise InvalidBackfill(f"{cls!r} is not a subclass of RowBackfill, BatchBackfill or EffectBackfill.")
    _check_spelling(cls)
    name = getattr(cls, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise InvalidBackfill(
            f"{cls.__name__} needs a name of up to 100 letters, digits and underscores, such as "
            '`name = "user_slugs"`. Its runs are stored under that name.'
        )
    in_bulk = issubclass(cls, EffectBackfill) and overrides(cls, "perform_batch")
    for required in ("collection", "perform_batch" if in_bulk else cls._handler):
        if not overrides(cls, required):
            raise InvalidBackfill(f"{name} has no `{required}` method. Add it to {cls.__name__}.")
    for hook in dir(next(kind for kind in KINDS if issubclass(cls, kind))):
        method = getattr(cls, hook, None)
        lazy = inspect.isgeneratorfunction(method) and hook != "tenants"
        if lazy or inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method):
            raise InvalidBackfill(f"{name}.{hook} would never run. Make it a plain `def` without `yield`.")
    address = next((hook for hook in ("tenant_url", "tenant_schema") if overrides(cls, hook)), None)
    misfit = application_problem(cls.session_factory, cls.app_context)
    for broken, problem in (
        (misfit, misfit),
        (not isinstance(cls.database, str | None), 'needs a name for its database: `database = "billing"`'),
        (isinstance(cls.preserve, str), f'needs a tuple: `preserve = ("{cls.preserve}",)`'),
        (
            address and not overrides(cls, "tenants"),
            f"has `{address}` but no `tenants`, so it would change the main database. Add `tenants`",
        ),
        (isinstance(cls.required_resource_keys, str), 'needs a set for `required_resource_keys`: {"mailer"}'),
        (in_bulk and overrides(cls, "perform"), "has both `perform` and `perform_batch`. Remove one"),
        (isinstance(cls.key, str), f'needs a tuple for its key: `key = ("{cls.key}",)`'),
        (isinstance(cls.private_columns, str), 'needs a tuple for `private_columns`, such as ("email",)'),
        (
            not isinstance(cls.starts_in_any_selection, bool),
            "needs True or False for `starts_in_any_selection`",
        ),
        (cls.cron and not cls.recurring, "has a `cron` but would run only once. Add `recurring = True`"),
        (
            getattr(cls, "ledger_scope", "run") not in {"backfill", "run"},
            'needs a `ledger_scope` of "backfill" or "run"',
        ),
    ):
        if broken:
            raise InvalidBackfill(f"{name} {problem}.")
    checked(Settings, class_settings(cls), f"on {cls.__name__}")


def _check_spelling(cls: type[Backfill]) -> None:
    """A misspelt setting or hook would otherwise be ignored in silence."""
    kind = next(kind for kind in KINDS if issubclass(cls, kind))
    known = {"name", "idempotency_key", *dir(kind), *Settings.model_fields} - {"session"}
    for attribute in sorted(set(dir(cls)) - known - {"session"}):
        if attribute.startswith("_"):
            continue
        if attribute in LaunchSettings.model_fields:
            raise InvalidBackfill(
                f"{cls.__name__}.{attribute} belongs to a launch. Remove it from the class."
            )
        cutoff = 0.85 if callable(getattr(cls, attribute)) else 0.8
        if nearest := difflib.get_close_matches(attribute, known, n=1, cutoff=cutoff):
            raise InvalidBackfill(
                f"{cls.__name__}.{attribute} is not a setting or a hook. Did you mean `{nearest[0]}`? "
                "If it is your own, start its name with an underscore."
            )
