"""The benchmark table, and the databases that hold it."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm

from tests.support import engine_for
from tests.support.servers import SERVERS


class Base(orm.DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"

    id = orm.mapped_column(
        sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True, autoincrement=False
    )
    name = orm.mapped_column(sa.String(100), nullable=False)
    email = orm.mapped_column(sa.String(100), nullable=False)
    slug = orm.mapped_column(sa.String(100))
    tenant = orm.mapped_column(sa.Integer, nullable=False)
    n = orm.mapped_column(sa.Integer, nullable=False)
    visits = orm.mapped_column(sa.Integer, nullable=False)


users: Any = User.__table__
digits = sa.Table("digits", sa.MetaData(), sa.Column("d", sa.Integer, primary_key=True, autoincrement=False))


def numbers(rows: int) -> Any:
    """A subquery of `i` from 1 to `rows`, in order."""
    high, middle, low = (digits.alias() for _ in range(3))
    i = (high.c.d * 1_000_000 + middle.c.d * 1_000 + low.c.d + 1).label("i")
    within = [high.c.d <= rows // 1_000_000, middle.c.d <= rows // 1_000, i <= rows]
    return sa.select(i).select_from(high, middle, low).where(*within).subquery()


def text(prefix: str, number: Any, suffix: str = "") -> Any:
    return sa.literal(prefix) + sa.cast(number, sa.String(20)) + suffix


class Bench:
    def __init__(self, name: str, url: str) -> None:
        self.name, self.url = name, url
        self.engine = engine_for(url, poolclass=sa.NullPool, enable_from_linting=False)
        digits.create(self.engine)
        with self.engine.begin() as connection:
            connection.execute(digits.insert(), [{"d": d} for d in range(1000)])

    def execute(self, *statements: Any) -> Any:
        """Run each statement by itself, and return the last one's single value, if it has one."""
        with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            for statement in statements:
                result = connection.execute(sa.text(statement) if isinstance(statement, str) else statement)
            return result.scalar() if result.returns_rows else None

    def clear(self) -> None:
        present = sa.MetaData()
        present.reflect(self.engine, only=lambda name, _: name != digits.name)
        present.drop_all(self.engine)

    def fill(self, table: sa.Table, source: Any, values: Sequence[Any], *then: str) -> None:
        """Start again with only this table, analysed and on disk."""
        self.clear()
        table.create(self.engine)
        rows = sa.select(*values).select_from(source).order_by(source.c.i)
        self.execute(table.insert().from_select(table.columns.keys(), rows), *then)
        self.settle(table)

    def settle(self, table: sa.Table) -> None:
        statements = {
            "postgresql": [f"VACUUM ANALYZE {table.name}", "CHECKPOINT"],
            "mysql": [f"ANALYZE TABLE {table.name}", "FLUSH BINARY LOGS", "PURGE BINARY LOGS BEFORE NOW()"],
            "sqlite": ["ANALYZE"],
        }
        self.execute(*statements[self.name])

    def fill_users(self, rows: int, *then: str) -> None:
        source, zero = numbers(rows), sa.literal(0)
        i = source.c.i
        values = [
            i,
            text("User Number ", i),
            text("user", i, "@example.com"),
            sa.null(),
            i % 4000,
            zero,
            zero + 0,
        ]
        self.fill(users, source, values, *then)

    def expect_changed(self, rows: int, table: sa.Table = users) -> None:
        """Exactly this many rows were changed, and none twice."""
        count = sa.select(sa.func.count()).select_from(table)
        found = self.execute(count.where(table.c.n == 1)), self.execute(count.where(table.c.n > 1))
        if found != (rows, 0):
            raise AssertionError(f"expected {rows} rows changed once; (once, more often) is {found}")


@contextmanager
def bench(name: str) -> Iterator[Bench]:
    """A database with the server's stock settings."""
    if name == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield Bench(name, f"sqlite:///{Path(folder) / 'bench.db'}")
    else:
        with SERVERS[name](durable=True) as server:
            yield Bench(name, server.create_database())
