"""What fails on some rows and not on others is theirs, whatever code the server gives it."""

import logging

import pytest
import sqlalchemy as sa

from backfill_dagster import BatchBackfill, EffectBackfill, RowBackfill, run_backfill
from tests.engine.test_awkward_keys import execute, reflect
from tests.engine.test_failures import retry
from tests.support.items import backfill

PRIVATE = "Jane Doe 078-05-1120"
CREATE = "CREATE TABLE walked (id int PRIMARY KEY, s text{})"
CASE = (
    "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS "
    "$$ BEGIN CASE NEW.s WHEN '1' THEN RETURN NEW; END CASE; END $$"
)
TRIGGER = "CREATE TRIGGER t BEFORE UPDATE ON walked FOR EACH ROW "
DEFERRED = "CREATE CONSTRAINT TRIGGER t AFTER UPDATE ON walked INITIALLY DEFERRED "
# Each accepts "1" in column s, and rejects the value that is given here.
TRAPS = {
    "postgresql 20000": (PRIVATE, CREATE.format(""), CASE, TRIGGER + "EXECUTE FUNCTION f()"),
    "postgresql 20000 at commit": (
        PRIVATE,
        CREATE.format(""),
        CASE,
        DEFERRED + "FOR EACH ROW EXECUTE FUNCTION f()",
    ),
    "postgresql 42601": (
        PRIVATE,
        CREATE.format(", q tsquery GENERATED ALWAYS AS (to_tsquery('simple', s)) STORED"),
    ),
    "postgresql 42P01": ("Jane", CREATE.format(" CHECK (s = '1' OR s::regclass IS NULL)")),
    "mysql 1172": (
        PRIVATE,
        CREATE.format(""),
        TRIGGER
        + "BEGIN DECLARE x int; SELECT 1 INTO x FROM (SELECT 1 UNION ALL SELECT 2) d WHERE NEW.s <> '1'; END",
    ),
    "mysql 3751": (PRIVATE, CREATE.format(", KEY ((CAST(s AS UNSIGNED)))")),
    "mysql 3903": ('["Jane"]', CREATE.format(", KEY ((CAST(CAST(s AS JSON) AS UNSIGNED ARRAY)))")),
    "mysql 3907": ('"Jane Doe"', CREATE.format(", KEY ((CAST(CAST(s AS JSON) AS CHAR(5) ARRAY)))")),
    "mysql 1525": (
        PRIVATE,
        CREATE.format(""),
        TRIGGER + "IF NEW.s <> '1' THEN SET @late = NOW() > 'Jane'; END IF",
    ),
    "sqlite SQLITE_ERROR": (
        "Jane:Doe",
        CREATE.format(""),
        "CREATE VIRTUAL TABLE words USING fts5(word)",
        TRIGGER + "BEGIN SELECT * FROM words WHERE words MATCH NEW.s; END",
    ),
}


def trapped(trap, new_database, kind, bad_rows):
    url, (bad, *schema) = new_database(trap.split()[0]), TRAPS[trap]
    execute(url, *schema, "INSERT INTO walked (id) VALUES " + ", ".join(f"({i})" for i in range(1, 21)))
    table = sa.Table(
        "walked", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), sa.Column("s", sa.Text)
    )

    def process(_, row):
        return {"s": bad if row.id in bad_rows else "1"}

    def process_batch(_, batch):
        batch.update(s=sa.case((table.c.id.in_(bad_rows), bad), else_="1"))

    return url, backfill(sa.select(table), process_batch if kind is BatchBackfill else process, kind, tries=1)


def assert_nothing_leaked(url, *shown):
    stored = [execute(url, f"SELECT * FROM backfill_{name}") for name in ("runs", "events", "failures")]
    assert "jane" not in repr([stored, shown]).lower()


@pytest.mark.parametrize("trap", TRAPS)
def test_the_row_fails_and_the_rest_go_on(trap, new_database, shared_server, caplog):
    if trap.startswith("mysql 3") and new_database("mysql") and shared_server("mysql").is_mariadb:
        pytest.skip("MariaDB has no functional indexes.")
    caplog.set_level(logging.DEBUG, "backfill")
    url, cls = trapped(trap, new_database, RowBackfill, [1, 7, 8, 20])
    summary = run_backfill(cls, url, raise_on_error=False)
    assert (summary.status, summary.processed, summary.failed) == ("completed", 16, 4)
    assert execute(url, "SELECT id FROM walked WHERE s IS NULL ORDER BY id") == [(1,), (7,), (8,), (20,)]
    for (error,) in execute(url, "SELECT error FROM backfill_failures"):
        assert trap.split()[1] in error
    assert_nothing_leaked(url, summary, caplog.text)


@pytest.mark.parametrize("kind", [RowBackfill, BatchBackfill, EffectBackfill])
def test_every_kind_agrees_with_its_dry_run_and_its_retry(kind, new_database):
    url, cls = trapped("postgresql 42601", new_database, kind, [2])
    report = run_backfill(cls, url, dry_run=True, samples=3).dry_run
    assert [sample.outcome for sample in report.samples] == ["changed", "would fail", "changed"]
    assert not any("would stop" in warning for warning in report.warnings)
    summary = run_backfill(cls, url, raise_on_error=False)
    assert (summary.status, summary.processed, summary.left_over) == ("completed", 19, 1)
    if kind is not EffectBackfill:
        assert retry(cls, url).failed == 1
    assert_nothing_leaked(url, summary, report)


@pytest.mark.parametrize("trap", ["postgresql 42601", "postgresql 42P01", "sqlite SQLITE_ERROR"])
def test_an_error_on_every_row_fails_the_run_and_quotes_none(trap, new_database):
    url, cls = trapped(trap, new_database, RowBackfill, range(21))
    report = run_backfill(cls, url, dry_run=True).dry_run
    assert any("would stop" in warning for warning in report.warnings)
    summary = run_backfill(cls, url, raise_on_error=False)
    assert (summary.status, summary.processed, summary.failed) == ("failed", 0, 0)
    assert_nothing_leaked(url, summary, report)


@pytest.mark.parametrize("kind", [RowBackfill, BatchBackfill, EffectBackfill])
def test_a_rows_text_that_the_server_takes_for_a_name_is_not_stored(kind, url):
    rows = ", ".join(f"({i}, 'jane{i}')" for i in range(6))
    execute(url, CREATE.format(""), f"INSERT INTO walked VALUES {rows}")

    def handle(self, given):
        row = given.rows()[0] if kind is BatchBackfill else given
        self.session.execute(sa.text(f"SELECT {row.s}"))

    summary = run_backfill(backfill(sa.select(reflect(url)), handle, kind), url, raise_on_error=False)
    assert summary.status == "failed"
    assert_nothing_leaked(url, summary)


def test_no_row_is_blamed_for_an_error_that_has_gone_when_others_are_tried(url):
    execute(url, CREATE.format(""), "INSERT INTO walked (id) VALUES (1), (2), (3), (4), (5)")
    seen = set()

    def process(self, row):
        seen.add(row.id)
        self.session.execute(sa.text("SELECT 1" if 2 in seen else "SELECT * FROM being_rebuilt"))
        return {"s": "1"}

    summary = run_backfill(backfill(sa.select(reflect(url)), process), url, batch_size=1)
    assert (summary.done, summary.processed) == (True, 5)


def test_a_deferred_trigger_that_fails_on_every_row_blames_none(new_database):
    url, cls = trapped("postgresql 20000 at commit", new_database, RowBackfill, range(21))
    summary = run_backfill(cls, url, raise_on_error=False)
    assert (summary.status, summary.failed) == ("failed", 0)


def test_a_column_that_is_dropped_during_the_run_blames_no_row(url):
    rows = ", ".join(f"({i}, 0, 0)" for i in range(20))
    execute(
        url, "CREATE TABLE walked (id int PRIMARY KEY, n int, old int)", f"INSERT INTO walked VALUES {rows}"
    )
    cls = backfill(sa.select(reflect(url).c.n), lambda *_: {"n": sa.literal_column("old")})
    run_backfill(cls, url, batch_size=5, max_batches=1)
    execute(url, "ALTER TABLE walked DROP COLUMN old")
    summary = run_backfill(cls, url, raise_on_error=False)
    assert (summary.status, summary.processed, summary.failed) == ("failed", 5, 0)
    assert "old" in summary.stop_reason
