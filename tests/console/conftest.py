"""A console on a real server, whose queued requests the tests carry out as the sensor would."""

import json
from contextlib import ExitStack

import pytest
import sqlalchemy as sa
from starlette.applications import Starlette
from starlette.routing import Mount

from backfill_dagster import DatabaseResource, build_definitions
from backfill_dagster.console import Person, create_console
from backfill_dagster.dry_run import dry_run
from backfill_dagster.engine import failed_rows
from backfill_dagster.engine.execute import execute
from backfill_dagster.engine.launch import Launch
from backfill_dagster.spec import LaunchSpec
from backfill_dagster.state import tables
from tests.console import tasks
from tests.console.pages import Client, serving
from tests.support.items import target_of


def person_in_header(request):
    header = request.headers.get("x-person")
    return header and Person(*json.loads(header))


class Console:
    def __init__(self, stack, table, url, classes, prefix, options):
        self._stack, self._table, self._url = stack, table, url
        self._classes = {cls.name: cls for cls in classes}
        defs = build_definitions(classes, database=DatabaseResource(url=url), **options)
        self.app = create_console(defs, authenticate=person_in_header, dagster_url="http://localhost:3000/")
        host = Starlette(routes=[Mount(prefix, self.app)], lifespan=self.app.router.lifespan_context)
        self.address = stack.enter_context(serving(host))
        self.engineer, self.operator = self.client("Eng", "engineer"), self.client("Op", "operator")

    def client(self, *person):
        headers = {"X-Person": json.dumps(person)} if person else {}
        return self._stack.enter_context(Client(self.address, headers=headers))

    def requests(self):
        if not sa.inspect(self._table.engine).has_table(tables.requests.name):
            return []
        return self._table.execute(sa.select(tables.requests).order_by(tables.requests.c.requested_at))

    def carry_out(self, **settings):
        [request] = [request for request in self.requests() if not request.closed_at]
        action = {"run": execute, "dry_run": dry_run, "retry_failed": failed_rows.retry_failed}[
            request.action
        ]
        with target_of(self._classes[request.name], self._url, request.tenant or None) as target:
            spec = LaunchSpec(request.params, request.settings | settings)
            return action(Launch(target, spec, request.requested_by, request_id=request.id))


@pytest.fixture
def url(request, new_database):
    """SQLite, except in tests marked `everywhere`."""
    return new_database(getattr(request, "param", "sqlite"))


everywhere = pytest.mark.parametrize("url", ["sqlite", "postgresql", "mysql"], indirect=True)


@pytest.fixture
def start_console(table, url):
    with ExitStack() as stack:
        yield lambda *classes, prefix="", **options: Console(
            stack, table, url, classes or tasks.ALL, prefix, options
        )


@pytest.fixture
def console(start_console):
    return start_console()
