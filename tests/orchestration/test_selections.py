"""A backfill among other assets: when it starts, what it tells them, and Dagster's own options."""

from pathlib import Path

import dagster as dg
import pydantic
import pytest
from dagster._core.execution.backfill import BulkActionStatus, PartitionBackfill

from backfill_dagster import Status, run_backfill
from backfill_dagster.errors import InvalidBackfill
from tests.support.dagster import materializations, observations
from tests.support.items import BumpRows

KEY = dg.AssetKey("bump")
QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


@dg.asset(deps=["bump"])
def report(): ...


@dg.asset
def unrelated(): ...


def variant(**attributes):
    return type("Variant", (BumpRows,), attributes)


@pytest.fixture
def among_assets(locate, table):
    def build(*classes, **options):
        location = locate(*classes, **options)
        own = dg.Definitions([report, unrelated], jobs=[dg.define_asset_job("nightly")])
        location.defs = dg.Definitions.merge(location.defs, own)
        return location

    table.fill(3)
    return build


def materialize(location, *names, tags=None):
    job = location.defs.resolve_implicit_global_asset_job_def()
    selection = [dg.AssetKey(name) for name in names] or None
    return job.execute_in_process(QUIET, location.instance, asset_selection=selection, tags=tags)


def made(result):
    return {event.asset_key.to_user_string() for event in result.get_asset_materialization_events()}


def test_a_wider_selection_changes_nothing_and_runs_dependents_only_once_it_is_done(among_assets, table):
    location = among_assets(BumpRows)
    nightly = location.execute("nightly", {})
    assert (nightly.success, made(nightly)) == (True, {"unrelated"})
    assert made(materialize(location)) == {"unrelated"}
    assert (table.column(), location.status().status) == ([0] * 3, Status.NOT_STARTED)
    assert "materialize bump alone" in observations(location.instance, "bump")[0]["message"]

    assert made(materialize(location, "bump")) == {"bump"}
    assert made(location.execute("nightly", {})) == {"bump", "report", "unrelated"}
    assert made(materialize(location, "bump", "unrelated")) == {"unrelated"}
    assert table.column() == [1] * 3


def test_a_recurring_or_stopped_backfill_is_left_as_it_is(among_assets, table):
    location = among_assets(variant(recurring=True))
    location.run(batch_size=1, max_batches=1)
    assert (made(materialize(location)), table.column()) == ({"unrelated"}, [1, 0, 0])
    location.run()
    assert ("report" in made(materialize(location)), table.column()) == (True, [1] * 3)


def test_a_database_that_cannot_be_read_fails_no_wider_run(among_assets, url):
    location = among_assets(BumpRows)
    Path(url.removeprefix("sqlite:///")).unlink()
    assert made(materialize(location)) == {"unrelated"}
    assert not observations(location.instance, "bump")[0]["done"]


def test_dependents_follow_a_backfill_with_required_parameters(among_assets):
    location = among_assets(variant(Params=pydantic.create_model("Params", step=int)))
    assert made(materialize(location)) == {"unrelated"}
    assert location.run(params={"step": 1}).success
    assert "report" in made(materialize(location))


@pytest.mark.parametrize("trigger", ["dagster/schedule_name", "dagster/sensor_name", "pressed_by"])
def test_a_schedule_or_sensor_of_a_wider_job_starts_nothing(among_assets, table, trigger):
    """`stale_assets_only` leaves a backfill that has never run alone in its run."""
    location = among_assets(BumpRows)
    job = location.job("nightly")
    assert job.execute_in_process(
        QUIET, location.instance, asset_selection=[KEY], tags={trigger: "x"}
    ).success
    assert table.column() == [int(trigger == "pressed_by")] * 3


@pytest.mark.parametrize(("selection", "changed"), [(["bump", "report"], 0), (["bump"], 1)])
def test_a_sensor_without_a_job_is_judged_by_its_selection(
    among_assets, table, monkeypatch, selection, changed
):
    location = among_assets(BumpRows)
    sensor = dg.sensor(name="own", asset_selection=selection)(lambda: None)
    location.defs = dg.Definitions.merge(location.defs, dg.Definitions(sensors=[sensor]))
    # Only a run that was loaded from its code location has a repository.
    monkeypatch.setattr(dg.OpExecutionContext, "repository_def", location.defs.get_repository_def())
    materialize(location, "bump", tags={"dagster/sensor_name": "own"})
    assert table.column() == [changed] * 3


def test_a_backfill_may_opt_in(among_assets, table):
    location = among_assets(variant(starts_in_any_selection=True))
    assert made(location.execute("nightly", {})) == {"bump", "report", "unrelated"}
    assert table.column() == [1] * 3


@pytest.mark.parametrize(
    ("selected", "root", "changed"),
    [(["bump", "unrelated"], None, 0), (["bump"], "wide", 0), (["bump"], None, 1)],
)
def test_a_run_that_dagster_split_off_is_judged_by_the_whole_selection(
    among_assets, table, selected, root, changed
):
    location = among_assets(BumpRows)
    for name, assets in {"wide": ["bump", "report"], "this": selected}.items():
        keys = [dg.AssetKey(asset) for asset in assets]
        stored = PartitionBackfill(name, BulkActionStatus.REQUESTED, False, {}, 0.0, asset_selection=keys)
        location.instance.add_backfill(stored)
    tags = {"dagster/backfill": "this"} | ({"dagster/root_backfill_id": root} if root else {})
    materialize(location, "bump", tags=tags)
    assert table.column() == [changed] * 3


def test_re_executing_only_the_backfill_of_a_wider_run_starts_nothing(among_assets, table, monkeypatch):
    location = among_assets(BumpRows)
    first = materialize(location).run_id
    monkeypatch.setattr("backfill_dagster.orchestration.compat.first_run_id", lambda _: first)
    assert (made(materialize(location, "bump")), table.column()) == (set(), [0] * 3)


@pytest.mark.parametrize("own_condition", [False, True])
def test_automation_starts_only_a_backfill_that_was_given_a_condition(among_assets, table, own_condition):
    condition = dg.AutomationCondition.missing() if own_condition else None
    location = among_assets(variant(automation_condition=condition))
    materialize(location, "bump", tags={"dagster/auto_materialize": "true"})
    assert table.column() == [int(own_condition)] * 3


def test_dagsters_options_pass_through_and_the_class_wins(locate, table, url):
    eager = dg.AutomationCondition.eager()
    later = variant(name="later", after=[BumpRows], tags={"b": "2"}, group_name="own", key_prefix=["x", "y"])
    shared = {"tags": {"a": "1"}, "owners": ["team:data"], "group_name": "fixes", "key_prefix": "shop"}
    location = locate(BumpRows, later, **shared, pool="primary", automation_condition=eager)
    key, graph = dg.AssetKey(["shop", "bump"]), location.defs.resolve_asset_graph()
    first, second = graph.get(key), graph.get(dg.AssetKey(["x", "y", "later"]))
    assert (first.tags, first.owners, first.group_name) == ({"a": "1"}, ["team:data"], "fixes")
    assert (first.pools, first.automation_condition) == ({"primary"}, eager)
    assert (second.tags, second.group_name, second.parent_keys) == ({"a": "1", "b": "2"}, "own", {key})

    table.fill(2)
    assert location.run(dry_run=True).success
    run_backfill(BumpRows, url)
    assert {event.asset_key for event in location.tick().asset_events} == {key}
    assert not location.instance.has_asset_key(KEY)


@pytest.mark.parametrize(
    "option", [{"tags": ["a"]}, {"owners": ["kim"]}, {"group_name": "a b"}, {"key_prefix": 3}, {"pool": 3}]
)
def test_a_bad_option_is_refused_by_name(locate, option):
    [name] = option
    with pytest.raises(InvalidBackfill, match=f"`{name}` of Variant"):
        locate(variant(**option))
    with pytest.raises(InvalidBackfill, match=f"`{name}` of build_definitions"):
        locate(BumpRows, **option)


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ({"start_in_any_selection": True}, "Did you mean `starts_in_any_selection`"),
        ({"automation_conditions": None}, "Did you mean `automation_condition`"),
        ({"starts_in_any_selection": "false"}, "needs True or False"),
    ],
)
def test_a_misspelt_option_is_refused(locate, option, advice):
    with pytest.raises(InvalidBackfill, match=advice):
        locate(variant(**option))


def test_a_check_and_its_asset_can_be_selected_apart(locate, table):
    table.fill(2)
    location, everything = locate(variant(verify=lambda _: True)), dg.AssetSelection.all()
    jobs = [
        dg.define_asset_job("checks", dg.AssetSelection.all_asset_checks()),
        dg.define_asset_job("unchecked", everything.without_checks()),
    ]
    location.defs = dg.Definitions.merge(location.defs, dg.Definitions(jobs=jobs))
    assert (location.execute("checks", {}).success, table.column()) == (True, [0, 0])
    assert location.execute("unchecked", location.config(dry_run=True)).success
    assert table.column() == [0, 0]
    assert (made(location.execute("unchecked", {})), table.column()) == ({"bump"}, [1, 1])
    assert [check.passed for check in location.execute("checks", {}).get_asset_check_evaluations()] == [True]


def test_verify_is_an_asset_check(locate, table):
    answers = ["2 rows differ"]
    table.fill(2)
    location = locate(variant(verify=lambda _: answers[-1]))
    assert not locate(BumpRows).defs.resolve_asset_graph().asset_check_keys

    def verdicts(result):
        kind = dg.DagsterEventType.ASSET_CHECK_EVALUATION
        logs = location.instance.all_logs(result.run_id, of_type=kind)
        return [entry.dagster_event.event_specific_data for entry in logs]

    assert verdicts(location.run(dry_run=True)) == []
    [failed] = verdicts(result := location.run())
    assert (failed.check_name, failed.passed, result.success) == ("verify", False, False)
    assert "2 rows differ" in failed.metadata["problem"].value
    assert materializations(location.instance, "bump") == []
    answers.append(None)
    assert [verdict.passed for verdict in verdicts(location.run())] == [True]
    assert len(materializations(location.instance, "bump")) == 1
