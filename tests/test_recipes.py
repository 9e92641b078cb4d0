"""Executes the code blocks of docs/recipes.md."""

import importlib
import json
import re
import sys
import threading
from datetime import date
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import dagster as dg
import pytest
import sqlalchemy as sa
from cryptography.fernet import Fernet

from backfill_dagster import run_backfill

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a block: a recipe as `recipes.NAME`, and the last as `recipes_project`."""
    *recipes, project = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    package = tmp_path / "recipes"
    package.mkdir()
    (package / "__init__.py").touch()
    for block in recipes:
        name = re.search(r' name = "(\w+)"', block)[1]
        (package / f"{name}.py").write_text(block)
    (tmp_path / "recipes_project.py").write_text(project)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module
    for name in [name for name in sys.modules if name.startswith("recipes")]:
        del sys.modules[name]


class CrmHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        email = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["email"]
        self.server.calls.append((email, self.headers["Idempotency-Key"]))
        allowed = self.headers["Authorization"] == "Bearer s3cret"
        self.send_response(self.server.statuses.pop(email, 201) if allowed else 401)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(json.dumps({"id": f"crm-{email}"}).encode())


@pytest.fixture
def crm(monkeypatch):
    monkeypatch.setenv("CRM_TOKEN", "s3cret")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), CrmHandler) as server:
        server.calls, server.statuses, server.url = [], {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def seed(engine, table, *values):
    table.metadata.create_all(engine)
    with engine.begin() as connection:
        connection.execute(sa.insert(table).values(values))


def rows(engine, table):
    with engine.connect() as connection:
        return connection.execute(sa.select(table).order_by(table.c.id)).all()


def test_tokens_are_encrypted_with_the_new_key(load, url, engine, monkeypatch):
    recipe = load("recipes.rotate_tokens")
    old, new = Fernet.generate_key(), Fernet.generate_key()
    monkeypatch.setenv("KEY_1", old.decode())
    monkeypatch.setenv("KEY_2", new.decode())
    tokens = [Fernet(old).encrypt(b"old").decode(), Fernet(new).encrypt(b"new").decode(), "damaged", None]
    seed(engine, recipe.accounts, *enumerate(tokens, 1))

    params = {"new_key": "env:KEY_2", "old_key": "env:KEY_1"}
    summary = run_backfill(recipe.RotateTokens, url, params=params, batch_size=2, raise_on_error=False)

    tokens = [row.token for row in rows(engine, recipe.accounts)]
    assert [Fernet(new).decrypt(token) for token in tokens[:2]] == [b"old", b"new"]
    assert tokens[2:] == ["damaged", None]
    assert (summary.changed, summary.failed) == (2, 1)


def test_addresses_are_nested(load, url, engine):
    recipe = load("recipes.nest_address")
    profiles = recipe.Profile.__table__
    untouched = [(2, {"city": "Bern"}), (3, {"theme": "light"})]
    seed(engine, profiles, (1, {"city": "Oslo", "zip": "0150", "theme": "dark"}), *untouched)

    summary = run_backfill(recipe.NestAddress, url, raise_on_error=False)

    nested = {"address": {"city": "Oslo", "zip": "0150"}, "theme": "dark"}
    assert rows(engine, profiles) == [(1, nested), *untouched]
    assert (summary.changed, summary.failed) == (1, 1)


def test_old_orders_move_with_their_items(load, url, engine):
    recipe = load("recipes.archive_orders")
    old, new, taken = date(2023, 12, 31), date(2024, 1, 1), date(2000, 1, 1)
    seed(engine, recipe.orders, (1, old), (2, new), (3, old), (4, old))
    seed(engine, recipe.items, (1, 1, "a"), (2, 1, "b"), (3, 2, "c"), (4, 4, "d"))
    seed(engine, recipe.archived_orders, (4, taken))

    summary = run_backfill(recipe.ArchiveOrders, url, params={"before": "2024-01-01"}, raise_on_error=False)

    assert rows(engine, recipe.orders) == [(2, new), (4, old)]
    assert rows(engine, recipe.items) == [(3, 2, "c"), (4, 4, "d")]
    assert rows(engine, recipe.archived_orders) == [(1, old), (3, old), (4, taken)]
    assert rows(engine, recipe.archived_items) == [(1, 1, "a"), (2, 1, "b")]
    assert (summary.changed, summary.failed) == (2, 1)


def test_comments_are_counted(load, url, engine):
    recipe = load("recipes.count_comments")
    seed(engine, recipe.authors, (1, None), (2, None), (3, None), (4, 9))
    seed(engine, recipe.posts, (1, 1), (2, 1), (3, 2))
    seed(engine, recipe.comments, (1, 1), (2, 1), (3, 2), (4, 3))

    assert run_backfill(recipe.CountComments, url, batch_size=2).done
    assert rows(engine, recipe.authors) == [(1, 3), (2, 1), (3, 0), (4, 9)]


def test_each_customer_is_sent_once(load, url, engine, crm):
    recipe = load("recipes.export_customers")
    seed(engine, recipe.customers, (1, "a", None), (2, "b", None), (3, "c", None), (4, "d", "known"))
    crm.statuses.update(b=422, c=500)

    resources = {"crm": recipe.Crm(url=crm.url)}
    summary = run_backfill(recipe.ExportCustomers, url, resources=resources, raise_on_error=False)

    assert [row.crm_id for row in rows(engine, recipe.customers)] == ["crm-a", None, None, "known"]
    assert (summary.processed, summary.failed, summary.in_doubt) == (1, 1, 1)
    assert sorted(email for email, _ in crm.calls) == ["a", "b", "c"]
    assert len({key for _, key in crm.calls}) == 3


def test_a_customer_that_the_crm_puts_off_is_sent_again(load, url, engine, crm):
    recipe = load("recipes.export_customers")
    seed(engine, recipe.customers, (1, "a", None), (2, "b", None))
    crm.statuses.update(a=429)

    assert run_backfill(recipe.ExportCustomers, url, resources={"crm": recipe.Crm(url=crm.url)}).done
    assert [row.crm_id for row in rows(engine, recipe.customers)] == ["crm-a", "crm-b"]
    assert (len(crm.calls), len(set(crm.calls))) == (3, 2)


def test_invoices_are_copied_into_another_database(load, url, engine, tmp_path, monkeypatch):
    monkeypatch.setenv("WAREHOUSE_URL", f"sqlite:///{tmp_path / 'warehouse.db'}")
    recipe = load("recipes.copy_invoices")
    seed(engine, recipe.invoices, *((i, i * 10) for i in range(1, 8)))
    assert run_backfill(recipe.CopyInvoices, url, batch_size=3, raise_on_error=False).in_doubt == 7

    seed(recipe.warehouse(), recipe.invoices, (2, 0))
    assert run_backfill(recipe.CopyInvoices, url, batch_size=3, fresh=True).done
    assert rows(recipe.warehouse(), recipe.invoices) == rows(engine, recipe.invoices)
    recipe.warehouse().dispose()


def test_a_job_runs_among_a_projects_own_definitions(load, url, engine, crm, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", url)
    monkeypatch.setenv("CRM_URL", crm.url)
    customers = load("recipes.export_customers").customers
    seed(engine, customers, (1, "a", None), (2, "b", None))
    defs = load("recipes_project").defs
    dg.Definitions.validate_loadable(defs)

    result = defs.resolve_job_def("export_customers").execute_in_process()

    assert rows(engine, customers) == [(1, "a", "crm-a"), (2, "b", "crm-b")]
    materialized = {event.asset_key for event in result.get_asset_materialization_events()}
    assert materialized == {dg.AssetKey("export_customers")}
    assert defs.resolve_asset_graph().get(dg.AssetKey("crm_report")).parent_keys == materialized
