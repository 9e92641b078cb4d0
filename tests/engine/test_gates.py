"""What must wait for a backfill opens only for the right run, and only while its data still passes."""

from datetime import date

import pydantic
import pytest
import sqlalchemy as sa

from backfill_dagster import (
    BackfillError,
    DatabaseResource,
    Ids,
    Refused,
    build_definitions,
    require_done,
    run_backfill,
)
from tests.support.items import BumpBatches, items

on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


class Share(BumpBatches):
    class Params(pydantic.BaseModel):
        percent: int = 100
        note: str = ""

    def collection(self):
        return sa.select(items).where(items.c.id <= self.params.percent)


class Daily(BumpBatches):
    class Params(pydantic.BaseModel):
        day: date
        ids: Ids[int]
        percent: int = 100


class Filled(BumpBatches):
    def collection(self):
        return sa.select(items).where(items.c.n == 0)

    def verify(self):
        return self.session.execute(self.collection()).first() is None


def later_than(earlier):
    return type("Later", (BumpBatches,), {"name": "later", "after": (earlier,)})


def refusal(engine, backfill, **options):
    with engine.connect() as connection:
        try:
            require_done(connection, backfill, **options)
        except Refused as refused:
            return str(refused)
    return None


@on_sqlite
@pytest.mark.parametrize("asked", ["bump", Share])
def test_only_a_run_with_the_default_or_the_named_parameters_counts(url, table, engine, asked):
    table.fill(3)
    run_backfill(Share, url, params={"percent": 1})
    assert "only with other parameters" in refusal(engine, asked)
    assert "only with other parameters" in refusal(engine, asked, params={"percent": 2})
    assert "only with other parameters" in refusal(engine, asked, params={"note": ""})
    assert refusal(engine, asked, params={"percent": 1, "note": ""}) is None
    with pytest.raises(Refused, match="only with other parameters"):
        run_backfill(later_than(Share), url)

    run_backfill(Share, url, params={"percent": 100}, batch_size=1, max_batches=1)
    assert "is paused" in refusal(engine, asked)
    run_backfill(Share, url)
    run_backfill(Share, url, params={"percent": 2})
    assert [refusal(engine, asked), refusal(engine, asked, params={"percent": 100})] == [None, None]
    assert run_backfill(later_than(Share), url).done


@on_sqlite
def test_required_parameters_must_be_named(url, table, engine):
    table.fill(3)
    named = {"day": date(2024, 1, 31), "ids": [3, 1]}
    run_backfill(Daily, url, params=named | {"percent": 1})
    assert "only with other parameters" in refusal(engine, "bump", params=named)
    with pytest.raises(Refused, match="only with other parameters"):
        run_backfill(later_than(Daily), url)

    run_backfill(Daily, url, params=named)
    assert "`params`" in refusal(engine, "bump")
    assert "give day, ids in `params`" in refusal(engine, Daily)
    for asked in ("bump", Daily):
        assert refusal(engine, asked, params=named) is None
        assert refusal(engine, asked, params=named | {"day": "2024-01-31"}) is None
        assert refusal(engine, asked, params=named | {"day": "2024-02-01"})
    assert run_backfill(later_than(Daily), url).done


def test_a_gate_with_the_class_asks_verify_again(url, table, engine):
    table.fill(2)
    run_backfill(Filled, url)
    assert refusal(engine, Filled) is None
    table.fill([3])

    assert "`verify` did not pass" in refusal(engine, Filled)
    with pytest.raises(Refused, match=r"`verify` did not pass.*`catch_up = True`"):
        run_backfill(later_than(Filled), url)
    assert "`verify`" in run_backfill(later_than(Filled), url, dry_run=True).dry_run.refusals[0]
    table.execute(items.update().values(n=1))
    assert refusal(engine, Filled) is None


@on_sqlite
def test_after_gives_verify_the_resources_of_its_own_class(url, table):
    class Audited(BumpBatches):
        required_resource_keys = ("audit",)

        def verify(self):
            return self.resources.audit == "passed"

    table.fill(1)
    resources, later = {"audit": "passed"}, later_than(Audited)
    run_backfill(Audited, url, resources=resources)
    defs = build_definitions([Audited, later], database=DatabaseResource(url=url), resources=resources)
    assert defs.resolve_job_def("later").execute_in_process().success
    assert run_backfill(later, url, resources=resources, fresh=True).done


@on_sqlite
def test_a_run_that_undoes_what_an_earlier_one_verifies_can_be_continued(url, table):
    table.fill(2)
    run_backfill(Filled, url)
    clear = type("Clear", (later_than(Filled),), {"process_batch": lambda _, batch: batch.update(n=0)})
    run_backfill(clear, url, batch_size=1, max_batches=1)
    assert run_backfill(clear, url).done


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_verify_reads_through_the_locks_of_the_migration_and_leaves_it_as_it_was(url, table, engine):
    table.fill(2)
    run_backfill(Filled, url)
    with engine.connect() as connection:
        connection.exec_driver_sql("LOCK TABLE items")
        require_done(connection, Filled)
        connection.execute(items.insert().values(id=3))
        with pytest.raises(Refused, match="`verify` did not pass"):
            require_done(connection, Filled)
        assert connection.exec_driver_sql("SHOW lock_timeout").scalar() == "0"
        connection.exec_driver_sql("ALTER TABLE items ADD COLUMN more int")
        connection.commit()
    assert table.column() == [1, 1, 0]


@on_sqlite
def test_a_failed_verify_names_catch_up_which_then_finishes_the_run(url, table):
    class Raced(Filled):
        def after_run(self):
            self.session.execute(items.insert().values(id=3))

    table.fill(2)
    with pytest.raises(BackfillError, match="`catch_up = True`"):
        run_backfill(Raced, url)
    Raced.catch_up = True
    assert (run_backfill(Raced, url).done, table.column()) == (True, [1, 1, 1])


@on_sqlite
def test_after_accepts_required_values_that_a_launch_would_no_longer_take(url, table):
    class Earlier(BumpBatches):
        class Params(pydantic.BaseModel):
            day: date

    table.fill(1)
    run_backfill(Earlier, url, params={"day": "2024-01-31"})
    Earlier.Params = pydantic.create_model("Params", day=(pydantic.FutureDate, ...), region=(str, ...))
    assert run_backfill(later_than(Earlier), url).done
