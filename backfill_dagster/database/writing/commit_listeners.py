"""Tells a session's `after_commit` listeners of the commit that really happens, and of no other.

Those of `after_transaction_end` come after them, as they do in any session.

A row's work ends long before its batch commits. Listeners keep what they gather on the session, so each row's
session state is held here, and is put back on the session while they are called.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import filterfalse
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster.backfill import in_app_context
from backfill_dagster.database import sqlalchemy_compat as compat

if TYPE_CHECKING:
    from backfill_dagster.database.writing.session import BatchSession


@dataclass(frozen=True)
class Held:
    session: BatchSession
    state: dict[str, Any]  # Its `__dict__`.
    listeners: Iterable[Callable[..., Any]]
    objects: list[Any]
    transaction: orm.SessionTransaction | None
    ends: list[Callable[[], Any]]  # The calls of `after_transaction_end`.

    @contextmanager
    def restored(self) -> Iterator[orm.Session]:
        current, self.session.__dict__ = self.session.__dict__, self.state
        try:
            with in_app_context(self.session.backfill):
                yield self.session
        finally:
            self.session.__dict__ = current


_held: WeakKeyDictionary[sa.Connection, list[Held]] = WeakKeyDictionary()


def is_bookkeeping(listener: Any) -> bool:
    """SQLAlchemy-Continuum's only forgets its unit of work, and has to before the next row starts."""
    return str(getattr(listener, "__module__", "")).startswith("sqlalchemy_continuum.")


def awaits_commit(session: orm.Session) -> bool:
    return bool(compat.end_listeners(session)) or not all(
        map(is_bookkeeping, compat.commit_listeners(session))
    )


def hold(
    connection: sa.Connection,
    session: BatchSession,
    objects: list[Any],
    transaction: orm.SessionTransaction | None,
    ends: list[Callable[[], Any]],
) -> None:
    held = _held.setdefault(connection, [])
    if held and held[-1].state is vars(session):  # The row's code has called `commit` before.
        earlier = held.pop()
        objects, ends = earlier.objects + objects, earlier.ends + ends
    held.append(Held(session, vars(session), compat.commit_listeners(session), objects, transaction, ends))


def any_held(connection: sa.Connection) -> bool:
    return connection in _held


def rolled_back(connection: sa.Connection) -> None:
    for held in _held.pop(connection, ()):
        with held.restored() as session:
            compat.fire_rollback(session, held.transaction)
            for end in held.ends:
                end()


@contextmanager
def telling_listeners(
    connection: sa.Connection, logging_errors: Callable[[str], AbstractContextManager[None]]
) -> Iterator[None]:
    """Surround a block that commits the connection, unless it raises or rolls back."""
    try:
        yield
    except BaseException:
        with logging_errors("An `after_rollback` listener"):
            rolled_back(connection)
        raise
    for held in _held.pop(connection, ()):
        with held.restored() as session:
            compat.show_as_committed(session, held.objects)
            for listener in list(filterfalse(is_bookkeeping, held.listeners)):
                with logging_errors("An `after_commit` listener"):
                    listener(session)
            for end in held.ends:
                with logging_errors("An `after_transaction_end` listener"):
                    end()
