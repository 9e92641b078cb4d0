"""Executes docs/int-to-bigint.md with Alembic, beside an application that keeps writing."""

import importlib
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import pytest
from alembic import command
from alembic.config import Config

from backfill_dagster import Refused, run_backfill
from tests.support.waiting import wait_until

PAGE = Path(__file__).parents[1] / "docs" / "int-to-bigint.md"
ENVIRONMENT = """
from alembic import context

with context.config.attributes["engine"].connect() as connection:
    context.configure(connection=connection)
    with context.begin_transaction():
        context.run_migrations()
"""


@pytest.fixture
def upgrade(tmp_path, monkeypatch, engine):
    (tmp_path / "versions").mkdir()
    (tmp_path / "env.py").write_text(ENVIRONMENT)
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        revision = re.search(r'down_revision = "(\w+)"', block)
        (tmp_path / (f"versions/{revision[1]}.py" if revision else "widen_event_ids.py")).write_text(block)
    monkeypatch.syspath_prepend(tmp_path)
    config = Config(attributes={"engine": engine})
    config.set_main_option("script_location", str(tmp_path))
    yield lambda revision: command.upgrade(config, revision)
    sys.modules.pop("widen_event_ids", None)


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_a_primary_key_is_widened_and_no_write_is_lost(url, engine, table, upgrade):
    table.execute("CREATE TABLE events (id serial PRIMARY KEY, hits int NOT NULL DEFAULT 0)")
    expected = dict(
        table.execute("INSERT INTO events (hits) SELECT 0 FROM generate_series(1, 2000) RETURNING *")
    )
    stop, chance = threading.Event(), Random(1)

    def application():
        while not stop.is_set():
            expected.update(table.execute("INSERT INTO events DEFAULT VALUES RETURNING id, hits"))
            chosen = chance.choice(list(expected))
            table.execute(f"UPDATE events SET hits = hits + 1 WHERE id = {chosen}")
            expected[chosen] += 1

    def let_it_write():
        rows = len(expected)
        wait_until(lambda: len(expected) > rows + 3 or writing.done())

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(application)
        try:
            let_it_write()
            upgrade("add_id_new")
            cls = importlib.import_module("widen_event_ids").WidenEventIds
            run_backfill(cls, url, batch_size=200, max_batches=3)
            with pytest.raises(Refused, match="is paused"):
                upgrade("swap_ids")
            let_it_write()
            assert run_backfill(cls, url, batch_size=200).done
            upgrade("swap_ids")
            let_it_write()
        finally:
            stop.set()
        writing.result()

    assert dict(table.execute("SELECT id, hits FROM events")) == expected
    table.execute("SELECT setval('events_id_seq', 2147483647)")
    assert table.execute("INSERT INTO events DEFAULT VALUES RETURNING id") == [(2**31,)]
    primary = "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conname = 'events_pkey'"
    assert table.execute(primary) == [("PRIMARY KEY (id)",)]
