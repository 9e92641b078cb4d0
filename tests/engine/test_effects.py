import pytest
import sqlalchemy as sa
from aiosmtpd.controller import Controller

from backfill_dagster import EffectBackfill, NotPerformed, Status, StopCode, run_backfill
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.launch import Launch
from tests.engine.trapped import IdempotentMail, Mail
from tests.support import engine_for
from tests.support.items import Item, Items, Note, ask, items, notes
from tests.support.processes import free_port
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until
from tests.support.workers import kill_at


@pytest.fixture
def inbox(monkeypatch):
    """The id and idempotency key of each message that a local SMTP server gets."""
    received = []

    class Handler:
        async def handle_DATA(self, _server, _session, envelope):  # noqa: N802
            received.append(tuple(envelope.content.decode().split()))
            return "250 OK"

    server = Controller(Handler(), hostname="127.0.0.1", port=free_port(), server_hostname="test")
    monkeypatch.setenv("SMTP_PORT", str(server.port))
    server.start()
    yield received
    server.stop()


def run(cls, url, **settings):
    return run_backfill(cls, url, raise_on_error=False, **settings)


def doubts(cls, url):
    return [row.key for row in ask(failed_rows.listed_rows, cls, url, in_doubt=True)]


def retry(cls, url):
    return ask(lambda target: failed_rows.retry_failed(Launch(target)), cls, url)


class Effect(EffectBackfill):
    name = "effect"

    @classmethod
    def doing(cls, action=lambda self, item: None, **attributes):
        return type("Effect", (cls,), {"action": action, "sent": [], **attributes})

    def collection(self):
        return sa.select(Item)

    def perform(self, item):
        self.sent.append(item.id)
        item.n += 1
        self.action(item)


@pytest.mark.parametrize(
    ("point", "sent", "in_doubt"),
    [
        ("claiming 2", "123", []),
        ("claimed 2", "13", ["2"]),
        ("sent 2", "123", ["2"]),
        ("confirming 2", "123", ["2"]),
    ],
)
def test_a_kill_at_any_point_sends_no_second_message(point, sent, in_doubt, url, table, inbox):
    table.fill(3)
    kill_at(point, Mail, url)
    wait_until(lambda: ask(control.status, Mail, url).status is Status.INTERRUPTED)
    assert doubts(Mail, url) == in_doubt
    for fresh in (False, True):
        summary = run(Mail, url, fresh=fresh)
        assert (summary.in_doubt, summary.done) == (len(in_doubt), not in_doubt)
    assert "".join(item for item, _ in inbox) == sent
    assert table.column() == [1, int(not in_doubt), 1]


def test_an_idempotent_receiver_ends_with_one_of_each_and_none_in_doubt(url, table, inbox):
    table.fill(3)
    kill_at("sent 2", IdempotentMail, url)
    summary = run(IdempotentMail, url)
    assert (summary.done, summary.processed, summary.in_doubt, table.column()) == (True, 3, 0, [1, 1, 1])
    assert (len(inbox), len(set(inbox)), len({key for _, key in inbox})) == (4, 3, 3)


def test_a_person_confirms_or_releases_rows_in_doubt(url, table):
    def action(self, item):
        if len(self.sent) <= 3:
            raise NotPerformed("no address") if item.id == 3 else TimeoutError

    table.fill(4)
    cls = Effect.doing(action)
    summary = run(cls, url)
    assert (summary.processed, summary.failed, summary.in_doubt, doubts(cls, url)) == (1, 1, 2, ["1", "2"])
    assert retry(cls, url).in_doubt == 2
    assert ask(failed_rows.confirm_doubts, cls, url, "ada", ["1"]) == 1
    assert ask(failed_rows.release_doubts, cls, url, "ada") == 1
    summary = retry(cls, url)
    assert (summary.done, summary.processed, cls.sent) == (True, 4, [1, 2, 3, 4, 3, 2])
    ask(lambda target: control.prune([target], hours=0), cls, url)
    assert run(cls, url, fresh=True).skipped == 4
    assert len(cls.sent) == 6


@pytest.mark.parametrize(("scope", "sent"), [("backfill", [1, 2, 3]), ("run", [1, 2, 1, 2, 3])])
def test_the_ledger_spans_the_backfill_or_one_run(scope, sent, url, table):
    cls = Effect.doing(recurring=True, ledger_scope=scope)
    table.fill(2)
    run(cls, url)
    table.fill([3])
    assert run(cls, url).done
    assert cls.sent == sent


def test_perform_holds_no_lock_and_only_changed_columns_are_written(url, table):
    def action(self, item):
        table.execute(items.update().where(items.c.id == item.id).values(name="app"))
        summary = ask(control.status, type(self), url)
        assert (summary.in_doubt, doubts(type(self), url)) == (0, [])
        assert item.notes == []  # a lazy load
        table.execute(items.update().where(items.c.id == item.id).values(slug=str(item.id)))

    table.fill(2)
    assert run(Effect.doing(action), url).done
    assert (table.column(), table.column("name"), table.column("slug")) == ([1, 1], ["app"] * 2, ["1", "2"])


@pytest.mark.parametrize("how", ["object", "sql"])
def test_other_writes_commit_with_the_confirmation_or_not_at_all(how, url, table):
    def action(self, item):
        if how == "object":
            self.session.add(Note(item_id=item.id))
        else:
            self.session.execute(notes.insert().values(item_id=item.id))
        if item.id == 2:
            raise TimeoutError

    table.fill(3)
    assert run(Effect.doing(action), url).in_doubt == 1
    assert (table.column(), table.noted()) == ([1, 0, 1], [1, 3])


def test_an_effect_whose_change_cannot_be_saved_is_in_doubt(url, table):
    table.fill(2, n=lambda i: 999 * (i == 1))
    cls = Effect.doing()
    assert run(cls, url).processed == 1
    [row] = ask(failed_rows.listed_rows, cls, url, in_doubt=True)
    assert "was performed, but its changes were not saved" in row.error


def test_an_error_on_every_row_trips_the_breaker(url, table):
    table.fill(500)
    summary = run(Effect.doing(lambda self, item: 1 / 0), url)
    assert (summary.stop_code, summary.in_doubt) == (StopCode.BREAKER, 50)


@pytest.mark.parametrize("deliver", [True, False])
@pytest.mark.parametrize("step", [b"INSERT INTO backfill_ledger", b"UPDATE backfill_ledger"])
def test_a_claim_or_confirmation_cut_at_commit_is_performed_once(step, deliver, server_url):
    table, cls = Items(engine_for(server_url, poolclass=sa.NullPool)), Effect.doing()
    table.fill(3)
    with Proxy(server_url) as proxy:
        cut = proxy.cut_at_commit(after=step, deliver=deliver)
        summary = run(cls, proxy.url)
    assert (cut.is_set(), summary.done, summary.processed, cls.sent, table.column()) == (
        True,
        True,
        3,
        [1, 2, 3],
        [1] * 3,
    )


def test_a_connection_cut_just_before_performing_fails_no_row(server_url):
    table, cls = Items(engine_for(server_url, poolclass=sa.NullPool)), Effect.doing()
    table.fill(2)
    with Proxy(server_url) as proxy:
        sa.event.listen(Item, "load", lambda *_: proxy.cut_all(), once=True)
        summary = run(cls, proxy.url)
    assert (summary.done, cls.sent, table.column()) == (True, [1, 2], [1, 1])


@pytest.mark.parametrize("also_adds", [False, True])
def test_a_column_that_the_application_changed_meanwhile_is_not_overwritten(also_adds, url, table):
    def action(self, item):
        if item.id == 1:
            table.execute(items.update().where(items.c.id == 1).values(doc={"theme": "dark"}))
        item.doc["sent"] = True
        self.session.add_all([Note(item_id=item.id)] * also_adds)

    table.fill(2, doc={})
    cls = Effect.doing(action)
    assert run(cls, url).processed == 1
    assert table.column("doc") == [{"theme": "dark"}, {"sent": True}]
    [row] = ask(failed_rows.listed_rows, cls, url, in_doubt=True)
    assert "the application changed `doc` meanwhile" in row.error
