"""One code location serves several databases, and one that is down holds up no other."""

import os
import pty
import socket
from contextlib import contextmanager

import dagster as dg
import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster import BackfillError, DatabaseResource, LagMonitor, build_definitions
from backfill_dagster.console import Person, create_console
from backfill_dagster.engine import control
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.target import Target
from backfill_dagster.orchestration import sensor
from backfill_dagster.orchestration.catalog import catalog_of
from backfill_dagster.orchestration.execute import execute_job
from backfill_dagster.spec import LaunchSpec
from tests.cli import several_databases
from tests.cli.conftest import Cli
from tests.cli.several_databases import Invoices, Later, Users
from tests.console.pages import Client, serving
from tests.orchestration.conftest import Location
from tests.support import engine_for
from tests.support.items import Items
from tests.support.processes import HOST, free_port


@pytest.fixture
def cli(url, table, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", url)
    table.fill(3)
    return Cli("-m", several_databases.__name__)


@pytest.fixture
def billing(new_database, monkeypatch):
    monkeypatch.setenv("BILLING_URL", url := new_database("postgresql"))
    table = Items(engine_for(url, poolclass=sa.NullPool))
    table.fill(2)
    return table


@pytest.fixture(params=["refuses connections", "has no URL"])
def down(request, monkeypatch):
    monkeypatch.delenv("BILLING_URL", raising=False)
    if request.param == "refuses connections":
        monkeypatch.setenv("BILLING_URL", f"postgresql://user@{HOST}:{free_port()}/billing")


def statuses(cli):
    return {entry["name"]: entry["status"] for entry in cli.json("list")}


def test_each_backfill_works_in_its_own_database_and_after_spans_them(cli, table, billing):
    assert len(cli.json("migrate")) == 2
    assert "runs after invoices" in cli("run", "later", code=1).output
    cli("run", "invoices")
    assert (table.column(), billing.column()) == ([0] * 3, [1] * 2)
    cli("run", "later")
    assert (table.column(), billing.column()) == ([1] * 3, [1] * 2)
    assert billing.execute("SELECT name FROM backfill_runs") == [("invoices",)]
    assert statuses(cli) == {"invoices": "done", "later": "done", "users": "not_started"}


def test_each_has_its_own_lag_monitor_and_schema_script(cli, billing, monkeypatch):
    monkeypatch.setenv("BILLING_LAG", "500")
    levels = {finding["subject"]: finding["level"] for finding in cli.json("doctor")}
    assert (levels["replica lag"], levels["billing: replica lag"]) == ("ok", "warning")
    assert cli("migrate", "--sql", "--database", "billing").output != cli("migrate", "--sql").output
    assert "one of: billing" in cli("migrate", "--sql", "--database", "bills", code=2).output


def test_only_the_production_database_asks(cli, billing, spawn):
    terminal, stdin = pty.openpty()
    os.write(terminal, b"n\n")
    for name, code in [("users", 0), ("invoices", 1)]:
        process = spawn("-m", several_databases.__name__, "run", name, stdin=stdin)
        asked = b"is marked as production" in process.communicate()[1]
        assert (process.returncode, asked) == (code, bool(code))
    os.close(terminal)
    os.close(stdin)


@pytest.mark.usefixtures("down")
def test_commands_and_the_console_go_on_without_one(cli, table):
    assert len(cli.json("migrate", code=1)) == 1
    cli("run", "users")
    assert statuses(cli)["users"] == "done"
    levels = {finding["subject"]: finding["level"] for finding in cli.json("doctor", code=1)}
    assert (levels["database"], levels["users"], levels["billing: database"]) == ("ok", "ok", "problem")
    cli("run", "later", code=1 if "BILLING_URL" in os.environ else 2)
    assert table.column() == [1] * 3
    app = create_console(several_databases.defs, authenticate=lambda _: Person("Eng", "engineer"))
    with serving(app) as address, Client(address) as client:
        page = client.get("/")
    assert page.status_code == 200
    assert "users" in page.text
    assert "invoices" in page.text


def requested(url):
    databases = {"billing": DatabaseResource(url=dg.EnvVar("BILLING_URL"))}
    with dg.instance_for_test() as instance:
        location = Location(instance, url, [Users, Invoices], databases=databases)
        requests = location.tick().run_requests
        assert all(location.launch(request).success for request in requests)
    return sorted(request.job_name for request in requests)


def test_the_sensor_launches_in_each(cli, url, table, billing):
    for name in ("users", "invoices"):
        cli("run", name, "--queue")
    assert requested(url) == ["invoices", "users"]
    assert (table.column(), billing.column()) == ([1] * 3, [1] * 2)


@pytest.mark.usefixtures("down")
def test_the_sensor_goes_on_without_one(cli, url):
    cli("run", "users", "--queue")
    assert requested(url) == ["users"]


def test_the_sensor_goes_on_while_listing_tenants_hangs(cli, url, monkeypatch):
    cli("run", "users", "--queue")
    monkeypatch.setattr(sensor, "BUDGET", 0.9)
    shops = type("Shops", (Invoices,), {"tenants": lambda _: ["a"]})
    with socket.create_server((HOST, 0)) as silent, dg.instance_for_test() as instance:
        billing = DatabaseResource(url=f"mysql://user@{HOST}:{silent.getsockname()[1]}/db?connect_timeout=2")
        location = Location(instance, url, [Users, shops], databases={"billing": billing})
        assert [request.job_name for request in location.tick().run_requests] == ["users"]


def test_the_others_go_on_without_the_url_of_the_main_one(cli, billing, monkeypatch):
    monkeypatch.delenv("DATABASE_URL")
    assert len(cli.json("migrate", code=1)) == 1
    cli("run", "invoices", "--queue")
    withdraw = {"ops": {"stop": {"config": {"backfill": "invoices", "action": "withdraw"}}}}
    several_databases.defs.resolve_job_def("backfill_control").execute_in_process(withdraw)
    cli("run", "invoices")
    assert "DATABASE_URL is not set" in cli("run", "users", code=2).output
    assert (statuses(cli)["invoices"], billing.column()) == ("done", [1, 1])
    levels = {finding["subject"]: finding["level"] for finding in cli.json("doctor", code=1)}
    assert (levels["database"], levels["billing: database"]) == ("problem", "ok")


def test_migrate_covers_a_database_that_no_backfill_names_yet(cli, billing, monkeypatch):
    backfills = catalog_of(several_databases.defs).backfills
    for name in ("invoices", "later"):
        monkeypatch.delitem(backfills, name)
    assert len(cli.json("migrate")) == 2
    assert billing.execute("SELECT name FROM backfill_runs") == []


def test_named_databases_need_no_other_and_take_the_default_session(url, table):
    class Job(Invoices):
        def process(self, item):
            assert (self.session.info, len(entered)) == ({"app": True}, 1)
            item.n += 1

    @contextmanager
    def app_context():
        entered.append(1)
        yield
        entered.pop()

    table.fill(2)
    entered, maker = [], orm.sessionmaker(info={"app": True})
    databases = {"billing": DatabaseResource(url=url)}
    defs = build_definitions([Job], databases=databases, session_factory=maker, app_context=app_context)
    assert execute_job(catalog_of(defs), Job.name, LaunchSpec()).done
    assert table.column() == [1, 1]
    with catalog_of(defs).deployment() as deployment:
        control.enqueue(Launch(target := Target(Job, deployment), LaunchSpec(settings={"fresh": True})))
        withdraw = {"ops": {"stop": {"config": {"backfill": Job.name, "action": "withdraw"}}}}
        defs.resolve_job_def("backfill_control").execute_in_process(withdraw)
        assert not control.status(target).queued


ONE = DatabaseResource(url="sqlite:///unused.db")


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (Invoices, {"databases": {"biling": ONE}}, "database 'billing', which `databases` lacks. .*biling"),
        (Later, {"database": ONE}, "invoices is for the database 'billing'"),
        (Users, {"databases": {"billing": ONE}}, "users names no database"),
        (Users, {"database": ONE, "lag_monitors": {"billing": LagMonitor()}}, "A lag monitor is for"),
        (Users, {"database": ONE, "databases": {"a b": ONE}}, "letters, digits and underscores"),
        (Users, {"database": ONE, "session_factory": "db.session"}, "needs a `sessionmaker`"),
    ],
)
def test_a_wrong_set_up_is_refused(cls, options, message):
    with pytest.raises(BackfillError, match=message):
        build_definitions([cls], **options)
