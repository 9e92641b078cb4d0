"""A retry of failed rows that spans several runs, or that is killed."""

import signal
import subprocess
import sys
import time

import pytest
import sqlalchemy as sa

from backfill_dagster import NotPerformed, run_backfill
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.launch import Launch
from backfill_dagster.spec import LaunchSpec
from tests.engine.test_pipeline import Effects
from tests.engine.test_settling import Ranged
from tests.support.items import ask, notes
from tests.support.waiting import wait_until
from tests.support.workers import ROOT


def retry(cls, url, **settings):
    spec = LaunchSpec(settings=settings, retry_failed=True)
    return ask(lambda target: failed_rows.retry_failed(Launch(target, spec)), cls, url)


@pytest.fixture
def two_runs(url, table):
    """Each has two failed rows."""
    table.fill(4)
    cls = type("Ranged", (Ranged,), {"broken": True})
    for first in (1, 3):
        run_backfill(cls, url, params={"first": first}, raise_on_error=False)
    return cls


def test_a_retry_reports_the_rows_of_every_run(two_runs, url):
    summary = retry(two_runs, url)
    assert (summary.done, summary.processed, summary.failed, summary.total) == (False, 0, 4, 4)
    two_runs.broken = False
    assert retry(two_runs, url).facts() == "bump is done: 4 processed, 4 changed."


def test_max_batches_limits_the_whole_retry(two_runs, url, table):
    two_runs.broken = False
    summary = retry(two_runs, url, max_batches=3)
    assert (table.column(), summary.failed) == ([1, 1, 1, 0], 1)


def test_max_seconds_limits_the_whole_retry(two_runs, url, table, monkeypatch):
    def spend_forty_seconds(_):
        spent.append(40)

    spent, clock = [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(spent))
    two_runs.broken, two_runs.after_batch = False, spend_forty_seconds
    retry(two_runs, url, max_seconds=100, timeout=1000)
    assert table.column() == [1, 1, 1, 0]


class Refuses(Effects):
    def hear(self, what):
        if what == 2:
            raise NotPerformed


KILLED_RETRY = """
import os, signal, sys
from tests.engine.test_retry_runs import Effects, retry
Effects.hear = lambda _, what: str(what) == sys.argv[2] and os.kill(os.getpid(), signal.SIGKILL)
retry(Effects, sys.argv[1], lease_seconds=1)
"""


@pytest.mark.parametrize("point", ["2", "after_batch"])
def test_the_batch_of_a_killed_retry_is_ended_before_the_run_is_done(point, url, table):
    table.fill(3)
    run_backfill(Refuses, url, raise_on_error=False)
    table.execute(notes.delete())
    killed = subprocess.run([sys.executable, "-c", KILLED_RETRY, url, point], cwd=ROOT, check=False)
    assert killed.returncode == -signal.SIGKILL
    wait_until(lambda: not ask(control.status, Refuses, url).workers)
    if point == "2":
        assert ask(failed_rows.confirm_doubts, Refuses, url, "ada") == 1
    else:
        run_backfill(Refuses, url)
    assert ask(control.status, Refuses, url).done
    assert table.execute(sa.select(notes.c.text).order_by(notes.c.id)) == [("before",), ("after",)]
