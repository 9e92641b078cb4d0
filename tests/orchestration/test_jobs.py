"""A backfill's job, and the control job."""

import http.server
import json
import os
import signal
import socket
import threading

import dagster as dg
import pydantic
import pytest

from backfill_dagster import EventKind, LagMonitor, Refused, Status, StopCode
from backfill_dagster.engine import control
from backfill_dagster.orchestration.catalog import catalog_of
from backfill_dagster.orchestration.execute import execute_job
from backfill_dagster.spec import LaunchSpec
from tests.orchestration.conftest import failure_of
from tests.support.dagster import materializations, observations
from tests.support.items import BumpRows, ask
from tests.support.processes import HOST


class Picky(BumpRows):
    bad = frozenset()

    def process(self, row):
        if row.id in self.bad:
            raise ValueError("bad row")
        return super().process(row)


def retries(result):
    return [event for event in result.all_events if event.is_step_up_for_retry]


def test_three_steps_materialize_once_and_log_no_batch(locate, table):
    table.fill(100)
    location = locate(BumpRows, lag_monitor=LagMonitor(slow_batch_multiplier=0))  # A stall would be logged.
    result = location.run(batch_size=2)
    steps = [event.step_key.partition(".")[2] for event in result.get_step_success_events()]
    assert steps == ["plan", "batches[0]", "finish"]
    [record] = materializations(location.instance, "bump")
    assert record.asset_materialization.metadata["processed"].value == 100
    assert len([entry for entry in location.instance.all_logs(result.run_id) if not entry.dagster_event]) < 6
    assert location.run().success
    assert table.column() == [1] * 100


def test_progress_is_observed(locate, table):
    table.fill(30)
    location = locate(BumpRows)
    location.run(batch_size=2, sleep_ms=100)
    first = observations(location.instance, "bump")[0]
    assert first.keys() >= {"processed", "percent", "rows_per_second", "eta_seconds", "failed"}


def test_a_slice_and_a_dry_run_are_green_and_materialize_nothing(locate, table):
    table.fill(6)
    location = locate(BumpRows)
    assert location.run(dry_run=True).success
    [observed] = observations(location.instance, "bump")
    assert "6 rows" in observed["report"]
    assert location.status().status is Status.NOT_STARTED
    assert location.run(batch_size=2, max_batches=1).success
    assert materializations(location.instance, "bump") == []
    assert table.column() == [1, 1, 0, 0, 0, 0]


def test_failed_rows_are_retried_from_the_launchpad(locate, table, monkeypatch):
    table.fill(6)
    monkeypatch.setattr(Picky, "bad", {2, 4})
    location = locate(Picky)
    result = location.run()
    assert failure_of(result)[0] == "finish"
    assert not retries(result)
    monkeypatch.setattr(Picky, "bad", set())
    assert not location.run(retry_failed=True, retry_keys=["4"]).success
    assert materializations(location.instance, "bump") == []
    assert location.run(retry_failed=True).success
    assert len(materializations(location.instance, "bump")) == 1
    assert table.column() == [1] * 6


def test_guards_hold_for_the_materialize_button(locate, table):
    table.fill(6)
    location = locate(BumpRows, max_rows=5)
    job = location.defs.resolve_implicit_global_asset_job_def()
    result = job.execute_in_process(instance=location.instance, raise_on_error=False)
    step, error = failure_of(result)
    assert (step, error.cause, error.context, retries(result)) == ("plan", None, None, [])
    assert "over the ceiling" in error.message
    assert not error.stack
    tags = location.instance.get_run_by_id(result.run_id).tags
    assert tags["dagster/retry_on_asset_or_op_failure"] == "false"
    assert job.execute_in_process(location.config(force=True), instance=location.instance).success


def test_a_run_out_of_attempts_is_not_revived_by_a_run_retry(locate, table):
    class Broken(BumpRows):
        backoff = 0

        def before_batch(self):
            raise RuntimeError("down")

    table.fill(2)
    location = locate(Broken)
    result = location.run()
    assert (len(retries(result)), failure_of(result)[0]) == (2, "batches[0]")
    again = location.run(tags={"dagster/retry_number": "1"})
    assert (failure_of(again)[0], location.status().status) == ("plan", Status.FAILED)


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, StopCode.CTRL_C), (signal.SIGTERM, StopCode.SIGTERM)]
)
@pytest.mark.parametrize("during", ["batch", "backoff"])
def test_a_signal_finishes_the_batch_and_is_not_retried(locate, table, number, code, during):
    class Signalled(BumpRows):
        batch_size, backoff = 2, 200

        def after_batch(self):
            os.kill(os.getpid(), number)
            if during == "backoff":
                raise RuntimeError("down")

    table.fill(6)
    location = locate(Signalled)
    result = location.run()
    assert (failure_of(result)[0], retries(result), location.status().stop_code) == ("batches[0]", [], code)
    assert sum(table.column()) == (2 if during == "batch" else 0)


def test_the_control_job_pauses_and_cancels(locate, table):
    def stop(**config):
        return location.execute(
            "backfill_control", {"ops": {"stop": {"config": {"backfill": "bump", **config}}}}
        )

    table.fill(6)
    location = locate(BumpRows)
    assert "nothing to pause" in stop().get_step_failure_events()[0].step_failure_data.error.message
    location.run(batch_size=2, max_batches=1)
    assert stop(reason="lunch").success
    assert "lunch" in failure_of(location.run())[1].message
    assert location.run(resume=True, batch_size=2, max_batches=1).success
    assert stop(action="cancel").success
    assert (location.status().status, sum(table.column())) == (Status.CANCELLED, 4)


def test_no_secret_or_row_text_reaches_dagster(locate, table, monkeypatch):
    class Leaky(BumpRows):
        backoff, calls = 0, []

        class Params(pydantic.BaseModel):
            token: pydantic.SecretStr

        def before_batch(self):
            self.log.warning("using %s", self.params.token.get_secret_value())
            self.calls.append(1)
            if len(self.calls) == 1:
                raise RuntimeError(self.params.token.get_secret_value())

        def process(self, row):
            return {"name": None, "slug": row.name}

    monkeypatch.setenv("TOKEN", "hunter2")
    table.fill(2, name="my diagnosis")
    location = locate(Leaky)
    result = location.run(params={"token": {"env": "TOKEN"}})
    location.tick()
    instance = location.instance
    stored = repr([instance.all_logs(result.run_id), instance.get_runs(), observations(instance, "bump")])
    assert "using ***" in stored
    assert "2 failed" in stored
    assert "hunter2" not in stored
    assert "diagnosis" not in stored


def test_execute_job_raises_a_refusal_and_returns_other_endings(locate, table, url, monkeypatch):
    table.fill(6)
    monkeypatch.setattr(Picky, "bad", {2})
    catalog, heard = catalog_of(locate(Picky).defs), []
    assert execute_job(catalog, "bump", LaunchSpec(settings={"dry_run": True})).dry_run.text()
    first = execute_job(
        catalog, "bump", LaunchSpec(settings={"batch_size": 2, "max_batches": 1}), actor="kim"
    )
    assert (first.green, first.started_by) == (True, "kim")
    ask(control.pause, Picky, url, "kim")
    with pytest.raises(Refused, match="Paused by kim") as refusal:
        execute_job(catalog, "bump", LaunchSpec())
    assert refusal.value.summary.run_id == first.run_id
    last = execute_job(catalog, "bump", LaunchSpec(settings={"resume": True}), subscribers=[heard.append])
    assert (last.status, last.failed, last.green) == (Status.COMPLETED, 1, False)
    assert {EventKind.RESUMED, EventKind.BATCH, EventKind.COMPLETED} <= {event.kind for event in heard}
    monkeypatch.setattr(Picky, "bad", set())
    assert execute_job(catalog, "bump", LaunchSpec(retry_failed=True, retry_limit=1)).done


@pytest.fixture
def webhook():
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"json://{HOST}:{server.server_port}/hook", received
        server.shutdown()


def test_notices_tell_of_endings_that_nobody_asked_for(locate, table, url, webhook, monkeypatch):
    class Lagging(LagMonitor):
        def lag_seconds(self):
            return 99

    class Unverified(BumpRows):
        def verify(self):
            return "<!channel> @everyone ask a@b"

    address, received = webhook
    monkeypatch.setenv("HOOK", address)
    table.fill(6)
    # A bound socket that does not listen refuses every connection.
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        notify = [f"json://{HOST}:{closed.getsockname()[1]}/down", dg.EnvVar("HOOK")]
        locate(BumpRows, notify=notify, lag_monitor=Lagging(lag_timeout=0)).run()
        location = locate(BumpRows, notify=notify)
        location.run(batch_size=2, max_batches=1)
        location.execute("backfill_control", {"ops": {"stop": {"config": {"backfill": "bump"}}}})
        locate(Unverified, notify=notify).run(resume=True)
        assert location.run().success
    titles = [notice["title"].removeprefix("Backfill bump ") for notice in received]
    assert titles == ["paused", "needs attention", "completed"]
    assert "99" in received[0]["message"]
    assert "‹!channel› \N{FULLWIDTH COMMERCIAL AT}everyone ask a@b" in received[1]["message"]


def test_the_launchpads_prefilled_parameters_name_the_same_run(locate, table):
    class Stepped(BumpRows):
        class Params(pydantic.BaseModel):
            step: int = 1
            share: float = 1

    table.fill(2)
    location = locate(Stepped)
    assert location.run().success
    assert location.run(params={"step": 1, "share": 1.0}).success
    assert table.column() == [1, 1]


@pytest.mark.parametrize("other", ["fresh", "retry_failed"])
def test_a_run_id_is_not_silently_dropped_or_preferred(locate, table, other):
    table.fill(2)
    location = locate(BumpRows)
    location.run(batch_size=1, max_batches=1)
    result = location.run(run_id=location.status().run_id, **{other: True})
    assert ("choose one" in failure_of(result)[1].message, table.column()) == (True, [1, 0])


def test_resume_from_the_launchpad_takes_a_setting_that_is_back_at_its_default(locate, table):
    table.fill(6)
    location = locate(type("Threes", (BumpRows,), {"batch_size": 3}), subscribers=[(heard := []).append])
    location.run(batch_size=1, max_batches=1)
    assert location.run(resume=True, batch_size=3, max_batches=1).success
    assert sum(table.column()) == 4
    assert any("`batch_size` was 1 and is now 3" in event.message for event in heard)
    assert table.execute("SELECT settings FROM backfill_runs") == [('{"max_batches": 1}',)]


def test_a_changed_default_in_the_launchpad_is_another_run(locate, table):
    def adding(default):
        def process(self, row):
            return {"n": row.n + self.params.step}

        params = pydantic.create_model("Params", step=(int, default))
        return locate(type("Adding", (BumpRows,), {"Params": params, "process": process}))

    table.fill(2)
    assert adding(1).run(params={"step": 1}).success
    assert adding(2).run(params={"step": 2}).success
    assert table.column() == [3, 3]


def test_advice_in_dagster_names_the_run_config(locate, table, url):
    table.fill(6)
    location = locate(BumpRows, max_rows=5)
    assert "`force: true`" in failure_of(location.run())[1].message
    location.run(dry_run=True)
    assert "`force: true`" in observations(location.instance, "bump")[0]["report_json"]["refusals"][0]
    location.run(force=True, batch_size=2, max_batches=1)
    ask(control.pause, BumpRows, url, "kim")
    message = failure_of(location.run())[1].message
    assert ("launch bump with `resume: true`" in message, "`backfill " in message) == (True, False)


def test_a_failure_keeps_its_words_where_dagster_cannot_drop_the_traceback(locate, table, monkeypatch):
    table.fill(6)
    location = locate(BumpRows, max_rows=5)
    monkeypatch.setattr("dagster._core.errors.DagsterUserCodeProcessError", bool)  # cannot be subclassed
    result = location.run()
    step, error = failure_of(result)
    assert (step, "over the ceiling" in error.message, retries(result)) == ("plan", True, [])
    assert error.stack


@pytest.mark.parametrize(("given", "expected"), [({"dry_run": True}, 0), ({"params": {"step": 5}}, 5)])
def test_the_config_of_a_users_own_job_is_obeyed(given, expected, locate, table):
    class Stepped(BumpRows):
        Params = pydantic.create_model("Params", step=(int, 1))

        def process(self, row):
            return {"n": row.n + self.params.step}

    table.fill(2)
    location = locate(Stepped)
    own = dg.Definitions(jobs=[dg.define_asset_job("own", ["bump"], config=location.config(**given))])
    location.defs = dg.Definitions.merge(location.defs, own)
    assert location.execute("own", {}).success  # As from the command line, the run stores none of it.
    assert table.column() == [expected] * 2
