"""Effects that run at once, in bulk and at the receiver's pace."""

import signal
import threading
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from backfill_dagster import EffectBackfill, NotPerformed, Refused, RetryLater, Status, StopCode, run_backfill
from backfill_dagster.database.keys import encode
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.execute import execute
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.shard import walk
from backfill_dagster.engine.start import start
from backfill_dagster.spec import LaunchSpec
from tests.engine.receivers import IN_FLIGHT, Posts, TrappedBulk, TrappedMail, TrappedNotes, http_receiver
from tests.engine.test_effects import Effect, doubts, inbox, retry, run  # noqa: F401
from tests.support import engine_for
from tests.support.items import Item, Items, Note, ask, backfill, items, notes, statements, target_of
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until
from tests.support.workers import Worker, kill_at

WAIT = 60


@pytest.fixture
def receiver(monkeypatch):
    with http_receiver() as server:
        monkeypatch.setenv("HTTP_PORT", str(server.server_port))
        yield server


def in_bulk(handler, select=None, **attributes):
    methods = {
        "collection": lambda _: sa.select(Item) if select is None else select,
        "perform_batch": handler,
    }
    return type("Bulk", (EffectBackfill,), {"name": "bulk", **methods, **attributes})


def launch(cls, url, settings, **monitor):
    with target_of(cls, url, lag_monitor=SimpleNamespace(**{"lag_seconds": lambda: 0, **monitor})) as target:
        return execute(Launch(target, LaunchSpec({}, settings)))


@pytest.mark.parametrize("point", ["claimed", "sent", "before commit 2", "after commit 2"])
@pytest.mark.parametrize(("cls", "rows"), [(TrappedMail, 1), (TrappedBulk, 3)])
def test_a_kill_with_calls_in_flight_delivers_nothing_twice(cls, rows, point, url, table, receiver, inbox):  # noqa: F811
    table.fill(total := 12 * rows)
    kill_at(point, cls, url)
    wait_until(lambda: ask(control.status, cls, url).status is Status.INTERRUPTED)
    in_doubt = set(map(int, doubts(cls, url)))
    assert 0 < len(in_doubt) <= IN_FLIGHT * rows
    for fresh in (False, True):
        assert run(cls, url, fresh=fresh).in_doubt == len(in_doubt)
    delivered = [int(item) for item, _ in inbox + receiver.received]
    assert len(delivered) == len(set(delivered))
    assert set(delivered) | in_doubt == set(range(1, total + 1))
    assert table.column() == [int(i not in in_doubt) for i in range(1, total + 1)]


def test_a_worker_that_freezes_as_a_call_commits_is_replaced(server_url, inbox):  # noqa: F811
    table = Items(engine_for(server_url, poolclass=sa.NullPool))
    table.fill(12)
    with Worker(TrappedNotes, server_url, at="before commit 1", send="SIGSTOP", lease_seconds=1) as worker:
        worker.frozen()
        summary = run(TrappedNotes, server_url)
        worker.wake()
        assert "taken for dead" in worker.result()["refused"]
    assert sorted(int(item) for item, _ in inbox) == [*range(1, 13)]
    in_doubt = set(map(int, doubts(TrappedNotes, server_url)))
    assert summary.in_doubt == len(in_doubt) >= IN_FLIGHT - 1  # The signal may land just after the commit.
    assert table.noted() == [i for i in range(1, 13) if i not in in_doubt]
    assert table.column() == [int(i not in in_doubt) for i in range(1, 13)]


def test_calls_overlap_and_each_has_its_own_session_and_key(url, table):
    together, keys = threading.Barrier(4, timeout=WAIT), {}

    def action(self, item):
        together.wait()
        keys[item.id] = self.idempotency_key(item)
        assert orm.object_session(item) is self.session
        assert self.session.scalar(sa.select(Item.id).where(Item.id == item.id)) == item.id
        self.session.add(Note(item_id=item.id))

    table.fill(12)
    summary = run(Effect.doing(action, concurrency=4), url)
    assert (summary.done, summary.changed, table.column(), table.noted()) == (
        True,
        12,
        [1] * 12,
        [*range(1, 13)],
    )
    assert len(set(keys.values())) == 12


@pytest.mark.parametrize("code", [StopCode.PAUSED, StopCode.SIGTERM, StopCode.MAX_SECONDS])
def test_a_stop_waits_for_the_calls_in_flight_and_claims_no_more(code, url, table):
    def stop():
        assert (ask(control.status, cls, url).in_doubt, doubts(cls, url)) == (0, [])
        if code is StopCode.PAUSED:
            ask(control.pause, cls, url, "ada")
        elif code is StopCode.SIGTERM:
            signal.raise_signal(signal.SIGTERM)

    together = threading.Barrier(4, stop, WAIT)
    cls = Effect.doing(lambda self, item: together.wait(), concurrency=4)
    table.fill(12)
    summary = run(cls, url, **{"max_seconds": 1e-6} if code is StopCode.MAX_SECONDS else {})
    assert (summary.stop_code, summary.in_doubt, table.column()) == (code, 0, [1] * 4 + [0] * 8)


def test_the_throttle_ends_a_batch_of_calls(url, table, monkeypatch):
    monkeypatch.setattr("backfill_dagster.engine.pacing.SHORTEST_BATCH", 0)
    together = threading.Barrier(4, timeout=WAIT)
    cls = Effect.doing(lambda self, item: together.wait(), concurrency=4)
    table.fill(12)
    summary = launch(cls, url, {}, lag_seconds=lambda: 99 * len(cls.sent), poll_ms=0, lag_timeout=0)
    assert (summary.stop_code, summary.in_doubt, table.column()) == (StopCode.THROTTLE, 0, [1] * 4 + [0] * 8)


def test_a_hung_call_gives_up_its_slot_and_its_locks_and_commits_nothing(url, table):
    release, hung = threading.Event(), []

    def action(self, item):
        if item.id <= 2:
            if item.id == 2:
                self.session.execute(notes.insert().values(item_id=item.id))
            hung.append(threading.current_thread())
            release.wait(WAIT)
            self.session.execute(notes.insert().values(item_id=item.id))

    table.fill(5)
    cls = Effect.doing(action, concurrency=2, timeout=1, lock_timeout=0.2)
    summary = run(cls, url)
    release.set()
    for thread in hung:
        thread.join()
    assert (summary.processed, sorted(doubts(cls, url))) == (3, ["1", "2"])
    assert (table.column(), table.noted()) == ([0, 0, 1, 1, 1], [])


def test_a_receiver_never_sees_its_limit_passed_by_workers_that_share_only_the_database(url, table, receiver):
    def work(shard):
        with target_of(Posts, url) as target:
            walk(Launch(target, spec, id="one"), shard)

    table.fill(45)
    spec = LaunchSpec({}, {"shards": 3, "concurrency": 4, "rate_limit": 20})
    with target_of(Posts, url) as target:
        workers = [
            threading.Thread(target=work, args=[s]) for s in start(Launch(target, spec, id="one")).shards
        ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    arrivals = sorted(receiver.arrivals)
    assert len(arrivals) == len(set(receiver.received)) == 45
    assert all(later - earlier >= 1 for earlier, later in zip(arrivals, arrivals[20:], strict=False))


@pytest.mark.parametrize("settings", [{}, {"concurrency": 4}, {"idempotent": True}])
def test_retry_later_costs_no_try_and_fails_no_row(settings, url, table):
    def action(self, item):
        if item.id in {1, 5} and self.sent.count(item.id) <= 2:
            self.session.add(Note(item_id=item.id))
            raise RetryLater(0)

    table.fill(8)
    cls = Effect.doing(action, tries=1, **settings)
    summary = run(cls, url)
    assert (summary.done, summary.processed, summary.skipped, len(cls.sent)) == (True, 8, 0, 12)
    assert (table.column(), table.noted()) == ([1] * 8, [])


def test_a_receiver_that_keeps_refusing_pauses_the_run_with_its_rows_still_due(url, table):
    together = threading.Barrier(4, timeout=WAIT)

    def action(self, item):
        if self.refusing:
            together.wait()
            if item.id in {1, 5}:
                raise RetryLater(3600, "quota used up") if item.id == 1 else NotPerformed("no address")

    table.fill([2, 4])
    cls = Effect.doing(action, refusing=False, recurring=True)
    run(cls, url)
    table.fill([1, 3, 5, 6])
    cls.refusing = True
    summary = launch(cls, url, {"concurrency": 4}, lag_timeout=0.1)
    assert (summary.stop_code, summary.processed, summary.failed, summary.in_doubt) == (
        StopCode.THROTTLE,
        2,
        1,
        0,
    )
    assert "quota used up" in summary.stop_reason
    cls.refusing = False
    summary = run(cls, url, resume=True)
    assert (summary.processed, summary.skipped, summary.failed) == (3, 2, 1)
    assert (sorted(cls.sent), table.column()) == ([1, 1, 2, 3, 4, 5, 6], [1, 1, 1, 1, 0, 1])


def test_a_failed_row_that_is_put_off_in_a_retry_stays_as_it_was(url, table):
    def action(self, item):
        if self.error:
            raise self.error

    table.fill(2)
    cls = Effect.doing(action, error=NotPerformed("no address"))
    run(cls, url)
    before, cls.error = ask(failed_rows.listed_rows, cls, url, in_doubt=False), RetryLater(3600)
    with target_of(cls, url, lag_monitor=SimpleNamespace(lag_seconds=lambda: 0, lag_timeout=0)) as target:
        assert failed_rows.retry_failed(Launch(target)).failed == 2
    assert ask(failed_rows.listed_rows, cls, url, in_doubt=False) == before
    cls.error = None
    assert (retry(cls, url).done, table.column()) == (True, [1, 1])


@pytest.mark.parametrize("also_adds", [False, True])
def test_each_row_of_a_bulk_call_has_its_own_answer(also_adds, url, table):
    calls = []

    def perform_batch(self, rows):
        calls.append([row.id for row in rows])
        assert len(set(map(self.idempotency_key, rows))) == len(rows)
        table.execute(items.update().values(name="app"))  # No lock is held.
        self.session.add_all([Note(item_id=rows[0].id)] * also_adds)
        for row in rows:
            row.n += 1
        answers = {2: {"slug": "two"}, 3: NotPerformed("no"), 4: TimeoutError(), 5: RetryLater(0)}
        return [answers.get(row.id) if len(calls) == 1 else None for row in rows]

    table.fill(6)
    summary = run(cls := in_bulk(perform_batch, batch_size=5), url)
    assert (summary.processed, summary.failed, doubts(cls, url)) == (4, 1, ["4"])
    assert (calls, table.column(), table.column("slug")[1]) == (
        [[1, 2, 3, 4, 5], [5], [6]],
        [1, 1, 0, 0, 1, 1],
        "two",
    )
    assert table.noted() == [1, 5, 6] * also_adds


@pytest.mark.parametrize(("error", "failed", "in_doubt"), [(TimeoutError, 0, 4), (NotPerformed, 4, 0)])
def test_an_outage_is_not_answered_by_calling_again(error, failed, in_doubt, url, table):
    calls = []

    def perform_batch(self, rows):
        calls.append(len(rows))
        raise error

    table.fill(4)
    summary = run(in_bulk(perform_batch), url)
    assert (calls, summary.failed, summary.in_doubt) == ([4], failed, in_doubt)


def test_only_the_rows_of_a_bulk_call_that_cannot_be_saved_are_in_doubt(url, table):
    def perform_batch(self, rows):
        table.execute(items.update().where(items.c.id == 2).values(n=7))
        rows[3].doc["sent"] = True
        return [{"n": 1000 if row.id == 3 else 1} for row in rows]

    table.fill(4, doc={})
    cls = in_bulk(perform_batch, sa.select(items))
    assert (run(cls, url).processed, sorted(doubts(cls, url))) == (2, ["2", "3"])
    assert (table.column(), table.column("doc")[3]) == ([1, 7, 0, 1], {"sent": True})


def test_a_bulk_call_that_answers_for_too_few_rows_stops_the_run(url, table):
    table.fill(4)
    with pytest.raises(Refused, match="an entry for each of its 2 rows") as refusal:
        run_backfill(in_bulk(lambda self, rows: [None], batch_size=2), url)
    assert refusal.value.summary.in_doubt == 2
    with pytest.raises(Refused, match="both `perform` and `perform_batch`"):
        run_backfill(in_bulk(lambda self, rows: None, perform=lambda self, row: None), url)


def test_idempotent_rows_share_their_claims_until_a_call_needs_its_own(url, table):
    def action(self, item):
        if item.id == 100:
            self.session.add(Note(item_id=item.id))
        if item.id == 150 and self.sent.count(150) == 1:
            raise TimeoutError

    table.fill(300)
    cls = Effect.doing(action, idempotent=True)
    with statements() as sent:
        summary = run(cls, url)
    assert (summary.done, summary.processed, table.column(), table.noted()) == (True, 300, [1] * 300, [100])
    assert cls.sent == [*range(1, 301), 150]
    assert sum("INSERT INTO backfill_ledger" in statement for statement in sent) < 100


@pytest.mark.parametrize("deliver", [True, False])
@pytest.mark.parametrize("writes", [True, False])
def test_a_commit_that_is_cut_in_the_middle_of_a_run_repeats_nothing(writes, deliver, server_url):
    def action(self, item):
        self.session.add_all([Note(item_id=item.id)] * writes)
        if item.id == 30:
            cuts.append(proxy.cut_at_commit(after=b"UPDATE backfill_ledger", deliver=deliver))

    table, cls, cuts = Items(engine_for(server_url, poolclass=sa.NullPool)), Effect.doing(action), []
    table.fill(35)
    with Proxy(server_url) as proxy:
        summary = run(cls, proxy.url, batch_size=100)
    lost = int(writes and not deliver)
    assert (cuts[0].is_set(), cls.sent, summary.in_doubt) == (True, [*range(1, 36)], lost)
    assert summary.processed == sum(table.column()) == 35 - lost


def test_what_a_select_writes_commits_with_the_confirmation(server_url):
    table = Items(engine_for(server_url, poolclass=sa.NullPool))
    head, body = (
        "CREATE FUNCTION note(k int) RETURNS int",
        "BEGIN INSERT INTO notes (item_id, text) VALUES (k, ''); RETURN 1; END",
    )
    on_postgresql = server_url.startswith("postgresql")
    table.execute(
        f"{head} LANGUAGE plpgsql AS $$ {body} $$" if on_postgresql else f"{head} DETERMINISTIC {body}"
    )
    table.fill(3)

    def action(self, item):
        self.session.execute(sa.select(sa.func.note(item.id)))
        assert item.id != 2

    assert (run(Effect.doing(action), server_url).in_doubt, table.noted()) == (1, [1, 3])


def test_what_a_raw_cursor_writes_commits_with_the_confirmation(url, table):
    def perform(self, row):
        self.session.connection().connection.cursor().execute(f"UPDATE items SET n = 1 WHERE id = {row.id}")
        assert row.id != 2

    table.fill(3)
    assert (run(backfill(sa.select(items), perform, EffectBackfill), url).in_doubt, table.column()) == (
        1,
        [1, 0, 1],
    )


class Base(orm.DeclarativeBase):
    pass


class Agent(Base):
    __tablename__ = "agents"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    calls = orm.mapped_column(sa.Integer, default=0)
    parcels = orm.relationship("Parcel", overlaps="agent")


class Parcel(Base):
    __tablename__ = "parcels"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    kind = orm.mapped_column(sa.String(10))
    status = orm.mapped_column(sa.Integer, default=0)
    agent_id = orm.mapped_column(sa.ForeignKey(Agent.id))
    agent = orm.relationship(Agent, overlaps="parcels")
    __mapper_args__ = {"polymorphic_on": kind, "polymorphic_identity": "parcel"}


class Gift(Parcel):
    __tablename__ = "gifts"
    id = orm.mapped_column(sa.ForeignKey(Parcel.id), primary_key=True)
    card = orm.mapped_column(sa.Integer, default=0)
    __mapper_args__ = {"polymorphic_identity": "gift"}


def handing_over(session, parcel):
    agent = session.get(Agent, 3)
    agent.parcels.append(parcel)


def flushing(session, parcel):
    parcel.status = 3
    session.flush()


@pytest.mark.parametrize("meanwhile", [True, False])
@pytest.mark.parametrize(
    ("selected", "column", "change"),
    [
        (Parcel.id, Parcel.status, lambda session, row: {"status": 3}),
        (Parcel, Parcel.status, flushing),
        (Parcel, Parcel.agent_id, lambda session, row: setattr(row, "agent", session.get(Agent, 3))),
        (Parcel, Parcel.agent_id, handing_over),
        (Parcel, Gift.card, lambda session, row: setattr(row, "card", 3)),
        (Gift, Gift.card, lambda session, row: setattr(row, "card", 3)),
        (Parcel, Agent.calls, lambda session, row: setattr(row.agent, "calls", 3)),
    ],
)
def test_no_write_of_the_applications_is_lost(selected, column, change, meanwhile, url, engine):
    def perform(self, row):
        getattr(row, "agent", None)
        with engine.begin() as application:
            application.execute(
                stored.table.update().where(stored.table.c.id == int(meanwhile)).values({stored: 2})
            )
        return change(self.session, row)

    stored = column.property.columns[0]
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session, session.begin():
        session.add_all([Agent(id=2), Agent(id=3), Gift(id=1, agent=Agent(id=1))])
    summary = run(backfill(sa.select(selected), perform, EffectBackfill), url)
    with engine.connect() as connection:
        value = connection.scalar(sa.select(stored).where(stored.table.c.id == 1))
    assert (value, summary.in_doubt) == ((2, 1) if meanwhile else (3, 0))


def test_an_expression_never_conflicts_and_a_deletion_does(url, table):
    def perform(self, item):
        table.execute(items.update().where(items.c.id == item.id, items.c.id < 3).values(n=5))
        if item.id == 1:
            item.n = Item.n + 1
        else:
            self.session.delete(item)

    table.fill(3)
    cls = backfill(sa.select(Item), perform, EffectBackfill)
    assert (run(cls, url).processed, doubts(cls, url), table.column()) == (2, ["2"], [6, 5])


def test_claims_count_in_whichever_order_the_key_has_its_columns(url, engine):
    sent = []

    def over(order):
        columns = (sa.Column(name, sa.Integer, primary_key=True, autoincrement=False) for name in order)
        pairs = sa.Table("pairs", sa.MetaData(), *columns)
        return pairs, backfill(
            sa.select(pairs), lambda self, row: sent.append((row.a, row.b)), EffectBackfill
        )

    pairs, rows = over("ab")[0], [(a, b) for a in range(3) for b in range(3)]
    with engine.begin() as connection:
        pairs.create(connection)
        connection.execute(pairs.insert().values(rows))
    run(over("ab")[1], url, batch_size=3, max_batches=1)
    assert run(over("ba")[1], url, fresh=True, batch_size=3, max_batches=2).skipped == 2
    assert run(over("ab")[1], url, fresh=True).skipped == 7
    assert sorted(sent) == rows


def test_a_random_filter_is_refused(url, table):
    table.fill(50)
    chance = sa.func.rand() if url.startswith("mysql") else sa.func.random()
    with pytest.raises(Refused, match="filter is random"):
        run_backfill(backfill(sa.select(Item).where(chance < 0.9), lambda *_: None, EffectBackfill), url)


def test_a_dry_run_shows_bulk_calls_and_allows_for_the_rate_limit(url, table, receiver):
    table.fill(30)
    report = run_backfill(TrappedBulk, url, dry_run=True, rate_limit=0.5).dry_run
    assert [sample.outcome for sample in report.samples] == ["changed"] * 5
    assert ([effect.total for effect in report.side_effects], receiver.received) == ([10], [])
    assert report.duration.seconds >= 20
    assert run_backfill(Posts, url, dry_run=True, rate_limit=0.5).dry_run.duration.seconds >= 60
    assert table.column() == [0] * 30


def test_answers_follow_a_list_that_the_handler_has_sorted(url, table):
    def refuse_first_row(self, rows):
        rows.sort(key=lambda row: -row.id)
        return [NotPerformed("no") if row.id == 1 else {"n": row.id} for row in rows]

    table.fill(4)
    assert run(in_bulk(refuse_first_row), url).failed == 1
    assert table.column() == [0, 2, 3, 4]


def test_a_refused_row_that_was_flushed_is_not_committed(url, table):
    def mark_then_refuse(self, rows):
        for row in rows:
            row.n = 1
        self.session.flush()
        return [NotPerformed("no") if row.id == 1 else None for row in rows]

    table.fill(3)
    summary = run(in_bulk(mark_then_refuse, sa.select(Item).where(Item.n == 0)), url)
    assert (summary.failed, summary.in_doubt, table.column()) == (1, 2, [0, 0, 0])


def test_a_row_that_cannot_be_loaded_fails_alone_in_its_call(url, table):
    typed = sa.table(
        "items", sa.column("id"), sa.column("n"), sa.column("name", sa.Enum("item", native_enum=False))
    )
    table.fill(5, name=lambda i: "other" if i == 3 else "item")
    summary = run(in_bulk(lambda self, rows: [{"n": 1}] * len(rows), sa.select(typed)), url)
    assert (summary.failed, summary.in_doubt, table.column()) == (1, 0, [1, 1, 0, 1, 1])


def test_an_object_is_locked_again_after_a_savepoint_has_freed_it(postgresql_url):
    table = Items(engine_for(postgresql_url, poolclass=sa.NullPool))
    table.fill(1)
    table.execute(notes.insert().values(id=1, item_id=1))

    def perform(self, item):
        savepoint, note = self.session.begin_nested(), self.session.get(Note, 1)
        note.text = "tried"
        self.session.flush()
        savepoint.rollback()
        assert note.text == "note"
        table.execute(notes.update().values(text="theirs"))
        note.text = "ours"

    assert run(backfill(sa.select(Item), perform, EffectBackfill), postgresql_url).in_doubt == 1
    assert table.execute("SELECT text FROM notes") == [("theirs",)]


QUICK = 30  # By this row, quick calls are claimed and loaded as the one before is settled.


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("backfill_dagster.engine.batches.dispatcher.QUICK_SECONDS", WAIT)


def test_a_pause_among_quick_calls_claims_no_more(url, table, quick):
    cls = Effect.doing(lambda self, item: item.id == QUICK and ask(control.pause, cls, url, "ada"))
    table.fill(40)
    summary = run(cls, url, batch_size=100)
    assert (summary.stop_code, summary.processed, summary.in_doubt) == (StopCode.PAUSED, QUICK, 0)
    assert (cls.sent, sum(table.column())) == ([*range(1, QUICK + 1)], QUICK)


def test_a_worker_that_loses_its_shard_among_quick_calls_commits_no_more(url, table, quick):
    def action(self, item):
        if item.id == QUICK:
            table.execute("UPDATE backfill_shards SET epoch = epoch + 1")

    table.fill(40)
    with pytest.raises(Refused, match="taken for dead"):
        run_backfill(cls := Effect.doing(action), url, batch_size=100)
    assert (cls.sent[-1], sum(table.column())) == (QUICK, QUICK - 1)
    assert table.execute("SELECT count(*) FROM backfill_ledger") == [(QUICK,)]


@pytest.mark.parametrize("selected", [Item, items])
def test_quick_calls_see_current_rows_and_keep_the_applications_writes(selected, url, table, quick):
    def perform(self, row):
        if row.id == QUICK:
            table.execute(items.update().where(items.c.id == QUICK).values(name="ITEM"))
            table.execute(items.update().where(items.c.id == QUICK + 1).values(n=5))
            table.execute(items.update().where(items.c.id == QUICK + 2).values(n=99))
        if row.id in {QUICK + 4, QUICK + 5}:
            self.session.execute(notes.insert().values(item_id=row.id))
            assert row.id == QUICK + 4
        return {"n": row.n + 1, "name": "sent"}

    table.fill(40, name="item")
    cls = backfill(sa.select(selected).where(items.c.n < 99), perform, EffectBackfill)
    with statements() as sent:
        run(cls, url, batch_size=100)
    assert (doubts(cls, url), table.noted()) == ([str(QUICK), str(QUICK + 5)], [QUICK + 4])
    assert table.column()[QUICK - 2 : QUICK + 6] == [1, 0, 6, 99, 1, 1, 0, 1]
    assert table.column("name")[QUICK - 1] == "ITEM"
    assert any("calls_held_until" in statement and "cursor_key=" in statement for statement in sent)


def test_a_row_that_cannot_be_loaded_among_quick_calls_fails_alone(url, table, quick):
    typed = sa.table(
        "items", sa.column("id"), sa.column("n"), sa.column("name", sa.Enum("item", native_enum=False))
    )
    table.fill(40, name=lambda i: "other" if i == QUICK else "item")
    summary = run(backfill(sa.select(typed), lambda self, row: {"n": 1}, EffectBackfill), url, batch_size=100)
    assert (summary.processed, summary.failed, summary.in_doubt) == (39, 1, 0)


def test_text_keys_are_listed_whole_when_many_are_claimed_at_once(url, engine):
    words = sa.Table("words", sa.MetaData(), sa.Column("word", sa.String(40), primary_key=True))
    given, listed = ['a"b', "c\\d", "null", "%s :e", "{f}", "grüß 🎉"], []

    def perform_batch(self, rows):
        with engine.connect() as connection:
            listed.extend(
                connection.execute(sa.text("SELECT label, row_key, released FROM backfill_failures"))
            )

    with engine.begin() as connection:
        words.create(connection)
        connection.execute(words.insert(), [{"word": word} for word in given])
    assert run(in_bulk(perform_batch, sa.select(words)), url).done
    assert set(listed) == {(word, encode((word,)), None) for word in given}
