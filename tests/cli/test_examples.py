"""The worked examples in backfills/, through the command line."""

import importlib
from email import message_from_bytes

import pytest
import sqlalchemy as sa
from aiosmtpd.controller import Controller

from backfill_dagster import Refused
from backfills import definitions
from backfills.seed import seed
from tests.cli.conftest import ROOT, Cli, every_database
from tests.support.processes import HOST, free_port


@pytest.fixture
def examples(url, monkeypatch):
    """A function that loads the examples on a small seeded database, with these variables set."""

    def load(**variables):
        monkeypatch.chdir(ROOT)
        for name, value in {"DATABASE_URL": url, "DEMO_SMTP_SERVER": "", **variables}.items():
            monkeypatch.setenv(name, value)
        seed(url, users=200)
        importlib.reload(definitions)
        return Cli()

    return load


def query(engine, sql):
    with engine.begin() as connection:
        result = connection.execute(sa.text(sql))
        return result.all() if result.returns_rows else None


@every_database
def test_every_example_runs(examples, engine):
    cli = examples()
    assert cli.json("run", "user_slugs")["changed"] == 200
    assert cli.json("run", "purge_orders")["changed"] == 4
    assert cli.json("run", "expire_tokens")["changed"] == 10
    assert len(cli.json("run", "order_totals", "--all-tenants")) == 3
    assert "Your refund for order 5" in cli("run", "order_receipts", "--param", "order_ids=1, 5").output
    assert all(entry["done"] for entry in cli.json("list"))

    assert query(engine, "SELECT slug FROM demo_users WHERE id = 7") == [("cafe-customer-7",)]
    assert query(engine, "SELECT count(reset_token) FROM demo_users") == [(10,)]
    assert query(engine, "SELECT count(*), count(receipt_sent_at) FROM demo_orders") == [(16, 1)]
    assert query(engine, "SELECT count(*) FROM demo_order_items") == [(32,)]
    assert query(engine, "SELECT total_cents FROM demo_orders WHERE id < 3 ORDER BY id") == [(750,), (1750,)]


def test_receipts_fail_while_the_mail_server_is_down_and_then_go_out_once(examples):
    received, port = [], free_port()

    class Inbox:
        async def handle_DATA(self, _server, _session, envelope):  # noqa: N802
            received.append(message_from_bytes(envelope.content)["To"])
            return "250 OK"

    cli = examples(DEMO_SMTP_SERVER=f"{HOST}:{port}")
    summary = cli.json("run", "order_receipts", "--param", "order_ids=5", code=1)
    assert (summary["failed"], summary["in_doubt"]) == (1, 0)
    server = Controller(Inbox(), hostname=HOST, port=port)
    server.start()
    try:
        cli("retry-failed", "order_receipts")
        cli("run", "order_receipts", "--param", "order_ids=5, 10")
    finally:
        server.stop()
    assert received == ["customer5@example.com", "customer10@example.com"]


def test_seeding_again_changes_nothing(url, engine):
    seed(url, users=10)
    query(engine, "UPDATE demo_users SET slug = 'kept'")
    assert "seeded already" in seed(url, users=20)
    assert query(engine, "SELECT count(*), count(slug) FROM demo_users") == [(10, 10)]


@every_database
def test_the_seed_leaves_a_strangers_table_alone(url, engine):
    query(engine, "CREATE TABLE demo_orders (id INTEGER PRIMARY KEY)")
    with pytest.raises(Refused, match="demo_orders is not the demo's"):
        seed(url, users=10)
    assert sa.inspect(engine).get_table_names() == ["demo_orders"]
