"""Each policy of the loop, against every kind of backfill and every pass."""

import signal
from dataclasses import replace

import pytest
import sqlalchemy as sa

from backfill_dagster import (
    BackfillError,
    BatchBackfill,
    EffectBackfill,
    NotPerformed,
    RowBackfill,
    Status,
    StopCode,
    run_backfill,
)
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.execute import execute
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.signals import stop_signals
from backfill_dagster.events import EventKind
from backfill_dagster.spec import LaunchSpec
from tests.support.items import Item, Note, ask, items, notes, target_of
from tests.support.workers import kill_at, trap

ROWS, BATCH = 12, 4


class Bump:
    """Adds 1 to each row. `hear` is told of each call of the user's code, and the hooks each write a note."""

    name = "bump"

    def collection(self):
        return sa.select(Item)

    def before_batch(self):
        self.session.execute(notes.insert().values(item_id=1, text="before"))

    def after_batch(self):
        self.session.execute(notes.insert().values(item_id=1, text="after"))
        self.hear("after_batch")


class FastLane(Bump, RowBackfill):
    def process(self, item):
        self.hear(item.id)
        item.n += 1


class PlainLane(FastLane):
    def process(self, item):
        self.session.refresh(item)
        super().process(item)


class Batches(Bump, BatchBackfill):
    def process_batch(self, batch):
        for key in batch.keys:
            self.hear(key)
        batch.update(n=Item.n + 1)


class Effects(Bump, EffectBackfill):
    def perform(self, item):
        self.hear(item.id)
        item.n += 1


class Case:
    """A backfill whose next launch has every row to do, in the given pass."""

    def __init__(self, kind, pass_, url, table, rows=ROWS):
        self.url, self.table, self.pass_, self.events = url, table, pass_, []
        self.cls = type(kind.__name__, (kind,), {"hear": lambda _, what: self.hear(what)})
        self.rows_in_flight = 1 if kind is Effects else BATCH
        self.status_before = Status.RUNNING
        table.fill(rows)
        if pass_ != "walk":
            self.hear = refuse_rows
            with target_of(self.cls, url) as target:
                launch = Launch(target, LaunchSpec({}, {"breaker_min_rows": rows + 1}))
                if pass_ == "retry of a paused run":
                    self.cls.after_run = lambda _: 1 / 0
                    execute(replace(launch, spec=LaunchSpec({}, {**launch.spec.settings, "tries": 1})))
                    del self.cls.after_run
                    summary = control.pause(target, "bob")
                else:
                    summary = execute(launch)
            assert summary.failed == rows
            self.status_before = summary.status
            table.execute(notes.delete())
        self.hear = lambda _: None

    def launch(self, *, on_event=lambda _: None, **settings):
        spec = LaunchSpec({}, {"batch_size": BATCH, "backoff": 0, **settings})
        subscribers = [self.events.append, on_event]
        with stop_signals() as interruption, target_of(self.cls, self.url, subscribers=subscribers) as target:
            launch = Launch(target, spec, interruption=interruption)
            return execute(launch) if self.pass_ == "walk" else failed_rows.retry_failed(launch)

    def changed(self):
        return sum(self.table.column())

    def hooks(self):
        return [text for (text,) in self.table.execute(sa.select(notes.c.text).order_by(notes.c.id))]

    def assert_stopped(self, summary, code, rows):
        assert (self.changed(), summary.processed, summary.workers) == (rows, rows, [])
        assert self.hooks() == ["before", "after"]
        if self.pass_ == "walk" or (code is StopCode.CANCELLED and self.status_before is Status.PAUSED):
            assert (summary.status, summary.stop_code) == (code.status, code)
        else:
            assert (summary.status, summary.failed) == (self.status_before, ROWS - rows)
            assert sum("ended early" in event.message for event in self.events) == 1

    def assert_finishes(self):
        self.hear = lambda _: None
        resume = self.pass_ == "walk" and bool(self.events)
        self.assert_all_changed(self.launch(resume=resume))

    def assert_all_changed(self, summary):
        assert (summary.left_over, summary.done) == (0, self.status_before is not Status.PAUSED)
        assert self.table.column() == [1] * ROWS
        hooks = self.hooks()
        assert hooks == ["before", "after"] * (len(hooks) // 2)


def refuse_rows(what):
    if what != "after_batch":
        raise NotPerformed("not yet")


@pytest.fixture(params=[FastLane, PlainLane, Batches, Effects])
def kind(request):
    return request.param


@pytest.fixture(params=["walk", "retry", "retry of a paused run"])
def case(request, kind, url, table):
    return Case(kind, request.param, url, table)


def test_hooks_commit_once_for_each_batch(case):
    case.assert_finishes()
    assert case.hooks() == ["before", "after"] * (ROWS // BATCH)


class TrappedEffects(Effects):
    def hear(self, what):
        trap(f"at {what}")


@pytest.mark.parametrize(("point", "in_doubt", "batches"), [("at 2", 1, 2), ("at after_batch", 0, 1)])
def test_the_hooks_of_effects_commit_in_pairs_across_a_kill(point, in_doubt, batches, url, table):
    table.fill(3)
    kill_at(point, TrappedEffects, url)
    summary = run_backfill(TrappedEffects, url, raise_on_error=False)
    assert (summary.processed, summary.in_doubt) == (3 - in_doubt, in_doubt)
    written = table.execute(sa.select(notes.c.text).order_by(notes.c.id))
    assert written == [("before",), ("after",)] * batches


def test_a_hook_that_always_raises_uses_up_the_tries(case):
    attempts = []

    def hear(what):
        if what == "after_batch":
            attempts.append(what)
            raise RuntimeError("broken")

    case.hear = hear
    if case.pass_ == "walk":
        assert case.launch(tries=3).stop_code is StopCode.ERROR
    else:
        with pytest.raises(BackfillError, match="broken"):
            case.launch(tries=3)
    assert len(attempts) == 3
    assert case.changed() == (BATCH if issubclass(case.cls, Effects) else 0)
    case.assert_finishes()


def test_a_committed_batch_starts_the_tries_again(case):
    calls = []

    def hear(what):
        if what == "after_batch":
            calls.append(what)
            if len(calls) % 2:
                raise RuntimeError("every other time")

    case.hear = hear
    case.assert_all_changed(case.launch(tries=2))
    assert sum(event.kind is EventKind.RETRYING for event in case.events) == ROWS // BATCH


def test_max_batches_ends_a_slice(case):
    case.assert_stopped(case.launch(max_batches=1), StopCode.MAX_BATCHES, BATCH)
    case.assert_finishes()


def test_max_seconds_ends_a_slice_after_the_work_in_flight(case):
    case.assert_stopped(case.launch(max_seconds=1e-6), StopCode.MAX_SECONDS, case.rows_in_flight)
    case.assert_finishes()


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGTERM, StopCode.SIGTERM), (signal.SIGINT, StopCode.CTRL_C)]
)
def test_a_signal_stops_after_the_work_in_flight(case, number, code):
    case.hear = lambda what: what == 1 and signal.raise_signal(number)
    case.assert_stopped(case.launch(), code, case.rows_in_flight)
    case.assert_finishes()


@pytest.mark.parametrize(
    ("stop", "code"), [(control.pause, StopCode.PAUSED), (control.cancel, StopCode.CANCELLED)]
)
def test_a_person_stops_it_after_the_work_in_flight(case, stop, code):
    answers = []

    def on_event(event):
        if event.kind is EventKind.BATCH and not answers:
            answers.append(ask(stop, case.cls, case.url, "ada"))

    summary = case.launch(on_event=on_event)
    assert answers[0].requested is code
    case.assert_stopped(summary, code, case.rows_in_flight)
    if summary.status is not Status.CANCELLED:
        case.assert_finishes()


def test_a_second_launch_is_refused_while_the_lease_is_held(case):
    refusals = []

    def on_event(event):
        if event.kind is EventKind.BATCH and not refusals:
            with pytest.raises(BackfillError) as refusal:
                case.launch()
            refusals.append(str(refusal.value))

    case.assert_all_changed(case.launch(on_event=on_event))
    assert "already running" in refusals[0]


def test_progress_follows_the_pass(case):
    seen = []

    def on_event(event):
        if event.kind is EventKind.BATCH:
            seen.append(ask(control.status, case.cls, case.url).percent)

    case.launch(on_event=on_event)
    done = range(case.rows_in_flight, ROWS + 1, case.rows_in_flight)
    assert seen == [min(99.9, round(100 * rows / ROWS, 1)) for rows in done]


@pytest.mark.parametrize("stop", [control.pause, control.cancel])
@pytest.mark.parametrize("pass_", ["retry", "retry of a paused run"])
def test_a_long_retry_shows_its_own_progress_until_it_is_stopped(pass_, stop, url, table, monkeypatch):
    case, seen = Case(FastLane, pass_, url, table, rows=400), []
    monkeypatch.setattr("backfill_dagster.engine.progress.FIRST_REPORT_SECONDS", 0)
    monkeypatch.setattr("backfill_dagster.engine.progress.REPORT_SECONDS", 0)

    def on_event(event):
        if event.kind is EventKind.PROGRESS and event.data["processed"] == 100:
            seen.append(ask(stop, case.cls, url, "ada"))

    summary = case.launch(on_event=on_event, batch_size=50)
    [during] = seen
    assert (during.percent, during.pass_handled, during.pass_total) == (25, 100, 400)
    assert during.eta_seconds == pytest.approx(300 / during.rows_per_second, abs=0.1)
    assert during.progress().startswith("100 of 400 rows retried (25%)")
    assert (case.changed(), summary.failed, summary.pass_total) == (100, 300, None)


def test_a_finished_retry_no_longer_shows_while_the_run_is_verified(url, table):
    case = Case(FastLane, "retry", url, table)
    case.cls.verify = lambda _: "too few"
    case.launch()
    [message] = [event.message for event in case.events if event.kind is EventKind.COMPLETED]
    assert message.startswith("bump is completed: 12 processed, 12 changed. `verify` did not pass: too few.")


@pytest.mark.parametrize("batch_size", [1, 100])
@pytest.mark.parametrize("sorted_at_once", [4, 500])
def test_a_retry_takes_rows_in_the_servers_order_of_the_key(
    kind, batch_size, sorted_at_once, url, table, monkeypatch
):
    case, order = Case(kind, "walk", url, table), []
    if url.startswith("sqlite"):  # Its default order is Python's.
        [(definition,)] = table.execute("SELECT sql FROM sqlite_master WHERE name = 'items'")
        table.execute("DROP TABLE items")
        table.execute(definition.replace("name VARCHAR(40)", "name VARCHAR(40) COLLATE NOCASE"))
        table.fill(ROWS)
    for number, name in enumerate("kBeJaHcLgDiF", 1):
        table.execute(items.update().where(items.c.id == number).values(name=name))
    case.cls.key, case.hear = ("name",), refuse_rows
    assert case.launch().failed == ROWS
    table.execute(items.delete().where(items.c.id == 7))

    monkeypatch.setattr("backfill_dagster.engine.batches.passes.MOST_KEYS", sorted_at_once)
    case.pass_, case.hear = "retry", lambda what: what != "after_batch" and order.append(what)
    assert case.launch(batch_size=batch_size).done
    assert order == [number for (number,) in table.execute(sa.select(items.c.id).order_by(items.c.name))]


def test_a_dry_run_performs_an_effect_as_a_run_does(url, table):
    class CountsItsNote(Effects):
        def hear(self, what):
            pass

        def perform(self, item):
            self.session.add(Note(item_id=item.id))  # An effect's session flushes only after the call.
            item.n = 1 + self.session.scalar(sa.select(sa.func.count()).where(Note.text == "note"))

    table.fill(1)
    [sample] = run_backfill(CountsItsNote, url, dry_run=True).dry_run.samples
    assert (table.column(), table.noted()) == ([0], [])
    assert run_backfill(CountsItsNote, url).done
    assert [change.after for change in sample.changes] == [str(n) for n in table.column()] == ["1"]
