"""A run that goes on with other code says up to which key the earlier code ran."""

import dagster as dg
import pytest
import sqlalchemy as sa

from backfill_dagster import run_backfill
from backfill_dagster.engine.code_changes import code_digest
from tests.dry_run.test_doctor import findings
from tests.engine.test_effects import retry
from tests.support.items import BumpRows, items
from tests.support.workers import kill_at

SOURCE = """
import functools, re
import sqlalchemy as sa
from backfill_dagster import RowBackfill
from tests.support.items import items

STEP = 1
WANTED = items.c.id > 0

EXTRA = {"item": [0]}
PLAIN = re.compile("it.m")
seen = {}
_CACHE = {}

def bumped(n):
    seen[n] = _CACHE[len(_CACHE)] = PLAIN.match("item")[0]
    return n + STEP + EXTRA["item"][0]

class Bump(RowBackfill):
    name = "bump"
    batch_size = 2

    def collection(self):
        return sa.select(items).where(WANTED, items.c.name.not_in({"a", "b", "c"}))

    @functools.cached_property
    def _factor(self):
        return 1

    def process(self, row):
        '''Adds.'''
        return {"n": bumped(row.n) * self._factor}
"""


def edited(old="", new=""):
    assert old in SOURCE
    exec(SOURCE.replace(old, new), module := {"__name__": "edited"})
    return module["Bump"]


def notes(table):
    found = table.execute("SELECT message FROM backfill_events ORDER BY position")
    return [message.partition(". ")[2] for (message,) in found if "earlier code" in message]


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        ("* self._factor", "+ self._factor", True),
        ("STEP = 1", "STEP = 2", True),
        ("n + STEP", "n - STEP", True),
        ("id > 0", "id > 5", True),
        ('"c"', '"d"', True),
        ("return 1", "return 2", True),
        ("[0]}", "[1]}", True),
        ("it.m", "i..m", True),
        ("seen = {}", "seen = {1: 2}", False),
        ("batch_size = 2", "batch_size = 3", False),
        ("Adds.", "It adds.", False),
        ("class Bump", "# A comment.\n\nclass Bump", False),
    ],
)
def test_the_digest_follows_what_the_code_does(old, new, differs):
    assert (code_digest(edited(old, new)) != code_digest(edited())) == differs


def test_a_run_continues_with_other_code_and_records_where(url, table):
    table.fill(8)
    mended, heard = edited("STEP = 1", "STEP = 2"), []
    run_backfill(edited(), url, max_batches=1)
    run_backfill(edited(), url, max_batches=1)
    assert "ran up to key 4." in run_backfill(mended, url, dry_run=True).dry_run.launch
    assert "ran up to key 4." in findings([mended], url)["bump"].message
    assert notes(table) == []

    run_backfill(mended, url, max_batches=1, subscribers=[heard.append])
    assert run_backfill(mended, url).done

    assert any("ran up to key 4." in event.message for event in heard)
    assert (notes(table), table.column()) == (["The earlier code ran up to key 4."], [1] * 4 + [2] * 4)


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_each_shards_stretch_is_named(url, table):
    table.fill(12)
    run_backfill(edited(), url, shards=2, max_batches=1)
    table.execute("UPDATE backfill_shards SET cursor_key = CASE shard WHEN 0 THEN '[2]' ELSE '[8]' END")
    run_backfill(edited("id > 0", "id > 1"), url)
    assert notes(table) == ["The earlier code ran up to key 2, and after key 6 up to key 8."]


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_the_same_code_in_another_process_is_no_change(url, table):
    from tests.engine.trapped import Rows

    table.fill(30)
    kill_at("after 20", Rows, url)
    assert (run_backfill(Rows, url).done, notes(table)) == (True, [])


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_retry_with_the_mended_code_leaves_the_note(url, table):
    table.fill(10)
    run_backfill(edited("(row.n)", "(row.n // (row.id - 1))"), url, max_batches=3, raise_on_error=False)
    assert retry(edited(), url).failed == 0
    assert run_backfill(edited(), url).done
    assert len(notes(table)) == 1


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_run_that_catches_up_later_has_walked_everything(url, table):
    untouched = sa.select(items).where(items.c.n == 0)

    def filling(step):
        cls = edited("STEP = 1", f"STEP = {step}")
        return type("Fill", (cls,), {"catch_up": True, "collection": lambda _: untouched})

    table.fill(4)
    run_backfill(filling(1), url)
    run_backfill(filling(2), url)
    assert notes(table) == ["The earlier code ran over the whole of its first walk."]


@pytest.mark.parametrize("name", ["_own", "OWN"])
def test_a_tuple_that_forbids_iteration_is_read(name):
    def digest(key):
        return code_digest(type("Own", (BumpRows,), {name: dg.AutomationCondition.cron_tick_passed(key)}))

    assert digest("0 1 * * *") == digest("0 1 * * *") != digest("0 2 * * *")


def test_an_assets_options_are_not_code():
    options = {"group_name": "fixes", "starts_in_any_selection": True}
    assert code_digest(type("Own", (BumpRows,), options)) == code_digest(BumpRows)
