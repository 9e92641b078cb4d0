import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from starlette.routing import Route

from backfill_dagster import DatabaseResource, Refused, build_definitions, run_backfill
from backfill_dagster.console import Person, create_console, serve
from tests.console import tasks
from tests.console.pages import Client, serving
from tests.support.workers import ROOT

FORM = {"ticket": "t", "param.item_ids": "1"}


def routes(console):
    for route in console.app.routes:
        if isinstance(route, Route):
            for method in route.methods - {"HEAD"}:
                yield method, route.path.format(name="chosen", request="0" * 16)


def roles_for(path):
    if path == "/metrics":
        return {"engineer", "monitor"}
    return {"operator"} if path.startswith("/operator") else {"engineer"}


def test_every_route_is_closed_to_no_role_and_to_the_wrong_role(console, table):
    table.fill(3)
    clients = {role: console.client("Sam", role) for role in ("engineer", "operator", "monitor")}
    clients[None] = console.client()
    assert len(list(routes(console))) > 20
    for method, path in routes(console):
        for role in clients.keys() - roles_for(path):
            answer = clients[role].request(method, path, data=FORM)
            assert (answer.status_code, "chosen" in answer.text) == (403, False), (role, method, path)
    assert console.requests() == []
    for method, path in routes(console):
        for role in roles_for(path):
            answer = clients[role].request(method, path, data=FORM)
            assert answer.status_code in {200, 400, 404, 409}, (role, method, path)
    assert console.requests()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_every_post_refuses_another_origin(console, table, headers):
    table.fill(3)
    for path in (path for method, path in routes(console) if method == "POST"):
        client = console.operator if "operator" in roles_for(path) else console.engineer
        page = client.send_form(path, FORM, headers=headers)
        assert (page.status, "another site" in page.text) == (403, True), path
    assert console.requests() == []


def test_no_get_changes_anything(console, table):
    table.fill(3)
    for _, path in routes(console):
        client = console.operator if "operator" in roles_for(path) else console.engineer
        assert client.open(path, **FORM).status in {200, 404, 405}
    assert console.requests() == []


@pytest.mark.parametrize("answer", [True, "engineer", ("Sam", "engineer")])
def test_only_a_person_opens_a_gate(url, answer):
    defs = build_definitions(tasks.ALL, database=DatabaseResource(url=url))
    with serving(create_console(defs, authenticate=lambda _: answer)) as address, Client(address) as client:
        assert client.open("/").status == 403


def test_authenticate_may_be_async(url, table):
    async def authenticate(_request):
        return Person("Sam", "engineer")

    defs = build_definitions(tasks.ALL, database=DatabaseResource(url=url))
    with serving(create_console(defs, authenticate=authenticate)) as address, Client(address) as client:
        assert "Sam" in client.open("/").text


@pytest.mark.parametrize("given", [("", "engineer"), ("Sam", "admin"), ("Sam", "operator", "north")])
def test_a_mistaken_person_is_refused(given):
    with pytest.raises(Refused):
        Person(*given)


def test_a_person_limited_to_tenants_sees_no_other(console, table, url):
    table.fill(2, name=lambda i: ["north", "south"][i - 1])
    run_backfill(tasks.PerShop, url, tenant="south")
    limited = console.client("Sam", "engineer", ["north"])
    for text in (limited.open("/").text, limited.get("/metrics").text):
        assert ("north" in text, "south" in text, "private" in text) == (True, False, False)
    assert limited.open("/backfills/per_shop", tenant="south").status == 404


def test_it_works_under_a_prefix(start_console, table):
    table.fill(3)
    console = start_console(prefix="/admin/data fixes")
    home = console.operator.open("/admin/data fixes/operator")
    check = home.follow("chosen items").press("Check how many match", {"param.item_ids": "1"})
    pages = [home, check, check.press("Run"), console.engineer.open("/admin/data fixes")]
    pages.append(pages[-1].follow("chosen"))
    for page in pages:
        assert page.status == 200
        for element in page.elements:
            for address in filter(None, map(element.get, ["href", "src", "action", "formaction"])):
                assert address.startswith(("/admin/data%20fixes/", "#"))
                assert "static" not in address or page.client.get(address).status_code == 200


def test_pages_allow_nothing_inline_or_from_elsewhere(console):
    for page in (console.engineer.open("/"), console.client().open("/"), console.operator.open("/nowhere")):
        policy = page.response.headers["content-security-policy"]
        assert set(re.findall("'(.+?)'", policy)) == {"none", "self"}
        assert "frame-ancestors 'none'" in policy


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    for call in (lambda: create_console(None, authenticate=print), lambda: serve(None)):
        with pytest.raises(Refused, match=re.escape("backfill-dagster[console]")):
            call()


@contextmanager
def standalone(url):
    script = (
        "import sys; from backfill_dagster import DatabaseResource, build_definitions\n"
        "from backfill_dagster.console import serve; from tests.console.tasks import ALL\n"
        "serve(build_definitions(ALL, database=DatabaseResource(url=sys.argv[1])), port=0)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, url], cwd=ROOT, stdout=subprocess.PIPE, text=True
    ) as run:
        try:
            yield [run.stdout.readline().split()[1] for _ in range(2)]
        finally:
            run.send_signal(signal.SIGINT)
    assert run.returncode == 0


def test_standalone_each_secret_link_opens_its_own_gate(url, table, monkeypatch):
    table.fill(3)
    monkeypatch.setenv("BACKFILL_METRICS_TOKEN", "scrape")
    with standalone(url) as (for_engineer, for_operator):
        address = for_engineer.partition("/enter")[0]
        assert address.startswith("http://127.0.0.1:")
        with (
            Client(address) as client,
            Client(address, headers={"Authorization": "Bearer scrape"}) as scraper,
        ):

            def statuses(client):
                return [client.get(path).status_code for path in ("/", "/operator", "/metrics")]

            assert statuses(client) == [403, 403, 403]
            assert statuses(scraper) == [403, 403, 200]
            assert {client.open("/enter", key=key).status for key in ("", "é", for_engineer[-31:])} == {403}
            assert client.open(for_operator).press("Continue", {"name": " "}).status == 400
            assert "Zoë (operator)" in client.open(for_operator).press("Continue", {"name": "Zoë"}).text
            assert statuses(client) == [403, 200, 403]
            assert "Dashboard" in client.open(for_engineer).press("Continue", {"name": "Sam"}).text
            assert statuses(client) == [200, 200, 200]
        with pytest.raises(Refused, match="Cannot listen"):
            serve(None, port=int(address.rpartition(":")[2]))
