"""PostgreSQL. Every setting is local to its transaction, so that none leaks through a pooler."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from backfill_dagster.database import json_numbers
from backfill_dagster.database.dialects.base import (
    Access,
    BulkUpdate,
    Column,
    Dialect,
    Explain,
    Fault,
    Limits,
)

_FAULTS = {
    **dict.fromkeys(["40P01", "40001"], Fault.BUSY),
    "55P03": Fault.LOCKED,
    "57014": Fault.SLOW,
    **dict.fromkeys(["08", "57", "25006", "25P03", "25P04", "53300"], Fault.DISCONNECTED),
    **dict.fromkeys(["09", "21", "22", "23", "27", "44", "54", "P0", "25P02"], Fault.ROW),
    **dict.fromkeys(["0A", "2D", "3F", "42"], Fault.BUG),
}

_WHOLE = {"smallint", "integer", "bigint"}
_TEXT = {"text", "character varying", "bpchar", "citext"}
_JSON = {"json", "jsonb"}
# Pairs for which a cast from text gives exactly what a bound parameter would.
_SURVIVES_AS_TEXT: dict[type, set[str]] = {
    int: {*_WHOLE, "numeric", "double precision"},
    bool: {"boolean"},
    float: {"double precision"},
    Decimal: {"numeric"},
    str: {*_TEXT, *_JSON, "uuid"},
    UUID: {"uuid"},
    date: {"date"},
    datetime: {"timestamp with time zone", "timestamp without time zone"},
}

_PRIMARY_VIEW = """
    SELECT replay_lsn IS NOT NULL,
           CASE WHEN replay_lsn >= pg_current_wal_flush_lsn() THEN 0
                ELSE coalesce(extract(epoch FROM replay_lag), 0) END
    FROM pg_stat_replication WHERE state IS NULL OR (state <> 'backup' AND replay_lsn IS NOT NULL)
"""
_VIEWS = """
    SELECT lower(relname) FROM pg_class WHERE lower(relname) = ANY(%s)
    AND (relkind IN ('v', 'f') OR relrowsecurity OR relhassubclass
        OR oid IN (SELECT inhrelid FROM pg_inherits))
    AND relnamespace <> 'information_schema'::regnamespace
"""
_FUNCTIONS = """
    SELECT lower(proname) FROM pg_proc JOIN pg_language ON pg_language.oid = prolang
    WHERE lower(proname) = ANY(%s) AND (
        provolatile = 'v' OR proname ~ '_to_xml'
        OR (lanname NOT IN ('internal', 'c') AND pronamespace <> 'pg_catalog'::regnamespace))
"""
_HARMLESS_VOLATILE = {"clock_timestamp", "random", "gen_random_uuid", "uuid_generate_v4", "uuidv4", "uuidv7"}
# Rules count too, and so do the user's functions in defaults and constraints.
_TRIGGERS = """
    WITH RECURSIVE family(id) AS (
        SELECT %(table)s::regclass::oid UNION SELECT inhrelid FROM pg_inherits, family WHERE inhparent = id)
    SELECT tgname, CASE WHEN lanname = 'plpgsql' THEN prosrc WHEN proname = 'moddatetime' THEN '' END
    FROM pg_trigger JOIN pg_proc ON pg_proc.oid = tgfoid JOIN pg_language ON pg_language.oid = prolang
    WHERE tgrelid IN (TABLE family) AND NOT tgisinternal AND tgenabled <> 'D' AND tgtype & %(event)s <> 0
    UNION ALL SELECT rulename, NULL FROM pg_rewrite WHERE ev_class = %(table)s::regclass
    UNION ALL SELECT proname, NULL FROM pg_depend
    JOIN pg_proc ON pg_proc.oid = refobjid JOIN pg_language ON pg_language.oid = prolang
    WHERE refclassid = 'pg_proc'::regclass AND provolatile <> 'i' AND lanname NOT IN ('internal', 'c')
    AND (classid, objid) IN (
        SELECT tableoid, oid FROM pg_attrdef WHERE adrelid IN (TABLE family) AND %(event)s = 4
        UNION ALL SELECT tableoid, oid FROM pg_constraint WHERE conrelid IN (TABLE family))
"""
_CASCADES = """
    SELECT 1 FROM pg_constraint WHERE confrelid = %s::regclass
    AND CASE %s WHEN 'UPDATE' THEN confupdtype WHEN 'DELETE' THEN confdeltype END NOT IN ('a', 'r')
"""
_SCHEMAS_WITH = """
    SELECT nspname, pg_table_is_visible(found.oid),
           has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(found.oid, 'SELECT')
    FROM pg_class found JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE relname = %(name)s AND relkind = 'r' AND (pg_table_is_visible(found.oid) OR NOT EXISTS (
        SELECT FROM pg_class WHERE relnamespace = found.relnamespace AND relname = %(namesake)s
        AND oid <> %(walked)s::regclass))
    ORDER BY nspname
"""
_REFERENCED = """
    SELECT lower(attname) FROM pg_constraint JOIN pg_attribute ON attrelid = confrelid
    WHERE confrelid = %s::regclass AND attnum = ANY(confkey)
"""


class PostgreSQL(Dialect):
    extra = "postgresql"
    driver = "psycopg"
    clock = sa.literal_column("extract(epoch FROM clock_timestamp())::float8")
    has_search_path = True
    savepoint_limit = 60  # the 65th overflows the subtransaction cache, which can stall replicas

    def __init__(self, url: sa.URL, schema: str | None) -> None:
        super().__init__(url, schema)
        self._column_types: dict[str, dict[str, str]] = {}

    def create_engine(self, **options: Any) -> sa.Engine:
        defaults: dict[str, Any] = {"connect_timeout": 5, "keepalives_idle": 15, "tcp_user_timeout": 30_000}
        if self.url.get_driver_name() == "psycopg":
            defaults["prepare_threshold"] = None  # a generic plan cannot see how narrow a window is
        arguments = {name: value for name, value in defaults.items() if name not in self.url.query}
        return sa.create_engine(self.url, isolation_level="READ COMMITTED", connect_args=arguments, **options)

    def begin(self, connection: sa.Connection, limits: Limits, *, write: bool) -> None:
        timeouts = {
            "lock_timeout": limits.lock,
            "statement_timeout": limits.statement,
            "idle_in_transaction_session_timeout": limits.idle,
        }
        if (connection.dialect.server_version_info or ()) >= (17,):
            timeouts["transaction_timeout"] = limits.transaction
        settings = {name: str(math.ceil(seconds * 1000)) for name, seconds in timeouts.items()}
        settings |= {"application_name": f"backfill {limits.worker}".strip(), "jit": "off"}
        settings["extra_float_digits"] = "1"  # With fewer, a double in a key would come back rounded.
        calls = ", ".join(f"set_config('{name}', %s, true)" for name in settings)
        if self.schema:
            # The role's own path may lead to shared tables, or to the types of an extension.
            path = "concat_ws(', ', %s::text, nullif(current_setting('search_path'), ''))"
            calls += f", set_config('search_path', {path}, true)"
            settings["search_path"] = '"{}"'.format(self.schema.replace('"', '""'))
        connection.exec_driver_sql(f"SELECT {calls}", tuple(settings.values()))

    @contextmanager
    def exclusive(self, connection: sa.Connection, name: str) -> Iterator[None]:
        lock = sa.func.pg_advisory_xact_lock(sa.func.hashtextextended(f"backfill/{self.schema}/{name}", 0))
        connection.execute(sa.select(lock))
        yield

    def evict(self, connection: sa.Connection, worker: str) -> None:
        # By name, not by process id: behind a pooler that process may now serve the application.
        connection.exec_driver_sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE application_name = %s AND usename = current_user",
            (f"backfill {worker}",),
        )

    def cancel(self, engine: sa.Engine, driver_connection: Any) -> None:
        driver_connection.cancel()

    def code(self, error: BaseException) -> str | None:
        return getattr(getattr(error, "diag", None), "sqlstate", None)

    def classify(self, error: BaseException) -> Fault:
        if code := self.code(error):
            fault = _FAULTS.get(code) or _FAULTS.get(code[:2], Fault.OTHER)
            raised_by_a_trigger = error.diag.source_function == "exec_stmt_raise"  # type: ignore[attr-defined]
            return Fault.ROW if raised_by_a_trigger and fault in {Fault.BUG, Fault.OTHER} else fault
        lost = type(error).__name__ in {"OperationalError", "InterfaceError", "ConnectionTimeout"}
        if lost and "number of parameters" in str(error):
            return Fault.SLOW  # too many keys for one statement: a narrower batch cures it
        return Fault.DISCONNECTED if lost else Fault.ROW

    def culprit(self, error: BaseException) -> str | None:
        details = getattr(error, "diag", None)
        for kind in ("column", "constraint"):
            if name := getattr(details, f"{kind}_name", None):
                return f"{kind} {name}"
        return None

    def check_deferred(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")

    def lost_savepoint(self, error: BaseException) -> bool:
        return self.code(error) == "3B001"

    def views_among(self, connection: sa.Connection, names: list[str]) -> set[str]:
        return set(connection.exec_driver_sql(_VIEWS, (names,)).scalars())

    def user_functions_among(self, connection: sa.Connection, names: list[str]) -> set[str]:
        return set(connection.exec_driver_sql(_FUNCTIONS, (names,)).scalars()) - _HARMLESS_VOLATILE

    def triggers(self, connection: sa.Connection, table: sa.TableClause, event: str) -> dict[str, str | None]:
        asked = {
            "table": _regclass(connection, table),
            "event": {"INSERT": 4, "DELETE": 8, "UPDATE": 16}[event],
        }
        return {row[0]: row[1] for row in connection.exec_driver_sql(_TRIGGERS, asked)}

    def schemas_with(
        self, connection: sa.Connection, name: str, walked: sa.TableClause
    ) -> tuple[str | None, dict[str, bool]]:
        namesake = "" if walked.schema else walked.name
        asked = {"name": name, "namesake": namesake, "walked": _regclass(connection, walked)}
        found = connection.exec_driver_sql(_SCHEMAS_WITH, asked).all()
        visible = next((row[0] for row in found if row[1]), None)
        return visible or connection.scalar(sa.func.current_schema()), {row[0]: row[2] for row in found}

    def referenced_columns(self, connection: sa.Connection, table: sa.TableClause) -> set[str]:
        return set(connection.exec_driver_sql(_REFERENCED, (_regclass(connection, table),)).scalars())

    def cascades(self, connection: sa.Connection, table: sa.TableClause, event: str) -> bool:
        return bool(connection.exec_driver_sql(_CASCADES, (_regclass(connection, table), event)).first())

    def size_of(self, column: Column, stored_type: sa.types.TypeEngine[Any]) -> sa.ColumnElement[int]:
        # Of text and bytes this reads only the header, however large the value.
        measured = column if isinstance(stored_type, sa.LargeBinary) else sa.cast(column, sa.Text)
        return sa.func.octet_length(measured, type_=sa.Integer)

    def update_in_bulk(self, connection: sa.Connection, bulk: BulkUpdate) -> int | None:
        names = connection.dialect.identifier_preparer
        table = names.format_table(bulk.table)
        types = self._types_of(connection, _regclass(connection, bulk.table))
        columns = [*bulk.keys.items(), *bulk.values.items()]
        arrays = [_as_json_array(values, types[name]) for name, values in columns]
        if None in arrays:
            return None
        # The casts have no length: an explicit cast to varchar(n) would cut a long value short.
        pairs = [(names.quote(name), f"given.c{i}::{types[name]}") for i, (name, _) in enumerate(columns)]
        assignments = [*pairs[len(bulk.keys) :], *((names.quote(n), e) for n, e in bulk.expressions.items())]
        statement = (
            f"UPDATE {table} SET {', '.join(f'{name} = {value}' for name, value in assignments)} "
            f"FROM ROWS FROM ({', '.join(['json_array_elements_text(%s::json)'] * len(columns))}) "
            f"WITH ORDINALITY AS given({', '.join(f'c{i}' for i in range(len(columns)))}, turn) "
            f"WHERE {' AND '.join(f'{table}.{name} = {value}' for name, value in pairs[: len(bulk.keys)])}"
        )
        if not bulk.ordered:
            return connection.exec_driver_sql(statement, tuple(arrays)).rowcount
        # The plan decides the order, and nearly always follows the arrays.
        turns = connection.exec_driver_sql(f"{statement} RETURNING given.turn", tuple(arrays)).scalars().all()
        if turns != sorted(turns):
            raise LookupError("the server wrote the rows out of turn")
        return len(turns)

    def _types_of(self, connection: sa.Connection, table: str) -> dict[str, str]:
        if table not in self._column_types:
            found = connection.exec_driver_sql(
                "SELECT attname, format_type(atttypid, -1) FROM pg_attribute WHERE attrelid = %s::regclass",
                (table,),
            )
            self._column_types[table] = {row[0]: row[1] for row in found}
        return self._column_types[table]

    def explain(self, connection: sa.Connection, select: sa.Select[Any], table: sa.TableClause) -> Access:
        [explained] = connection.execute(Explain("EXPLAIN (FORMAT JSON)", select)).scalar_one()
        nodes = list(_nodes(explained["Plan"]))
        # Partitions go by their own names, but their aliases start with the table's.
        reads = [node for node in nodes if node.get("Alias", "").startswith(table.name)]
        whole_indexes = set(
            connection.exec_driver_sql(
                "SELECT relname FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid "
                "WHERE indpred IS NULL AND relname = ANY(%s)",
                ([node.get("Index Name", "") for node in reads] or [""],),
            ).scalars()
        )
        scans = any(
            node["Node Type"] == "Seq Scan"
            or (node.get("Index Name") in whole_indexes and "Index Cond" not in node)
            for node in reads
        )
        steps = (" ".join(filter(None, [node["Node Type"], node.get("Index Name")])) for node in nodes)
        return Access(scans, any(node["Node Type"] == "Sort" for node in nodes), " > ".join(steps))

    def estimate_rows(self, connection: sa.Connection, table: sa.TableClause) -> int:
        everything = sa.select(sa.true()).select_from(table)
        [explained] = connection.execute(Explain("EXPLAIN (FORMAT JSON)", everything)).scalar_one()
        return int(explained["Plan"]["Plan Rows"])

    def replica_lag(self, connection: sa.Connection) -> float | str:
        replicas = connection.exec_driver_sql(_PRIMARY_VIEW).all()
        if not replicas:
            return "no replica is connected"
        lags = [float(lag) for visible, lag in replicas if visible]
        return max(lags) if lags else "this role lacks pg_monitor and no replica URL was given"

    def promoted(self, connection: sa.Connection) -> bool:
        follows = "SELECT pg_is_in_recovery() OR EXISTS (SELECT oid FROM pg_subscription)"
        return not connection.exec_driver_sql(follows).scalar_one()


def _regclass(connection: sa.Connection, table: sa.TableClause) -> str:
    return connection.dialect.identifier_preparer.format_table(table).replace("%%", "%")


def _nodes(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield node
    for child in node.get("Plans", ()):
        yield from _nodes(child)


def _as_json_array(values: list[Any], column_type: str) -> str | None:
    kinds = set(map(type, values)) - {type(None)}
    if column_type in _JSON and kinds and all(kind.__name__ in {"Json", "Jsonb"} for kind in kinds):
        values, kinds = [v if v is None else json_numbers.dumps(v.obj) for v in values], {str}
    if column_type == "bytea" and all(kind.__name__ in {"bytes", "Binary"} for kind in kinds):
        raw = [getattr(value, "obj", value) for value in values]
        if not all(value is None or isinstance(value, bytes) for value in raw):
            return None
        return json.dumps([value if value is None else "\\x" + value.hex() for value in raw])
    if not all(column_type in _SURVIVES_AS_TEXT.get(kind, ()) for kind in kinds):
        return None
    if float in kinds:
        values = [value if value is None else repr(value) for value in values]  # JSON has no NaN
    if datetime in kinds and "without" in column_type and any(v and v.tzinfo for v in values):
        return None
    return json.dumps(values, default=str)
