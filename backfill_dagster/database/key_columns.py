"""How each type of key column is read and compared, so that its values survive the trip through Python.

Values bypass SQLAlchemy's type conversion in both directions, so a cursor compares exactly as the stored
value does (a SQLite datetime with a `T`). Where the driver itself would change a value, the server is asked
for it in another form.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from backfill_dagster.database.dialects.base import Clause, Column
from backfill_dagster.errors import InvalidBackfill

Comparison = Callable[[Any, Any], Any]

_TIMESTAMPTZ, _BYTEA, _DOUBLE, _NUMERIC = 1184, 17, 701, 1700  # These are PostgreSQL's type ids.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_LONGEST_CLOCK_CHANGE = 4 * 3_600


class Raw(sa.types.UserDefinedType[Any]):
    cache_ok = True

    def bind_processor(self, dialect: sa.Dialect) -> Any:
        if dialect.driver != "psycopg2":
            return None
        # This driver would send an infinite decimal as NaN.
        return lambda value: str(value) if isinstance(value, Decimal) and value.is_infinite() else value

    def result_processor(self, dialect: sa.Dialect, coltype: Any) -> Any:
        if dialect.name != "postgresql":
            return None
        return {
            # Python takes the two 02:30s of an autumn night in one zone for equal.
            _TIMESTAMPTZ: lambda value: value and value.astimezone(UTC),
            _BYTEA: lambda value: value if value is None else bytes(value),
            # In Python a NaN does not equal itself.
            **dict.fromkeys([_DOUBLE, _NUMERIC], lambda v: "NaN" if str(v).lower() == "nan" else v),
        }.get(coltype)


def raw(column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    return sa.type_coerce(column, Raw())


class KeyColumn:
    """The usual column, whose values the driver keeps whole. `read` is what to select in its place."""

    def __init__(self, column: Column, read: sa.ColumnElement[Any] | None = None) -> None:
        self.column, self.raw = column, raw(column)
        self.read = self.raw if read is None else read
        self.is_plain = read is None
        self.rejected: Clause | None = None  # Finds the values that reading refuses.

    def compare(self, comparison: Comparison, value: sa.ColumnElement[Any]) -> Clause:
        return comparison(self.raw, value)  # type: ignore[no-any-return]

    def is_changed(self, exact: Any, given: Any) -> bool:
        """Whether `column = given` misses the row, where `given` is how the user's code sees `exact`."""
        if self.is_plain:
            return False
        if isinstance(exact, float):
            return isinstance(given, float | Decimal) and float(given) != exact
        return isinstance(exact, str) and isinstance(given, date | time)


def key_column(connection: sa.Connection, column: Column, stored_type: Any, *, walked: bool) -> KeyColumn:
    server = connection.dialect.name
    if server == "postgresql":
        if isinstance(stored_type, sa.Float):  # The shortest text of a `real` is another number as a double.
            return KeyColumn(column, raw(sa.cast(column, sa.Double)))
        for kind, python_type in ((sa.DateTime, datetime), (sa.Date, date), (sa.Time, ExactTime)):
            if isinstance(stored_type, kind):
                text = sa.func.to_json(raw(column)).op("#>>")(sa.literal_column("'{}'"))
                return KeyColumn(column, sa.type_coerce(text, _IsoText(python_type, walked)))
    elif server in {"mysql", "mariadb"}:
        if isinstance(stored_type, mysql.TIMESTAMP):
            return LocalTimestamp(column, walked=walked)
        if isinstance(stored_type, sa.Float):  # A FLOAT is printed with six digits, and a double whole.
            return KeyColumn(column, raw(raw(column).op("+")(sa.literal_column("0e0"))))
        if isinstance(stored_type, sa.Date | sa.DateTime):
            modes = connection.exec_driver_sql("SELECT @@sql_mode").scalar_one()
            if "NO_ZERO_" in modes:
                dated = KeyColumn(column, sa.type_coerce(column, _RealDate(f"{column.table}.{column.name}")))
                dated.rejected = sa.or_(*map(sa.cast(column, sa.CHAR).like, ["0000%", "%-00%"]))
                return dated
    return KeyColumn(column)


class ExactTime(time):
    """To Python 12:00+01 equals 11:00+00, and to PostgreSQL it does not."""

    __hash__ = time.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, time) and self.isoformat() == other.isoformat()

    def __ne__(self, other: object) -> bool:
        return not self == other


class _IsoText(sa.types.UserDefinedType[Any]):
    """What Python cannot hold, such as `infinity`, a year BC or 24:00, stays the server's own text.

    In a cursor, so do the values that psycopg2 gives for an infinity. That tells them from a lossy cursor.
    """

    cache_ok = True

    def __init__(self, python_class: Any, walked: bool) -> None:
        self.python_class, self.walked = python_class, walked

    def result_processor(self, dialect: sa.Dialect, coltype: Any) -> Any:
        def parse(text: str) -> Any:
            with suppress(ValueError, OverflowError):
                if not (text.startswith("24:") or text.endswith("BC")):  # Python could misread these.
                    value = self.python_class.fromisoformat(text)
                    value = value.astimezone(UTC) if is_instant(value) else value
                    return text if self.walked and infinity_read_as(value) else value
            return text

        return parse


def infinity_read_as(value: Any) -> str | None:
    """The infinity for which psycopg2 gives this value, if any."""
    if not isinstance(value, date):
        return None
    naive = value.replace(tzinfo=None) if isinstance(value, datetime) else value
    return {type(value).max: "infinity", type(value).min: "-infinity"}.get(naive)


class _RealDate(sa.types.UserDefinedType[Any]):
    """MySQL's drivers give a zero date as text or None, and a strict server will not compare with one."""

    cache_ok = True

    def __init__(self, name: str) -> None:
        self.name = name

    def result_processor(self, dialect: sa.Dialect, coltype: Any) -> Any:
        def check(value: Any) -> date:
            if isinstance(value, date):
                return value
            raise InvalidBackfill(
                f"{self.name} is not a safe key: it holds a date such as 0000-00-00, which this `sql_mode` "
                "rejects. Give those rows real dates, or walk a key without that column."
            )

        return check


class LocalTimestamp(KeyColumn):
    """MySQL gives and compares a TIMESTAMP in the session's zone, where an hour repeats as clocks go back.

    The session keeps its zone, for the user's code. So the stored seconds decide each comparison, and a
    looser one in local time lets the index seek. A cursor is an instant in UTC. An identity, from which
    idempotency keys are made, is the local time wherever that names this instant, and else the instant.
    """

    def __init__(self, column: Column, *, walked: bool) -> None:
        self._seconds = sa.func.unix_timestamp(column)
        local, text = sa.cast(column, sa.CHAR), sa.cast(self._seconds, sa.CHAR)
        self.named_by_local_time = sa.and_(self._seconds > 0, sa.func.unix_timestamp(local) == self._seconds)
        read = text if walked else sa.case((self.named_by_local_time, local), else_=text)
        super().__init__(column, sa.type_coerce(read, _LocalOrSeconds()))

    def is_changed(self, exact: Any, given: Any) -> bool:
        return is_instant(exact)

    @staticmethod
    def repeats(local: datetime) -> Clause:
        """Whether the session's clocks show this time twice."""
        seconds = sa.func.unix_timestamp(str(local))
        steps = range(-_LONGEST_CLOCK_CHANGE, _LONGEST_CLOCK_CHANGE, 1_800)
        return sa.or_(*(sa.func.from_unixtime(seconds + step) == local for step in steps if step))

    @staticmethod
    def zone(connection: sa.Connection) -> str:
        """The session's offsets in January and July. Its name may be just SYSTEM, or change each season."""
        offsets = []
        for moment in (datetime(2025, month, 15, tzinfo=UTC) for month in (1, 7)):
            local = connection.execute(sa.select(sa.func.from_unixtime(int(moment.timestamp())))).scalar_one()
            offsets.append(str(timezone(local.replace(tzinfo=UTC) - moment)))
        return " and ".join(dict.fromkeys(offsets))

    def compare(self, comparison: Comparison, value: sa.ColumnElement[Any]) -> Clause:
        func, text = sa.func, sa.type_coerce(value, _LocalOrSeconds())
        is_local = func.locate(":", text)
        as_local = func.unix_timestamp(func.if_(is_local, text, None))
        seconds = sa.cast(func.if_(is_local, as_local, text), sa.Numeric(20, 6))
        before, after = (func.from_unixtime(seconds + side * _LONGEST_CLOCK_CHANGE) for side in (-1, 1))
        passed = func.timestampdiff(sa.literal_column("SECOND"), before, after)
        set_back = func.greatest(0, 2 * _LONGEST_CLOCK_CHANGE - passed)
        clauses = [comparison(self._seconds, seconds)]
        for strictly, loosely, bound in (
            (operator.gt, operator.ge, func.from_unixtime(seconds - set_back)),
            (operator.lt, operator.le, func.from_unixtime(seconds + set_back)),
        ):
            if comparison in {strictly, loosely, operator.eq}:
                near = strictly if comparison is strictly else loosely
                # The bound is NULL within hours of either end of the type's range.
                clauses.append(sa.or_(bound.is_(None), near(self.raw, bound)))
        return sa.and_(*clauses)


def is_instant(value: Any) -> bool:
    return isinstance(value, datetime) and value.tzinfo is not None


class _LocalOrSeconds(sa.types.UserDefinedType[Any]):
    """Travels as text: a local time, or the seconds since 1970."""

    cache_ok = True

    def bind_processor(self, dialect: sa.Dialect) -> Any:
        def as_text(value: Any) -> str:
            if is_instant(value):
                return f"{Decimal((value - _EPOCH) // _MICROSECOND).scaleb(-6):f}"
            return str(value) if isinstance(value, datetime) else "0"  # A zero date was stored as text.

        return as_text

    def result_processor(self, dialect: sa.Dialect, coltype: Any) -> Any:
        return lambda text: (
            datetime.fromisoformat(text)
            if ":" in text
            else _EPOCH + int(Decimal(text).scaleb(6)) * _MICROSECOND
        )
