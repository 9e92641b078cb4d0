"""Applications on other libraries end as the reference loop does, through a kill and failing rows."""

import subprocess
import sys

import pytest
import sqlalchemy as sa
from flask_sqlalchemy.track_modifications import models_committed

from backfill_dagster import BackfillError, EffectBackfill, run_backfill
from tests.engine.applications import FAILING, ROWS, with_flask, with_sqlmodel
from tests.engine.applications.with_flask import Log, User, create_app, db
from tests.support import engine_for
from tests.support.items import backfill
from tests.support.workers import ROOT, Worker, kill_at

GOOD = ROWS - len(FAILING)


def read(url, *queries):
    engine = engine_for(url, poolclass=sa.NullPool)
    with engine.connect() as connection:
        return [connection.exec_driver_sql(query).all() for query in queries]


@pytest.fixture
def reference_url(url, new_database):
    return new_database(sa.make_url(url).get_backend_name())


@pytest.mark.parametrize(
    ("application", "queries"),
    [
        (with_flask, ["SELECT * FROM users ORDER BY id", "SELECT text FROM logs ORDER BY id"]),
        (with_sqlmodel, ["SELECT * FROM hero ORDER BY id", "SELECT hero_id FROM award ORDER BY id"]),
    ],
    ids=["flask", "sqlmodel"],
)
def test_models_that_use_their_own_session(application, queries, url, reference_url, monkeypatch):
    monkeypatch.setenv("APPLICATION_URL", url)
    for each in (url, reference_url):
        application.prepare(each)
    application.reference_loop(reference_url)
    kill_at(15, application.Job, url, batch_size=10)
    summary = run_backfill(application.Job, url, raise_on_error=False)
    assert (summary.processed, summary.failed) == (GOOD, len(FAILING))
    found = read(url, *queries)
    assert found == read(reference_url, *queries)
    assert len(found[1]) == GOOD


def test_continuum_keeps_a_version_and_a_transaction_for_each_row(url, reference_url):
    job = type("Job", (), {"__module__": "tests.engine.applications.with_continuum"})
    script = f"from {job.__module__} import *; prepare({url!r}); prepare(url := {reference_url!r})"
    subprocess.run([sys.executable, "-c", f"{script}; reference_loop(url)"], cwd=ROOT, check=True)
    kill_at(15, job, url, batch_size=10)
    with Worker(job, url) as worker:
        summary = worker.result()
    assert (summary["processed"], summary["failed"]) == (GOOD, len(FAILING))
    queries = [
        "SELECT * FROM articles ORDER BY id",
        "SELECT id, n, operation_type, end_transaction_id FROM articles_version ORDER BY transaction_id",
        "SELECT count(DISTINCT transaction_id) FROM articles_version",
    ]
    found = read(url, *queries)
    assert found == read(reference_url, *queries)
    assert (len(found[1]), found[2]) == (GOOD, [(GOOD,)])


def test_continuum_keeps_versions_for_the_other_kinds_and_none_in_a_dry_run(url):
    script = f"from tests.engine.applications.with_continuum import *; prepare({url!r})"
    subprocess.run([sys.executable, "-c", f"{script}; run_the_other_kinds({url!r})"], cwd=ROOT, check=True)
    assert read(url, "SELECT n, count(*) FROM articles_version GROUP BY n ORDER BY n") == [
        [(1, GOOD), (2, GOOD)]
    ]
    assert read(url, "SELECT count(DISTINCT transaction_id) FROM articles_version WHERE n = 2") == [[(GOOD,)]]


def on_flask(url, handler, *kind, config=(), **attributes):
    with_flask.prepare(url)
    app = create_app(url, **dict(config))
    attributes = {"session_factory": db.session, "app_context": app.app_context} | attributes
    return backfill(sa.select(User), handler, *kind, **attributes)


def test_the_dry_run_sees_what_flask_models_do(sqlite_url):
    report = run_backfill(
        on_flask(sqlite_url, lambda _, user: user.make_slug()), sqlite_url, dry_run=True
    ).dry_run
    assert all(sample.changes and sample.other_writes for sample in report.samples)
    assert report.samples
    assert read(sqlite_url, "SELECT * FROM logs") == [[]]


def test_flask_alone_keeps_the_fast_lane(sqlite_url):
    cls = on_flask(sqlite_url, lambda _, user: db.session.add(Log(text=user.name)))
    assert run_backfill(cls, sqlite_url, dry_run=True).dry_run.lane.name == "fast"
    run_backfill(cls, sqlite_url)
    assert read(sqlite_url, "SELECT count(*) FROM logs") == [[(ROWS,)]]


@pytest.mark.parametrize("concurrency", [1, 4])
def test_each_call_of_an_effect_has_the_context_and_its_own_session(url, concurrency):
    def perform(self, user):
        assert db.session() is self.session
        user.slug = with_flask.current_app.name
        db.session.add(Log(text=str(user.id)))
        user.save()

    run_backfill(on_flask(url, perform, EffectBackfill), url, concurrency=concurrency)
    assert (
        read(url, "SELECT count(DISTINCT text) FROM logs", "SELECT count(slug) FROM users") == [[(ROWS,)]] * 2
    )


def test_every_hook_has_the_context(sqlite_url):
    seen = set()

    def hook(name, answer=None):
        def call(self, *_):
            seen.add(name)
            assert with_flask.current_app.config["JOINER"]
            if name not in {"on_row_failed", "batch_size"}:
                assert db.session() is self.session
            seen.add(f"{name} passed")
            return answer

        return call

    names = ["guard", "before_run", "before_batch", "after_batch", "after_run", "verify"]
    hooks = {name: hook(name) for name in [*names, "on_row_failed"]} | {"batch_size": hook("batch_size", 30)}
    bad = {3}
    cls = on_flask(sqlite_url, lambda _, user: {"slug": str(1 / (user.id not in bad))}, **hooks)
    run_backfill(cls, sqlite_url, raise_on_error=False)
    bad.clear()
    assert run_backfill(cls, sqlite_url, fresh=True).done
    assert seen == {*hooks, *(f"{name} passed" for name in hooks)}


def test_flasks_signal_tells_of_each_row_once(sqlite_url, monkeypatch):
    monkeypatch.setattr(db, "session", db._make_scoped_session({}))  # The signal's listeners stay on it.
    told = []

    def note(_app, changes):
        told.extend(user.id for user, _ in changes)

    config = {"SQLALCHEMY_TRACK_MODIFICATIONS": True}
    cls = on_flask(sqlite_url, lambda _, user: {"slug": str(1 / (user.id != 7))}, config=config)
    with models_committed.connected_to(note):
        run_backfill(cls, sqlite_url, raise_on_error=False)
    assert told == [key for key in range(1, ROWS + 1) if key != 7]


def test_a_model_that_flask_binds_to_another_database_goes_there(sqlite_url, new_database):
    other = new_database("sqlite")
    rates = db.Table("rates", sa.Column("n", sa.Integer), bind_key="other", extend_existing=True)
    rates.create(engine := engine_for(other, poolclass=sa.NullPool))
    with engine.begin() as connection:
        connection.execute(rates.insert().values(n=5))

    def process(_, user):
        user.slug = str(db.session.scalar(sa.select(rates), bind_arguments={"clause": rates}))

    run_backfill(on_flask(sqlite_url, process, config={"SQLALCHEMY_BINDS": {"other": other}}), sqlite_url)
    assert read(sqlite_url, "SELECT DISTINCT slug FROM users") == [[("5",)]]


@pytest.mark.parametrize("use", [User.make_slug, lambda user: db.session.add(Log(text="never flushed"))])
def test_flask_without_a_session_factory_is_refused(sqlite_url, use):
    cls = on_flask(sqlite_url, lambda _, user: use(user) or {"name": "new"}, session_factory=None)
    with pytest.raises(BackfillError, match=r"second session.*`session_factory`"):
        run_backfill(cls, sqlite_url)
    assert read(sqlite_url, "SELECT * FROM users WHERE name = 'new'") == [[]]


def test_flask_without_a_context_is_refused(sqlite_url):
    cls = backfill(sa.select(User), lambda *_: None, session_factory=db.session)
    with pytest.raises(BackfillError, match="Give the backfill an `app_context`"):
        run_backfill(cls, sqlite_url)
