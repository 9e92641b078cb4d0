"""Keys that a driver changes on their way to Python, and indexes that do not keep their promise."""

import random
import uuid
from contextlib import suppress
from datetime import date, datetime
from functools import partial

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster import BatchBackfill, EffectBackfill, Refused, RowBackfill, run_backfill
from backfill_dagster.database import keys
from backfill_dagster.database.connect import Databases
from backfill_dagster.database.reading.collection import Collection
from backfill_dagster.doctor import examine
from backfill_dagster.engine.target import Deployment
from tests.support import engine_for
from tests.support.items import backfill

AUTUMN, SPRING = 1_761_440_400, 1_743_296_400  # Europe's clocks changed at these moments in 2025.
# For each zone, the seconds by which it is ahead of UTC in winter and in summer.
MYSQL_ZONES = {"Test/Berlin": (3_600, 7_200), "Test/HalfHour": (-12_600, -10_800)}
ZONES = {
    "sqlite": [None],
    "postgresql": ["UTC", "Europe/Berlin", "America/St_Johns", "Pacific/Kiritimati"],
    "mysql": ["+00:00", "+05:45", *MYSQL_ZONES],
}


def execute(url, *statements):
    engine = engine_for(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        for statement in statements:
            result = connection.execution_options(no_parameters=True).exec_driver_sql(statement)
        return list(map(tuple, result)) if result.returns_rows else None


def reflect(url):
    return sa.Table("walked", sa.MetaData(), autoload_with=engine_for(url, poolclass=sa.NullPool))


def in_zone(url, zone):
    """A URL whose sessions have this time zone."""
    url = sa.make_url(url)
    if zone is None:
        return url
    if url.get_backend_name() == "postgresql":
        execute(url, f"ALTER DATABASE {url.database} SET timezone = '{zone}'")
        return url
    if zone in MYSQL_ZONES:
        n, (winter, summer) = 9_000 + list(MYSQL_ZONES).index(zone), MYSQL_ZONES[zone]
        rows = {
            "": f"({n}, 'N')",
            "_name": f"('{zone}', {n})",
            "_transition_type": f"({n}, 0, {winter}, 0, 'W'), ({n}, 1, {summer}, 1, 'S')",
            "_transition": f"({n}, {SPRING}, 1), ({n}, {AUTUMN}, 0)",
        }
        execute(url, *(f"INSERT IGNORE INTO mysql.time_zone{part} VALUES {v}" for part, v in rows.items()))
    return url.update_query_dict({"init_command": f"SET time_zone = '{zone}'"})


def bump(table, kind, **attributes):
    def by_row(_, row):
        return {"n": row.n + 1}

    if kind is BatchBackfill:
        return backfill(sa.select(table), lambda _, batch: batch.update(n=table.c.n + 1), kind, **attributes)
    return backfill(sa.select(table.c.n), by_row, kind, **attributes)


def times_changed(url):
    return dict(execute(url, "SELECT n, count(*) FROM walked GROUP BY n"))


def types_and_values(server, chance):
    """SQL for each type that can be walked, and for values that are hard to tell apart or to carry."""

    def quoted(*values):
        return [f"'{value}'" for value in values]

    moments = [AUTUMN + step for step in (-3_600, -1_800, -0.000001, 0, 0.5, 1_799, 1_800, 3_599, 3_600)]
    moments += [
        SPRING - 1,
        SPRING,
        1,
        2**31 - 1,
        *(AUTUMN + chance.randint(-20_000, 20_000) for _ in range(3)),
    ]
    floats = ["0.1", "0.10000001", "-1e-30", "16777217", "0", *(repr(chance.random()) for _ in range(3))]
    doubles = [*floats, "0.30000000000000004", "0.3", "1e308"]
    clocks = quoted("2025-10-26 02:30:00", "2025-03-30 02:30:00.000001", "9999-12-31 23:59:59.999999")
    common = {
        "bigint": [str(-(2**63) + 1), "0", str(2**53), str(2**53 + 1), str(chance.getrandbits(62))],
        "varchar(20)": quoted("", "a", "B", "b ", "é", "10", "9", "%"),
        "decimal(30, 10)": [
            "0.1",
            "-0.0000000001",
            "12345678901234567890.0000000001",
            "12345678901234567890",
        ],
        "boolean": ["true", "false"],
        "double precision": doubles,
        "date": quoted("1000-01-01", "2025-10-26", "9999-12-31"),
    }
    if server == "sqlite":
        return common | {
            "datetime": [*clocks, "'2025-10-26T02:30:00'", "5"],
            "blob": ["x''", "x'00'", "x'ff'"],
        }
    if server == "mysql":
        return common | {
            "float": floats,
            "timestamp(6)": [*(f"FROM_UNIXTIME({moment:.6f})" for moment in moments), "0"],
            "timestamp": [f"FROM_UNIXTIME({int(moment)})" for moment in moments],
            "datetime(6)": clocks,
            "time(6)": quoted("-838:59:59", "-00:00:00.5", "00:00:00", "25:00:00.000001"),
            "varbinary(4)": ["x''", "x'00'", "x'ff'"],
        }
    beyond, odd = quoted("infinity", "-infinity", "0044-03-15 BC", "10000-01-01"), quoted("NaN", "-Infinity")
    return common | {
        "real": floats + odd,
        "double precision": doubles + odd,
        "numeric": common["decimal(30, 10)"] + odd,
        "timestamptz": [
            *(f"to_timestamp({m:.6f})" for m in moments),
            *beyond,
            *quoted("0001-01-01", "1850-01-01"),
        ],
        "timestamp": clocks + beyond,
        "date": common["date"] + beyond,
        "time": quoted("00:00", "23:59:59.999999", "24:00"),
        "timetz": quoted("12:00+01", "11:00+00", "10:00-01", "24:00+00"),
        "uuid": quoted(*(uuid.UUID(int=chance.getrandbits(128)) for _ in range(4))),
        "bytea": quoted("", r"\x00", r"\xff"),
    }


def test_a_stored_cursor_selects_exactly_the_rows_after_it(url):
    """The server's own ORDER BY is the reference. A cursor is read in one time zone, and used in another."""
    server, chance = sa.make_url(url).get_backend_name(), random.Random(15)
    lax = ["SET sql_mode = '', time_zone = '+00:00'"] if server == "mysql" else []
    for kind, values in types_and_values(server, chance).items():
        chosen = chance.sample(values * 2, len(values) * 2)
        execute(
            url,
            *lax,
            "DROP TABLE IF EXISTS walked",
            f"CREATE TABLE walked (id integer NOT NULL, k {kind} NOT NULL, PRIMARY KEY (k, id))",
            "INSERT INTO walked VALUES " + ", ".join(f"({i}, {value})" for i, value in enumerate(chosen)),
        )
        table, stored = reflect(url), {}
        for zone in ZONES[server] if "time" in kind else ZONES[server][:1]:
            with (
                Databases() as databases,
                (database := databases.get(in_zone(url, zone))).reading() as connection,
            ):
                check = partial(check_cursors, connection, database.dialect, table, chance, stored)
                check(f"{kind} in {zone}", descending=False)
                check(f"{kind} in {zone}, descending", descending=True)


def check_cursors(connection, dialect, table, chance, stored, case, *, descending):
    collection = Collection(connection, dialect, sa.select(table), None, descending=descending)
    key, identity, ids = collection.key, collection.identity, sa.select(table.c.id)
    expected = list(connection.scalars(ids.order_by(table.c.k, table.c.id)))[:: -1 if descending else 1]

    def read(columns):
        rows = connection.execute(ids.add_columns(*(column.label(None) for column in columns)))
        return {row[0]: keys.decode(keys.encode(row[1:])) for row in rows}

    def found(condition):
        return list(connection.scalars(ids.where(condition).order_by(*key.order)))

    cursors, identities = read(key.raw), read(identity.raw)
    assert identities == read(identity.raw), case
    for at in chance.sample(range(len(expected)), min(len(expected), 8)):
        row, end = expected[at], chance.randrange(at, len(expected))
        cursor = stored.setdefault(row, cursors[row])
        assert found(key.between(cursor, None)) == expected[at + 1 :], (case, cursor)
        assert found(key.between(cursor, cursors[expected[end]])) == expected[at + 1 : end + 1], (
            case,
            cursor,
        )
        assert found(identity.equal_to(identities[row])) == [row], (case, cursor)
    some = expected[chance.randrange(2) :: 2]
    assert found(next(identity.among([identities[row] for row in some]))) == some, case


def autumn_night(url, primary_key):
    """A row every ten minutes, from an hour before the repeated hour until an hour after."""
    rows = (f"({i}, 1, FROM_UNIXTIME({AUTUMN + (i - 12) * 600}), 0)" for i in range(24))
    execute(
        url,
        "SET time_zone = '+00:00'",
        "CREATE TABLE walked (id int NOT NULL, sensor int NOT NULL, at timestamp NOT NULL, n int, "
        f"PRIMARY KEY ({primary_key}), KEY (at))",
        f"INSERT INTO walked VALUES {', '.join(rows)}",
    )
    return reflect(url)


@pytest.mark.parametrize("kind", [RowBackfill, BatchBackfill, EffectBackfill])
@pytest.mark.parametrize(("primary_key", "key"), [("id", ("at",)), ("sensor, at", None)])
def test_a_timestamp_key_is_walked_once_as_the_clocks_go_back(kind, primary_key, key, mysql_url):
    cls, url = bump(autumn_night(mysql_url, primary_key), kind, key=key), in_zone(mysql_url, "Test/Berlin")
    run_backfill(cls, url, batch_size=5, max_batches=3)
    assert run_backfill(cls, url, batch_size=5).processed == 24
    assert times_changed(mysql_url) == {1: 24}


def test_the_handler_of_a_timestamp_key_keeps_the_sessions_time_zone(mysql_url):
    table = autumn_night(mysql_url, "id")
    cls = backfill(sa.select(table), lambda _, row: {"n": row.at.hour}, key=("at",))
    run_backfill(cls, in_zone(mysql_url, "Test/Berlin"), batch_size=5)
    assert times_changed(mysql_url) == {1: 6, 2: 12, 3: 6}


def test_objects_whose_primary_key_names_another_row_are_listed(mysql_url):
    reading = type("Reading", (), {})
    orm.registry().map_imperatively(reading, autumn_night(mysql_url, "sensor, at"))
    cls = backfill(sa.select(reading), lambda _, row: setattr(row, "n", row.n + 1))
    summary = run_backfill(cls, in_zone(mysql_url, "Test/Berlin"), raise_on_error=False)
    assert (summary.done, summary.failed, times_changed(mysql_url)) == (False, 6, {0: 6, 1: 18})


def by_keys(table, column):
    def process_batch(self, batch):
        self.session.execute(table.update().where(column.in_(batch.keys)).values(n=table.c.n + 1))

    return backfill(sa.select(table), process_batch, BatchBackfill)


def test_rows_that_batch_keys_cannot_name_are_listed(mysql_url):
    table = autumn_night(mysql_url, "at")
    url = in_zone(mysql_url, "Test/Berlin")
    summary = run_backfill(by_keys(table, table.c.at), url, batch_size=5, raise_on_error=False)
    assert (summary.done, summary.failed, times_changed(mysql_url)) == (False, 6, {0: 6, 1: 18})


@pytest.mark.parametrize("deletes", [False, True])
@pytest.mark.parametrize(
    ("server", "kind", "exact", "changed"),
    [
        ("mysql", "float", "0.5", "0.1"),
        ("postgresql", "real", "0.5", "0.1"),
        ("postgresql", "date", "2020-01-01", "infinity"),
    ],
)
def test_a_key_that_the_users_code_sees_changed_is_listed(
    server, kind, exact, changed, deletes, new_database
):
    url = new_database(server)
    execute(
        url,
        f"CREATE TABLE walked (k {kind} PRIMARY KEY, n int)",
        f"INSERT INTO walked VALUES ('{exact}', 0), ('{changed}', 0)",
    )
    orm.registry().map_imperatively(walked := type("Walked", (), {}), table := reflect(url))
    purge = backfill(sa.select(walked), lambda self, row: self.session.delete(row))
    driven = sa.make_url(url).set(drivername="postgresql+psycopg2") if server == "postgresql" else url
    summary = run_backfill(purge if deletes else by_keys(table, table.c.k), driven, raise_on_error=False)
    assert (summary.processed, summary.failed, times_changed(url)[0]) == (1, 1, 1)


def test_local_times_that_the_first_release_stored_keep_their_meaning(mysql_url):
    table, local = autumn_night(mysql_url, "sensor, at"), (1, datetime(2025, 10, 26, 1, 30))
    url = in_zone(mysql_url, "Test/Berlin")
    cls = bump(table, RowBackfill)
    run_backfill(cls, url, batch_size=4, max_batches=1)
    execute(url, f"UPDATE backfill_shards SET cursor_key = '{keys.encode(local)}'")
    execute(url, """UPDATE backfill_shards SET last_key = '[1,{"datetime":"2025-10-26T03:50:00"}]'""")
    assert run_backfill(cls, url).done
    assert times_changed(url) == {1: 24}
    with Databases() as databases, databases.get(url).reading() as connection:
        identity = Collection(connection, databases.get(url).dialect, sa.select(table), None).identity
        assert connection.execute(sa.select(*identity.raw).where(table.c.id == 3)).one() == local


@pytest.mark.parametrize("column", ["cursor_key", "last_key"])
def test_a_local_time_of_the_first_release_in_the_repeated_hour_is_refused(column, mysql_url):
    cls, url = bump(autumn_night(mysql_url, "at"), RowBackfill), in_zone(mysql_url, "Test/Berlin")
    run_backfill(cls, url, batch_size=4, max_batches=1)
    execute(
        url,
        f"UPDATE backfill_shards SET {column} = '{keys.encode((datetime(2025, 10, 26, 2, 30),))}'",
        """UPDATE backfill_runs SET signature = '{"table": "walked", "key": ["at"], "identity": ["at"]}'""",
    )
    assert "either pass" in run_backfill(cls, url, dry_run=True).dry_run.refusals[0]
    with pytest.raises(Refused, match="either pass of an hour that repeats"):
        run_backfill(cls, url)
    assert run_backfill(cls, url, fresh=True).processed == 24


@pytest.mark.parametrize(("kind", "last"), [("date", date.max), ("timestamp", datetime.max)])
def test_the_first_releases_cursor_for_infinity_is_refused_and_a_real_last_day_is_not(
    kind, last, postgresql_url
):
    url = postgresql_url
    execute(
        url,
        f"CREATE TABLE walked (k {kind} PRIMARY KEY, n int)",
        f"INSERT INTO walked VALUES ('2020-01-01', 0), ('{last}', 0), ('infinity', 0)",
    )
    cls = bump(reflect(url), RowBackfill)
    run_backfill(cls, url, batch_size=2, max_batches=1)
    assert not run_backfill(cls, url, dry_run=True).dry_run.refusals
    execute(url, f"UPDATE backfill_shards SET last_key = '{keys.encode((last,))}'")
    with pytest.raises(Refused, match="or an infinity"):
        run_backfill(cls, url)


def test_rows_that_are_named_by_local_time_keep_their_time_zone(mysql_url):
    cls = bump(autumn_night(mysql_url, "at"), EffectBackfill)
    first, other = in_zone(mysql_url, "Test/Berlin"), in_zone(mysql_url, "+05:45")
    run_backfill(cls, first, batch_size=4, max_batches=1)
    with pytest.raises(Refused, match="time_zone"):
        run_backfill(cls, other)
    with pytest.raises(Refused, match="effects would be sent again"):
        run_backfill(cls, other, fresh=True)
    assert run_backfill(cls, first, fresh=True).done
    assert times_changed(mysql_url) == {1: 24}


def test_a_timestamp_key_still_seeks(mysql_url):
    table = autumn_night(mysql_url, "id")
    later = (f"({i}, 1, FROM_UNIXTIME({AUTUMN + 600 * i}), 0)" for i in range(100, 6_000))
    execute(mysql_url, f"INSERT IGNORE INTO walked VALUES {', '.join(later)}", "ANALYZE TABLE walked")
    cls = bump(table, BatchBackfill, key=("at",))
    index = run_backfill(cls, in_zone(mysql_url, "Test/Berlin"), dry_run=True).dry_run.index
    assert index.message.startswith("Each batch seeks"), index


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
@pytest.mark.parametrize("kind", [RowBackfill, BatchBackfill])
@pytest.mark.parametrize(("column", "finite"), [("timestamptz", "2024-01-01"), ("numeric", "1.5")])
def test_infinity_in_a_key_is_walked_once(column, finite, kind, driver, postgresql_url):
    execute(
        postgresql_url,
        f"CREATE TABLE walked (id int, until {column}, n int, PRIMARY KEY (until, id))",
        f"INSERT INTO walked SELECT i, ('{{infinity, -infinity, {finite}}}'::{column}[])[i % 3 + 1], 0 "
        "FROM generate_series(1, 12) i",
    )
    url = sa.make_url(postgresql_url).set(drivername=f"postgresql+{driver}")
    assert run_backfill(bump(reflect(postgresql_url), kind), url, batch_size=3).done
    assert times_changed(postgresql_url) == {1: 12}


def assert_refused_everywhere(cls, url, message):
    for options in ({}, {"dry_run": True}):
        with pytest.raises(Refused, match=message):
            run_backfill(cls, url, **options)
    deployment = Deployment(url)
    with deployment.databases:
        assert any(f.level == "problem" and message in f.message for f in examine([cls], deployment))


def test_a_zero_date_in_a_key_is_refused_by_name_where_the_server_rejects_it(mysql_url):
    execute(
        mysql_url,
        "SET sql_mode = ''",
        "CREATE TABLE walked (id int, joined datetime, n int, PRIMARY KEY (id, joined))",
        "INSERT INTO walked VALUES " + ", ".join(f"({-i}, 20200101, 0)" for i in range(1_100)),
        "INSERT INTO walked VALUES (1, '2020-01-01', 0), (2, 0, 0), (3, '2020-00-00', 0), (4, 20200101, 0)",
    )
    cls = bump(reflect(mysql_url), RowBackfill)
    strict, lax = (
        sa.make_url(mysql_url).update_query_dict({"sql_mode": mode})
        for mode in ("NO_ZERO_DATE", "NO_ENGINE_SUBSTITUTION")
    )
    assert_refused_everywhere(cls, strict, "walked.joined is not a safe key: it holds a date such as 0000")
    assert run_backfill(cls, lax, batch_size=551).done
    assert times_changed(mysql_url) == {1: 1_104}


@pytest.mark.parametrize(
    "index",
    [
        "CREATE UNIQUE INDEX CONCURRENTLY ON walked (k)",
        "CREATE UNIQUE INDEX ON walked (k) WHERE id = 1",
        "DELETE FROM walked WHERE id = 2; ALTER TABLE walked ADD UNIQUE (k) DEFERRABLE",
    ],
)
def test_an_invalid_partial_or_deferred_index_does_not_identify_rows(index, postgresql_url):
    url = postgresql_url
    execute(
        url,
        "CREATE TABLE walked (id int, k int NOT NULL, n int)",
        "INSERT INTO walked VALUES (1, 7, 0), (2, 7, 0)",
    )
    with suppress(sa.exc.IntegrityError):
        execute(url, index)
    assert execute(url, "SELECT count(*) FROM pg_index WHERE indrelid = 'walked'::regclass") == [(1,)]
    cls = bump(reflect(url), RowBackfill, key=("k",))
    assert_refused_everywhere(cls, url, "valid, not partial and not deferred")
    execute(url, "ALTER TABLE walked ADD PRIMARY KEY (id)")
    run_backfill(bump(reflect(url), RowBackfill, key=("k",)), url, batch_size=1)
    assert list(times_changed(url)) == [1]


@pytest.mark.parametrize("kind", [RowBackfill, BatchBackfill])
def test_a_primary_key_with_a_double_is_walked_once(kind, url):
    values = [0.1 + 0.2, 0.3, 1 / 3, -1e-300, 1.7976931348623157e308]
    execute(
        url,
        "CREATE TABLE walked (name varchar(9), value double precision, step bigint, n int, "
        "PRIMARY KEY (name, value, step))",
        "INSERT INTO walked VALUES "
        + ", ".join(f"('loss', {v!r}, {step}, 0)" for v in values for step in (1, 2)),
    )
    assert run_backfill(bump(reflect(url), kind), url, batch_size=3).done
    assert times_changed(url) == {1: 10}


def test_a_double_in_a_key_keeps_its_digits_where_the_server_would_round_them(postgresql_url):
    execute(
        postgresql_url,
        f"ALTER DATABASE {sa.make_url(postgresql_url).database} SET extra_float_digits = 0",
        "CREATE TABLE walked (value double precision PRIMARY KEY, n int)",
        "INSERT INTO walked VALUES (0.3, 0), (0.30000000000000004, 0)",
    )
    assert run_backfill(bump(reflect(postgresql_url), BatchBackfill), postgresql_url).done
    assert times_changed(postgresql_url) == {1: 2}
