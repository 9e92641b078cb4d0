"""Writes the dumps. It uses the internals of release 0.1.0, so copy this folder into a checkout of that:

pytest tests/engine/released_state/record.py
"""

import json
from pathlib import Path

import sqlalchemy as sa

from backfill_dagster import run_backfill
from backfill_dagster.engine import control, failed_rows, queueing
from backfill_dagster.engine.launch import Launch
from tests.engine.released_state import ROWS, Count, Letters, Recalled, file_for
from tests.support.items import ask


def test_record(url, engine, table, monkeypatch):
    monkeypatch.setattr("getpass.getuser", lambda: "ada")
    monkeypatch.setattr("socket.gethostname", lambda: "example")
    for cls in (Letters, Count):
        monkeypatch.setattr(cls, "broken", True)
    table.fill(ROWS)

    run_backfill(Letters, url, params={"greeting": "ahoy"}, batch_size=4, max_batches=1)
    ask(control.pause, Letters, url, "ada")
    ask(lambda target: queueing.enqueue(Launch(target, {}, {"resume": True}, "kim")), Letters, url)

    run_backfill(Recalled, url, batch_size=1, max_batches=1)
    ask(control.cancel, Recalled, url, "ada")
    ask(failed_rows.release_doubts, Recalled, url, "ada")

    assert run_backfill(Count, url, shards=2, batch_size=2, max_batches=1).failed == 1

    metadata = sa.MetaData()
    metadata.reflect(engine)
    dump = {
        name: [row._asdict() for row in table.execute(sa.select(stored).order_by(*stored.primary_key))]
        for name, stored in sorted(metadata.tables.items())
    }
    lines = (
        f"{json.dumps(name)}: [\n" + ",\n".join(f"  {json.dumps(row, default=str)}" for row in rows) + "\n]"
        for name, rows in dump.items()
        if rows
    )
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    file_for(engine).write_text(text.replace(f"{Path.cwd()}/", ""))  # traces name the checkout's folder
