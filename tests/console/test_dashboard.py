import json
import re
from datetime import UTC, datetime, timedelta

import pydantic
import pytest
import sqlalchemy as sa
from prometheus_client.parser import text_string_to_metric_families

from backfill_dagster import DatabaseResource, Event, EventKind, Refused, build_definitions, run_backfill
from backfill_dagster.console import Person, create_console, site
from backfill_dagster.console.charts import chart_of
from backfill_dagster.engine import control
from tests.console import tasks
from tests.console.conftest import everywhere
from tests.console.pages import Client, serving
from tests.support.items import ask, items, statements, target_of
from tests.support.waiting import wait_until
from tests.support.workers import Worker, trap

CHECK = "Check how many match"
MARKUP = '<img src=x>"&amp;`<i>`'


class Trapped(tasks.Private):
    def process(self, row):
        trap(row.id)
        return super().process(row)


def figures(console):
    return {
        (sample.name.removeprefix("backfill_"), *sorted(filter(None, sample.labels.values()))): sample.value
        for family in text_string_to_metric_families(console.engineer.get("/metrics").text)
        for sample in family.samples
    }


def test_looking_creates_no_state(console, table):
    for path in ("/", "/metrics", *(f"/backfills/private{p}" for p in ("", "/failed", "/doubts", "/launch"))):
        assert console.engineer.open(path).status == 200
    assert set(sa.inspect(table.engine).get_table_names()) == {"items", "notes"}


@everywhere
def test_problems_come_first_and_metrics_give_the_same_figures(console, table, url):
    table.fill(4, name=lambda i: "odd" if i == 1 else "item")
    run_backfill(tasks.PerShop, url, tenant="item")
    run_backfill(tasks.Private, url, raise_on_error=False)
    run_backfill(tasks.Chosen, url, params={"item_ids": "1 2 3 4"}, batch_size=1, max_batches=1)
    page = console.engineer.open("/")
    assert re.search(
        "private .* Rows left over 100% 4 of 4 rows · 1 failed chosen .* Paused 25% 1 of 4 rows "
        ".* per_shop odd .* Not started .* per_shop item .* Done 100% 3 of 3 rows$",
        page.text,
    )
    assert "private" not in page.follow("Done").text
    assert "Need attention 0 Running 0 Paused 0 Not run 1 Done 1" in console.engineer.open("/", q="SHOP").text
    expected = {
        ("rows_failed", "private"): 1,
        ("needs_attention", "private"): 1,
        ("progress_ratio", "chosen"): 0.25,
        ("status", "chosen", "paused"): 1,
        ("done", "item", "per_shop"): 1,
        ("done", "odd", "per_shop"): 0,
    }
    assert expected.items() <= figures(console).items()


def test_a_dead_worker_looks_dead_and_can_be_resumed(start_console, table, url):
    table.fill(4)
    console = start_console(Trapped)
    with Worker(Trapped, url, at=3, batch_size=2) as worker:
        worker.killed()
    assert "Worker died 50%" in console.engineer.open("/").text
    assert figures(console)["status", "interrupted", "private"] == 1
    console.engineer.open("/backfills/private").press("Resume")
    assert console.requests()[0].settings == {"resume": True}
    assert console.carry_out().done
    assert table.column() == [1] * 4


@everywhere
def test_run_pause_resume_and_cancel_record_the_person(console, table, url):
    table.fill(4)
    form = console.engineer.open("/backfills/private").follow("Run or dry run")
    assert "Batch size: Input should be greater" in form.press(CHECK, {"setting.batch_size": "0"}).text
    assert "Queued" in form.press(CHECK, {"setting.batch_size": "1"}).press("Run").text
    console.carry_out(max_batches=1)
    paused = console.client("Pat", "engineer").open("/backfills/private").press("Pause")
    assert "Paused by Pat." in paused.text
    console.client("Rae", "engineer").open("/backfills/private").press("Resume")
    console.carry_out(max_batches=1)
    cancelled = console.engineer.open("/backfills/private").press("Yes, cancel it", {"why": MARKUP})
    assert re.search("Eng asked to cancel.* Resumed .* · Rae .*Pat asked to pause.* Started", cancelled.text)
    assert ask(control.status, tasks.Private, url).stop_reason == f"Cancelled by Eng: {MARKUP}."
    assert table.column() == [1, 1, 0, 0]

    assert "Run" not in form.press(CHECK).buttons
    form.press(CHECK, {"setting.fresh": "true"}).press("Run")
    assert console.carry_out().done


def test_a_button_on_an_old_page_leaves_a_later_run_alone(console, table, url):
    table.fill(3)
    run_backfill(tasks.Private, url, batch_size=1, max_batches=1)
    old = console.engineer.open("/backfills/private")
    run_backfill(tasks.Private, url, batch_size=1, max_batches=1, fresh=True)
    assert [old.press(label).status for label in ("Yes, cancel it", "Resume")] == [409, 409]
    assert ask(control.status, tasks.Private, url).stop_code == "max_batches"
    earlier = console.engineer.open("/backfills/private", run=old.boxes["run"])
    assert ("A fresh run replaced it" in earlier.text, earlier.buttons) == (True, [])
    assert console.engineer.open("/backfills/send", run=old.boxes["run"]).status == 404


def test_a_guard_is_shown_before_queueing_and_run_anyway_passes_it(start_console, table):
    table.fill(3)
    console = start_console(max_rows=2)
    checked = console.engineer.open("/backfills/private/launch").press(CHECK)
    assert ("over the ceiling of 2" in checked.text, "Run" in checked.buttons) == (True, False)
    assert checked.press("Run anyway", {"force": ""}).status == 409
    assert "by Eng, forced" in checked.press("Run anyway").text
    assert console.carry_out().done


def test_the_backfills_own_guard_has_no_run_anyway(start_console, table):
    class Guarded(tasks.Private):
        def guard(self):
            return "Not today."

    console = start_console(Guarded)
    checked = console.engineer.open("/backfills/private/launch").press(CHECK)
    assert ("Not today." in checked.text, checked.buttons) == (True, ["Dry run", "Go back and change"])
    assert console.engineer.send_form("/backfills/private/run", {"ticket": "t", "force": "1"}).status == 409


def test_a_dry_run_shows_its_report(console, table):
    table.fill(3)
    waiting = console.engineer.open("/backfills/chosen/launch").press("Dry run", {"param.item_ids": "1 3"})
    assert "Waiting" in waiting.text
    console.carry_out()
    report = console.engineer.open(waiting.response.url)
    assert re.search("How many rows. 2 rows.*n: 0 → 1", report.text)
    assert table.column() == [0, 0, 0]
    report.press("Go on to a real run").press("Run")
    console.carry_out()
    assert table.column() == [1, 0, 1]


@everywhere
def test_a_later_run_does_not_hide_what_an_earlier_one_left(console, table, url):
    table.fill(2, n=lambda i: 999 * (i == 1))
    for chosen in ([1], [2]):
        run_backfill(tasks.Chosen, url, params={"item_ids": chosen}, raise_on_error=False)
    page = console.engineer.open("/", show="attention")
    assert "chosen Earlier runs left 1 row failed or in doubt" in page.text
    assert figures(console)["rows_left_earlier", "chosen"] == 1
    table.execute(items.update().values(n=0))
    page.follow("chosen").follow("See and retry").press("Retry 1 row")
    console.carry_out()
    assert "Need attention 0" in console.engineer.open("/").text


@everywhere
def test_failed_rows_are_paged_and_retried(console, table, url):
    table.fill(60, name=MARKUP)
    run_backfill(tasks.Private, url, raise_on_error=False)
    first = console.engineer.open("/backfills/private").follow("See and retry")
    second = first.follow("Next")
    assert [len(page.all("tr")) - 1 for page in (first, second)] == [50, 10]
    assert console.engineer.open("/backfills/private/failed", page="99999").text.endswith(
        "51–60 of 60 Previous"
    )
    assert f"cannot take {MARKUP}" in first.text
    table.execute(items.update().values(name="item"))
    second.press("Retry 60 rows")
    assert console.carry_out().done
    assert table.column() == [1] * 60


@everywhere
def test_rows_in_doubt_are_confirmed_or_released_only_when_ticked(console, table, url):
    table.fill(3, name="slow")
    run_backfill(tasks.Send, url, raise_on_error=False)
    table.execute(items.update().values(name="item"))
    page = console.engineer.open("/backfills/send").follow("Confirm or release")
    keys = sorted(box["value"] for box in page.all("input") if box["name"] == "key")
    assert list(map(json.loads, keys)) == ["1", "2", "3"]
    assert page.press("Release: it did not").status == 400
    page.press("Confirm: it happened", {"key": keys[:1]})
    after = page.press("Release: it did not", {"key": keys[1:]})
    assert re.search(r"Eng released 2 row.*Eng confirmed 1 row", after.text)
    after.follow("See and retry").press("Retry 2 rows")
    assert console.carry_out().done
    assert table.column() == [0, 1, 1]


def test_users_text_stays_text(console, table, url):
    table.fill(2, name=MARKUP)
    client = console.client(MARKUP, "engineer")
    form = client.open("/").follow(MARKUP).follow("Run or dry run")
    pages = [client.open("/", q=MARKUP), form, form.press(CHECK), form.press(CHECK).press("Run")]
    pages.append(pages[-1].press("Yes, cancel it", {"why": MARKUP}))
    for page in pages:
        assert MARKUP in page.text
        assert (page.all("i"), len(page.all("img"))) == ([], 1)
    assert ("done", MARKUP, "per_shop") in figures(console)


def test_a_secret_and_a_failed_rows_data_are_on_no_page(start_console, table, url, monkeypatch):
    class Leaky(tasks.EveryField):
        def process(self, row):
            if row.id == 1:
                raise ValueError(self.params.token.get_secret_value())
            return {"n": None, "slug": row.name}

    monkeypatch.setenv("CONSOLE_TEST_TOKEN", "hush-hush")
    table.fill(2, name="private words")
    run_backfill(Leaky, url, params={"count": 1}, raise_on_error=False)
    client = start_console(Leaky).engineer
    paths = ["/", "/metrics", *(f"/backfills/every_field{page}" for page in ("", "/launch", "/failed"))]
    shown = " ".join(client.get(path).text for path in paths)
    assert [text in shown for text in ("hush-hush", "private words", "items.n")] == [False, False, True]


def test_the_run_page_charts_progress_and_links_to_dagster(console, table, url):
    table.fill(1)
    run = run_backfill(tasks.Private, url)
    assert "Open in Dagster" not in console.engineer.open("/backfills/private").text
    table.execute("UPDATE backfill_runs SET launch_id = 'ab-cd'")
    with target_of(tasks.Private, url) as target, target.transaction() as state:
        for data in ({"batch_ms": 48, "lag_seconds": 7}, {"batch_ms": 31, "lag_seconds": 0.5}):
            state.events.append(Event(EventKind.PROGRESS, run.name, None, run.run_id, "", data))
    page = console.engineer.open("/backfills/private")
    assert [svg["aria-label"] for svg in page.all("svg") if "role" in svg] == [
        "Batch duration: latest 31 ms, peak 48 ms",
        "Replica lag: latest 0.5 s, peak 7 s",
    ]
    assert "http://localhost:3000/runs/ab-cd" in [link["href"] for link in page.all("a")]


def test_no_line_crosses_a_pause():
    start = datetime(2024, 1, 1, tzinfo=UTC)
    events = [
        Event(EventKind.PROGRESS, "a", None, "r", "", {"ms": ms}, at=start + timedelta(seconds=second))
        for second, ms in [(0, 0), (10, 20), (20, None), (90, 10), (100, 35)]
    ]
    assert chart_of(events, "ms").line == "M0,100 10,50h0M90,75 100,12.5h0"


def test_the_dashboards_queries_and_size_do_not_grow_with_the_tenants(console, table, url, monkeypatch):
    def cost():
        with statements() as seen:
            page = console.engineer.open("/")
        return len(seen), len(page.all("tr"))

    monkeypatch.setattr(site, "SLOW_SECONDS", float("inf"))
    table.fill(60, name=str)
    run_backfill(tasks.PerShop, url, tenant="1")
    cost()
    few = cost()
    table.fill(range(61, 1_001), name=str)
    run_backfill(tasks.PerShop, url, tenant="2")
    assert cost() == few


def test_a_slow_reading_is_renewed_behind_the_pages(console, table, url, monkeypatch):
    monkeypatch.setattr(site, "SLOW_SECONDS", 0)
    table.fill(1)
    assert "Done 0" in console.engineer.open("/").text
    run_backfill(tasks.Private, url)
    wait_until(lambda: "Done 1" in console.engineer.open("/").text)


@pytest.mark.parametrize("url", ["sqlite:///no/such.db", "nonsense"])
def test_a_database_that_cannot_be_read_is_a_problem_and_no_crash(url):
    defs = build_definitions(tasks.ALL, database=DatabaseResource(url=url))
    app = create_console(defs, authenticate=lambda request: Person("Sam", request.query_params["role"]))
    with serving(app) as address, Client(address) as client:
        assert client.open("/", role="engineer").text.count("Unreadable") == len(tasks.ALL)
        page = client.open("/operator/chosen/launch", role="operator")
        assert page.text.endswith("This cannot be done right now. Ask an engineer. All tasks")


@pytest.mark.parametrize("slugs", ["0042", "0042 a-b é", 'id,note\n"a b",x\n"c,d",y'])
def test_a_dry_runs_ids_go_on_to_the_real_run_unchanged(console, table, slugs):
    table.fill(1, slug="0042")
    waiting = console.engineer.open("/backfills/by_slug/launch").press("Dry run", {"param.slugs": slugs})
    console.carry_out()
    console.engineer.open(waiting.response.url).press("Go on to a real run").press("Run")
    dry, real = console.requests()
    assert real.params == dry.params


def test_a_queued_dry_run_is_withdrawn_without_touching_the_paused_run(console, table, url):
    table.fill(3)
    run_backfill(tasks.Private, url, batch_size=1, max_batches=1)
    console.engineer.open("/backfills/private/launch").press("Dry run")
    page = console.engineer.open("/backfills/private")
    assert "Resume" in page.buttons
    assert "Withdraw dry run" not in page.press("Withdraw dry run").buttons
    summary = ask(control.status, tasks.Private, url)
    assert (summary.status, summary.queued) == ("paused", None)


@everywhere
def test_a_cancelled_run_needs_attention_until_its_rows_in_doubt_are_settled(console, table, url):
    def needs_attention():
        return "send" in console.engineer.open("/", show="attention").text.split()

    table.fill(2, name="unanswered")
    run_backfill(tasks.Send, url, batch_size=1, max_batches=1)
    ask(control.cancel, tasks.Send, url, "Eng")
    assert needs_attention()
    console.engineer.open("/backfills/send/doubts").press("Release: it did not", {"key": '"1"'})
    assert needs_attention()
    table.execute("UPDATE items SET name = 'item'")
    console.engineer.open("/backfills/send/failed").press("Retry 1 row")
    console.carry_out()
    assert (needs_attention(), table.column()) == (False, [1, 0])


@everywhere
def test_the_metrics_count_a_row_in_doubt_once_after_a_fresh_run(console, table, url):
    table.fill(1, name="unanswered")
    for fresh in (False, True):
        run_backfill(tasks.Send, url, fresh=fresh, raise_on_error=False)
    metrics = console.engineer.get("/metrics").text
    assert 'backfill_rows_in_doubt{backfill="send",tenant=""} 1.0' in metrics
    assert "backfill_rows_left_earlier{" not in metrics


def test_the_check_refuses_what_a_start_would_and_advises_in_the_consoles_words(start_console, table, url):
    table.fill(3)
    run_backfill(tasks.Private, url, batch_size=1, max_batches=1)
    console = start_console(type("Rekeyed", (tasks.Private,), {"key": ("name",)}))
    page = console.engineer.open("/backfills/private/launch").press("Check how many match")
    assert ("cursor has no meaning" in page.text, "Run" in page.buttons) == (True, False)
    assert ("choose Fresh run" in page.text, "--fresh" in page.text) == (True, False)


def test_a_request_that_is_refused_later_is_advised_in_the_consoles_words(console, table, url):
    table.fill(3)
    console.engineer.open("/backfills/private/launch").press("Check how many match").press("Run")
    run_backfill(tasks.Private, url, batch_size=1, max_batches=1)
    table.execute("UPDATE backfill_runs SET stop_code = 'breaker'")
    with pytest.raises(Refused, match="backfill resume private"):
        console.carry_out()
    text = console.engineer.open("/backfills/private").text
    assert ("press Resume on the page of private" in text, "backfill resume" in text) == (True, False)


def test_a_changed_default_on_the_form_is_another_run(start_console, table, url):
    def taking(default):
        return type("Stepped", (tasks.Private,), {"Params": pydantic.create_model("P", step=(int, default))})

    table.fill(1)
    run_backfill(taking(1), url)
    console = start_console(taking(2))
    console.engineer.open("/backfills/private/launch").press("Check how many match").press("Run")
    assert (console.carry_out().params, table.column()) == ({"step": 2}, [2])


def test_a_default_that_has_become_the_value_of_a_finished_run_means_that_run(start_console, table, url):
    def taking(default):
        return type("Stepped", (tasks.Private,), {"Params": pydantic.create_model("P", step=(int, default))})

    table.fill(1)
    run_backfill(taking(1), url, params={"step": 2})
    page = start_console(taking(2)).engineer.open("/backfills/private/launch").press("Check how many match")
    assert "This has been run already" in page.text
