"""Where the state lives when several roles launch, and settings that would be ignored."""

import dagster as dg
import pytest
import sqlalchemy as sa

from backfill_dagster import (
    DatabaseResource,
    EffectBackfill,
    Refused,
    build_definitions,
    require_done,
    run_backfill,
)
from backfill_dagster.database.connect import dialect_for
from backfill_dagster.state import migrations
from tests.dry_run.test_doctor import findings
from tests.support.items import BumpBatches, BumpObjects, Items, backfill, items
from tests.support.waiting import wait_until

on_postgresql = pytest.mark.parametrize("url", ["postgresql"], indirect=True)


@pytest.fixture
def role(url, table, server):
    """Makes a role that has a schema of its own name and may change `public.items`, and gives its URL."""
    table.fill(3)

    def create(name):
        address = sa.make_url(server.direct_url(url))
        name = f"{name}_{address.database}"
        table.execute(f"CREATE ROLE {name} LOGIN PASSWORD 'pw'")
        table.execute(f"CREATE SCHEMA AUTHORIZATION {name}")
        table.execute(f"GRANT ALL ON items TO {name}")
        return address.set(username=name, password="pw")

    return create


def places(table):
    return [
        row[0] for row in table.execute("SELECT schemaname FROM pg_tables WHERE tablename = 'backfill_runs'")
    ]


@on_postgresql
def test_a_second_role_is_refused_until_it_names_the_state(url, table, role):
    ada, bob = role("ada"), role("bob")
    assert run_backfill(BumpBatches, ada).done
    for other, own in [(url, "public"), (bob, bob.username)]:
        both = f"'{ada.username}'.* '{own}'.*`state_schema`"
        with pytest.raises(Refused, match=both):
            run_backfill(BumpBatches, other, force=True)
    assert ada.username in run_backfill(BumpBatches, url, dry_run=True).dry_run.refusals[0]
    assert findings([BumpBatches], url)["bump"].level == "problem"
    with pytest.raises(Refused, match=ada.username):
        run_backfill(BumpBatches, url, state_schema="public")

    assert run_backfill(BumpBatches, url, state_schema=ada.username).done
    assert run_backfill(BumpBatches, ada).done
    assert (table.column(), places(table)) == ([1, 1, 1], [ada.username])


@on_postgresql
def test_a_role_with_its_own_schema_finds_existing_state_and_beats_there(url, table, role):
    ada = role("ada")
    run_backfill(BumpBatches, url, batch_size=1, max_batches=1)
    for what in ("TABLES", "SEQUENCES"):
        table.execute(f"GRANT ALL ON ALL {what} IN SCHEMA public TO {ada.username}")

    class Watched(BumpBatches):
        def after_run(self):
            first = table.execute("SELECT expires FROM backfill_heartbeats")
            wait_until(lambda: table.execute("SELECT expires FROM backfill_heartbeats") > first)

    assert run_backfill(Watched, ada, tries=1).processed == 3
    assert (table.column(), places(table)) == ([1, 1, 1], ["public"])


@on_postgresql
def test_roles_with_tables_of_their_own_keep_their_own_runs(url, table, engine, role):
    ada = role("ada")
    own = Items(engine.execution_options(schema_translate_map={None: ada.username}))
    own.fill(2)
    table.execute(f"GRANT ALL ON {ada.username}.items TO {ada.username}")
    assert [run_backfill(BumpBatches, address).processed for address in (ada, url)] == [2, 3]


@on_postgresql
def test_state_schema_holds_all_of_the_state_and_nothing_else(url, table, engine):
    table.fill(6)
    odd = {"state_schema": "Odd %name"}
    with pytest.raises(Refused, match="no schema 'Odd %name'"):
        run_backfill(BumpObjects, url, **odd)
    table.execute(sa.schema.CreateSchema("Odd %name"))
    Items(engine.execution_options(schema_translate_map={None: "Odd %name"}))
    effect = backfill(sa.select(items), lambda _, row: {"n": row.n + 1}, EffectBackfill)

    assert run_backfill(BumpObjects, url, shards=2, batch_size=2, **odd).done
    assert run_backfill(effect, url, concurrency=2, **odd).done

    assert (table.column(), places(table)) == ([2] * 6, ["Odd %name"])
    assert {finding.level for finding in findings([BumpObjects], url, **odd).values()} == {"ok"}
    with engine.connect() as connection:
        require_done(connection, "bump", **odd)
        require_done(connection, BumpObjects, **odd)
    table.execute('DROP TABLE "Odd %name".items CASCADE')
    with pytest.raises(Refused, match="Odd %name"):
        run_backfill(BumpObjects, url)


@on_postgresql
def test_the_resource_and_the_sql_script_follow_state_schema(url, table):
    table.fill(2)
    table.execute("CREATE SCHEMA ops")
    table.execute(migrations.as_sql(dialect_for(url), schema="ops").replace("SET ", "SET LOCAL ", 1))
    defs = build_definitions([BumpBatches], database=DatabaseResource(url=url, state_schema="ops"))
    assert defs.resolve_job_def("bump").execute_in_process().success
    assert (table.column(), places(table)) == ([1, 1], ["ops"])


@pytest.mark.parametrize("address", ["sqlite:///shop.db", "mysql://127.0.0.1/shop"])
def test_state_schema_is_refused_where_it_has_no_meaning(address):
    with pytest.raises(Refused, match="only for PostgreSQL"):
        run_backfill(BumpBatches, address, state_schema="ops")


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("hook", ["tenant_url", "tenant_schema"])
def test_a_tenants_address_needs_tenants(url, table, hook):
    table.fill(1)
    cls = type("Lost", (BumpBatches,), {hook: lambda _: "other"})
    for dry_run in (False, True):
        with pytest.raises(Refused, match=f"`{hook}` but no `tenants`"):
            run_backfill(cls, url, dry_run=dry_run)
    assert (findings([cls], url)["bump"].level, table.column()) == ("problem", [0])


def test_a_misspelt_field_of_the_resource_is_refused():
    class Regional(DatabaseResource):
        region: str

    with pytest.raises(Refused, match=r"no setting 'prodution'.*production"):
        DatabaseResource(url=dg.EnvVar("URL"), prodution=True)
    assert Regional(url=dg.EnvVar("URL"), region="eu").region == "eu"
