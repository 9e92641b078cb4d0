"""What differs between servers. Each subclass answers the same questions."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from backfill_dagster.database import sqlalchemy_compat as compat

Clause = sa.ColumnElement[bool]
Column = sa.ColumnClause[Any]

_WORDS_OF_MESSAGES = {"does", "not", "exist", "of", "relation", "is", "ambiguous", "main"}


class Fault(Enum):
    ROW = auto()  # these values are wrong
    LOCKED = auto()  # somebody holds what we need
    SLOW = auto()  # a statement timed out
    BUSY = auto()  # a deadlock or a serialization failure
    DISCONNECTED = auto()  # also a primary that has become read-only
    BUG = auto()  # No retry can help. Like OTHER, it may still be the fault of one row.
    OTHER = auto()


@dataclass(frozen=True)
class Limits:
    """Timeouts of one transaction, in seconds. 0 is unlimited."""

    lock: float = 30
    statement: float = 60
    transaction: float = 0
    idle: float = 15  # frees the locks of a frozen process
    worker: str = ""  # marks the transaction, so that a successor can evict it
    current_reads: bool = False  # No read may come from a snapshot older than the transaction's locks.


@dataclass(frozen=True)
class Access:
    """How a plan reads the walked table."""

    scans: bool
    sorts: bool
    plan: str


@dataclass(frozen=True)
class BulkUpdate:
    """New values for many rows, column by column, as the driver would be given them."""

    table: sa.TableClause
    keys: dict[str, list[Any]]
    values: dict[str, list[Any]]
    expressions: dict[str, str]  # SQL `onupdate` values
    ordered: bool  # The rows may compete for a unique value, so they must be written in turn.


class Explain(sa.sql.expression.Executable, sa.sql.expression.ClauseElement):
    inherit_cache = False

    def __init__(self, prefix: str, statement: sa.Select[Any]) -> None:
        self.prefix, self.explained = prefix, statement


@compiles(Explain)
def _compile_explain(element: Explain, compiler: Any, **options: Any) -> str:
    sql = compiler.process(element.explained, **options)
    compat.forget_result_columns(compiler)  # Or a plan's `id` column would be read as the table's.
    return f"{element.prefix} {sql}"


class Dialect(ABC):
    extra: ClassVar[str]  # the package extra that has the default driver
    driver: ClassVar[str]
    clock: ClassVar[sa.ColumnElement[float]]  # the server's time in seconds
    short_lock_wait: ClassVar[float] = 0.05
    savepoint_limit: ClassVar[int | None] = None
    single_writer: ClassVar[bool] = False
    procedures_commit: ClassVar[bool] = False
    seeks_on_tuples: ClassVar[bool] = True  # An index serves `(a, b) > (x, y)`, or else its spelt-out form.
    has_search_path: ClassVar[bool] = False

    def __init__(self, url: sa.URL, schema: str | None) -> None:
        self.url, self.schema = url, schema

    # Connections and transactions

    @abstractmethod
    def create_engine(self, **options: Any) -> sa.Engine: ...

    @abstractmethod
    def begin(self, connection: sa.Connection, limits: Limits, *, write: bool) -> None:
        """Open a transaction under these limits, or apply them to the open one."""

    @abstractmethod
    @contextmanager
    def exclusive(self, connection: sa.Connection, name: str) -> Iterator[None]:
        """Hold a named lock. The block ends the transaction."""

    @abstractmethod
    def evict(self, connection: sa.Connection, worker: str) -> None:
        """End a worker's transaction from another connection, to free its row locks."""

    @abstractmethod
    def cancel(self, engine: sa.Engine, driver_connection: Any) -> None:
        """Cut off a connection's running statement, from another thread."""

    def rolled_back_unseen(self, connection: sa.Connection) -> bool:
        """Whether the next statement would commit by itself."""
        return False

    def reads_from_snapshot(self, connection: sa.Connection) -> bool:
        """Whether `Limits.current_reads` makes every read take locks."""
        return False

    @contextmanager
    def preventing_commits(self, connection: sa.Connection) -> Iterator[None]:
        """Where `procedures_commit`: surround a whole transaction, which then commits only at the end."""
        yield

    def self_updating_columns(self, connection: sa.Connection, table: sa.TableClause) -> set[str]:
        """The lowercase names of those that the server sets in each UPDATE that leaves them out."""
        return set()

    def lock_file(self, worker: str) -> Path | None:
        """Where a live worker holds a file lock, if it does that in place of a heartbeat."""
        return None

    def other_writers_mark(self, connection: sa.Connection) -> object:
        """With a single writer: a value that changes when another connection commits."""
        return None

    # Errors

    @abstractmethod
    def code(self, error: BaseException) -> str | None: ...

    @abstractmethod
    def classify(self, error: BaseException) -> Fault: ...

    @abstractmethod
    def culprit(self, error: BaseException) -> str | None:
        """The column or constraint that a driver's error names, and never a value."""

    def only_names_things(self, error: BaseException, sql: str) -> bool:
        """Whether the message of a `Fault.BUG` quotes no more than names that the statement has."""
        message = str(error).partition("\n")[0].lower()
        quoted = re.search(r"[\"':].*", message) or [""]
        words = set(re.findall(r"\w+", sql.lower())) | _WORDS_OF_MESSAGES
        return "syntax" not in message and words.issuperset(re.findall(r"\w+", quoted[0]))

    def check_deferred(self, connection: sa.Connection) -> None:  # noqa: B027
        """Raise now what the commit would, where the server can tell."""

    def prevented_commit(self, error: BaseException) -> bool:
        return False

    def lost_savepoint(self, error: BaseException) -> bool:
        return False

    # What the server does behind a statement. All names are in lower case.

    @abstractmethod
    def views_among(self, connection: sa.Connection, names: list[str]) -> set[str]:
        """Those that, in any schema, name something whose rows may come from another table."""

    @abstractmethod
    def user_functions_among(self, connection: sa.Connection, names: list[str]) -> set[str]:
        """Those that, in any schema, name a function that may read or write a table."""

    @abstractmethod
    def triggers(
        self, connection: sa.Connection, table: sa.TableClause, event: str
    ) -> dict[str, str | None] | None:
        """The code of each trigger, as far as it can be had. None if this role is not shown triggers."""

    @abstractmethod
    def referenced_columns(self, connection: sa.Connection, table: sa.TableClause) -> set[str]:
        """The columns that foreign keys point to."""

    @abstractmethod
    def cascades(self, connection: sa.Connection, table: sa.TableClause, event: str) -> bool:
        """Whether a foreign key can pass that kind of write on to another table."""

    # Tables and statements

    def schemas_with(
        self, connection: sa.Connection, name: str, walked: sa.TableClause
    ) -> tuple[str | None, dict[str, bool]]:
        """The schema where this role has or would create a table, and whether it may read each that exists.

        A schema with its own namesake of `walked` is left out, since it belongs to another application.
        """
        return None, {}

    def rounds_json_numbers(self, connection: sa.Connection) -> bool:
        return False

    def check_table(self, connection: sa.Connection, table: sa.TableClause) -> None:  # noqa: B027
        """Refuse a table that cannot roll back."""

    def may_hold_null(self, connection: sa.Connection, column: Column, *, primary: bool) -> bool:
        """Whether a key column that is not declared NOT NULL has to be refused."""
        return True

    def size_of(self, column: Column, stored_type: sa.types.TypeEngine[Any]) -> sa.ColumnElement[int]:
        return sa.func.length(column, type_=sa.Integer)

    def locking(self, select: sa.Select[Any], tables: Sequence[Any], *, wait: bool) -> sa.Select[Any]:
        return select.with_for_update(of=tables, key_share=True)

    def deleting_in_order(self, delete: sa.Delete, order: Sequence[Any]) -> sa.Executable:
        """The order matters only where foreign keys are checked after each row."""
        return delete

    def lock_before_range_write(
        self, connection: sa.Connection, table: sa.TableClause, where: Clause
    ) -> bool:
        """Prepare for one range statement. False means that the rows must be addressed by key."""
        return True

    @abstractmethod
    def update_in_bulk(self, connection: sa.Connection, bulk: BulkUpdate) -> int | None:
        """Write all rows at once and count them, or return None if a value would not survive the trip."""

    @abstractmethod
    def explain(self, connection: sa.Connection, select: sa.Select[Any], table: sa.TableClause) -> Access: ...

    @abstractmethod
    def estimate_rows(self, connection: sa.Connection, table: sa.TableClause) -> int: ...

    # Replicas

    def replica_lag(self, connection: sa.Connection) -> float | str:
        """The primary's own view of its worst replica, or the reason why it has none."""
        return "no replica URL was given"

    def promoted(self, connection: sa.Connection) -> bool:
        """Whether this supposed replica follows no primary."""
        return False
