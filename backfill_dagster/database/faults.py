"""Whose fault an exception is, and how to describe it without quoting a row."""

import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

import pydantic
import sqlalchemy as sa

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.dialects.base import Dialect, Fault
from backfill_dagster.errors import BackfillError, Refused, Unreachable
from backfill_dagster.privacy import scrub

LONGEST_MESSAGE = 2_000
PASSING = {Fault.LOCKED, Fault.SLOW, Fault.BUSY, Fault.DISCONNECTED}
_OURS = "_raised_on_a_backfill_connection"
_OF_A_ROW = "_may_quote_a_row"
_DRIVERS = {"psycopg", "psycopg2", "pymysql", "MySQLdb", "sqlite3"}


class TransactionLost(Exception):
    """Something rolled the batch's transaction back behind our back."""


class Interruption(BaseException):
    """Ours, raised through the user's code. Not an Exception, so that its own `except` lets it pass."""


class TooMany(Interruption):
    """The batch must be rolled back and narrowed, to about `rows`."""

    def __init__(self, rows: float = float("inf")) -> None:
        self.rows = rows


class BatchTimeout(BaseException):
    """Not an Exception, so that a handler's own `except` does not swallow it."""

    def __str__(self) -> str:
        return "A batch ran for longer than `timeout`, and was cut off."


def mark_as_ours(error: BaseException) -> None:
    """An error from any other database, such as one that the handler opens, is the row's own."""
    setattr(error, _OURS, True)


def mark_as_a_rows(error: BaseException) -> None:
    """The row's text may be in the SQL, so not even the names in this error's message are safe to keep."""
    if (original := _driver_error(error)) is not None:
        setattr(original, _OF_A_ROW, True)


def classify(dialect: Dialect, error: BaseException) -> Fault:
    """Anything that the user's code raises, and is not the database's doing, is the row's fault."""
    if isinstance(error, Unreachable):
        return Fault.DISCONNECTED
    if isinstance(error, Refused | sa.exc.CompileError):
        return Fault.BUG
    if isinstance(error, TransactionLost):
        return Fault.BUSY
    if isinstance(error, sa.exc.DBAPIError) and error.orig is not None and hasattr(error, _OURS):
        return Fault.DISCONNECTED if error.connection_invalidated else dialect.classify(error.orig)
    return Fault.ROW


def is_undecided(dialect: Dialect, error: BaseException) -> bool:
    """The server's code cannot say whose fault it is: a value can cause even a syntax error."""
    return isinstance(error, sa.exc.DBAPIError) and classify(dialect, error) in {Fault.BUG, Fault.OTHER}


def describe(dialect: Dialect, error: BaseException, secrets: list[str]) -> str:
    """One safe line: a driver's message quotes values, so only its class, code and column are kept.

    The message stays if it only names things, unless the error is marked as a row's.
    """
    return scrub(_describe(dialect, error), secrets)[:LONGEST_MESSAGE]


def trace(error: BaseException, secrets: list[str]) -> str:
    """The frames alone, since the messages of chained exceptions are not safe."""
    return scrub("".join(traceback.format_tb(error.__traceback__, limit=25)), secrets)


def place(error: BaseException) -> str:
    """The innermost line of the user's own code that the error passed through, if any."""
    libraries = (
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("purelib"),
        str(Path(__file__).parents[1]),
        "<",
    )
    own = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(libraries) and not frame.filename.endswith("_cy.py")
    ]
    return f"{Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""


def _describe(dialect: Dialect, error: BaseException) -> str:
    name = type(error).__name__
    if isinstance(error, BackfillError | BatchTimeout):
        return str(error)
    if isinstance(error, sa.exc.StatementError) and not isinstance(error, sa.exc.DBAPIError):
        return f"{name}: a value does not suit its column's type ({type(error.orig).__name__})"
    if (original := _driver_error(error)) is not None:
        details = ", ".join(filter(None, [dialect.code(original), dialect.culprit(original)]))
        described = f"{type(original).__name__} ({details})" if details else type(original).__name__
        fault, sql = classify(dialect, error), getattr(error, "statement", None) or ""
        of_a_row = hasattr(original, _OF_A_ROW)
        harmless = fault is Fault.BUG and not of_a_row and dialect.only_names_things(original, sql)
        if not (harmless or fault in PASSING):
            return described
        return f"{described}: {str(original.args[-1] if original.args else '').partition(chr(10))[0]}"
    # A message built around a driver's error may quote any part of it.
    for cause in _causes(error):
        if _driver_error(cause) is not None or isinstance(cause, sa.exc.StatementError):
            return f"{name}, after {_describe(dialect, cause)}"
    if not isinstance(error, sa.exc.SQLAlchemyError) and _raised_while_reading_rows(error):
        return f"{name}: a stored value does not suit its column's type"
    if isinstance(error, sa.exc.PendingRollbackError):
        return name  # Its message quotes the earlier error, which may quote a row.
    if isinstance(error, pydantic.ValidationError):  # its message quotes the input
        fields = (f"{'.'.join(map(str, found['loc']))}: {found['msg']}" for found in error.errors())
        return f"{name}: {'; '.join(fields)}"
    return f"{name}: {error}" if str(error) else name


def _raised_while_reading_rows(error: BaseException) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name.startswith(compat.READING_MODULES) for name in modules)


def _driver_error(error: BaseException) -> BaseException | None:
    if isinstance(error, sa.exc.DBAPIError):
        return error.orig
    return error if type(error).__module__.split(".")[0] in _DRIVERS else None


def _causes(error: BaseException) -> Iterator[BaseException]:
    seen: list[BaseException] = []
    while (cause := error.__cause__ or error.__context__) is not None and cause not in seen:
        seen.append(cause)
        yield (error := cause)
