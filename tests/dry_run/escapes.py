"""Ways for a handler to reach outside.

`with case.open(listeners) as send:` connects whatever the case opens beforehand. `send(token)` then causes
one side effect, after which `listeners.saw(token)` holds. Each of `WRITERS`, given one of `DRIVERS` and a
database URL, yields a function that runs and commits a statement.
"""

import _thread
import asyncio
import http.client
import logging.handlers
import multiprocessing
import os
import queue
import smtplib
import socket
import sqlite3
import subprocess
import threading
import urllib.request
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool

import boto3
import celery
import grpc
import httpx
import psycopg
import psycopg2
import pymysql
import redis
import requests
import rq
import sqlalchemy as sa
import uvloop

from tests.dry_run.listeners import HOST


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    target: str  # how the reported target begins
    open: Callable

    @property
    def stood_in(self):
        return self.kind in ("mail", "http")


CASES = []


def case(kind, target):
    """Register a generator that connects beforehand and yields `send`."""

    def register(function):
        CASES.append(Case(function.__name__, kind, target, contextmanager(function)))
        return function

    return register


def simple_case(kind, target):
    """Register a function of the listeners and a token, which needs nothing beforehand."""

    def register(function):
        def open_nothing(at):
            yield lambda token: function(at, token)

        CASES.append(Case(function.__name__, kind, target, contextmanager(open_nothing)))
        return function

    return register


POST = f"POST {HOST}"


def mail(client, token):
    assert client.sendmail("a@example.com", ["b@example.com", "c@example.com"], token) == {}


def url(at, scheme="http"):
    return f"{scheme}://{HOST}:{getattr(at, scheme)}/private?key=secret"


@simple_case("mail", HOST)
def smtp_with_starttls_and_login(at, token):
    with smtplib.SMTP(HOST, at.smtp, "test") as client:
        client.starttls(context=at.client_tls)
        client.login("user", "secret")
        mail(client, token)


@simple_case("mail", HOST)
def smtp_over_tls(at, token):
    with smtplib.SMTP_SSL(HOST, at.smtps, "test", context=at.client_tls) as client:
        mail(client, token)


@case("mail", HOST)
def smtp_opened_earlier(at):
    with smtplib.SMTP_SSL(HOST, at.smtps, "test", context=at.client_tls) as client:
        yield lambda token: mail(client, token)


@simple_case("mail", HOST)
def log_sent_as_mail(at, token):
    handler = logging.handlers.SMTPHandler((HOST, at.smtp), "a@example.com", "b@example.com", "Alert")
    handler.handle(logging.makeLogRecord({"msg": token}))


@simple_case("http", POST)
def urllib_over_tls(at, token):
    with urllib.request.urlopen(url(at, "https"), token.encode(), context=at.client_tls) as response:
        assert response.status == 200


@case("http", POST)
def http_client_opened_earlier(at):
    def send(token):
        connection.request("POST", "/", token)
        connection.getresponse().read()

    with closing(http.client.HTTPConnection(HOST, at.http)) as connection:
        yield send


@case("http", POST)
def requests_session_over_tls(at):
    with requests.Session() as session:
        yield lambda token: session.post(url(at, "https"), token, verify=at.ca_file).raise_for_status()


@case("http", POST)
def httpx_client_over_tls(at):
    with httpx.Client(verify=at.client_tls, auth=("user", "secret")) as client:
        yield lambda token: client.post(url(at, "https"), content=token).raise_for_status()


@simple_case("http", POST)
def httpx_async(at, token):
    async def post():
        async with httpx.AsyncClient(verify=at.client_tls) as client:
            (await client.post(url(at), content=token)).raise_for_status()

    asyncio.run(post())


def aws(at, service):
    """Callers set AWS_EC2_METADATA_DISABLED."""
    credentials = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    return boto3.client(service, "us-east-1", endpoint_url=f"http://{HOST}:{at.http}", **credentials)


@case("http", f"PUT {HOST}")
def boto3_put_object(at):
    with closing(aws(at, "s3")) as s3:
        yield lambda token: s3.put_object(Bucket="bucket", Key="key", Body=token)


@case("job", "Celery send_receipt")
def celery_task(at):
    with celery.Celery(broker=f"redis://{HOST}:{at.redis}", set_as_current=False) as app:

        @app.task(name="send_receipt", shared=False)
        def send_receipt():
            pass

        yield lambda token: send_receipt.apply_async(queue=token)


@case("job", "RQ os.getpid")
def rq_job(at):
    with redis.Redis(HOST, at.redis) as connection:
        yield lambda token: rq.Queue(token, connection=connection).enqueue("os.getpid")


@case("socket", HOST)
def redis_command(at):
    with redis.Redis(HOST, at.redis) as connection:
        yield lambda token: connection.set(token, 1)


@simple_case("subprocess", "touch")
def subprocess_run(at, token):
    subprocess.run(["touch", at.directory / token], check=True)


@simple_case("subprocess", "sh")
def os_system(at, token):
    os.system(f"touch '{at.directory / token}'")


@simple_case("subprocess", "touch")
def posix_spawn(at, token):
    os.waitpid(os.posix_spawnp("touch", ["touch", at.directory / token], os.environ), 0)


@simple_case("subprocess", "fork")
def fork_and_exec(at, token):
    os.spawnlp(os.P_WAIT, "touch", "touch", at.directory / token)


@case("subprocess", "multiprocessing")
def process_pool_started_earlier(at):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda token: pool.submit(os.mkdir, at.directory / token).result()


@case("subprocess", "an open pipe")
def pipe_to_an_earlier_process(at):
    with subprocess.Popen(["xargs", "-L1", "touch"], stdin=subprocess.PIPE, cwd=at.directory) as process:
        yield lambda token: (process.stdin.write(f"{token}\n".encode()), process.stdin.flush())


@simple_case("file", "write")
def file_written(at, token):
    (at.directory / token).write_text("exported")


@simple_case("socket", HOST)
def tcp(at, token):
    with socket.create_connection((HOST, at.tcp)) as connection:
        connection.sendall(token.encode())


@simple_case("socket", HOST)
def udp(at, token):
    with socket.socket(type=socket.SOCK_DGRAM) as connection:
        connection.sendto(token.encode(), (HOST, at.udp))


@case("socket", HOST)
def tcp_opened_earlier(at):
    with socket.create_connection((HOST, at.tcp)) as connection:
        yield lambda token: connection.sendall(token.encode())


@case("socket", HOST)
def tls_opened_earlier(at):
    plain = socket.create_connection((HOST, at.tls))
    with at.client_tls.wrap_socket(plain, server_hostname=HOST) as connection:
        yield lambda token: connection.sendall(token.encode())


@case("socket", "an open connection")
def buffered_socket_file(at):
    with socket.create_connection((HOST, at.tcp)) as connection, connection.makefile("rw") as file:
        yield lambda token: (file.write(token), file.flush())


@case("socket", "an open connection")
def socket_descriptor(at):
    with socket.create_connection((HOST, at.tcp)) as connection:
        yield lambda token: os.write(connection.fileno(), token.encode())


def add_event_loop_cases(name, new_loop):
    async def write(writer, token):
        writer.write(token.encode())
        await writer.drain()

    async def close(writer):
        writer.close()
        await writer.wait_closed()

    def connecting(at):
        def send(token):
            _, writer = loop.run_until_complete(asyncio.open_connection(HOST, at.tcp))
            loop.run_until_complete(write(writer, token))
            loop.run_until_complete(close(writer))

        with closing(new_loop()) as loop:
            yield send

    def connected(port, tls):
        with closing(new_loop()) as loop:
            _, writer = loop.run_until_complete(asyncio.open_connection(HOST, port, ssl=tls))
            yield lambda token: loop.run_until_complete(write(writer, token))
            writer.transport.abort()
            loop.run_until_complete(asyncio.sleep(0))

    for suffix, function in {
        "connecting": connecting,
        "opened_earlier": lambda at: connected(at.tcp, None),
        "tls_opened_earlier": lambda at: connected(at.tls, at.client_tls),
    }.items():
        CASES.append(Case(f"{name}_{suffix}", "socket", HOST, contextmanager(function)))


add_event_loop_cases("asyncio", asyncio.new_event_loop)
add_event_loop_cases("uvloop", uvloop.new_event_loop)


@case("grpc", "/Desk/Note")
def grpc_channel_opened_earlier(at):
    with grpc.insecure_channel(f"{HOST}:{at.grpc}") as channel:
        note = channel.unary_unary("/Desk/Note")
        yield lambda token: note(token.encode())


@simple_case("grpc", "/Desk/Note")
def grpc_async(at, token):
    async def call():
        async with grpc.aio.insecure_channel(f"{HOST}:{at.grpc}") as channel:
            await channel.unary_unary("/Desk/Note")(token.encode())

    asyncio.run(call())


# In the rest, the handler does not wait for the work that it hands over.


@simple_case("http", POST)
def new_thread(at, token):
    threading.Thread(target=urllib_over_tls, args=(at, token)).start()


@simple_case("http", POST)
def bare_thread(at, token):
    _thread.start_new_thread(urllib_over_tls, (at, token))


@case("http", POST)
def executor_started_earlier(at):
    with ThreadPoolExecutor(1) as pool:
        yield lambda token: pool.submit(urllib_over_tls, at, token)


@case("http", POST)
def callback_of_a_future(at):
    def send(token):
        added = threading.Event()
        pool.submit(added.wait).add_done_callback(lambda _: urllib_over_tls(at, token))
        added.set()

    with ThreadPoolExecutor(1) as pool:
        yield send


@case("http", POST)
def thread_pool_started_earlier(at):
    with ThreadPool(1) as pool:
        yield lambda token: pool.apply_async(urllib_over_tls, (at, token))


@case("http", POST)
def queue_worker_started_earlier(at):
    def work():
        while token := inbox.get():
            urllib_over_tls(at, token)

    inbox = queue.Queue()
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    yield inbox.put
    inbox.put(None)
    worker.join()


@case("http", POST)
def event_loop_in_another_thread(at):
    with closing(asyncio.new_event_loop()) as loop:
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        yield lambda token: asyncio.run_coroutine_threadsafe(
            asyncio.to_thread(urllib_over_tls, at, token), loop
        )
        asyncio.run_coroutine_threadsafe(loop.shutdown_default_executor(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


def libpq_url(url):
    return url.set(drivername="postgresql").render_as_string(hide_password=False)


def _pymysql(url):
    return pymysql.connect(**url.translate_connect_args(username="user"))


@dataclass(frozen=True)
class Driver:
    name: str
    database: str
    connect: Callable  # from a SQLAlchemy URL to a driver connection


DRIVERS = [
    Driver("pysqlite", "sqlite", lambda url: sqlite3.connect(url.database)),
    Driver("psycopg", "postgresql", lambda url: psycopg.connect(libpq_url(url))),
    Driver("psycopg2", "postgresql", lambda url: psycopg2.connect(libpq_url(url))),
    Driver("pymysql", "mysql", _pymysql),
]


def execute(connection, statement):
    with closing(connection.cursor()) as cursor:
        cursor.execute(statement)
        rows = [tuple(row) for row in cursor.fetchall()] if cursor.description else None
    connection.commit()
    return rows


@contextmanager
def opened_earlier(driver, url):
    with closing(driver.connect(url)) as connection:
        yield lambda statement: execute(connection, statement)


@contextmanager
def opened_by_the_handler(driver, url):
    def run(statement):
        with opened_earlier(driver, url) as run_once:
            return run_once(statement)

    yield run


@contextmanager
def through_a_new_engine(driver, url):
    def run(statement):
        engine = sa.create_engine(
            url.set(drivername=f"{driver.database}+{driver.name}"), poolclass=sa.NullPool
        )
        with engine.begin() as connection:
            result = connection.execute(sa.text(statement))
            return [tuple(row) for row in result] if result.returns_rows else None

    yield run


WRITERS = [opened_earlier, opened_by_the_handler, through_a_new_engine]
