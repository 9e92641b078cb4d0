"""The batch's session has the application's class, listeners and options, and no other may stand in."""

from contextlib import ExitStack, suppress

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster import (
    BackfillError,
    BatchBackfill,
    DatabaseResource,
    EffectBackfill,
    RowBackfill,
    build_definitions,
    run_backfill,
)
from backfill_dagster.engine.execute import execute
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.target import Target
from backfill_dagster.orchestration.catalog import catalog_of
from backfill_dagster.spec import LaunchSpec
from tests.support import engine_for
from tests.support.items import Item, Items, Note, backfill, items, notes

pytestmark = pytest.mark.usefixtures("whole_windows")


def bump(_, item):
    item.n += 1


def bump_all(_, batch):
    for item in batch.rows():
        item.n += 1


KINDS = [(RowBackfill, bump), (BatchBackfill, bump_all), (EffectBackfill, bump)]
each_kind = pytest.mark.parametrize(("kind", "handler"), KINDS, ids=["rows", "batches", "effects"])
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


@pytest.fixture
def maker(url, table):
    table.fill(20)
    engine = engine_for(url, execution_options={})
    yield orm.sessionmaker(engine)
    engine.dispose()


def job(factory, handler, kind=RowBackfill, **attributes):
    return backfill(sa.select(Item), handler, kind, session_factory=factory, **attributes)


@each_kind
def test_an_audit_listener_sees_every_row(url, table, maker, kind, handler):
    @sa.event.listens_for(maker, "before_flush")
    def audit(session, *_):
        session.add_all(Note(item_id=item.id, text=session.info["who"]) for item in session.dirty)

    maker.configure(info={"who": "audit"})
    run_backfill(job(maker, handler, kind), url, batch_size=7)
    assert table.noted() == list(range(1, 21))


def enqueue_after_commit(target, table, store=lambda session: session.info.setdefault("ids", [])):
    """Returns each job's row, with what another connection saw in it."""
    jobs = []

    def gather(session, _):
        store(session).extend(sorted(item.id for item in session.dirty))

    def enqueue(session):
        jobs.extend((key, table.column()[key - 1]) for key in store(session))
        store(session).clear()

    sa.event.listen(target, "after_flush", gather)
    sa.event.listen(target, "after_commit", enqueue)
    sa.event.listen(target, "after_rollback", lambda session: store(session).clear())
    return jobs


@pytest.mark.parametrize(("kind", "handler"), KINDS[:2], ids=["rows", "batches"])
def test_after_commit_comes_once_after_the_real_commit(url, table, maker, kind, handler):
    jobs, tries = enqueue_after_commit(maker, table), []

    def after_batch(_):
        tries.append(1)
        if len(tries) == 2:
            raise ConnectionError("the batch rolls back")

    run_backfill(job(maker, handler, kind, after_batch=after_batch), url, batch_size=7, backoff=[0])
    assert jobs == [(key, 1) for key in range(1, 21)]


@pytest.mark.parametrize("concurrency", [1, 3])
def test_after_commit_follows_each_call_that_commits(url, table, maker, concurrency):
    def perform(self, item):
        item.n += 1
        self.session.commit()
        assert item.id != 5

    jobs = enqueue_after_commit(maker, table)
    run_backfill(job(maker, perform, EffectBackfill), url, concurrency=concurrency, raise_on_error=False)
    assert sorted(jobs) == [(key, 1) for key in range(1, 21) if key != 5]


@on_sqlite
@pytest.mark.parametrize("kept_in", ["info", "an attribute", "a global"])
def test_after_commit_leaves_out_only_the_rows_that_fail(url, table, maker, kept_in):
    class Queueing(orm.Session):
        def __init__(self, **options):
            super().__init__(**options)
            self.ids = []

    def process(self, item):
        item.n += 1
        self.session.flush()
        assert item.id not in {1, 6, 19}

    shared = []
    stores = {"an attribute": [lambda session: session.ids], "a global": [lambda _: shared], "info": []}
    jobs = enqueue_after_commit(Queueing, table, *stores[kept_in])
    assert run_backfill(job(Queueing, process), url, raise_on_error=False).failed == 3
    assert jobs == [(key, 1) for key in range(1, 21) if key not in {1, 6, 19}]


@on_sqlite
def test_a_listener_on_every_session_needs_no_factory(url, table, maker):
    told = []

    def tell(session):
        told.extend((item.id, table.column()[item.id - 1]) for item in session)

    sa.event.listen(orm.Session, "after_commit", tell)
    try:
        run_backfill(job(None, bump), url, dry_run=True)
        run_backfill(job(None, bump), url)
    finally:
        sa.event.remove(orm.Session, "after_commit", tell)
    assert told == [(key, 1) for key in range(1, 21)]


@on_sqlite
@pytest.mark.parametrize("flushes", [False, True])
def test_a_listener_that_the_handler_adds_is_called_once(url, table, maker, flushes):
    told = []

    def process(self, item):
        item.n, key = 1, item.id
        if flushes:
            self.session.flush()
        if key > 2:
            sa.event.listen(
                self.session, "after_commit", lambda _: told.append((key, table.column()[key - 1]))
            )

    run_backfill(job(None, process), url)
    assert told == [(key, 1) for key in range(3, 21)]


@on_sqlite
def test_hooks_commit_with_their_own_jobs_and_pass_on_their_info(url, table, maker):
    def touch(key):
        def hook(self):
            self.session.info["who"] = "hook"
            self.session.get(Item, key).n += 1

        return hook

    def process(self, item):
        item.slug = f"{self.session.info['who']}{item.id}"

    jobs = enqueue_after_commit(maker, table)
    hooks = {"before_run": touch(10), "before_batch": touch(11), "after_run": touch(12)}
    run_backfill(backfill(sa.select(Item).where(Item.id < 3), process, session_factory=maker, **hooks), url)
    assert jobs == [(10, 1), (11, 1), (1, 0), (2, 0), (12, 1)]
    assert table.column("slug")[:2] == ["hook1", "hook2"]


@on_sqlite
def test_what_before_commit_gathers_for_a_hook_reaches_no_row(url, table, maker):
    told = []
    sa.event.listen(
        maker, "before_commit", lambda s: s.info.setdefault("ids", []).extend(i.id for i in s.dirty)
    )
    sa.event.listen(maker, "after_commit", lambda s: told.extend(s.info.pop("ids")))
    run_backfill(job(maker, bump, before_batch=lambda _: None), url)
    assert told == list(range(1, 21))


@on_sqlite
def test_a_commit_listener_that_raises_repeats_no_row(url, table, maker, caplog):
    sa.event.listen(maker, "after_commit", lambda _: 1 / 0)
    assert run_backfill(job(maker, bump), url).done
    assert table.column() == [1] * 20
    assert "An `after_commit` listener failed: ZeroDivisionError" in caplog.text


def hide_deleted(maker):
    @sa.event.listens_for(maker, "do_orm_execute")
    def hide(execution):
        if execution.is_select and not execution.execution_options.get("with_deleted"):
            visible = orm.with_loader_criteria(Item, lambda cls: cls.name != "deleted", include_aliases=True)
            execution.statement = execution.statement.options(visible)


@pytest.mark.parametrize("reads", [True, False])
def test_a_soft_delete_filter_holds_for_the_count_the_read_and_the_delete(url, table, maker, reads):
    table.execute(items.update().where(items.c.id % 5 == 0).values(name="deleted"))
    hide_deleted(maker)
    archived = []

    def archive(_, batch):
        archived.extend(item.id for item in (batch.rows() if reads else ()))
        batch.delete()

    summary = run_backfill(job(maker, archive, BatchBackfill), url, batch_size=6)
    assert (summary.total, summary.processed, len(archived)) == (16, 16, 16 * reads)
    assert table.column("id") == [5, 10, 15, 20]


@on_sqlite
@each_kind
@pytest.mark.parametrize("with_deleted", [False, True])
def test_a_soft_delete_filter_chooses_the_rows_of_each_kind(url, table, maker, kind, handler, with_deleted):
    table.execute(items.update().where(items.c.id > 15).values(name="deleted"))
    hide_deleted(maker)
    select = sa.select(Item).execution_options(with_deleted=with_deleted)
    summary = run_backfill(backfill(select, handler, kind, session_factory=maker), url)
    assert summary.total == summary.processed == sum(table.column()) == (20 if with_deleted else 15)


@on_sqlite
def test_a_scoped_session_hands_out_the_batchs_session_and_then_its_own(url, table, maker):
    scoped = orm.scoped_session(maker)
    before = scoped()

    def process(self, item):
        assert scoped() is self.session
        item.n += 1
        scoped.commit()
        assert table.column()[item.id - 1] == 0
        assert item.id != 4

    run_backfill(job(scoped, process), url, raise_on_error=False)
    assert table.column() == [int(key != 4) for key in range(1, 21)]
    assert scoped() is before


@on_sqlite
def test_the_factorys_options_hold(url, table, maker):
    def process(self, item):
        item.n = 7
        item.slug = f"{item.id}: {self.session.scalar(sa.select(Item.n).where(Item.id == item.id))}"

    maker.configure(autoflush=False)
    run_backfill(job(maker, process), url)
    assert table.column("slug") == [f"{key}: 0" for key in range(1, 21)]


@on_sqlite
def test_only_what_is_known_to_be_safe_keeps_the_fast_lane(url, table, maker):
    class Stamping(orm.Session):
        def commit(self):
            for item in self.dirty:
                item.name = "stamped"
            super().commit()

    def lane(factory):
        return run_backfill(job(factory, bump), url, dry_run=True).dry_run.lane

    assert lane(maker).name == "fast"
    assert "Stamping" in lane(Stamping).reason
    sa.event.listen(maker, "persistent_to_detached", lambda *_: None)
    assert "persistent_to_detached" in lane(maker).reason
    run_backfill(job(Stamping, bump), url)
    assert table.column("name") == ["stamped"] * 20


@on_sqlite
@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"session_factory": orm.Session()}, "needs a `sessionmaker`"),
        ({"app_context": ExitStack()}, "without brackets"),
        ({"app_context": lambda _: None}, "must return a context manager"),
        (
            {
                "session_factory": orm.sessionmaker(
                    sa.create_engine("sqlite://").execution_options(schema_translate_map={None: "a"})
                )
            },
            "schema_translate_map",
        ),
    ],
)
def test_what_cannot_work_is_named(url, table, attributes, message):
    with pytest.raises(BackfillError, match=message):
        run_backfill(backfill(sa.select(Item), bump, **attributes), url)


SECOND = {
    "writes": lambda session: session.execute(notes.insert().values(item_id=20, text="x")),
    "reads the walked table": lambda session: session.get(Item, 20),
    "reads what the batch adds to": lambda session: session.scalar(
        sa.select(sa.func.count()).select_from(notes)
    ),
}


@pytest.mark.parametrize("use", SECOND)
@pytest.mark.parametrize("kind", [RowBackfill, BatchBackfill])
def test_a_second_session_is_refused_even_if_the_handler_catches_that(url, table, maker, kind, use):
    def handler(self, given):
        self.session.add(Note(item_id=1))
        with suppress(Exception), maker.begin() as session:
            SECOND[use](session)
        return {"n": 1} if kind is RowBackfill else given.update(n=1)

    with pytest.raises(BackfillError, match=r"second session.*`session_factory`"):
        run_backfill(job(None, handler, kind), url)
    if use == "writes":
        samples = run_backfill(job(None, handler, kind), url, dry_run=True).dry_run.samples
        assert "`session_factory`" in samples[0].error
    assert (table.column(), table.noted()) == ([0] * 20, [])


def test_other_databases_and_reads_of_other_tables_stay_allowed(url, table, maker, new_database):
    other = engine_for(new_database(sa.make_url(url).get_backend_name()), execution_options={})
    items.create(other)

    def process(_, item):
        with maker() as session, other.begin() as connection:
            item.n = 1 + session.scalar(sa.select(sa.func.count()).select_from(notes))
            connection.execute(items.insert().values(id=item.id))

    assert run_backfill(job(None, process), url).done
    other.dispose()
    assert table.column() == [1] * 20


@on_sqlite
@each_kind
@pytest.mark.parametrize("asks_after_commit", [False, True])
def test_the_end_of_a_transaction_follows_the_real_commit(
    url, table, maker, kind, handler, asks_after_commit
):
    def gather(session, _):
        session.info.setdefault("ids", []).extend(item.id for item in session.dirty)

    def enqueue(session, transaction):
        if transaction.parent is None and session.info.pop("committed", not asks_after_commit):
            jobs.extend((key, table.column()[key - 1]) for key in session.info.pop("ids", ()))

    def after_batch(_):
        tries.append(1)
        if len(tries) == 2:
            raise ConnectionError("the batch rolls back")

    jobs, tries = [], []
    sa.event.listen(maker, "after_flush", gather)
    sa.event.listen(maker, "after_rollback", lambda session: session.info.clear())
    sa.event.listen(maker, "after_transaction_end", enqueue)
    if asks_after_commit:
        sa.event.listen(maker, "after_commit", lambda session: session.info.update(committed=True))
    run_backfill(job(maker, handler, kind, after_batch=after_batch), url, batch_size=7, backoff=[0])
    assert sorted(jobs) == [(key, 1) for key in range(1, 21)]


@pytest.fixture
def billing(new_database):
    table = Items(engine_for(new_database("sqlite"), poolclass=sa.NullPool))
    table.fill(2)
    return table


@on_sqlite
def test_rows_are_not_read_in_one_database_and_written_in_another(table, maker, billing):
    maker.configure(binds={Note: billing.engine})
    for select in (sa.select(items), sa.select(Item)):
        with pytest.raises(BackfillError, match="query to another database"):
            run_backfill(backfill(select, lambda *_: {"n": 1}, session_factory=maker), billing.engine)
    maker.configure(binds={Item: billing.engine})
    run_backfill(job(maker, bump), billing.engine)
    assert (table.column(), billing.column()) == ([0] * 20, [1, 1])


@on_sqlite
def test_the_default_session_carries_no_model_into_another_database(url, table, maker, billing):
    def run(factory, **attributes):
        cls = backfill(sa.select(Item), bump, database="billing", **attributes)
        databases = {"billing": DatabaseResource(url=str(billing.engine.url))}
        defs = build_definitions([cls], databases=databases, session_factory=factory)
        with catalog_of(defs).deployment() as deployment:
            execute(Launch(Target(cls, deployment), LaunchSpec(settings={"fresh": True})))

    with pytest.raises(BackfillError, match="is not bound to 'billing'"):
        run(maker)
    run(maker, session_factory=None)
    run(orm.sessionmaker(maker.kw["bind"], binds={Item: billing.engine}))
    assert (table.column(), billing.column()) == ([0] * 20, [2, 2])
