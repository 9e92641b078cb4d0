import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from backfill_dagster import (
    EventKind,
    MySQLThreadsRunning,
    PostgreSQLArchiveBacklog,
    Refused,
    StopCode,
    run_backfill,
)
from backfill_dagster.engine import control
from backfill_dagster.settings import ThrottleSettings
from backfill_dagster.state.replica_lag import measured_lag
from tests.support import engine_for
from tests.support.items import BumpBatches, Items, ask
from tests.support.processes import free_port
from tests.support.waiting import wait_until


class Monitor(ThrottleSettings):
    poll_ms: int = 20
    script: list[float] | None = None

    def lag_seconds(self):
        if self.script is None:
            return measured_lag()
        return self.script.pop(0) if len(self.script) > 1 else self.script[0]


class Heard(list):
    def of(self, kind):
        return [event for event in self if event.kind is kind]

    @property
    def states(self):
        return [event.data["state"] for event in self.of(EventKind.THROTTLE)]

    @property
    def notes(self):
        return " ".join(event.message for event in self.of(EventKind.NOTE))


def run(url, monitor=None, heard=None, **settings):
    heard = Heard() if heard is None else heard
    subscribers = [heard.append, *settings.pop("subscribers", ())]
    return run_backfill(
        BumpBatches, url, lag_monitor=monitor, subscribers=subscribers, raise_on_error=False, **settings
    ), heard


@pytest.fixture
def primary(server_url):
    table = Items(engine_for(server_url, poolclass=sa.NullPool))
    table.fill(2000)
    return table


def test_scripted_lag_holds_halves_and_recovers(url, table):
    table.fill(1000)
    summary, heard = run(url, Monitor(script=[40] * 20 + [6, 6, 6, 0]), batch_size=200)
    assert summary.done
    assert heard.states == ["hold", "soft", "clear"]
    assert [event.data["rows"] for event in heard.of(EventKind.BATCH)][:4] == [100, 50, 50, 200]
    assert "Replica lag is 40.0 s, at or over the limit of 30 s" in heard.of(EventKind.THROTTLE)[0].message
    assert len(table.execute("SELECT id FROM backfill_events WHERE kind = 'throttle'")) == 3


def test_a_hold_before_the_first_batch_pauses_the_run_and_a_launch_continues_it(url, table):
    table.fill(5)
    summary, heard = run(url, Monitor(script=[45], lag_timeout=0.2))
    assert (summary.stop_code, summary.automatic, summary.processed) == (StopCode.THROTTLE, True, 0)
    assert all(part in summary.stop_reason for part in ("45.0 s", "limit of 30 s", "after waiting 0."))
    assert heard.of(EventKind.PAUSED)[0].data["automatic"]
    assert run(url, Monitor(script=[45], enabled=False))[0].done


def test_a_hold_obeys_a_request(url, table):
    def cancel(event):
        if event.kind is EventKind.THROTTLE:
            ask(control.cancel, BumpBatches, url, "ada")

    table.fill(5)
    assert run(url, Monitor(script=[45]), subscribers=[cancel])[0].status == "cancelled"


def test_without_a_signal_the_run_says_so_once(url, table):
    table.fill(5)
    heard = run(url, batch_size=2, max_batches=1)[1]
    run(url, heard=heard)
    assert (heard.notes.count("full speed"), heard.states) == (1, [])


def test_nonsense_settings_are_refused(sqlite_url):
    Items(engine_for(sqlite_url)).fill(1)
    with pytest.raises(Refused, match="above lag_hard"):
        run(sqlite_url, Monitor.model_construct(lag_soft=40))


def test_health_checks_hold_the_run(server_url, primary):
    shipped = MySQLThreadsRunning if server_url.startswith("mysql") else PostgreSQLArchiveBacklog
    summary, _ = run(server_url, Monitor(lag_timeout=0.1), health_checks=[shipped(limit=-1)])
    assert (summary.stop_code, summary.processed, "over the limit of -1" in summary.stop_reason) == (
        "throttle",
        0,
        True,
    )
    answers = ["The queue is long", None]
    summary, heard = run(
        server_url, Monitor(), health_checks=[shipped(), lambda _: answers and answers.pop(0)]
    )
    assert (summary.done, heard.states[-1]) == (True, "clear")


def test_a_real_replica_through_every_state(server_url, server, primary):
    replica = server.replica()

    def monitor(**limits):
        return Monitor(replica_urls=[replica.url(server_url)], **limits)

    # Caught up, with an idle primary.
    summary, heard = run(server_url, monitor(), batch_size=10, max_batches=2)
    assert (summary.processed, "hold" in heard.states) == (20, False)

    # Soft, hard, and recovery.
    heard, paused = Heard(), threading.Event()

    def stall(event):
        if event.kind is EventKind.BATCH and not paused.is_set():
            paused.set()
            replica.pause_replay()

    with ThreadPoolExecutor() as pool:
        limits = monitor(lag_soft=0.3, lag_hard=2)
        running = pool.submit(run, server_url, limits, heard, batch_size=2, sleep_ms=20, subscribers=[stall])
        try:
            wait_until(lambda: paused.is_set() and heard.states[-2:] == ["soft", "hold"])
            held_at = sum(primary.column())
            wait_until(lambda: (ask(control.status, BumpBatches, server_url).lag_seconds or 0) > 2.5)
            assert sum(primary.column()) == held_at
            replica.resume_replay()
            wait_until(lambda: heard.states[-1] == "clear" and sum(primary.column()) > held_at)
        finally:
            ask(control.pause, BumpBatches, server_url, "ada")
        before = running.result()[0].processed

    # Stopped or disconnected before the first batch, and then unreachable: wait, say why, and pause.
    for fault, mend, reason in [
        (replica.pause_replay, replica.resume_replay, "Replica lag is"),
        (replica.disconnect, replica.reconnect, "Replica lag is"),
        (replica.stop, replica.start, "cannot be read"),
    ]:
        fault()
        summary, _ = run(server_url, monitor(lag_soft=0.1, lag_hard=0.2, lag_timeout=0.2), resume=True)
        assert (summary.stop_code, summary.processed, reason in summary.stop_reason) == (
            "throttle",
            before,
            True,
        )
        mend()

    replica.promote()
    summary, heard = run(server_url, monitor())
    assert (summary.done, "not following a primary" in heard.notes) == (True, True)
    assert primary.column() == [1] * 2000


def test_an_unreachable_replica_can_be_ignored(server_url, primary):
    gone = (
        sa.make_url(server_url)
        .set(port=free_port(), password="hunter2")
        .render_as_string(hide_password=False)
    )
    summary, heard = run(server_url, Monitor(replica_urls=[gone], on_unreadable="proceed"))
    assert (summary.done, "is ignored" in heard.notes, "hunter2" in heard.notes) == (True, True, False)


def test_postgresql_uses_the_primarys_view_without_replica_urls(postgresql_url, server):
    table = Items(engine_for(postgresql_url, poolclass=sa.NullPool))
    table.fill(2000)
    replica = server.replica()
    assert "full speed" not in run(postgresql_url, batch_size=2, max_batches=1)[1].notes
    replica.pause_replay()
    summary, _ = run(
        postgresql_url, Monitor(lag_soft=0.2, lag_hard=0.5, lag_timeout=0.2), batch_size=2, sleep_ms=20
    )
    assert summary.stop_code is StopCode.THROTTLE
    replica.resume_replay()
    assert run(postgresql_url, Monitor(lag_soft=0.2, lag_hard=0.5))[0].done
