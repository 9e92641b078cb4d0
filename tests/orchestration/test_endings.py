"""How a launch that did not simply finish looks in Dagster, and the ways on from there."""

import dagster as dg
import pydantic
import pytest

from backfill_dagster import EventKind, Ids, LagMonitor, Status, run_backfill, run_request
from backfill_dagster.advice import Advice, NextStep
from backfill_dagster.engine import control
from backfill_dagster.orchestration.reporting import for_dagster
from backfill_dagster.orchestration.step import was_terminated
from tests.orchestration.conftest import Location, failure_of
from tests.support.dagster import materializations
from tests.support.items import BumpRows, ask, items


def log_of(location, result):
    entries = location.instance.all_logs(result.run_id)
    return [entry.user_message for entry in entries if not entry.dagster_event]


def stored_run(location, result):
    return location.instance.get_run_by_id(result.run_id)


def steer(location, **config):
    return location.execute("backfill_control", {"ops": {"stop": {"config": {"backfill": "bump", **config}}}})


def serve_queue(location):
    return [location.launch(request).success for request in location.tick().run_requests]


def test_a_pause_ends_as_canceled_and_says_how_to_go_on(locate, table, url):
    def pause(event):
        if event.kind is EventKind.BATCH and sum(table.column()) == 2:
            ask(control.pause, BumpRows, url, "kim")

    table.fill(6)
    location = locate(BumpRows, subscribers=[pause])
    for result in location.run(batch_size=2), location.run():  # A deploy's launch does not undo a pause.
        run, error = stored_run(location, result), failure_of(result)[1]
        assert (run.status, result.success) == (dg.DagsterRunStatus.CANCELED, False)
        assert (run.tags["backfill/stopped"], error.cls_name, was_terminated(run)) == (
            "Paused",
            "Paused",
            False,
        )
        assert all(words in error.message for words in ("Paused by kim", "Re-execute", "`action: resume`"))
    assert steer(location, action="resume").success
    assert (serve_queue(location), table.column()) == ([True], [1] * 6)
    assert not steer(location, action="resume").success


def test_the_control_job_covers_all_tenants(table, url, tmp_path):
    class Thirds(BumpRows):
        bad = {1}

        def tenants(self):
            return [0, 1, 2]

        def collection(self):
            return super().collection().where(items.c.id % 3 == self.tenant)

        def process(self, row):
            return {"n": None if row.id in self.bad else row.n + 1}

    table.fill(6)
    location = Location(dg.DagsterInstance.local_temp(str(tmp_path)), url, [Thirds])
    for tenant in 0, 1:
        run_backfill(Thirds, url, tenant=tenant, batch_size=1, max_batches=1)
    assert (
        "`all_tenants: true`" in steer(location).get_step_failure_events()[0].step_failure_data.error.message
    )
    assert steer(location, all_tenants=True).success
    assert [location.status(tenant).stop_code for tenant in "012"] == ["paused", "paused", None]
    assert steer(location, action="resume", all_tenants=True).success
    assert sorted(serve_queue(location)) == [False, True]
    Thirds.bad = set()
    assert steer(location, action="retry_failed", all_tenants=True).success
    assert (serve_queue(location), table.column()) == ([True], [1, 0, 1, 1, 0, 1])
    assert not steer(location, action="retry_failed", all_tenants=True).success


def test_no_advice_in_dagster_needs_a_terminal():
    assert not [step for step in NextStep if "`backfill " in for_dagster(Advice(step, "bump"))]


def test_a_handlers_errors_are_grouped_in_the_log_and_the_metadata(locate, table):
    class Failing(BumpRows):
        def process(self, row):
            if row.id <= 7:
                raise ValueError(f"no price for {row.id}")
            return {"name": None, "slug": row.name} if row.id == 9 else super().process(row)

    table.fill(60, name="my diagnosis")
    location = locate(Failing)
    result = location.run()
    lines = [line for line in log_of(location, result) if "The first" in line]
    assert lines[0] == "7 rows failed (1, 2, 3, 4, 5, …). The first: ValueError: no price for 1"
    assert (len(lines), lines[1].startswith("1 row failed (9). The first: IntegrityError")) == (2, True)
    [event] = result.get_step_failure_events()
    records = event.step_failure_data.user_failure_data.metadata["errors"].records
    assert [record.data["keys"] for record in records] == ["1, 2, 3, 4, 5, …", "9"]
    assert "diagnosis" not in repr(location.instance.all_logs(result.run_id))


def test_launching_a_finished_backfill_materializes_nothing_again(locate, table):
    table.fill(2)
    location = locate(BumpRows)
    location.run()
    again = location.run()
    assert (again.success, len(materializations(location.instance, "bump"))) == (True, 1)
    assert any("nothing runs now" in line for line in log_of(location, again))
    location.run(fresh=True)
    assert len(materializations(location.instance, "bump")) == 2


def test_launching_a_running_backfill_is_no_failure(locate, table, url):
    def launch_again(event):
        if event.kind is EventKind.BATCH and not results:
            results.append(location.run())

    table.fill(4)
    location, results = locate(BumpRows), []
    assert run_backfill(BumpRows, url, batch_size=2, subscribers=[launch_again]).done
    run = stored_run(location, results[0])
    assert (run.status, run.tags["backfill/stopped"]) == (dg.DagsterRunStatus.CANCELED, "Already running")
    assert table.column() == [1] * 4


def test_a_dry_run_is_tagged_and_logs_its_report(locate, table):
    table.fill(6)
    location = locate(BumpRows)
    result = location.run(dry_run=True)
    tags = stored_run(location, result).tags
    assert tags["backfill/dry_run"] == "true"
    assert any("6 rows" in line for line in log_of(location, result))
    copied = location.run(tags={"backfill/dry_run": "true"})
    assert stored_run(location, copied).tags["backfill/dry_run"] == "false"


def test_a_hold_has_its_reason_and_no_rate(table, url):
    class Lagging(LagMonitor):
        def lag_seconds(self):
            return 99 if sum(table.column()) == 2 and not held else 0

    def listen(event):
        if event.kind is EventKind.PROGRESS:
            reports.append(event)
            if event.data["holding"]:
                held.append(ask(control.status, BumpRows, url))

    table.fill(6)
    reports, held = [], []
    assert run_backfill(
        BumpRows, url, batch_size=2, lag_monitor=Lagging(poll_ms=0), subscribers=[listen]
    ).done
    [report], [summary] = [report for report in reports if report.data["holding"]], held
    assert report.message.startswith("Holding at 2 of 6 rows (33.3%), 0 failed. Replica lag is 99")
    assert (report.data["rows_per_second"], report.data["eta_seconds"]) == (None, None)
    assert (summary.holding, summary.rows_per_second, summary.eta_seconds) == (True, None, None)
    assert not reports[-1].data["holding"]


class Listed(BumpRows):
    Params = pydantic.create_model("Params", ids=(Ids, [3]))

    def collection(self):
        return super().collection().where(items.c.id.in_(self.params.ids))


@pytest.mark.parametrize(
    "config",
    [{"params": {"ids": 34}}, {"params": {"ids": ["1", 34]}}, {"retry_failed": True, "retry_keys": [34]}],
)
def test_an_id_that_yaml_read_as_a_number_is_refused_with_the_fix(locate, table, config):
    table.fill([1, 34, 42])
    location = locate(Listed)
    assert '["0042", "35"]' in failure_of(location.run(**config))[1].message
    assert location.status().status is Status.NOT_STARTED


def test_ids_in_quotes_defaults_and_requests_are_taken(locate, table):
    table.fill([1, 3, 34, 42])
    location = locate(Listed)
    assert location.run(params={"ids": ["0042"]}).success
    assert location.run().success
    assert location.launch(run_request(Listed, params={"ids": [1]})).success
    assert table.column() == [1, 1, 0, 1]
