"""Effects that a worker process can be killed in with many rows in flight, and a server that they call."""

import http.client
import itertools
import os
import smtplib
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import sqlalchemy as sa

from backfill_dagster import EffectBackfill
from tests.support.items import Item, Note
from tests.support.workers import trap

IN_FLIGHT = 8


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        arrived = time.monotonic()
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.arrivals.append(arrived)
        self.server.received += [tuple(line.split()) for line in body.splitlines()]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def http_receiver():
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.received, server.arrivals = [], []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def post(text):
    with closing(http.client.HTTPConnection("127.0.0.1", int(os.environ["HTTP_PORT"]))) as connection:
        connection.request("POST", "/", text)
        connection.getresponse().read()


def mail(text):
    with smtplib.SMTP("127.0.0.1", int(os.environ["SMTP_PORT"]), local_hostname="test") as server:
        server.sendmail("a@example.com", "b@example.com", text)


class Posts(EffectBackfill):
    name = "posts"

    def collection(self):
        return sa.select(Item)

    def perform(self, item):
        post(f"{item.id} {self.idempotency_key(item)}")


class Trapped(EffectBackfill):
    """A trapped worker dies with all of its slots in use: at a call, or at the nth commit that follows."""

    name = "trapped"
    concurrency = IN_FLIGHT
    _together = threading.Barrier(IN_FLIGHT)

    def collection(self):
        return sa.select(Item)

    def _send(self, items, send):
        first_round = "TRAP_SIGNAL" in os.environ and items[0].id <= IN_FLIGHT * len(items)
        if first_round:
            self._meet(lambda: trap("claimed"))
        send("\n".join(f"{item.id} {self.idempotency_key(item)}" for item in items))
        if first_round:
            self._meet(_trap_what_follows)
        for item in items:
            item.n += 1

    def _meet(self, action):
        if self._together.wait() == 0:
            action()
        self._together.wait()


def _trap_what_follows():
    trap("sent")
    commits = itertools.count(1)
    # No event follows a commit, so this wraps the dialect's own method.
    commit = sa.engine.default.DefaultDialect.do_commit

    def trapped(dialect, connection):
        number = next(commits)
        trap(f"before commit {number}")
        commit(dialect, connection)
        trap(f"after commit {number}")

    sa.engine.default.DefaultDialect.do_commit = trapped


class TrappedMail(Trapped):
    def perform(self, item):
        self._send([item], mail)


class TrappedNotes(TrappedMail):
    def perform(self, item):
        super().perform(item)
        self.session.add(Note(item_id=item.id))


class TrappedBulk(Trapped):
    batch_size = 3

    def perform_batch(self, items):
        self._send(items, post)
