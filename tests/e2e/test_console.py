"""Chromium against `backfill console`, with the real daemon carrying out the requests."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from backfill_dagster import run_backfill
from tests.console import location, tasks
from tests.support.dagster import Dagster, materializations
from tests.support.waiting import wait_until

pytestmark = pytest.mark.e2e
expect.set_options(timeout=120_000)


@pytest.fixture
def url(postgresql_url):
    return postgresql_url


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def dagster(table, url, tmp_path):
    with Dagster(tmp_path, location.__name__, {"DATABASE_URL": url}) as dagster:
        yield dagster
        print(dagster.output())  # shown if the test failed


@pytest.fixture
def enter(browser, dagster):
    """A function from a role to a page that has come in by that role's secret link."""
    console = dagster.start("backfill", "-m", dagster.module, "console", "--port", 0)
    complaints = []

    def enter(role):
        link = wait_until(lambda: re.search(f"{role}: (.+)\n", console.log.read_text()))[1]
        page = context.new_page()
        page.on("pageerror", lambda error: complaints.append(error.message))
        page.on("console", lambda said: "Content Security Policy" in said.text and complaints.append(said))
        page.goto(link)
        page.get_by_label("Your name").fill("Sam")
        page.keyboard.press("Enter")
        page.wait_for_selector(".who")
        return page

    with browser.new_context() as context:
        yield enter
    assert complaints == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_an_operator_goes_from_pasting_ids_to_finished(dagster, enter, table):
    table.fill(5)
    dagster.start_daemon()
    page = enter("Operator")
    page.get_by_role("link", name="Bump the chosen items").click()
    too_large = {"name": "ids.csv", "mimeType": "text/csv", "buffer": b"1\n" * 6_000_000}
    page.get_by_label("A file of Item IDs").set_input_files(too_large)
    button(page, "Check how many match").click()
    expect(page.get_by_text("more than 10 MB")).to_be_visible()

    page.get_by_role("link", name="All tasks").click()
    page.get_by_role("link", name="Bump the chosen items").click()
    page.get_by_label("Item IDs", exact=True).fill("Item ID\n1\n2\n4\n4\n404")
    button(page, "Check how many match").click()
    expect(page.get_by_role("heading", name="3 rows match")).to_be_visible()
    expect(page.locator(".ids")).to_have_text("404")
    button(page, "Run").dblclick()
    expect(page.get_by_role("status")).to_have_text("Finished: 3 done")
    assert table.column() == [1, 1, 0, 1, 0]
    assert table.execute("SELECT started_by FROM backfill_runs") == [("Sam (operator)",)]
    assert len(table.execute("SELECT id FROM backfill_requests")) == 1


def test_an_engineer_pauses_and_resumes_a_live_run(dagster, enter, table):
    table.fill(150)
    dagster.start_daemon()
    page = enter("Engineer")
    page.get_by_role("link", name="private").click()
    page.get_by_role("link", name="Run or dry run").click()
    page.get_by_text("Settings for this launch").click()
    page.get_by_label("Batch size").fill("100")
    page.get_by_label("Sleep").fill("600000")  # so that it stays live between its two batches
    button(page, "Dry run").click()
    expect(page.get_by_text("n: 0 → 1").first).to_be_visible()
    button(page, "Go on to a real run").click()
    button(page, "Run").click()
    expect(page.get_by_text("100 of 150 rows")).to_be_visible()
    expect(page.get_by_role("status")).to_have_text("Running")

    button(page, "Pause").click()
    expect(page.get_by_role("status")).to_have_text("Paused")
    assert sum(table.column()) == 100
    expect(page.locator(".notice")).to_have_text("Paused by Sam (engineer).")
    button(page, "Resume").click()
    expect(page.get_by_role("status")).to_have_text("Done")
    assert table.column() == [1] * 150
    [made] = wait_until(lambda: materializations(dagster.instance, "private"))
    link = page.get_by_role("link", name="Open in Dagster")
    expect(link).to_have_attribute("href", re.compile(f"/runs/{made.run_id}$"))


def test_live_updates_keep_focus_and_typing_and_say_when_they_stop(enter, table, url):
    def work_a_little(cls):
        run_backfill(cls, url, batch_size=1, max_batches=1)

    table.fill(10)
    page = enter("Engineer")
    page.get_by_role("searchbox").fill("half a thou")
    page.get_by_role("link", name="send").focus()
    work_a_little(tasks.Send)  # which moves its row to the top
    expect(page.locator("tbody tr").first).to_contain_text("1 of 10 rows")
    assert page.locator(":focus").all_inner_texts() == ["send"]
    assert page.get_by_role("searchbox").input_value() == "half a thou"

    page.keyboard.press("Enter")
    button(page, "Cancel run").click()
    page.get_by_label("Reason").fill("second")
    work_a_little(tasks.Send)
    expect(page.get_by_text("2 of 10 rows")).to_be_visible()
    page.keyboard.type(" thoughts\n")
    expect(page.locator(".notice")).to_have_text("Cancelled by Sam (engineer): second thoughts.")

    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("lost touch")
