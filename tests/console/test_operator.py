import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from backfill_dagster import FreezeWindow, Refused, run_backfill
from backfill_dagster.engine import control
from backfill_dagster.status import Status, Stop, StopCode
from tests.console import tasks
from tests.console.conftest import everywhere
from tests.support.items import ask, target_of

CHECK = "Check how many match"


def check(client, ids):
    return client.open("/operator/chosen/launch").press(CHECK, {"param.item_ids": ids})


def stop_after_one_row(url, code):
    run_backfill(tasks.Chosen, url, params={"item_ids": "1 2 3"}, batch_size=1, max_batches=1)
    with target_of(tasks.Chosen, url) as target, target.transaction() as state:
        run = state.runs.latest(target.scope)
        state.stop(state.runs.change_status(run, Status.RUNNING), Stop(code, "Internal detail."))


@everywhere
def test_from_pasting_ids_to_finished(console, table):
    table.fill(5)
    home = console.operator.open("/operator")
    assert "For engineers alone" not in home.text
    checked = home.follow("Bump the chosen items").press(CHECK, {"param.item_ids": "1, 2; 3\r\n77"})
    assert "3 rows match 1 id matched no row" in checked.text
    assert console.requests() == []

    waiting = checked.press("Run")
    assert "Waiting to start" in waiting.text
    console.carry_out(batch_size=2, max_batches=1)
    working = console.operator.open(waiting.response.url)
    assert "Working: 2 done so far" in working.text
    assert console.carry_out().started_by == "Op"
    finished = console.operator.open("/operator/chosen/launch").follow("Started")
    assert "Finished: 3 done" in finished.text
    assert not re.search("cursor|batch|trace|shard", working.text + finished.text, re.IGNORECASE)
    assert table.column() == [1, 1, 1, 0, 0]


@everywhere
def test_a_double_click_or_a_form_sent_again_starts_one_run(console, table):
    table.fill(3)
    checked = check(console.operator, "1 2")
    with ThreadPoolExecutor(4) as pool:
        pages = list(pool.map(checked.press, ["Run"] * 4))
    console.carry_out()
    pages.append(checked.press("Run"))
    assert len({(page.status, page.response.url) for page in pages}) == len(console.requests()) == 1
    assert "Finished: 2 done" in pages[-1].text

    check(console.operator, "1 2").press("Run")  # a new form is a new wish
    console.carry_out()
    assert table.column() == [2, 2, 0]


@everywhere
def test_an_uploaded_export_keeps_its_zeros_and_lists_what_matches_nothing(console, table):
    table.fill(2, slug=lambda i: ["0042", "43"][i - 1])
    export = '\ufeffid,note\r\n0042,"two\r\nlines"\r\n0043,plain'.encode()
    checked = console.operator.open("/operator/by_slug/launch").press(
        CHECK, files={"file.param.slugs": export}
    )
    assert re.search("1 row matches 1 id matched no row.* 0043 Slugs 2 ids: 0042, 0043", checked.text)
    checked.press("Run")
    assert console.carry_out().unmatched_ids == {"slugs": ["0043"]}
    assert table.column() == [1, 0]


@everywhere
def test_fifty_thousand_ids(console, table):
    table.fill(range(2, 2_001, 2))
    checked = check(console.operator, "\n".join(map(str, range(1, 50_001))))
    assert re.search("1,000 rows match 49,000 ids matched no row.* and 48,000 more", checked.text)
    checked.press("Run")
    assert console.carry_out().processed == 1_000


@pytest.mark.parametrize(
    ("typed", "upload", "said"),
    [
        ("\n7\n4.2E+15", None, "Item IDs.*line 3.*rounded"),
        ("", None, "Item IDs is required"),
        ("", "é".encode("utf-16"), "Item IDs is not UTF-8"),
        ("", b"", "Item IDs is an empty file"),
        ("1", b"2", "Item IDs has both pasted ids and a file"),
    ],
)
def test_bad_ids_are_refused_on_the_form_which_keeps_them(console, typed, upload, said):
    files = {} if upload is None else {"file.param.item_ids": upload}
    page = console.operator.open("/operator/chosen/launch").press(CHECK, {"param.item_ids": typed}, files)
    assert (page.status, page.boxes["param.item_ids"]) == (400, typed)
    assert re.search(said, page.text)
    sent = console.operator.send_form("/operator/chosen/run", {"ticket": "t", "param.item_ids": "4.2E+15"})
    assert (sent.status, console.requests()) == (400, [])


def test_more_than_ten_megabytes_is_refused(console):
    form, megabyte = console.operator.open("/operator/chosen/launch"), b"1\n" * 2**19
    declared = form.press(CHECK, files={"file.param.item_ids": megabyte * 11})
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    streamed = console.operator.send_form(
        "/operator/chosen/check", content=iter([megabyte] * 11), headers=headers
    )
    for page in (declared, streamed):
        assert (page.status, "10 MB" in page.text) == (413, True)


def test_boxes_left_alone_are_left_out_and_a_secret_is_never_offered(console, table):
    table.fill(1)
    form = console.operator.open("/operator/every_field/launch")
    assert "token" not in form.response.text.lower()
    assert "param.token" in console.engineer.open("/backfills/every_field/launch").boxes
    assert "Count: Input should be less than or equal to 9" in form.press(CHECK, {"param.count": "10"}).text

    checked = form.press(CHECK, {"param.count": "3"})
    checked.press("Run", {"param.token": "env:HOME", "param.undeclared": "1", "setting.fresh": "true"})
    [request] = console.requests()
    assert (request.params, request.settings) == ({"count": 3}, {})


def test_every_kind_of_box_survives_the_check_and_going_back(console, table):
    table.fill(1)
    typed = {"count": "3", "more_ids": "4 5", "note": '"><b>', "greeting": "", "letter": "\r\na\r\nb"}
    typed |= {"share": "0.25", "loud": "false", "tone": "friendly", "level": "2", "since": "2024-02-29"}
    form = console.operator.open("/operator/every_field/launch")
    checked = form.press(CHECK, {f"param.{name}": text for name, text in typed.items()})
    checked.press("Go back and change").press(CHECK).press("Run")
    parsed = {"count": 3, "more_ids": [4, 5], "letter": "\na\nb", "share": 0.25, "loud": False, "level": 2}
    assert console.requests()[0].params == typed | parsed


def test_the_console_does_not_need_a_workers_secret(console, table):
    table.fill(2)
    checked = console.operator.open("/operator/every_field/launch").press(CHECK, {"param.count": "3"})
    assert "2 rows match" in checked.text
    assert "Waiting to start" in checked.press("Run").text


@pytest.mark.parametrize(
    "guard", [{"max_rows": 1}, {"freeze_windows": [FreezeWindow(start="00:00", end="00:00")]}]
)
def test_no_guard_can_be_forced(start_console, table, guard):
    table.fill(3)
    console = start_console(**guard)
    form = {"ticket": "t", "param.item_ids": "1 2", "force": "yes", "setting.force": "true"}
    for step in ("check", "run"):
        page = console.operator.send_form(f"/operator/chosen/{step}", form)
        assert (page.status, "Ask an engineer" in page.text, "force" in page.text) == (409, True, False)
    assert console.requests() == []


STOPS = [code for code in StopCode if code not in {StopCode.MAX_BATCHES, StopCode.MAX_SECONDS}]


@pytest.mark.parametrize("code", STOPS)
def test_a_stopped_run_is_not_continued(console, table, url, code):
    table.fill(3)
    checked = check(console.operator, "1 2 3")
    stop_after_one_row(url, code)
    page = checked.press("Run", {"setting.resume": "true", "setting.fresh": "true"})
    assert (page.status, "Ask an engineer" in page.text, "Internal" in page.text) == (409, True, False)
    assert console.requests() == []


def test_a_run_between_slices_is_continued(console, table, url):
    table.fill(3)
    stop_after_one_row(url, StopCode.MAX_BATCHES)
    check(console.operator, "1 2 3").press("Run")
    assert console.carry_out().done
    assert table.column() == [1, 1, 1]


@pytest.mark.parametrize("code", [StopCode.ERROR, StopCode.THROTTLE])
def test_a_run_that_stops_while_the_request_waits_is_not_continued(console, table, url, code):
    table.fill(3)
    waiting = check(console.operator, "1 2 3").press("Run")
    stop_after_one_row(url, code)
    with pytest.raises(Refused):
        console.carry_out()
    assert re.search("Could not start.*Ask an engineer", console.operator.open(waiting.response.url).text)
    assert table.column() == [1, 0, 0]


def test_a_pause_or_failed_rows_say_to_ask_an_engineer(console, table, url):
    table.fill(3, n=lambda i: 999 * (i == 3))
    address = check(console.operator, "1 2 3").press("Run").response.url
    console.carry_out(batch_size=1, max_batches=1)
    ask(control.pause, tasks.Chosen, url, "Eng")
    assert "Stopped: 1 done so far Ask an engineer" in console.operator.open(address).text
    run_backfill(tasks.Chosen, url, resume=True, raise_on_error=False)
    text = console.operator.open(address).text
    assert "Not everything worked: 2 done, 1 not Ask an engineer" in text
    assert "n_is_small" not in text


def test_what_has_been_run_or_matches_nothing_offers_no_run(console, table, url):
    table.fill(1)
    run_backfill(tasks.PerShop, url, tenant="item")
    again = console.operator.open("/operator/per_shop/launch").press(CHECK)
    assert "run already" in again.text
    assert again.buttons == check(console.operator, "9").buttons == ["Go back and change"]


def test_only_offered_backfills_and_tenants_can_be_reached(console, table):
    table.fill(3, name=lambda i: ["north", "south", "west"][i - 1])
    limited = console.client("Sam", "operator", ["north", "west"])
    chooser = limited.open("/operator").follow("one shop")
    assert [option["value"] for option in chooser.all("option")] == ["", "north", "west"]
    assert "chosen items" not in limited.open("/operator").text
    for client, name, tenant in [
        (limited, "per_shop", "south"),
        (limited, "per_shop", "south\0"),
        (limited, "chosen", ""),
        (console.operator, "private", ""),
        (console.operator, "privat", ""),
        (console.operator, "chosen", "north"),
    ]:
        for step in ("launch", "check", "run"):
            form = {"ticket": "t", "param.item_ids": "1"}
            page = client.send_form(f"/operator/{name}/{step}", form, params={"tenant": tenant})
            assert (page.status, "private" in page.text, "south" in page.text) == (404, False, False)
    assert console.requests() == []
    limited.open("/operator/per_shop/launch", tenant="west").press(CHECK).press("Run")
    console.carry_out()
    assert table.column() == [0, 0, 1]


def test_an_operator_follows_only_their_own_run(console, table):
    table.fill(3)
    other = console.client("Sam", "operator")
    mine = check(console.operator, "1").press("Run").response.url
    assert other.open(mine).status == 404
    assert console.operator.open(str(mine).replace("chosen", "by_slug")).status == 404
    assert check(other, "1").press("Run").status == 409
    console.carry_out()
    check(other, "1 2 3").press("Run")
    console.carry_out()
    assert "Finished: 1 done" in console.operator.open(mine).text
