"""A person works in Dagster's UI alone, on PostgreSQL with a real replica. The tests share one webserver."""

import re
import shutil
from contextlib import ExitStack

import dagster as dg
import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from tests.conftest import CHOSEN
from tests.e2e import shop
from tests.orchestration.location import Traps
from tests.support import engine_for
from tests.support.dagster import Dagster, materializations, observations
from tests.support.items import Items
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.e2e,
    pytest.mark.skipif("postgresql" not in CHOSEN, reason="BACKFILL_TEST_DATABASES leaves out postgresql."),
]

PATIENCE, BROWSER_PATIENCE = 120, 60_000


class Site:
    def __init__(self, dagster, address, page, table, replica, folder):
        self.instance, self.address, self.page = dagster.instance, address, page
        self.table, self.replica, self.folder, self.traps = table, replica, folder, Traps(folder)

    def open(self, path):
        self.page.goto(self.address + path)

    def press(self, name):
        self.page.get_by_role("button", name=re.compile(name)).first.click()

    def launch(self, job, config=None):
        """Launch a job from its Launchpad, and return the run's id."""
        self.open(f"/locations/{shop.__name__}/jobs/{job}/playground")
        editor = self.page.locator(".CodeMirror")
        editor.wait_for()
        if config:
            editor.evaluate("(node, text) => node.CodeMirror.setValue(text)", yaml.safe_dump(config))
        before = self.newest_run(job)
        self.press("Launch Run")
        return wait_until(lambda: (run := self.newest_run(job)) != before and run, timeout=PATIENCE)

    def control(self, **config):
        run_id = self.launch("backfill_control", {"ops": {"stop": {"config": config}}})
        assert self.ending(run_id) is dg.DagsterRunStatus.SUCCESS

    def newest_run(self, job):
        return next(
            (run.run_id for run in self.instance.get_runs(dg.RunsFilter(job_name=job), limit=1)), None
        )

    def ending(self, run_id):
        wait_until(lambda: self.instance.get_run_by_id(run_id).is_finished, timeout=PATIENCE)
        return self.instance.get_run_by_id(run_id).status

    def shows(self, state, *patterns):
        """A screenshot is kept in the test's temporary folder, for whoever has to mend a failure."""
        try:
            for pattern in patterns:
                found = self.page.get_by_text(re.compile(pattern)).locator("visible=true")
                expect(found.first).to_be_visible(timeout=BROWSER_PATIENCE)
        finally:
            self.page.screenshot(path=self.folder / f"{state}.png")

    def counters(self, cls):
        return self.table.column()[cls.first - 1 : cls.first + 99]


@pytest.fixture(scope="module")
def site(shared_server, tmp_path_factory):
    folder, server = tmp_path_factory.mktemp("dagster-ui"), shared_server("postgresql")
    with ExitStack() as stack:
        url = server.create_database()
        stack.callback(server.drop_database, url)
        table = Items(engine_for(url))
        stack.callback(table.engine.dispose)
        table.fill(400, name=lambda i: "priceless" if i in {110, 120} else "item")
        replica = server.replica()
        stack.callback(server.close_replicas)
        env = {"DATABASE_URL": url, "REPLICA_URL": replica.url(url), "TRAPS": str(folder)}
        dagster = stack.enter_context(Dagster(folder, shop.__name__, env))
        dagster.start_daemon()
        address = dagster.start_webserver()
        browser = stack.enter_context(sync_playwright()).chromium.launch(
            executable_path=shutil.which("chromium")
        )
        page = browser.new_page(viewport={"width": 1500, "height": 1000})
        page.set_default_timeout(BROWSER_PATIENCE)
        # A function in place of the pattern would hold every request up while a test waits elsewhere.
        page.route(re.compile(f"^(?!{re.escape(address)})"), lambda route: route.abort())
        yield Site(dagster, address, page, table, replica, folder)


def events(site, name):
    return [seen.get("event") for seen in observations(site.instance, name)]


def test_materialize_all_changes_no_row(site):
    before = site.table.column()
    wait_until(lambda: site.instance.get_dynamic_partitions("purge_tenants"), timeout=PATIENCE)
    site.open("/asset-groups")
    site.press("Materialize all")
    site.page.get_by_role("dialog").get_by_text("All", exact=True).click()
    site.press("Launch backfill")

    def runs():
        return site.instance.get_runs(dg.RunsFilter(tags={"dagster/backfill": backfill.backfill_id}))

    [backfill] = wait_until(site.instance.get_backfills, timeout=PATIENCE)
    wait_until(lambda: len(runs()) == 3, timeout=PATIENCE)
    assert {site.ending(run.run_id) for run in runs()} == {dg.DagsterRunStatus.SUCCESS}
    alone = next(run for run in runs() if run.asset_selection == {dg.AssetKey("purge")})
    site.open(f"/runs/{alone.run_id}")
    site.shows("materialize-all-run", "has not run yet.*materialize purge alone")
    assert site.table.column() == before
    assert [len(materializations(site.instance, name)) for name in ("unrelated", "after_purge")] == [1, 0]


def test_a_pause_is_no_failure_and_re_execute_continues_it(site):
    site.traps.set(35)
    site.open("/assets/pausing")
    site.press("Materialize")
    site.traps.caught(35)
    run_id = site.newest_run("__ASSET_JOB")
    site.control(backfill="pausing", reason="lunch")
    site.traps.lift(35)
    assert site.ending(run_id) is dg.DagsterRunStatus.CANCELED
    assert 0 < sum(site.counters(shop.Pausing)) < 100

    # The page shows the events that the sensor had reported when it was opened.
    wait_until(lambda: "paused" in events(site, "pausing"), timeout=PATIENCE)
    site.open("/assets/pausing")
    site.shows("paused-asset", "Never materialized", "Paused by .*lunch")
    expect(site.page.get_by_text(re.compile("failed to materialize"))).to_have_count(0)
    site.open(f"/runs/{run_id}")
    site.shows("paused", "^Canceled$", "Paused by .*lunch.*Re-execute")
    site.press("Re-execute")
    wait_until(lambda: materializations(site.instance, "pausing"), timeout=PATIENCE)
    assert site.counters(shop.Pausing) == [1] * 100
    site.shows("continued", "^Success$")


def test_a_failing_row_shows_its_error_and_is_retried(site):
    run_id = site.launch("failing")
    assert site.ending(run_id) is dg.DagsterRunStatus.FAILURE
    site.open(f"/runs/{run_id}")
    site.shows("failing", r"2 rows failed \(110, 120\).*item 110 has no price", "action: retry_failed")
    site.table.execute("UPDATE items SET name = 'item'")
    site.control(backfill="failing", action="retry_failed")
    wait_until(lambda: materializations(site.instance, "failing"), timeout=PATIENCE)
    assert site.counters(shop.Failing) == [1] * 100
    site.open("/assets/failing?view=checks")
    site.shows("verified", "verify", "Succeeded")


def test_a_lagging_replica_holds_the_run_without_a_rate(site):
    def holds():
        return [seen for seen in observations(site.instance, "held") if seen.get("holding")]

    site.traps.set(235)
    run_id = site.launch("held")
    site.traps.caught(235)
    site.replica.pause_replay()
    site.traps.set(255)
    site.traps.lift(235)
    site.traps.caught(255)
    # Lag is the age of the first checkpoint that the replica lacks, so the worker waits until that is old.
    behind = "SELECT 1 WHERE now() - pg_last_xact_replay_timestamp() > interval '5 s'"
    wait_until(lambda: site.replica.execute(behind))
    site.traps.lift(255)
    wait_until(lambda: len(holds()) > 1, timeout=PATIENCE)
    assert not any(seen.keys() & {"rows_per_second", "eta_seconds"} for seen in holds())
    site.open(f"/runs/{run_id}")
    site.shows("holding", r"Holding at \d+ of 100 rows .*Replica lag is")
    site.replica.resume_replay()
    assert site.ending(run_id) is dg.DagsterRunStatus.SUCCESS
    assert site.counters(shop.Held) == [1] * 100
