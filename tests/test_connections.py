"""Connections are made as the application makes them: over TLS, with fresh passwords, or by its engine."""

import json
import secrets
import socket
import ssl
from datetime import date

import dagster as dg
import pymysql
import pytest
import sqlalchemy as sa
import trustme

from backfill_dagster import (
    BackfillError,
    DatabaseResource,
    LagMonitor,
    build_definitions,
    require_done,
    run_backfill,
)
from backfill_dagster.database.access import Access
from backfill_dagster.database.connect import Databases, dialect_for
from backfill_dagster.orchestration.catalog import catalog_of
from tests.support import engine_for
from tests.support.items import BumpObjects, BumpRows, Item, Items, backfill
from tests.support.processes import HOST
from tests.support.servers.postgresql import PostgreSQL
from tests.support.waiting import wait_until

ENCRYPTED = {
    "postgresql": "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()",
    "mysql": "SHOW SESSION STATUS LIKE 'Ssl_cipher'",
}
QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


@pytest.fixture(scope="module")
def tls_server(shared_server, tmp_path_factory):
    """A PostgreSQL of its own that takes only TLS, with `ca_file` to verify it."""
    shared_server("postgresql")  # This skips where there is none.
    authority = trustme.CA()
    with PostgreSQL(pgbouncer=False) as server:
        pem = authority.issue_cert(HOST).private_key_and_cert_chain_pem.bytes()
        rules = b"hostssl all,replication all all scram-sha-256\n"
        for name, content in {"server.crt": pem, "server.key": pem, "pg_hba.conf": rules}.items():
            server._workspace.run("sh", "-c", f"umask 077; cat > {server._data}/{name}", stdin=content)
        server._workspace.run("sh", "-c", f"echo 'ssl = on' >> {server._data}/postgresql.conf")
        server.restart()
        server.ca_file = str(tmp_path_factory.mktemp("tls") / "ca.pem")
        authority.cert_pem.write_to_path(server.ca_file)
        yield server


def filled(url, rows=30):
    table = Items(engine_for(url, poolclass=sa.NullPool))
    table.fill(rows)
    return table


def bump_over_tls(self, item):
    assert self.session.execute(sa.text(ENCRYPTED[self.session.bind.engine.name])).one()[-1]
    item.n += 1


def without_password(url, user=None):
    parsed = sa.make_url(url)
    return str(sa.URL.create(parsed.drivername, user or parsed.username, None, *parsed[3:6]))


def run_job(cls, database, **options):
    job = build_definitions([cls], database=database, **options).resolve_job_def(cls.name)
    with dg.instance_for_test() as instance:
        assert job.execute_in_process(QUIET, instance=instance).success


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_tls_with_a_password_that_changes_during_the_run(kind, request, new_database, shared_server):
    url, user, passwords = new_database(kind), f"u{secrets.token_hex(4)}", ["first"]
    if kind == "postgresql":
        server = request.getfixturevalue("tls_server")
        url, account = server.create_database(), user
        tls = {"sslmode": "verify-full", "sslrootcert": server.ca_file}
        server.execute(f"CREATE USER {user} SUPERUSER PASSWORD 'first'")
        change = "PASSWORD 'second'"
        ends = "SELECT 'SELECT pg_terminate_backend(' || pid || ')' FROM pg_stat_activity"
        ends += f" WHERE usename = '{user}'"
    else:
        server, account = shared_server(kind), f"'{user}'@'{HOST}'"
        if server.is_mariadb:
            pytest.skip("MariaDB makes no certificate files.")
        tls = {"ssl": {"ca": f"{server._data}/ca.pem", "check_hostname": False}}
        grant = f"GRANT ALL ON {sa.make_url(url).database}.* TO {account}"
        server.execute(f"CREATE USER {account} IDENTIFIED BY 'first' REQUIRE SSL", grant)
        change = "IDENTIFIED BY 'second'"
        ends = f"SELECT CONCAT('KILL ', id) FROM information_schema.processlist WHERE user = '{user}'"

    class WithToken(DatabaseResource):
        def connect_args(self):
            return {"password": passwords[-1], **tls}

    def process(self, item):
        bump_over_tls(self, item)
        if item.id == 15 and len(passwords) == 1:
            server.execute(f"ALTER USER {account} {change}")
            passwords.append("second")
            server.execute(*(statement for (statement,) in server.execute(ends)))

    table = filled(url)
    run_job(backfill(sa.select(Item), process, batch_size=10), WithToken(url=without_password(url, user)))
    assert (table.column(), passwords) == ([1] * 30, ["first", "second"])


def test_replicas_get_the_arguments_too(postgresql_url, server):
    class WithToken(DatabaseResource):
        def connect_args(self):
            return {"password": server.password}

    table, replica = filled(postgresql_url), server.replica()
    name = sa.make_url(postgresql_url).database
    wait_until(lambda: replica.execute(f"SELECT 1 FROM pg_database WHERE datname = '{name}'"))
    monitor = LagMonitor(replica_urls=[without_password(replica.direct_url(postgresql_url))])
    run_job(BumpRows, WithToken(url=without_password(postgresql_url)), lag_monitor=monitor, batch_size=10)
    assert table.column() == [1] * 30


def test_an_asyncpg_url_asks_for_tls(tls_server, postgresql_url):
    def as_asyncpg(url):
        return (
            url.replace("postgresql", "postgresql+asyncpg", 1)
            + "?ssl=require&prepared_statement_cache_size=0"
        )

    table = filled(url := tls_server.create_database())
    run_backfill(backfill(sa.select(Item), bump_over_tls), as_asyncpg(url))
    assert table.column() == [1] * 30
    with pytest.raises(BackfillError, match="does not support SSL"):
        run_backfill(BumpRows, as_asyncpg(postgresql_url))


def test_a_mysql_url_asks_for_tls_and_for_verification(mysql_url, server, tmp_path):
    if server.is_mariadb:
        pytest.skip("MariaDB makes no certificate files.")
    table, cls = filled(mysql_url, 3), backfill(sa.select(Item), bump_over_tls)
    own_ca, other_ca = f"{server._data}/ca.pem", tmp_path / "other.pem"
    trustme.CA().cert_pem.write_to_path(other_ca)
    for query in [
        "ssl-mode=REQUIRED",
        f"ssl-mode=VERIFY_CA&ssl-ca={own_ca}",
        f"ssl_verify_cert=true&ssl_ca={own_ca}",
    ]:
        run_backfill(cls, f"{mysql_url}?{query}", fresh=True)
    for query in [f"ssl-mode=VERIFY_CA&ssl-ca={other_ca}", f"sslmode=verify-full&ssl_ca={own_ca}"]:
        with pytest.raises(BackfillError, match="CERTIFICATE_VERIFY_FAILED"):
            run_backfill(cls, f"{mysql_url}?{query}", fresh=True)
    assert run_backfill(cls, f"{mysql_url}?ssl-mode=DISABLED", fresh=True, raise_on_error=False).failed == 3
    assert table.column() == [3] * 3


def test_an_option_that_cannot_be_honoured_is_named(url):
    with pytest.raises(BackfillError, match="no option `command_timeout`"):
        run_backfill(BumpRows, f"{url}?command_timeout=5")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("mysql://host/db?ssl-mode=SOMETIMES", "unknown value for `ssl-mode`"),
        ("mysql://host/db?ssl-mode=REQUIRED&ssl_disabled=true", "two ways"),
        ("postgresql://host/db?ssl=require&sslmode=disable", "two ways"),
    ],
)
def test_an_unclear_wish_for_tls_is_refused(url, message):
    with pytest.raises(BackfillError, match=message):
        dialect_for(url)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: 1 / 0, "`connect_args` failed with ZeroDivisionError"),
        (lambda: {"host": HOST}, "gives `host`"),
        (lambda: None, "must return a dict"),
    ],
)
def test_bad_connect_args_are_named(sqlite_url, arguments, message):
    class Broken(DatabaseResource):
        def connect_args(self):
            return arguments()

    catalog = catalog_of(build_definitions([BumpRows], database=Broken(url=sqlite_url)))
    with catalog.deployment() as deployment, pytest.raises(BackfillError, match=message):
        deployment.database.connect()


def test_an_engine_connects_its_own_way_and_stays_as_it_was(url, table):
    table.fill(30)
    password, connected = sa.make_url(url).password, []
    engine = engine_for(
        without_password(url) if password else url,
        connect_args={"password": password} if password else {},
        isolation_level="AUTOCOMMIT",
        json_serializer=lambda value: json.dumps(value, default=str),
    )
    sa.event.listen(engine, "connect", lambda *_: connected.append(1))

    def process(self, item):
        item.n, item.doc = item.n + 1, {"on": date(2020, 1, 2)}
        self.session.flush()
        assert item.id != 7

    cls = backfill(sa.select(Item), process)
    run_backfill(cls, engine, dry_run=True)
    assert run_backfill(cls, engine, raise_on_error=False, batch_size=10).failed == 1
    assert table.column() == [int(key != 7) for key in range(1, 31)]
    assert table.column("doc")[0] == {"on": "2020-01-02"}
    assert connected
    assert engine.pool.checkedin() == engine.pool.checkedout() == 0
    run_backfill(BumpObjects, engine)
    with engine.connect() as connection:
        require_done(connection, BumpObjects)
    engine.dispose()


def test_an_engine_reaches_a_tenants_schema_on_mysql(mysql_url, new_database):
    main, tenant = filled(mysql_url, 2), filled(tenant_url := new_database("mysql"), 2)
    hooks = {"tenants": lambda _: ["a"], "tenant_schema": lambda _: sa.make_url(tenant_url).database}
    run_backfill(type("Tenants", (BumpObjects,), hooks), main.engine, tenant="a")
    assert (main.column(), tenant.column()) == ([0, 0], [1, 1])


def test_a_tenants_schema_goes_in_front_of_the_search_path(postgresql_url):
    main = filled(postgresql_url, 2)
    for statement in [
        "CREATE SCHEMA acme CREATE TABLE items (LIKE public.items INCLUDING ALL)",
        "INSERT INTO acme.items TABLE public.items",
        "CREATE SCHEMA shared CREATE VIEW steps AS SELECT 5 AS step",
        f"ALTER DATABASE {sa.make_url(postgresql_url).database} SET search_path = public, shared",
    ]:
        main.execute(statement)

    def process(self, item):
        item.n += self.session.scalar(sa.text("SELECT step FROM steps"))

    hooks = {"tenants": lambda _: ["acme"], "tenant_schema": lambda self: self.tenant}
    run_backfill(backfill(sa.select(Item), process, **hooks), postgresql_url, tenant="acme")
    assert (main.column(), main.execute("SELECT n FROM acme.items")) == ([0, 0], [(5,), (5,)])


def test_what_a_listener_of_the_engine_sets_holds(postgresql_url):
    main, engine = filled(postgresql_url, 2), engine_for(postgresql_url)
    main.execute("CREATE SCHEMA acme CREATE TABLE items (LIKE public.items INCLUDING ALL)")
    main.execute("INSERT INTO acme.items TABLE public.items")

    @sa.event.listens_for(engine, "checkout")
    def choose_schema(connection, *_):
        connection.execute("SET search_path = acme")

    run_backfill(BumpRows, engine)
    assert (main.column(), main.execute("SELECT n FROM acme.items")) == ([0, 0], [(1,), (1,)])


def test_a_batch_is_one_transaction_whatever_the_arguments_say(url, table):
    is_mysql = url.startswith("mysql")

    class Committing(DatabaseResource):
        def connect_args(self):
            return {"client_flag": 0} if is_mysql else {"autocommit": True}

    def process(self, item):
        item.n += 1
        self.session.flush()
        if not tries:
            tries.append(1)
            raise ConnectionError("the batch rolls back")

    table.fill(3)
    tries = []
    run_job(
        backfill(sa.select(Item), process), Committing(url=url + "?autocommit=true" * is_mysql), backoff=[0]
    )
    assert table.column() == [1] * 3


def test_a_mysql_creator_has_to_count_matched_rows(mysql_url):
    table, address = filled(mysql_url, 2), sa.make_url(mysql_url).translate_connect_args(username="user")

    def engine(**options):
        return sa.create_engine("mysql+pymysql://", creator=lambda: pymysql.connect(**address, **options))

    with pytest.raises(BackfillError, match="FOUND_ROWS"):
        run_backfill(BumpRows, engine())
    run_backfill(BumpRows, engine(client_flag=pymysql.constants.CLIENT.FOUND_ROWS))
    assert table.column() == [1, 1]


def unverified():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


@pytest.mark.parametrize(
    ("query", "arguments", "message"),
    [
        ("ssl-mode=VERIFY_IDENTITY", {"ssl": unverified()}, "two ways"),
        ("ssl-mode=DISABLED", {"ssl": {"check_hostname": False}}, "two ways"),
        ("ssl-mode=REQUIRED", {"ssl_disabled": True}, "two ways"),
        ("ssl-mode=VERIFY_IDENTITY&ssl-ca={ca}", {"ssl_verify_cert": True}, "mismatch"),
        ("ssl-ca={ca}", {"ssl_mode": "verify_identity"}, "mismatch"),
    ],
)
def test_connect_args_weaken_no_wish_for_tls(mysql_url, server, query, arguments, message):
    if server.is_mariadb:
        pytest.skip("MariaDB makes no certificate files.")
    url = f"{mysql_url}?{query.format(ca=f'{server._data}/ca.pem')}"
    with Databases() as databases, pytest.raises(BackfillError, match=message):
        databases.get(url, access=Access(lambda: arguments)).connect()


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_server_that_accepts_and_stays_silent_is_given_up(kind):
    with socket.create_server((HOST, 0)) as silent, pytest.raises(BackfillError, match="Cannot connect"):
        run_backfill(BumpRows, f"{kind}://user@{HOST}:{silent.getsockname()[1]}/db?connect_timeout=1")


def test_the_limit_on_connecting_does_not_cut_a_statement_short(mysql_url):
    with Databases() as databases, databases.get(f"{mysql_url}?connect_timeout=1").connect() as connection:
        assert connection.scalar(sa.text("SELECT SLEEP(1.2)")) == 0
