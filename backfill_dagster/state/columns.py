"""Column types of the state tables. Released migrations use them, so their DDL must not change."""

import json
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

TABLE_OPTIONS: dict[str, Any] = {
    f"{server}_{option}": value
    for server in ("mysql", "mariadb")
    for option, value in {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}.items()
}
LongText = sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")
Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


class _Moment(sa.TypeDecorator[datetime]):
    """An instant, stored as UTC whatever the session's time zone."""

    impl = sa.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class _Document(sa.TypeDecorator[Any]):
    """JSON kept as text, since MySQL's own type reorders keys and rounds numbers."""

    impl: Any = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else json.dumps(value)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        return None if value is None else json.loads(value)


class _MySQLMoment(_Moment):
    impl = mysql.DATETIME
    cache_ok = True


class _MySQLDocument(_Document):
    impl = mysql.LONGTEXT
    cache_ok = True


Moment = _Moment().with_variant(_MySQLMoment(fsp=6), "mysql", "mariadb")
Document = _Document().with_variant(_MySQLDocument(), "mysql", "mariadb")


def now() -> datetime:
    return datetime.now(UTC)
