"""Tenants as partitions, schedules, and users' own sensors and assets."""

import dagster as dg
import pydantic
import pytest
import sqlalchemy as sa

from backfill_dagster import FreezeWindow, Refused, run_request
from backfill_dagster.engine import control
from backfill_dagster.engine.launch import Launch
from tests.orchestration.conftest import Location, failure_of
from tests.support import engine_for
from tests.support.dagster import materializations, observations
from tests.support.items import Base, BumpRows, Items, ask, items, target_of


class ByColumn(BumpRows):
    def tenants(self):
        return self.session.scalars(sa.select(items.c.name).distinct())

    def collection(self):
        return sa.select(items).where(items.c.name == self.tenant)


def schedule_tick(location):
    repository = location.defs.get_repository_def()
    context = dg.build_schedule_context(location.instance, repository_def=repository)
    return repository.get_schedule_def("bump_schedule").evaluate_tick(context)


def finished(location):
    return [seen["partition"] for seen in observations(location.instance, "bump") if seen.get("done")]


def test_a_tenant_column(locate, table):
    table.fill(4, name=lambda i: "ab"[i % 2])
    location = locate(ByColumn)
    assert "needs a tenant" in failure_of(location.run())[1].message
    assert "has no tenant 'c'" in failure_of(location.run(tenant="c"))[1].message
    assert location.run(tenant="a").success
    assert table.column() == [0, 1, 0, 1]
    assert [record.partition_key for record in materializations(location.instance, "bump")] == ["a"]
    location.tick()
    table.execute("UPDATE items SET name = 'c' WHERE name = 'b'")
    location.tick()
    assert sorted(location.instance.get_dynamic_partitions("bump_tenants")) == ["a", "c"]
    assert finished(location) == ["a"]


def test_a_queued_tenant_runs_as_its_partition(start_dagster, table, url):
    table.fill(4, name=lambda i: "ab"[i % 2])
    location = Location(start_dagster(None).instance, url, [ByColumn])
    with target_of(ByColumn, url, "b") as target:
        control.enqueue(Launch(target))
    [request] = location.tick().run_requests
    assert location.launch(request).success
    assert (request.partition_key, table.column()) == ("b", [1, 0, 1, 0])


def test_a_schema_for_each_tenant(instance, postgresql_url):
    class BySchema(BumpRows):
        def tenants(self):
            return ["a", "b"]

        def tenant_schema(self):
            return self.tenant

    engine = engine_for(postgresql_url, poolclass=sa.NullPool)
    for schema in "ab":
        with engine.execution_options(schema_translate_map={None: schema}).begin() as connection:
            connection.execute(sa.schema.CreateSchema(schema))
            Base.metadata.create_all(connection)
            connection.execute(items.insert().values(id=1))
    location = Location(instance, postgresql_url, [BySchema])
    assert location.run(tenant="b").success
    location.tick()
    with engine.connect() as connection:
        assert [connection.scalar(sa.text(f"SELECT n FROM {schema}.items")) for schema in "ab"] == [0, 1]
    assert finished(location) == ["b"]


def test_a_database_for_each_tenant_with_some_broken(locate, tmp_path):
    class ByDatabase(BumpRows):
        def tenants(self):
            return ["missing", "corrupt", "lost", "good"]

        def tenant_url(self):
            assert self.tenant != "lost"
            return f"sqlite:///{tmp_path}/{self.tenant}.db"

    (tmp_path / "corrupt.db").write_text("not a database" * 100)
    good = Items(engine_for(f"sqlite:///{tmp_path}/good.db", poolclass=sa.NullPool))
    good.fill(2)
    location = locate(ByDatabase)
    assert [location.run(tenant=tenant).success for tenant in ("corrupt", "good")] == [False, True]
    reason = location.tick().skip_message
    assert all(f"tenant {tenant}" in reason for tenant in ("missing", "corrupt", "lost"))
    assert (finished(location), good.column()) == (["good"], [1, 1])


def test_a_schedule_skips_with_the_reason(start_dagster, table, url):
    class Nightly(ByColumn):
        recurring, cron = True, "0 3 * * *"

    def tick_while_live(event):
        if event.kind == "batch":
            live.append(schedule_tick(location))

    table.fill(4, name=lambda i: "ab"[i % 2])
    instance = start_dagster(None).instance  # a schedule needs one that is on disk
    location, live = Location(instance, url, [Nightly], subscribers=[tick_while_live]), []
    location.run(tenant="b", batch_size=1, max_batches=1)
    ask(control.pause, Nightly, url, "kim", tenant="b")
    [request] = schedule_tick(location).run_requests
    assert location.launch(request).success
    assert "bump (tenant a) is still running" in live[-1].skip_message
    assert "Paused by kim" in live[-1].skip_message
    always = FreezeWindow(start="00:00", end="00:00")
    assert (
        "deploy freeze"
        in schedule_tick(Location(instance, url, [Nightly], freeze_windows=[always])).skip_message
    )
    assert table.column() == [1, 1, 0, 1]


def test_a_schedule_waits_only_for_its_own_queued_run(start_dagster, table, url, tmp_path):
    class Nightly(BumpRows):
        recurring, cron = True, "0 3 * * *"

    instance, other_url = start_dagster(None).instance, f"sqlite:///{tmp_path}/other.db"
    Items(engine_for(other_url, poolclass=sa.NullPool))
    ours, other = Location(instance, url, [Nightly]), Location(instance, other_url, [Nightly])
    [request] = schedule_tick(other).run_requests
    tags = {**other.job().tags, **request.tags}
    instance.add_run(dg.DagsterRun("bump", tags=tags, status=dg.DagsterRunStatus.STARTING))
    assert "waiting to start" in schedule_tick(other).skip_message
    assert schedule_tick(ours).run_requests


def test_a_schedule_continues_a_run_during_a_freeze(start_dagster, table, url):
    class Nightly(BumpRows):
        recurring, cron = True, "0 3 * * *"

    table.fill(2)
    instance = start_dagster(None).instance
    Location(instance, url, [Nightly]).run(batch_size=1, max_batches=1)
    frozen = Location(instance, url, [Nightly], freeze_windows=[FreezeWindow(start="00:00", end="00:00")])
    [request] = schedule_tick(frozen).run_requests
    assert (frozen.launch(request).success, table.column()) == (True, [1, 1])
    assert "deploy freeze" in schedule_tick(frozen).skip_message


def test_a_users_own_sensor_and_asset(locate, table):
    table.fill(4)
    location = locate(BumpRows)

    @dg.sensor(job_name="bump")
    def own():
        return run_request(BumpRows, batch_size=2, run_key="once")

    @dg.asset(deps=["bump"])
    def report():
        return dg.MaterializeResult(metadata={"sum": sum(table.column())})

    location.defs = dg.Definitions.merge(location.defs, dg.Definitions([report], sensors=[own]))
    assert location.launch(own()).success
    assert location.status().batches == 2
    everything = location.defs.resolve_implicit_global_asset_job_def().execute_in_process()
    assert everything.asset_materializations_for_node("report")[0].metadata["sum"].value == 4
    with pytest.raises(Refused, match="Did you mean 'batch_size'"):
        run_request(BumpRows, batch_sise=2)
    with pytest.raises(Refused, match="needs a `tenant`"):
        run_request(ByColumn)


def test_after_refuses_until_the_other_is_done(locate, table, monkeypatch):
    class Second(BumpRows):
        name, after = "second", [BumpRows]

    table.fill(2)
    monkeypatch.setattr(BumpRows, "starts_in_any_selection", True, raising=False)
    location = locate(Second, BumpRows)
    assert "runs after bump" in failure_of(location.run())[1].message
    assert location.defs.resolve_implicit_global_asset_job_def().execute_in_process().success
    assert table.column() == [2, 2]


def test_a_backfill_without_tenants_runs_beside_a_partition(locate, table, monkeypatch):
    class Second(ByColumn):
        name, after = "second", [BumpRows]

    table.fill(2, name=lambda i: "ab"[i % 2])
    monkeypatch.setattr(BumpRows, "starts_in_any_selection", True, raising=False)
    location = locate(BumpRows, Second)
    assert "has no tenants" in failure_of(location.run(tenant="a"))[1].message
    location.tick()
    job = location.defs.resolve_implicit_global_asset_job_def()
    assert job.execute_in_process(instance=location.instance, partition_key="a").success
    assert table.column() == [1, 2]


def test_a_schedule_does_not_need_a_workers_secret(start_dagster, table, url):
    class Nightly(BumpRows):
        recurring, cron = True, "0 3 * * *"

        class Params(pydantic.BaseModel):
            token: pydantic.SecretStr = pydantic.SecretStr("env:ONLY_ON_WORKERS")

    assert schedule_tick(Location(start_dagster(None).instance, url, [Nightly])).run_requests
