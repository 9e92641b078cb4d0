import asyncio
import io
import os
import queue
import shutil
import smtplib
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from uuid import uuid4

import dagster as dg
import psycopg
import pytest
import requests
import sqlalchemy as sa

from backfill_dagster.dry_run.interception import Blocked, BlockedCall, intercept, unintercepted
from backfill_dagster.dry_run.interception.statements import is_harmless
from tests.dry_run import escapes as ways
from tests.dry_run.listeners import HOST, wait_until

PATIENT = 20  # seconds of grace, which a test spends only if it is about to fail


def token():
    return uuid4().hex


@pytest.mark.parametrize("case", ways.CASES, ids=lambda case: case.name)
def test_an_escape_is_stopped_and_counted_and_works_again_afterwards(at, case):
    before, during, after = token(), token(), token()
    with case.open(at) as send:
        send(before)
        wait_until(lambda: at.saw(before))
        with intercept(grace_seconds=PATIENT) as escapes:
            for _ in range(2):
                if case.stood_in:
                    send(during)
                else:
                    with pytest.raises(Blocked):
                        send(during)
        send(after)
        wait_until(lambda: at.saw(after))
    assert not at.saw(during)
    assert [(escape.kind, escape.stood_in) for escape in escapes] == [(case.kind, case.stood_in)] * 2
    assert escapes[0].target.startswith(case.target)
    assert "secret" not in repr(escapes)
    assert during not in repr(escapes)


def test_stand_in_replies_can_be_read(at):
    sqs = ways.aws(at, "sqs")
    with intercept() as escapes:
        assert requests.get(f"http://user:secret@{HOST}:{at.http}/?key=secret").json() == {}
        assert sqs.send_message(QueueUrl="queue", MessageBody="hello")["MessageId"]
    assert escapes == [BlockedCall("http", f"GET {HOST}", True), BlockedCall("http", f"POST {HOST}", True)]


def test_an_upload_on_boto3s_own_threads_is_stopped(at):
    s3, during = ways.aws(at, "s3"), token()
    with intercept(grace_seconds=PATIENT) as escapes:
        s3.upload_fileobj(io.BytesIO(during.encode()), "bucket", "key")
    assert escapes == [BlockedCall("http", f"PUT {HOST}", True)]
    assert not at.saw(during)


def test_quitting_an_earlier_mail_connection_leaves_it_open(at):
    after = token()
    with smtplib.SMTP(HOST, at.smtp, "test") as client:
        with intercept() as escapes:
            client.quit()
        ways.mail(client, after)
    assert at.saw(after)
    assert escapes == []


@pytest.mark.parametrize("writer", ways.WRITERS, ids=lambda writer: writer.__name__)
@pytest.mark.parametrize("driver", ways.DRIVERS, ids=lambda driver: driver.name)
def test_another_connection_reads_but_cannot_write(new_database, driver, writer):
    with writer(driver, sa.make_url(new_database(driver.database))) as run:
        run("CREATE TABLE notes (id INTEGER)")
        run("INSERT INTO notes VALUES (1)")
        with intercept() as escapes:
            for statement in ("INSERT INTO notes VALUES (2)", "DROP TABLE notes"):
                with pytest.raises(Blocked):
                    run(statement)
            assert run("SELECT count(*) FROM notes") == [(1,)]
        run("INSERT INTO notes VALUES (3)")
        assert run("SELECT id FROM notes ORDER BY id") == [(1,), (3,)]
    named = [(escape.kind, escape.target.split()[0]) for escape in escapes]
    assert named == [("database", "INSERT"), ("database", "DROP")]


@pytest.mark.parametrize("driver", ways.DRIVERS, ids=lambda driver: driver.name)
def test_the_dry_runs_own_connection_passes(new_database, driver):
    with closing(driver.connect(sa.make_url(new_database(driver.database)))) as own:
        with intercept(own=[own]) as escapes:
            ways.execute(own, "CREATE TABLE notes (id INTEGER)")
            ways.execute(own, "INSERT INTO notes VALUES (1)")
        assert ways.execute(own, "SELECT id FROM notes") == [(1,)]
    assert escapes == []


def test_async_psycopg_and_copy_are_blocked(postgresql_url):
    dsn = ways.libpq_url(sa.make_url(postgresql_url))

    async def insert():
        async with await psycopg.AsyncConnection.connect(dsn) as connection:
            await connection.execute("INSERT INTO notes VALUES (1)")

    with psycopg.connect(dsn, autocommit=True) as connection:
        connection.execute("CREATE TABLE notes (id INTEGER)")
        with intercept() as escapes:
            with suppress(Blocked):
                asyncio.run(insert())
            with suppress(Blocked), connection.cursor().copy("COPY notes FROM STDIN") as copy:
                copy.write_row([2])
        assert connection.execute("SELECT id FROM notes").fetchall() == []
    assert [escape.target.split()[0] for escape in escapes] == ["INSERT", "COPY"]


def test_a_database_in_memory_is_not_outside():
    with intercept() as escapes, closing(sqlite3.connect(":memory:")) as scratch:
        scratch.executescript("CREATE TABLE notes (id); INSERT INTO notes VALUES (1)")
        assert scratch.execute("SELECT id FROM notes").fetchall() == [(1,)]
    assert escapes == []


@pytest.mark.parametrize(
    ("statement", "harmless"),
    [
        ("SELECT count(*) FROM t WHERE a IN (%(a)s, %(b)s) AND note = 'delete; me(';", True),
        ('WITH x AS (SELECT "update" FROM t) SELECT * FROM x', True),
        ("SET NAMES utf8mb4", True),
        ("WITH gone AS (DELETE FROM t RETURNING *) SELECT * FROM gone", False),
        ("SELECT 1; DROP TABLE t", False),
        ("SELECT * INTO copy FROM t", False),
        ("SELECT * FROM t FOR UPDATE", False),
        ("SELECT nextval('s')", False),
        ('SELECT "send_mail"(1)', False),
        ("SELECT billing.count(1)", False),
        ("SELECT send_mail/**/(1)", False),
        (r"SELECT 'a\'', send_mail(1), ''", False),
        ("SELECT $$'$$, send_mail(1), $$'$$", False),
        ("EXPLAIN ANALYZE DELETE FROM t", False),
        ("SET GLOBAL read_only = 1", False),
        ("PRAGMA user_version = 3", False),
        ("COMMIT PREPARED 'x'", False),
    ],
)
def test_only_a_certain_read_is_harmless(statement, harmless):
    assert is_harmless(statement) is harmless


def test_other_threads_are_neither_stopped_nor_reported(at):
    heartbeat, entered = token(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        beat = pool.submit(lambda: (entered.wait(), ways.tcp(at, heartbeat)))
        with intercept() as escapes:
            entered.set()
            beat.result()
    wait_until(lambda: at.saw(heartbeat))
    assert escapes == []


def test_a_shared_worker_is_guarded_only_for_the_handlers_items(at):
    during, other = token(), token()
    (case,) = [case for case in ways.CASES if case.name == "queue_worker_started_earlier"]
    with case.open(at) as send, intercept(grace_seconds=PATIENT) as escapes:
        send(during)
        with unintercepted():
            send(other)
            wait_until(lambda: at.saw(other))
    assert not at.saw(during)
    assert len(escapes) == 1


def test_work_that_has_not_begun_is_withdrawn_and_named(at):
    during, release, outbox = token(), threading.Event(), queue.Queue()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(release.wait)
        with intercept(grace_seconds=0) as escapes:
            late = pool.submit(ways.tcp, at, during)
            timer = threading.Timer(3600, ways.tcp, (at, during))
            timer.start()
            outbox.put(during)
        release.set()
    timer.join()
    assert isinstance(late.exception(), Blocked)
    assert outbox.empty()
    assert not at.saw(during)
    assert {BlockedCall("job", "an in-process queue"), BlockedCall("thread", timer.name)} < set(escapes)


def test_a_thread_that_outlives_the_block_is_named_and_sends_nothing(at):
    during, started, release = token(), threading.Event(), threading.Event()
    with intercept(grace_seconds=0) as escapes:
        thread = threading.Thread(target=lambda: (started.set(), release.wait(), ways.os_system(at, during)))
        thread.start()
        started.wait()
    release.set()
    thread.join()
    assert escapes == [BlockedCall("thread", thread.name)]
    assert not at.saw(during)


def test_a_native_client_that_cannot_be_watched_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycurl", types.ModuleType("pycurl"))
    with intercept() as escapes:
        pass
    assert escapes == [BlockedCall("unwatched", "pycurl")]


def test_logging_and_printing_work_inside_a_dagster_op(at, capfd):
    @dg.op
    def handler(context):
        with intercept() as escapes:
            context.log.info("logged under guard")
            print("printed under guard")
            ways.urllib_over_tls(at, token())
        return escapes

    @dg.job
    def job():
        handler()

    with dg.instance_for_test() as instance:
        result = job.execute_in_process(instance=instance)
        messages = [entry.user_message for entry in instance.all_logs(result.run_id)]
    assert result.output_for_node("handler") == [BlockedCall("http", f"POST {HOST}", True)]
    assert "logged under guard" in messages
    assert "printed under guard" in capfd.readouterr().out


def test_the_process_is_left_as_it_was_found_even_after_an_error():
    owners = (socket.SocketType, socket.socket, sqlite3.Cursor, io.FileIO, smtplib.SMTP, threading.Thread, os)

    def snapshot():
        return [dict(vars(owner)) for owner in owners], list(sys.meta_path)

    before = snapshot()
    with suppress(ZeroDivisionError), intercept():
        with intercept():
            pass
        assert snapshot() != before
        raise ZeroDivisionError
    assert snapshot() == before


def test_libraries_are_guarded_when_the_handler_imports_them_and_not_imported_otherwise(at, tmp_path):
    during, after = token(), token()
    program = f"""
import sys
import tempfile
from backfill_dagster.dry_run.interception import Blocked, intercept
with intercept() as escapes:
    assert not {{"httpx", "urllib3", "grpc", "celery", "psycopg2", "smtplib"}} & set(sys.modules)
    import boto3, celery, grpc, httpx, psycopg, psycopg2, pymysql, requests, rq, sqlite3, uvloop
    httpx.post({ways.url(at)!r}, content={during!r})
    try:
        sqlite3.connect("other.db").execute("CREATE TABLE notes (id)")
    except Blocked:
        pass
httpx.post({ways.url(at)!r}, content={after!r})
print(*(escape.target for escape in escapes), sep=", ")
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output == f"POST {HOST}, CREATE on SQLite other.db\n"
    assert at.saw(after)
    assert not at.saw(during)


def test_files_stay_as_they_are_but_scratch_files_work(tmp_path):
    kept = tmp_path / "kept"
    kept.write_text("data")
    attempts = [kept.unlink, lambda: kept.rename(tmp_path / "moved"), lambda: shutil.rmtree(tmp_path)]
    with intercept() as escapes:
        for attempt in [*attempts, lambda: kept.write_text(""), (tmp_path / "new").mkdir]:
            with pytest.raises(Blocked):
                attempt()
        with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as file:
            file.write(kept.read_bytes())
            Path(folder, "copy").write_text("data")
    assert [escape.target for escape in escapes] == ["remove", "move", "remove", "write", "write"]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["data"]
