"""Fixtures that give each test a new, empty database.

BACKFILL_TEST_DATABASES=sqlite,postgresql limits the kinds; `tests.support.servers` lists the other variables.
"""

import os
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest
import sqlalchemy as sa

from backfill_dagster.engine.batches.rows import RowHandler
from tests.support import engine_for
from tests.support.items import Items
from tests.support.servers import SERVERS, ServerMissing

# Set on import, so that it precedes every test module and reaches every subprocess.
os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"

DATABASES = ["sqlite", *SERVERS]
CHOSEN = (os.environ.get("BACKFILL_TEST_DATABASES") or ",".join(DATABASES)).replace(" ", "").split(",")
URL_FIXTURES = ["url", "server_url", "postgresql_url", "mysql_url", "sqlite_url"]


def pytest_configure():
    if unknown := sorted(set(CHOSEN) - set(DATABASES)):
        raise pytest.UsageError(f"BACKFILL_TEST_DATABASES names {unknown}. Choose from {DATABASES}.")


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}", yellow=True)


@pytest.fixture(scope="session")
def shared_server():
    """A function from a kind of database to this worker's server, which starts on first use."""
    with ExitStack() as running:

        @cache
        def start(kind):
            try:
                return running.enter_context(SERVERS[kind]())
            except ServerMissing as missing:
                give_up = pytest.fail if os.environ.get("CI", "").lower() in {"true", "1"} else pytest.skip
                give_up(str(missing))

        yield start


@pytest.fixture
def new_database(shared_server, tmp_path_factory):
    """A function from a kind of database to the URL of a new one, which lasts until the test ends."""
    with ExitStack() as databases:

        def create(kind):
            if kind not in CHOSEN:
                pytest.skip(f"BACKFILL_TEST_DATABASES leaves out {kind}.")
            if kind == "sqlite":
                path = tmp_path_factory.mktemp("sqlite") / "test.db"
                path.touch()
                return f"sqlite:///{path}"
            return databases.enter_context(_database_on(shared_server(kind)))

        yield create


@contextmanager
def _database_on(server):
    url = server.create_database()
    yield url
    server.close_replicas()
    server.start()  # The test may have left it stopped.
    server.drop_database(url)


@pytest.fixture(params=DATABASES)
def url(request, new_database):
    return new_database(request.param)


@pytest.fixture(params=list(SERVERS))
def server_url(request, new_database):
    return new_database(request.param)


@pytest.fixture
def sqlite_url(new_database):
    return new_database("sqlite")


@pytest.fixture
def postgresql_url(new_database):
    return new_database("postgresql")


@pytest.fixture
def mysql_url(new_database):
    return new_database("mysql")


@pytest.fixture
def server(request, shared_server):
    """The server behind the test's URL fixture, or None on SQLite. Its replicas end with the test."""
    for name in URL_FIXTURES:
        if name in request.fixturenames:
            kind = sa.make_url(request.getfixturevalue(name)).get_backend_name()
            return shared_server(kind) if kind in SERVERS else None
    pytest.fail(f"A test that uses `server` must also use one of {URL_FIXTURES}.")


@pytest.fixture
def engine(url):
    """The application's own engine on `url`."""
    engine = engine_for(url)
    yield engine
    engine.dispose()


@pytest.fixture
def table(engine):
    """The `items` table, in the database at `url`."""
    return Items(engine)


@pytest.fixture
def whole_windows(monkeypatch):
    """No batch of rows ends early, so which rows commit together does not depend on the machine's speed."""
    handle = RowHandler.handle
    monkeypatch.setattr(
        RowHandler, "handle", lambda own, session, window, _: handle(own, session, window, 3600)
    )
