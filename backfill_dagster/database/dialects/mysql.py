"""MySQL and MariaDB. Settings last for the session, and our sessions are never shared."""

import hashlib
import json
import math
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql import visitors

from backfill_dagster.database import sqlalchemy_compat as compat
from backfill_dagster.database.dialects.base import (
    Access,
    BulkUpdate,
    Clause,
    Dialect,
    Explain,
    Fault,
    Limits,
)
from backfill_dagster.errors import InvalidBackfill, Refused

_BAD_VALUES = [1048, 1062, 1118, 1169, 1216, 1217, 1242, 1264, 1265, 1292, 1300, 1364, 1365, 1366, 1367, 1406]
_MORE_BAD_VALUES = [1411, 1416, 1441, 1451, 1452, 1586, 1644, 1690, 3819, 3854, 4025, *range(3140, 3159)]
_FAULTS = {
    **dict.fromkeys([1213, 1305, 1020], Fault.BUSY),  # 1305: a deadlock took our savepoint with it
    **dict.fromkeys([1205, 3572], Fault.LOCKED),
    **dict.fromkeys([1153, 1317, 1969, 3024], Fault.SLOW),
    **dict.fromkeys([1040, 1053, 1290, 1836, 1927, 2002, 2003, 2006, 2013, 4031], Fault.DISCONNECTED),
    **dict.fromkeys([*_BAD_VALUES, *_MORE_BAD_VALUES], Fault.ROW),
    **dict.fromkeys([1044, 1052, 1054, 1064, 1093, 1136, 1142, 1143, 1146, 1235, 1267, 3105], Fault.BUG),
}
# Anchored, because the rest of a message can quote a value that looks like any of these.
_CULPRITS = {
    1048: ("column", r"^Column '([^']+)'"),
    1364: ("column", r"^Field '([^']+)'"),
    1062: ("constraint", r"for key '([^']+)'$"),
    3819: ("constraint", r"^Check constraint '([^']+)'"),
    4025: ("constraint", r"^CONSTRAINT `([^`]+)`"),
    **dict.fromkeys([1451, 1452], ("constraint", r"CONSTRAINT `([^`]+)`")),
    **dict.fromkeys([1264, 1265, 1292, 1366, 1406], ("column", r"for column '?([^' ]+)'? at row \d+$")),
}
_TEXT_TYPES = {"char", "varchar", "tinytext", "text", "mediumtext", "longtext"}
_BINARY_TYPES = {"binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob"}
# Pairs for which assigning the text gives exactly what a literal would.
_SURVIVES_AS_TEXT: dict[type, set[str]] = {
    str: {*_TEXT_TYPES, "json", "enum"},
    Decimal: {"decimal"},
    float: {"double"},
    date: {"date"},
    datetime: {"datetime", "timestamp"},
}


class MySQL(Dialect):
    extra = "mysql"
    driver = "pymysql"
    clock = sa.literal_column("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6")
    procedures_commit = True
    seeks_on_tuples = False

    def __init__(self, url: sa.URL, schema: str | None) -> None:
        super().__init__(url.set(database=schema or url.database), None)  # here a schema is a database
        self._column_types: dict[sa.TableClause, dict[str, tuple[str, str | None]]] = {}

    def create_engine(self, **options: Any) -> sa.Engine:
        arguments = {} if "connect_timeout" in self.url.query else {"connect_timeout": 5}
        engine = sa.create_engine(self.url, connect_args=arguments, **options)
        sa.event.listen(engine, "connect", _prepare_session)
        sa.event.listen(engine, "set_connection_execution_options", compat.keep_error_events)
        return engine

    def begin(self, connection: sa.Connection, limits: Limits, *, write: bool) -> None:
        if not connection.in_transaction():
            connection.begin()
        if connection.info.get("limits") != limits:
            self._apply(connection, limits)

    def _apply(self, connection: sa.Connection, limits: Limits) -> None:
        if self.reads_from_snapshot(connection):
            level = "SERIALIZABLE" if limits.current_reads else "REPEATABLE READ"
            connection.exec_driver_sql(f"SET SESSION TRANSACTION ISOLATION LEVEL {level}")
        lock, idle = max(1, math.ceil(limits.lock)), math.ceil(limits.idle) or 28_800
        statement = (
            f"max_statement_time = {limits.statement}"
            if getattr(connection.dialect, "is_mariadb", False)
            # A long id list would otherwise outgrow the optimiser's memory and scan the table.
            else f"max_execution_time = {math.ceil(limits.statement * 1000)}, range_optimizer_max_mem_size=0"
        )
        connection.exec_driver_sql(
            f"SET innodb_lock_wait_timeout = {lock}, lock_wait_timeout = {lock}, "
            f"wait_timeout = {idle}, net_write_timeout = {idle}, {statement}"
        )
        if limits.worker and connection.info.get("worker") != limits.worker:
            self.evict(connection, limits.worker)  # our own broken connection, if the server still has it
            connection.execute(sa.select(sa.func.get_lock(f"backfill {limits.worker}", 5)))
            connection.info["worker"] = limits.worker
        connection.info["limits"] = limits

    def reads_from_snapshot(self, connection: sa.Connection) -> bool:
        return bool(connection.info["logs_statements"])

    @contextmanager
    def preventing_commits(self, connection: sa.Connection) -> Iterator[None]:
        name = f"'backfill {secrets.token_hex(8)}'"
        connection.exec_driver_sql(f"XA START {name}")
        try:
            with connection.begin_nested():  # A failed flush rolls back to this, as it could not otherwise.
                yield
            connection.exec_driver_sql(f"XA END {name}")
            connection.exec_driver_sql(f"XA COMMIT {name} ONE PHASE")
        except BaseException:
            connection.invalidate()  # The server rolls back whatever state the transaction is in.
            raise

    @contextmanager
    def exclusive(self, connection: sa.Connection, name: str) -> Iterator[None]:
        lock = "backfill " + hashlib.sha256(f"{self.url.database}/{name}".encode()).hexdigest()[:48]
        if not connection.scalar(sa.select(sa.func.get_lock(lock, 30))):
            raise Refused(f"Another launch of {name} has kept its state locked for 30 s. Try again.")
        try:
            yield
        finally:
            if not connection.invalidated:
                connection.execute(sa.select(sa.func.release_lock(lock)))
                connection.rollback()

    def evict(self, connection: sa.Connection, worker: str) -> None:
        if holder := connection.scalar(sa.select(sa.func.is_used_lock(f"backfill {worker}"))):
            with suppress(sa.exc.OperationalError):  # it has just gone, or belongs to another user
                connection.exec_driver_sql(f"KILL {int(holder)}")

    def cancel(self, engine: sa.Engine, driver_connection: Any) -> None:
        with engine.connect() as connection:
            connection.exec_driver_sql(f"KILL QUERY {int(driver_connection.thread_id())}")

    def code(self, error: BaseException) -> str | None:
        return str(error.args[0]) if error.args and isinstance(error.args[0], int) else None

    def classify(self, error: BaseException) -> Fault:
        if (code := self.code(error)) is None:
            return Fault.ROW  # the driver could not send a value
        if code == "1305" and "SAVEPOINT" not in str(error):
            return Fault.BUG  # the same code serves for a missing function
        return Fault.DISCONNECTED if code == "0" else _FAULTS.get(int(code), Fault.OTHER)

    def culprit(self, error: BaseException) -> str | None:
        kind, pattern = _CULPRITS.get(int(self.code(error) or 0), (None, "(?!)"))
        found = re.search(pattern, str(error.args[-1]) if error.args else "")
        return f"{kind} {found[1]}" if found else None

    def only_names_things(self, error: BaseException, sql: str) -> bool:
        return self.code(error) != "1064"  # A syntax error quotes the statement, values and all.

    def prevented_commit(self, error: BaseException) -> bool:
        return self.code(error) == "1399"

    def lost_savepoint(self, error: BaseException) -> bool:
        return self.code(error) == "1305" and "SAVEPOINT" in str(error)

    def views_among(self, connection: sa.Connection, names: list[str]) -> set[str]:
        views = "SELECT lower(table_name) FROM information_schema.views WHERE lower(table_name) IN %s"
        return set(connection.exec_driver_sql(f"{views} AND table_schema <> 'sys'", (names,)).scalars())

    def user_functions_among(self, connection: sa.Connection, names: list[str]) -> set[str]:
        routines = "SELECT lower(routine_name) FROM information_schema.routines WHERE routine_name IN %s"
        return set(connection.exec_driver_sql(routines, (names,)).scalars())

    def triggers(
        self, connection: sa.Connection, table: sa.TableClause, event: str
    ) -> dict[str, str | None] | None:
        schema = table.schema or self.url.database
        scopes = re.escape(f"`{schema}`.") + rf"(\*|{re.escape(f'`{table.name}`')})|\*\.\*"
        grants = (line.replace("\\_", "_") for line in connection.exec_driver_sql("SHOW GRANTS").scalars())
        if not any(
            re.match(rf"GRANT .*\b(ALL PRIVILEGES|TRIGGER)\b.* ON ({scopes})", line) for line in grants
        ):
            return None
        found = connection.exec_driver_sql(
            "SELECT trigger_name, action_statement FROM information_schema.triggers "
            "WHERE event_object_schema = %s AND event_object_table = %s AND event_manipulation = %s",
            (schema, table.name, event),
        )
        return {row[0]: row[1] for row in found}

    def referenced_columns(self, connection: sa.Connection, table: sa.TableClause) -> set[str]:
        found = connection.exec_driver_sql(
            "SELECT lower(referenced_column_name) FROM information_schema.key_column_usage "
            "WHERE referenced_table_schema = COALESCE(%s, DATABASE()) AND referenced_table_name = %s",
            (table.schema, table.name),
        )
        return set(found.scalars())

    def cascades(self, connection: sa.Connection, table: sa.TableClause, event: str) -> bool:
        found = connection.exec_driver_sql(
            "SELECT 1 FROM information_schema.referential_constraints "
            "WHERE unique_constraint_schema = COALESCE(%s, DATABASE()) AND referenced_table_name = %s "
            "AND CASE %s WHEN 'UPDATE' THEN update_rule WHEN 'DELETE' THEN delete_rule END "
            "NOT IN ('NO ACTION', 'RESTRICT')",
            (table.schema, table.name, event),
        )
        return bool(found.first())

    def rounds_json_numbers(self, connection: sa.Connection) -> bool:
        return not getattr(connection.dialect, "is_mariadb", False)

    def check_table(self, connection: sa.Connection, table: sa.TableClause) -> None:
        engine = connection.exec_driver_sql(
            "SELECT engine FROM information_schema.tables JOIN information_schema.engines USING (engine) "
            "WHERE table_schema = COALESCE(%s, DATABASE()) AND table_name = %s AND transactions <> 'YES'",
            (table.schema, table.name),
        ).scalar()
        if engine:
            raise InvalidBackfill(
                f"Table {table.name} uses {engine}, which cannot roll back, so a kill would repeat rows. "
                f"Convert it first: ALTER TABLE {table.name} ENGINE=InnoDB."
            )

    def locking(self, select: sa.Select[Any], tables: Sequence[Any], *, wait: bool) -> sa.Select[Any]:
        return select.with_for_update(of=tables, nowait=not wait)  # the shortest timeout is a whole second

    def deleting_in_order(self, delete: sa.Delete, order: Sequence[Any]) -> sa.Executable:
        return _OrderedDelete(delete, order)

    def lock_before_range_write(
        self, connection: sa.Connection, table: sa.TableClause, where: Clause
    ) -> bool:
        if any(isinstance(part, sa.Select) for part in visitors.iterate(where)):
            return False  # an UPDATE may not read its own table, and would lock the others
        count = sa.select(sa.func.count()).select_from(table).where(where)
        connection.execute(self.locking(count, [table], wait=False))
        return True

    def update_in_bulk(self, connection: sa.Connection, bulk: BulkUpdate) -> int | None:
        names = connection.dialect.identifier_preparer
        table, types = names.format_table(bulk.table), self._types_of(connection, bulk.table)
        declared, pairs, columns = [], [], []
        for i, (name, values) in enumerate([*bulk.keys.items(), *bulk.values.items()]):
            data_type, collation = types[name.lower()]
            # A key needs its column's collation to use the index. Assignment checks a value's character set.
            carried = _carry(values, data_type, collation if i < len(bulk.keys) else None)
            if carried is None:
                return None
            declared.append(f"c{i} {carried[0]} PATH '$[{i}]' ERROR ON ERROR")
            source = f"UNHEX(new.c{i})" if data_type in _BINARY_TYPES else f"new.c{i}"
            pairs.append(f"{table}.{names.quote(name)} = {source}")
            columns.append(carried[1])
        expressions = [f"{table}.{names.quote(name)} = {sql}" for name, sql in bulk.expressions.items()]
        statement = (
            f"UPDATE JSON_TABLE(%s, '$[*]' COLUMNS ({', '.join(declared)})) AS new "
            f"STRAIGHT_JOIN {table} ON {' AND '.join(pairs[: len(bulk.keys)])} "
            f"SET {', '.join([*pairs[len(bulk.keys) :], *expressions])}"
        )
        document = json.dumps(list(zip(*columns, strict=True)), default=str, separators=(",", ":"))
        return connection.exec_driver_sql(statement, (document,)).rowcount

    def self_updating_columns(self, connection: sa.Connection, table: sa.TableClause) -> set[str]:
        found = connection.exec_driver_sql(
            "SELECT LOWER(column_name) FROM information_schema.columns "
            "WHERE table_schema = COALESCE(%s, DATABASE()) AND table_name = %s AND LOWER(extra) LIKE %s",
            (table.schema, table.name, "%on update%"),
        )
        return set(found.scalars())

    def _types_of(
        self, connection: sa.Connection, table: sa.TableClause
    ) -> dict[str, tuple[str, str | None]]:
        if table not in self._column_types:
            found = connection.exec_driver_sql(
                "SELECT column_name, data_type, collation_name FROM information_schema.columns "
                "WHERE table_schema = COALESCE(%s, DATABASE()) AND table_name = %s",
                (table.schema, table.name),
            )
            self._column_types[table] = {row[0].lower(): (row[1], row[2]) for row in found}
        return self._column_types[table]

    def explain(self, connection: sa.Connection, select: sa.Select[Any], table: sa.TableClause) -> Access:
        steps = connection.execute(Explain("EXPLAIN FORMAT=TRADITIONAL", select)).mappings().all()
        return Access(
            any(step["table"] == table.name and step["type"] in {"ALL", "index"} for step in steps),
            any("filesort" in (step["Extra"] or "") for step in steps),
            " > ".join(" ".join(filter(None, [step["type"], step["key"], step["Extra"]])) for step in steps),
        )

    def estimate_rows(self, connection: sa.Connection, table: sa.TableClause) -> int:
        everything = sa.select(sa.true()).select_from(table)
        return int(connection.execute(Explain("EXPLAIN FORMAT=TRADITIONAL", everything)).one().rows or 0)

    def promoted(self, connection: sa.Connection) -> bool:
        try:
            return connection.exec_driver_sql("SHOW REPLICA STATUS").first() is None
        except sa.exc.OperationalError:
            return False  # no grant: reading the checkpoint back needs none


class _OrderedDelete(sa.sql.expression.Executable, sa.sql.expression.ClauseElement):
    inherit_cache = False

    def __init__(self, delete: sa.Delete, order: Sequence[Any]) -> None:
        self.delete, self.order = delete, order


@compiles(_OrderedDelete)
def _compile_ordered_delete(element: _OrderedDelete, compiler: Any, **options: Any) -> str:
    sql = compiler.process(element.delete, **options)
    return f"{sql} ORDER BY {', '.join(compiler.process(column, **options) for column in element.order)}"


def _prepare_session(driver_connection: Any, record: Any) -> None:
    with driver_connection.cursor() as cursor:
        # Without these a long value is cut short, and a copied id of 0 is renumbered, both in silence.
        modes = "'STRICT_ALL_TABLES', 'NO_AUTO_VALUE_ON_ZERO'"
        cursor.execute(f"SET sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), {modes})")
        cursor.execute("SELECT @@log_bin AND @@binlog_format = 'STATEMENT'")
        record.info["logs_statements"] = cursor.fetchone()[0]
        # READ COMMITTED takes no gap locks, but statement-based replication forbids it.
        level = "REPEATABLE READ" if record.info["logs_statements"] else "READ COMMITTED"
        cursor.execute(f"SET SESSION TRANSACTION ISOLATION LEVEL {level}")


def _carry(values: list[Any], data_type: str, collation: str | None) -> tuple[str, list[Any]] | None:
    """The JSON_TABLE type that holds these values whole, and the values in that form."""
    kinds = set(map(type, values)) - {type(None)}
    if data_type.endswith("int") and kinds <= {int, bool}:
        if any(abs(value) >= 2**63 for value in values if value):
            return None
        return "BIGINT", [v if v is None else int(v) for v in values] if bool in kinds else values
    if data_type in _BINARY_TYPES and kinds <= {bytes}:
        values = [value if value is None else value.hex() for value in values]
    elif not all(data_type in _SURVIVES_AS_TEXT.get(kind, ()) for kind in kinds):
        return None
    elif kinds != {str}:
        if any(getattr(value, "tzinfo", None) for value in values):
            values = [value and value.replace(tzinfo=None) for value in values]  # as the drivers do
        values = [value if value is None else str(value) for value in values]
    longest = max(map(len, filter(None, values)), default=1)
    collation = collation or "utf8mb4_bin"
    text = f"VARCHAR({longest})" if longest <= 500 else "LONGTEXT"
    return f"{text} CHARACTER SET {collation.split('_')[0]} COLLATE {collation}", values
