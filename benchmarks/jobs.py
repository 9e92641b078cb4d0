"""One job, written for the product and as each baseline: fill `slug` where it is null, and add 1 to `n`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster import Batch, BatchBackfill, RowBackfill
from benchmarks.data import User, users
from tests.support import engine_for

Change = Callable[[orm.Session, User], None]

SET_BASED = {"slug": sa.func.lower(sa.func.replace(users.c.name, " ", "-")), "n": users.c.n + 1}
REJECT_BAD_ROWS = 100  # every hundredth row fails


def slugify(name: str) -> str:
    return name.lower().replace(" ", "-")


def plain(_session: orm.Session, user: User) -> None:
    user.slug = slugify(user.name)
    user.n += 1


def raising(session: orm.Session, user: User) -> None:
    plain(session, user)
    if user.id % REJECT_BAD_ROWS == 0:
        raise ValueError("a bad row")


def violating(session: orm.Session, user: User) -> None:
    plain(session, user)
    if user.id % REJECT_BAD_ROWS == 0:
        user.email = None


def querying(session: orm.Session, user: User) -> None:
    session.scalar(sa.select(User.visits).where(User.id == user.id - 1))
    plain(session, user)


def objects(change: Change) -> type[RowBackfill]:
    class Objects(RowBackfill):
        name = "objects"

        def collection(self) -> sa.Select[Any]:
            return sa.select(User).where(User.slug.is_(None))

        def process(self, user: User) -> None:
            change(self.session, user)

    return Objects


class Rows(RowBackfill):
    name = "rows"

    def collection(self) -> sa.Select[Any]:
        return sa.select(users).where(users.c.slug.is_(None))

    def process(self, row: Any) -> dict[str, Any]:
        return {"slug": slugify(row.name), "n": row.n + 1}


class Batches(BatchBackfill):
    name = "batches"

    def collection(self) -> sa.Select[Any]:
        return sa.select(users).where(users.c.slug.is_(None))

    def process_batch(self, batch: Batch) -> None:
        batch.update(**SET_BASED)


class Purge(Batches):
    name = "purge"

    def process_batch(self, batch: Batch) -> None:
        batch.delete()


def single_update(url: str) -> None:
    with engine_for(url, poolclass=sa.NullPool).begin() as connection:
        connection.execute(users.update().where(users.c.slug.is_(None)).values(SET_BASED))


def keyset_loop(url: str, change: Change, *, savepoints: bool) -> None:
    """The flush loop, or the savepoint loop: 1,000 ORM objects at a time."""
    engine, cursor = engine_for(url), 0
    if engine.name == "sqlite":  # or each savepoint would commit by itself, which flatters us
        sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    while True:
        with orm.Session(engine) as session, session.begin():
            due = sa.select(User).where(User.slug.is_(None), User.id > cursor).order_by(User.id).limit(1000)
            if not (batch := session.scalars(due).all()):
                return engine.dispose()
            cursor = batch[-1].id
            for user in batch:
                if savepoints:
                    with suppress(ValueError, sa.exc.DBAPIError), session.begin_nested():
                        change(session, user)
                else:
                    change(session, user)
