"""What the sensor tells Dagster, and what it leaves alone in an instance that others share."""

import json
from datetime import UTC, datetime

import dagster as dg
import pytest
from dagster._core.remote_origin import RegisteredCodeLocationOrigin, RemoteJobOrigin, RemoteRepositoryOrigin

from backfill_dagster import run_backfill
from backfill_dagster.engine import failed_rows
from backfill_dagster.orchestration import outbox, relaunch
from backfill_dagster.state import tables
from backfill_dagster.state.store import Store
from tests.orchestration.test_sensor import RunStatus, dagster_run, kinds
from tests.support.dagster import materializations, observations
from tests.support.items import BumpRows, target_of

HISTORY = ["started", "note", "note", "completed"]


@pytest.fixture
def location(locate, table):
    table.fill(6)
    return locate(BumpRows)


def materialized_runs(location):
    location.tick()
    location.tick()
    found = materializations(location.instance, "bump")
    return [record.asset_materialization.metadata["run_id"].value for record in found]


def test_a_tick_stores_nothing_in_dagster_itself(location, monkeypatch, table):
    run_backfill(BumpRows, location.url)
    monkeypatch.setattr(dg.DagsterInstance, "daemon_cursor_storage", None)
    assert location.evaluate().asset_events
    assert kinds(location) == []
    location.tick()
    location.tick()
    location.cursor = None
    location.tick()
    assert kinds(location) == HISTORY


def test_a_killed_daemon_repeats_events_with_their_ids_and_no_materialization(location):
    summary = run_backfill(BumpRows, location.url)
    location.tick()
    location.cursor = None
    assert materialized_runs(location) == [summary.run_id]
    ids = [seen["event_id"] for seen in observations(location.instance, "bump")]
    assert (kinds(location), ids[:4]) == (HISTORY * 2, ids[4:])


def test_events_that_cannot_be_marked_are_not_repeated(location, monkeypatch):
    def refuse(*_):
        raise OSError("The network is down.")

    run_backfill(BumpRows, location.url)
    location.tick()
    with monkeypatch.context() as patch:
        patch.setattr(Store, "mark_emitted", refuse)
        assert "network is down" in location.tick().skip_message
    location.tick()
    location.tick()
    assert kinds(location) == HISTORY


def test_committing_a_preview_loses_no_event(location):
    run_backfill(BumpRows, location.url)
    location.cursor = location.evaluate(last_tick=None).cursor
    location.tick()
    assert kinds(location) == HISTORY


def test_a_backlog_arrives_over_several_ticks(location, monkeypatch):
    monkeypatch.setattr(outbox, "EVENTS_AT_ONCE", 3)
    run_backfill(BumpRows, location.url)
    assert [len(location.tick().asset_events) for _ in range(3)] == [3, 2, 0]
    assert kinds(location) == HISTORY


def test_events_carry_the_time_at_which_they_happened(location, table):
    then = datetime(2020, 2, 3, 4, 5, tzinfo=UTC)
    run_backfill(BumpRows, location.url)
    table.execute(tables.events.update().values(happened_at=then))
    assert [event.metadata["at"].value for event in location.tick().asset_events] == [then.timestamp()] * 5


def test_a_run_finished_outside_is_materialized_once_and_downstream_follows(location):
    @dg.asset(deps=["bump"], automation_condition=dg.AutomationCondition.eager())
    def report(): ...

    def requested():
        nonlocal cursor
        location.tick()
        result = dg.evaluate_automation_conditions(defs, location.instance, cursor=cursor)
        cursor = result.cursor
        return result.total_requested

    defs, cursor = dg.Definitions.merge(location.defs, dg.Definitions([report])), None
    location.run(batch_size=2, max_batches=1)
    assert requested() == 0
    summary = run_backfill(BumpRows, location.url)
    assert [requested(), requested()] == [1, 0]
    assert materialized_runs(location) == [summary.run_id]


def test_settling_the_last_row_materializes(location, table):
    table.execute("UPDATE items SET n = 999 WHERE id = 3")
    assert not location.run().success
    assert materialized_runs(location) == []
    with target_of(BumpRows, location.url) as target:
        failed_rows.forget_rows(target, "kim")
    assert materialized_runs(location) == [location.status().run_id]


def test_a_verdict_given_outside_reaches_the_asset_check(locate, table):
    table.fill(1)
    location = locate(type("Checked", (BumpRows,), {"verify": lambda _: None}))
    run_backfill(location.cls, location.url)
    check = location.tick().asset_events[-1]
    assert (check.asset_check_key, check.passed) == (dg.AssetCheckKey(dg.AssetKey("bump"), "verify"), True)


def test_a_dagster_run_materializes_for_itself(locate, table):
    def tick(event):
        if event.kind == "completed":
            location.tick()

    table.fill(6)
    location = locate(BumpRows, subscribers=[tick])
    assert location.run().success
    assert materialized_runs(location) == [location.status().run_id]
    assert kinds(location) == HISTORY


def test_a_dagster_run_that_dies_after_the_last_commit_is_made_up_for(location, table):
    summary = run_backfill(BumpRows, location.url)
    run = dagster_run(location, RunStatus.STARTED)
    data = {"done": True, "launch_id": run.run_id}
    table.execute(tables.events.update().filter_by(kind="completed").values(data=data))
    assert materialized_runs(location) == []
    location.instance.report_run_failed(run)
    assert materialized_runs(location) == [summary.run_id]


def test_nothing_is_materialized_while_a_later_run_is_half_way(location):
    run_backfill(BumpRows, location.url)
    run_backfill(BumpRows, location.url, fresh=True, batch_size=2, max_batches=1)
    assert materialized_runs(location) == []


@pytest.mark.parametrize("launched_by", ["ours", "theirs", None])
def test_only_our_own_silent_runs_are_ended(location, monkeypatch, launched_by):
    monkeypatch.setattr(relaunch, "SILENT_SECONDS", 0)
    monkeypatch.setattr(relaunch, "WORKERLESS_SECONDS", 0)
    repository = launched_by and RemoteRepositoryOrigin(RegisteredCodeLocationOrigin(launched_by), "all")
    origin = repository and RemoteJobOrigin(repository, "bump")
    run = location.instance.add_run(dg.DagsterRun("bump", status=RunStatus.STARTED, remote_job_origin=origin))
    location.instance.report_engine_event("Begun.", run)
    location.tick()
    assert location.instance.get_run_by_id(run.run_id).is_finished == (launched_by == "ours")


def test_two_locations_keep_each_others_partitions(locate, table):
    def shops(name, tenants):
        location = locate(type("Shops", (BumpRows,), {"tenants": lambda _: tenants}))
        location.name = name
        location.tick()
        return "".join(sorted(location.instance.get_dynamic_partitions("bump_tenants")))

    table.fill(1)
    locate(BumpRows).instance.add_dynamic_partitions("bump_tenants", ["z"])
    assert shops("east", ["a", "b", "c"]) == "abcz"
    assert shops("west", ["c", "d"]) == "abcdz"
    assert shops("east", ["a"]) == "acdz"
    assert shops("west", ["d"]) == "adz"


def test_the_events_of_a_tenant_that_is_gone_arrive_once(locate, table):
    tenants = ["a", "b"]
    table.fill(1)
    location = locate(type("Shops", (BumpRows,), {"tenants": lambda _: tenants}))
    run_backfill(location.cls, location.url, tenant="a")
    tenants.remove("a")
    assert materialized_runs(location) == []
    assert (kinds(location), json.loads(location.cursor)["sent"]) == (HISTORY, {})


def test_the_events_of_a_tenant_that_has_moved_arrive_once(locate, table, new_database):
    homes = {"b": None, "a": None}
    hooks = {"tenants": lambda _: list(homes), "tenant_url": lambda self: homes[self.tenant]}
    table.fill(1)
    location = locate(type("Shops", (BumpRows,), hooks))
    run_backfill(location.cls, location.url, tenant="a")
    homes["a"] = new_database("sqlite")
    for _ in range(3):
        location.tick()
    assert (kinds(location), json.loads(location.cursor)["sent"]) == (HISTORY, {})


def test_no_event_is_lost_where_two_addresses_lead_to_one_store(locate, table, url):
    class ByAddress(BumpRows):
        def tenants(self):
            return ["a", "b"]

        def tenant_url(self):
            return url if self.tenant == "a" else f"{url}?timeout=9"

    table.fill(1)
    location = locate(ByAddress)
    for tenant in "ab":
        run_backfill(ByAddress, url, tenant=tenant)
    location.evaluate()  # The daemon dies before it stores this result.
    for _ in range(3):
        location.tick()
    stored = [event_id for (event_id,) in table.execute("SELECT id FROM backfill_events")]
    assert sorted(seen["event_id"] for seen in observations(location.instance, "bump")) == sorted(stored)
    assert sorted(record.partition_key for record in materializations(location.instance, "bump")) == [
        "a",
        "b",
    ]
    assert json.loads(location.cursor)["sent"] == {}
