import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from backfill_dagster import Refused, include_name, run_backfill
from backfill_dagster.database.connect import Databases, dialect_for
from backfill_dagster.engine import control
from backfill_dagster.state import migrations, tables
from backfill_dagster.state.store import Store
from tests.engine.released_state import Count, restore
from tests.support import engine_for
from tests.support.items import Base, BumpRows, Items, ask
from tests.support.waiting import wait_until_blocked


def migrate(url):
    with Databases() as databases:
        return Store(databases.get(url)).migrate()


def differences(engine, metadata, **options):
    with engine.connect() as connection:
        return compare_metadata(MigrationContext.configure(connection, opts=options), metadata)


def only_ours(name, type_, _parents):
    return type_ != "table" or name in tables.metadata.tables


def test_racing_migrations_build_the_declared_schema_once(url, engine):
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(migrate, [url] * 4)) == [[], [], [], [1, 2]]
    assert differences(engine, tables.metadata) == []


def test_a_migration_that_was_killed_part_way_runs_again(url, engine):
    for table in (tables.schema_version, tables.runs):
        table.create(engine)
    assert migrate(url) == [1, 2]
    assert differences(engine, tables.metadata) == []


def test_the_sql_script_builds_the_same_schema(url, engine):
    with engine.begin() as connection:
        for statement in filter(str.strip, migrations.as_sql(dialect_for(url)).split(";")):
            connection.exec_driver_sql(statement)
    assert (migrate(url), differences(engine, tables.metadata)) == ([], [])


def test_racing_first_writes_upgrade_version_1_once(url, engine, table):
    restore(engine)
    together = threading.Barrier(4)

    def pause(actor):
        together.wait()
        return ask(control.pause, Count, url, actor).stop_code

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(pause, "abcd")) == ["paused"] * 4
    assert table.execute("SELECT version FROM backfill_schema ORDER BY version") == [(1,), (2,)]
    assert differences(engine, tables.metadata, include_name=only_ours) == []


def test_an_upgrade_that_was_killed_part_way_runs_again(url, engine, table):
    restore(engine)
    table.execute("ALTER TABLE backfill_failures ADD COLUMN released BOOLEAN")
    assert migrate(url) == [2]
    assert differences(engine, tables.metadata, include_name=only_ours) == []


def test_the_sql_script_upgrades_version_1(url, engine, table):
    restore(engine)
    with engine.begin() as connection:
        for statement in filter(str.strip, migrations.as_sql(dialect_for(url), since=1).split(";")):
            connection.exec_driver_sql(statement)
    assert (migrate(url), differences(engine, tables.metadata, include_name=only_ours)) == ([], [])


def test_a_newer_schema_is_refused(url, table):
    migrate(url)
    table.execute(tables.schema_version.insert().values(version=migrations.VERSION + 1))
    with pytest.raises(Refused, match="Upgrade backfill-dagster"):
        run_backfill(BumpRows, url)


def test_the_filter_keeps_autogenerate_off_our_tables(url, engine, table):
    migrate(url)
    assert differences(engine, Base.metadata) != []
    assert differences(engine, Base.metadata, include_name=include_name) == []


@pytest.fixture
def limited_role(server_url, server):
    """The table, the URL of a role that may not run DDL, and a function that grants it the present tables."""
    table, address = Items(engine_for(server_url, poolclass=sa.NullPool)), sa.make_url(server_url)
    if address.port != sa.make_url(server.direct_url(server_url)).port:
        pytest.skip("The pooler knows only one role.")
    role, rights = f"app_{address.database}"[:30], "SELECT, INSERT, UPDATE, DELETE"
    if server_url.startswith("mysql"):
        table.execute(f"CREATE USER {role} IDENTIFIED BY 'pw'")
        grants = [f"GRANT {rights} ON {address.database}.* TO {role}"]
    else:
        table.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'pw'")
        grants = [
            f"GRANT {what} IN SCHEMA public TO {role}"
            for what in (f"{rights} ON ALL TABLES", "USAGE ON ALL SEQUENCES")
        ]
    return table, address.set(username=role, password="pw"), lambda: list(map(table.execute, grants))


def test_a_role_without_ddl_rights_is_told_to_migrate_and_then_works(server_url, limited_role):
    table, limited, grant = limited_role
    table.fill(2)
    grant()
    with pytest.raises(Refused, match="backfill migrate --sql"):
        run_backfill(BumpRows, limited)
    migrate(server_url)
    grant()
    assert run_backfill(BumpRows, limited).done


def test_a_role_without_ddl_rights_sees_its_older_runs_and_is_told_to_migrate(server_url, limited_role):
    table, limited, grant = limited_role
    restore(table.engine)
    grant()
    assert ask(control.status, Count, limited).status == "paused"
    assert run_backfill(Count, limited, dry_run=True).dry_run.rows > 0
    with pytest.raises(Refused, match=r"Cannot upgrade.*`backfill migrate`.*--sql --since 1"):
        run_backfill(Count, limited, resume=True)
    with pytest.raises(Refused, match="`backfill migrate`"):
        ask(control.cancel, Count, limited, "ada")
    migrate(server_url)
    assert run_backfill(Count, limited, resume=True, raise_on_error=False).status == "completed"


def test_databases_close_while_a_late_reader_opens_another(new_database):
    databases, opened = Databases(), []
    reader = threading.Thread(target=lambda: opened.append(databases.get(new_database("sqlite"))))

    def meanwhile(_engine):
        reader.start()
        wait_until_blocked(reader)

    sa.event.listen(databases.get(new_database("sqlite")).engine, "engine_disposed", meanwhile)
    databases.close()
    reader.join()
    assert len(opened) == 1
