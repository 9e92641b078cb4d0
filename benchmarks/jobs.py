"""One job, written for the product and as each baseline: fill `slug` where it is null, and add 1 to `n`."""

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


def remapped(**options: Any) -> Any:
    """Another class for the same table, which can have its own version counter or listeners."""
    cls = type("User", (), {})
    orm.registry().map_imperatively(cls, users, **options)
    return cls


Versioned, Stamped = remapped(version_id_col=users.c.tenant), remapped()
sa.event.listen(Stamped, "before_update", lambda _mapper, _connection, user: setattr(user, "tenant", -1))

STAMPING_TRIGGER = {
    "postgresql": [
        "ALTER TABLE users ADD updated_at timestamptz",
        """CREATE OR REPLACE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN NEW.updated_at = now(); RETURN NEW; END $$""",
        "CREATE TRIGGER stamp BEFORE UPDATE ON users FOR EACH ROW EXECUTE FUNCTION stamp()",
    ],
    "mysql": [
        "ALTER TABLE users ADD updated_at datetime",
        "CREATE TRIGGER stamp BEFORE UPDATE ON users FOR EACH ROW SET NEW.updated_at = now()",
    ],
    "sqlite": [
        "ALTER TABLE users ADD updated_at text",
        """CREATE TRIGGER stamp AFTER UPDATE ON users
        BEGIN UPDATE users SET updated_at = CURRENT_TIMESTAMP WHERE id = NEW.id; END""",
    ],
}


def objects(change: Change, cls: Any = User) -> type[RowBackfill]:
    class Objects(RowBackfill):
        name = "objects"

        def collection(self) -> sa.Select[Any]:
            return sa.select(cls).where(cls.slug.is_(None))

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
