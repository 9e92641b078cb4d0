"""A person launches a backfill in Dagster's UI and follows it there."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.orchestration import location
from tests.orchestration.location import Traps
from tests.support.dagster import Dagster, materializations, observations
from tests.support.waiting import wait_until

pytestmark = pytest.mark.e2e

PATIENCE = 90_000


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


def test_a_launch_from_the_launchpad_shows_progress_and_the_throttle(table, url, tmp_path):
    def kinds():
        return [seen["event"] for seen in observations(dagster.instance, "bump")]

    table.fill(100)
    traps, env = Traps(tmp_path), {"DATABASE_URL": url, "TRAPS": str(tmp_path)}
    traps.set(95)
    (tmp_path / "lagging").touch()
    with Dagster(tmp_path, location.__name__, env) as dagster, sync_playwright() as playwright:
        dagster.start_daemon()
        address = dagster.start_webserver()
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(PATIENCE)
        page.route(lambda asked: not asked.startswith(address), lambda route: route.abort())

        page.goto(f"{address}/locations/{location.__name__}/jobs/bump/playground")
        expect(page.locator(".CodeMirror")).to_contain_text("batch_size: 10", timeout=PATIENCE)
        page.get_by_role("button", name="Launch Run").click()
        page.wait_for_url(re.compile("/runs/"))
        page.goto(f"{page.url.partition('?')[0]}?levels=warning")
        expect(page.get_by_text(re.compile(r"lag is 12")).first).to_be_visible(timeout=PATIENCE)

        wait_until(lambda: "throttle" in kinds())
        traps.caught(95)
        page.goto(f"{address}/assets/bump?view=events")
        events = page.get_by_text(re.compile(r"^\w{3} \d+, \d+:\d\d"))
        newest_first = kinds()[::-1]
        for kind, text in {"throttle": "over the soft limit", "progress": "of 100 rows"}.items():
            events.nth(newest_first.index(kind)).click()
            expect(page.locator("table").first).to_contain_text(text, timeout=PATIENCE)

        traps.lift(95)
        wait_until(lambda: materializations(dagster.instance, "bump"))
    assert table.column() == [1] * 100
