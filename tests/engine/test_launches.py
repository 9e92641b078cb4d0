import signal
import threading
from datetime import UTC, datetime, timedelta

import dagster as dg
import pydantic
import pytest
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations

from backfill_dagster import (
    BackfillError,
    EventKind,
    FreezeWindow,
    Refused,
    RowBackfill,
    Status,
    StopCode,
    require_done,
    run_backfill,
)
from backfill_dagster.engine import control
from backfill_dagster.engine.execute import execute
from backfill_dagster.engine.launch import Launch
from backfill_dagster.spec import LaunchSpec
from backfill_dagster.testing import assert_resumable
from tests.support import engine_for
from tests.support.items import BUMPS, BumpBatches, BumpRows, Items, ask, items, target_of
from tests.support.processes import free_port

STOP_SIGNALS = [signal.SIGTERM, signal.SIGINT]


class Add(BumpRows):
    batch_size = 2

    class Params(pydantic.BaseModel):
        amount: int = 1

    def process(self, row):
        return {"n": row.n + self.params.amount}


def test_a_completed_run_is_reported_again_until_fresh(url, table):
    table.fill(3)
    first = run_backfill(Add, url)
    assert run_backfill(Add, url) == run_backfill(Add, url, params={"amount": "1"}) == first
    assert run_backfill(Add, url, fresh=True).run_id != first.run_id
    assert table.column() == [2] * 3


def test_a_new_parameter_with_a_default_changes_no_runs_identity(url, table):
    class Later(Add):
        class Params(pydantic.BaseModel):
            amount: int = 7
            loud: bool = False

    table.fill(3)
    first = run_backfill(Add, url, params={"amount": 1})
    assert run_backfill(Later, url, params={"amount": 1}).run_id == first.run_id


@pytest.mark.parametrize("how", ["fresh", "recurring"])
def test_a_retry_of_a_launch_continues_the_run_that_it_started(how, url, table):
    class Again(Add):
        recurring = how == "recurring"

    table.fill(3)
    run_backfill(Again, url)
    settings = {"fresh": how == "fresh"}
    with target_of(Again, url) as target:
        started = execute(Launch(target, LaunchSpec(settings=settings | {"max_batches": 1}), id="first"))
        for retry in ("second", "third"):
            assert (
                execute(Launch(target, LaunchSpec(settings=settings), id=retry, origin="first")).run_id
                == started.run_id
            )
    assert table.column() == [2] * 3


def test_an_unfinished_run_blocks_other_parameters_and_resume_uses_its_own(url, table):
    table.fill(4)
    paused = run_backfill(Add, url, params={"amount": 5}, max_batches=1)
    assert (paused.status, paused.stop_code, paused.green) == (Status.PAUSED, StopCode.MAX_BATCHES, True)
    with pytest.raises(Refused, match=f"other parameters: {paused.run_id}"):
        run_backfill(Add, url, params={"amount": 6})
    assert run_backfill(Add, url, resume=True).params == {"amount": 5}
    assert table.column() == [5] * 4


def test_a_changed_key_is_refused(url, table):
    class Rekeyed(Add):
        key = ("name",)

    table.fill(4)
    run_backfill(Add, url, max_batches=1)
    with pytest.raises(Refused, match="cursor has no meaning"):
        run_backfill(Rekeyed, url)


@pytest.mark.parametrize(
    ("request_stop", "status"), [(control.pause, "paused"), (control.cancel, "cancelled")]
)
@pytest.mark.parametrize("after_rows", [2, 6])
def test_a_request_stops_after_the_batch_in_flight(request_stop, status, after_rows, url, table):
    table.fill(6)
    events = []

    def subscriber(event):
        events.append(event.kind)
        if event.kind is EventKind.BATCH and sum(table.column()) == after_rows:
            assert ask(request_stop, Add, url, "ada", "checking").requested == status

    summary = run_backfill(Add, url, subscribers=[subscriber], raise_on_error=False)
    assert (summary.status, summary.processed, summary.stopped_by) == (status, after_rows, "ada")
    assert [kind for kind in events if kind in {"paused", "cancelled", "completed"}] == [status]
    with pytest.raises(Refused, match="--fresh" if status == "cancelled" else "backfill resume"):
        run_backfill(Add, url, force=True)
    assert sum(table.column()) == after_rows


def test_a_cancel_between_slices_ends_the_run(url, table):
    table.fill(6)
    run_backfill(Add, url, max_batches=1)
    assert ask(control.cancel, Add, url, "ada").status is Status.CANCELLED
    with pytest.raises(Refused, match="was cancelled"):
        run_backfill(Add, url, resume=True)
    with pytest.raises(Refused, match="nothing to pause"):
        ask(control.pause, Add, url, "ada")
    assert run_backfill(Add, url, fresh=True).done


def test_verify_keeps_a_completed_run_from_being_done(url, table, engine):
    class Verified(Add):
        def verify(self):
            return None if self.session.scalar(sa.select(sa.func.max(items.c.n))) == 1 else "a row is over 1"

    table.fill(2, n=lambda i: i - 1)
    with pytest.raises(BackfillError, match="a row is over 1"):
        run_backfill(Verified, url)
    with engine.connect() as connection, pytest.raises(Refused, match="a row is over 1"):
        require_done(connection, "bump")
    table.execute(items.update().values(n=1))
    assert run_backfill(Verified, url).done
    with engine.connect() as connection:
        require_done(connection, "bump")


def test_an_empty_table_is_done(url, table):
    assert run_backfill(Add, url).done


@pytest.mark.parametrize("cls", BUMPS)
def test_shards_split_skewed_keys_evenly_and_keep_their_ranges(cls, url, table):
    table.fill([*range(1, 31), *range(10**6, 10**6 + 10)])
    run_backfill(cls, url, shards=4, batch_size=3, max_batches=1)
    assert run_backfill(cls, url, shards=2).processed == 40
    assert table.column() == [1] * 40
    assert table.execute("SELECT processed FROM backfill_shards") == [(10,)] * 4


def test_the_row_ceiling_needs_force_only_to_start(url, table):
    table.fill(5)
    with pytest.raises(Refused, match=r"5 rows match, over the ceiling of 4.*--force"):
        run_backfill(Add, url, max_rows=4)
    run_backfill(Add, url, max_rows=4, force=True, max_batches=1)
    assert run_backfill(Add, url, max_rows=4).done


def test_a_slow_count_is_cut_off_and_the_ceiling_still_applies(url, table):
    slow = {
        "sqlite": "(WITH RECURSIVE c(x) AS (SELECT n UNION ALL SELECT x + 1 FROM c WHERE x < 6e5) "
        "SELECT max(x) FROM c) > 0",
        "postgresql": "pg_sleep(0.1 + n) IS NOT NULL",
        "mysql": "SLEEP(0.1 + n) >= 0",
    }[sa.make_url(url).get_backend_name()]

    class SlowFilter(BumpRows):
        count_timeout = 0.2

        def collection(self):
            return sa.select(items).where(sa.text(slow))

    table.fill(600)
    with pytest.raises(Refused, match="Counting was cut off"):
        run_backfill(SlowFilter, url, max_rows=599)
    summary = run_backfill(SlowFilter, url, batch_size=1, max_batches=1)
    assert (summary.total, summary.total_is_estimate, summary.processed) == (600, True, 1)


def test_a_freeze_window_blocks_only_a_new_start(url, table):
    now = datetime.now(UTC)
    window = FreezeWindow(start=(now - timedelta(hours=1)).time(), end=(now + timedelta(hours=1)).time())
    table.fill(4)
    with pytest.raises(Refused, match="deploy freeze"):
        run_backfill(Add, url, freeze_windows=[window])
    run_backfill(Add, url, max_batches=1)
    assert run_backfill(Add, url, freeze_windows=[window]).done


def test_force_passes_neither_the_guard_nor_after_nor_a_migration(url, table, engine):
    class Guarded(Add):
        def guard(self):
            return "the flag is off"

    class Second(Add):
        name, after = "second", (Add,)

    table.fill(2)
    with pytest.raises(Refused, match="the flag is off"):
        run_backfill(Guarded, url, force=True)
    with pytest.raises(Refused, match="runs after bump, which is not done"):
        run_backfill(Second, url, force=True)
    with engine.connect() as connection, Operations.context(MigrationContext.configure(connection)):  # noqa: SIM117
        with pytest.raises(Refused, match="inside an Alembic migration"):
            run_backfill(Add, url, force=True)
    assert table.column() == [0, 0]
    run_backfill(Add, url)
    assert run_backfill(Second, url).done


class Parity(BumpBatches):
    def tenants(self):
        return [0, 1]

    def collection(self):
        return sa.select(items).where(items.c.id % 2 == self.tenant)


def test_tenants_have_their_own_runs_and_all_are_required(url, table, engine):
    table.fill(4)
    for tenant, message in [(None, "needs a tenant"), ("2", "has no tenant '2'")]:
        with pytest.raises(Refused, match=message):
            run_backfill(Parity, url, tenant=tenant)
    assert run_backfill(Parity, url, tenant="1").processed == 2
    for asked in ("bump", Parity):
        with engine.connect() as connection, pytest.raises(Refused, match=r"tenant 0\) has not run yet"):
            require_done(connection, asked)
    run_backfill(Parity, url, tenant=0)
    with engine.connect() as connection:
        require_done(connection, "bump")
    assert table.column() == [1] * 4


def test_a_schema_for_each_tenant_holds_its_data_and_state(postgresql_url):
    class Schemas(BumpBatches):
        def tenants(self):
            return ["acme", "Odd %name", "empty"]

        def tenant_schema(self):
            return self.tenant

        def process_batch(self, batch):
            self.session.execute(sa.text("UPDATE items SET n = n + 1"))

    engine, tables = engine_for(postgresql_url, poolclass=sa.NullPool), {}
    for schema in ["public", "acme", "Odd %name", "empty"]:
        with engine.begin() as connection:
            connection.execute(sa.schema.CreateSchema(schema, if_not_exists=True))
        if schema != "empty":
            tables[schema] = Items(engine.execution_options(schema_translate_map={None: schema}))
            tables[schema].fill(2)
    run_backfill(Schemas, postgresql_url, tenant="Odd %name")
    with pytest.raises(Refused, match="no table items"):
        run_backfill(Schemas, postgresql_url, tenant="empty")
    assert {schema: table.column() for schema, table in tables.items()} == {
        "public": [0, 0],
        "acme": [0, 0],
        "Odd %name": [1, 1],
    }
    assert [schema for schema in tables if sa.inspect(engine).has_table("backfill_runs", schema)] == [
        "Odd %name"
    ]


@pytest.mark.parametrize(
    ("attributes", "settings", "message"),
    [
        ({"name": None}, {}, "needs a name"),
        ({"batchsize": 5}, {}, "Did you mean `batch_size`"),
        ({"retries": 5}, {}, "Did you mean `tries`"),
        ({"before_bach": lambda self: None}, {}, "Did you mean `before_batch`"),
        ({"force": True}, {}, "belongs to a launch"),
        ({"required_resource_keys": "crm"}, {}, "needs a set"),
        ({"key": "id"}, {}, "needs a tuple"),
        ({"batch_size": 0}, {}, "batch_size: Input should be greater"),
        ({"process": lambda self, row: (yield)}, {}, "would never run"),
        ({"freeze_windows": [{"start": "1:00 pm", "end": "14:00"}]}, {}, "freeze_windows"),
        ({"freeze_windows": [{"start": "13:00", "end": "14:00", "timezone": "Mars/Base"}]}, {}, "Mars/Base"),
        ({}, {"sleep": 5}, "Did you mean 'sleep_ms'"),
        ({}, {"batch_size": 2.5}, "batch_size"),
        ({}, {"batch_size": True}, "not True or False"),
        ({}, {"fresh": True, "resume": True}, "choose one"),
    ],
)
def test_bad_classes_and_settings_are_refused(attributes, settings, message, sqlite_url):
    with pytest.raises(Refused, match=message):
        run_backfill(type("Odd", (BumpRows,), attributes), sqlite_url, **settings)


def test_a_missing_handler_is_refused(sqlite_url):
    class Unfinished(RowBackfill):
        name = "unfinished"
        collection = BumpRows.collection

    with pytest.raises(Refused, match="has no `process` method"):
        run_backfill(Unfinished, sqlite_url)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgres://app:hunter2@127.0.0.1:{port}/shop", "Cannot connect to postgresql://app:"),
        ("mysql://app:hunter2@127.0.0.1:{port}/shop", "Cannot connect to mysql://app:"),
        ("mysql://app:a@hunter2@127.0.0.1:{port}/shop", "%40"),
        ("oracle://app:hunter2@127.0.0.1/shop", "not supported"),
        ("hunter2", "cannot be read"),
        ("sqlite:///missing.db", "no SQLite database"),
    ],
)
def test_an_unreachable_database_is_refused_without_its_password(url, message):
    with pytest.raises(Refused, match=message) as refusal:
        run_backfill(BumpRows, url.format(port=free_port()))
    assert "hunter2" not in str(refusal.value)


def test_a_subscribers_error_never_fails_a_run(sqlite_url):
    Items(engine_for(sqlite_url)).fill(2)
    assert run_backfill(BumpRows, sqlite_url, subscribers=[lambda event: 1 / 0]).done


def test_a_run_leaves_no_thread_behind(url, table):
    table.fill(2)
    before = set(threading.enumerate())
    run_backfill(BumpRows, url)
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_assert_resumable_catches_state_kept_in_memory(new_database):
    class Numbering(BumpRows):
        seen = 0

        def process(self, row):
            self.seen += 1
            return {"n": self.seen}

    def seeded():
        Items(engine_for(url := new_database("sqlite"))).fill(5)
        return url

    assert assert_resumable(BumpRows, seeded).processed == 5
    with pytest.raises(AssertionError, match=r"leaves items\.n different"):
        assert_resumable(Numbering, seeded)
    assert assert_resumable(Numbering, seeded, ignore=["items.n"]).done
    with pytest.raises(AssertionError, match="nothing to interrupt"):
        assert_resumable(BumpRows, seeded, batch_size=9)


def test_resume_keeps_the_pace_but_not_the_slice(url, table):
    table.fill(6)
    run_backfill(BumpRows, url, batch_size=1, max_batches=1)
    assert run_backfill(BumpRows, url, resume=True).batches == 6


def test_a_launch_of_a_done_run_says_that_nothing_ran(sqlite_url):
    Items(engine_for(sqlite_url)).fill(1)
    run_backfill(BumpRows, sqlite_url)
    run_backfill(BumpRows, sqlite_url, subscribers=[(events := []).append])
    assert ["nothing runs now" in event.message for event in events] == [True]


def test_dagster_resources_are_set_up_without_an_instance(sqlite_url, monkeypatch):
    class Source(dg.ConfigurableResource):
        label: str

    class Labels(BumpRows):
        required_resource_keys = {"source"}

        def process(self, row):
            return {"name": self.resources.source.label}

    monkeypatch.setenv("LABEL", "resolved")
    (table := Items(engine_for(sqlite_url))).fill(1)
    run_backfill(Labels, sqlite_url, resources={"source": Source(label=dg.EnvVar("LABEL"))})
    assert table.column("name") == ["resolved"]


class AddTwo(Add):
    class Params(pydantic.BaseModel):
        amount: int = 2


def test_a_value_that_is_now_the_default_is_not_the_run_of_the_old_default(url, table):
    table.fill(3)
    first = run_backfill(Add, url)
    assert run_backfill(AddTwo, url).run_id == first.run_id
    second = run_backfill(AddTwo, url, params={"amount": 2})
    assert (second.run_id != first.run_id, table.column()) == (True, [3] * 3)
    for amount, run in [(1, first), (2, second)]:
        assert run_backfill(AddTwo, url, params={"amount": amount}).run_id == run.run_id
    assert table.column() == [3] * 3


def test_an_unfinished_run_is_not_continued_under_a_changed_default(url, table):
    table.fill(4)
    run_backfill(Add, url, max_batches=1)
    with pytest.raises(Refused, match="other parameters"):
        run_backfill(AddTwo, url, params={"amount": 2})
    assert run_backfill(AddTwo, url, params={"amount": 1}).done
    assert table.column() == [1] * 4


@pytest.fixture
def caught():
    """The signals that reach the caller's own handlers."""
    numbers = []
    previous = {n: signal.signal(n, lambda number, _: numbers.append(number)) for n in STOP_SIGNALS}
    yield numbers
    for number, handler in previous.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", STOP_SIGNALS)
@pytest.mark.parametrize(
    ("hook", "settings", "delivered"),
    [
        ("after_batch", {"batch_size": 10}, True),
        ("verify", {}, True),
        ("after_batch", {"dry_run": True}, True),
        ("after_batch", {"batch_size": 1}, False),
    ],
)
def test_a_signal_that_pauses_no_run_reaches_the_caller(
    number, hook, settings, delivered, sqlite_url, caught
):
    def send_once(_self):
        if not sent:
            sent.append(signal.raise_signal(number))
        assert caught == []

    sent = []
    Items(engine_for(sqlite_url)).fill(3)
    cls = type("Signalled", (BumpRows,), {hook: send_once})
    summary = run_backfill(cls, sqlite_url, raise_on_error=False, **settings)
    assert (len(sent), summary.green, caught) == (1, delivered, [number] * delivered)
