"""A network between a client and a test server that is slow or breaks on demand."""

import asyncio
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field

import sqlalchemy as sa

from tests.support.processes import HOST

WITHOUT_TLS = {
    "postgresql": {"sslmode": "disable", "gssencmode": "disable"},
    "mysql": {"ssl_disabled": "true"},
}
# The whole message in each protocol, so that neither READ COMMITTED nor a row's text matches.
COMMIT = re.compile(rb"Q\x00\x00\x00\x0bCOMMIT\x00|\x07\x00\x00\x00\x03COMMIT")
CHUNK = 1 << 16


@dataclass(eq=False)
class _Cut:
    after: bytes
    deliver: bool
    happened: threading.Event = field(default_factory=threading.Event)


class Proxy:
    """Forwards `proxy.url` to `url`, adding `delay` seconds to each round trip."""

    def __init__(self, url, *, delay=0.0):
        self.delay = delay
        self._target = sa.make_url(url)
        self._cut = None
        self._connections = set()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._listener = self._call(asyncio.start_server(self._serve, HOST, 0))
        url = self._target.set(host=HOST, port=self._listener.sockets[0].getsockname()[1])
        url = url.update_query_dict(WITHOUT_TLS[url.get_backend_name()])
        self.url = url.render_as_string(hide_password=False)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._listener.close)
        self.cut_all()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def cut_all(self):
        """Cut every open connection. New ones are still accepted."""
        self._call(self._cut_all())

    def cut_at_commit(self, after=b"", *, deliver=True):
        """Cut one connection, the first to send `after` and then COMMIT, and return an event set by the cut.

        With `deliver` the server commits and its answer is lost; without, the COMMIT never arrives.
        The client must not prepare its statements, since their text is then sent only once.
        """
        self._cut = cut = _Cut(after, deliver)
        return cut.happened

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _cut_all(self):
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _serve(self, from_client, to_client):
        self._connections.add(asyncio.current_task())
        writers, pumps = [to_client], []
        with suppress(OSError, asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection(self._target.host, self._target.port)
            writers.append(to_server)
            link = _Link(self)
            pumps = [
                asyncio.create_task(link.read_requests(from_client)),
                asyncio.create_task(link.send_requests(to_server)),
                asyncio.create_task(link.return_answers(from_server, to_client)),
            ]
            await asyncio.wait(pumps[1:], return_when=asyncio.FIRST_COMPLETED)
        for pump in pumps:
            pump.cancel()
        for writer in writers:
            writer.close()
        await asyncio.gather(*pumps, return_exceptions=True)
        self._connections.remove(asyncio.current_task())


class _Link:
    """One connection's traffic. It ends when sending requests or returning answers ends."""

    def __init__(self, proxy):
        self._proxy = proxy
        self._requests = asyncio.Queue()
        self._tail = b""
        self._matched = None
        self._awaiting_answer = None

    async def read_requests(self, client):
        # Stamped on arrival, so that a request of many chunks is delayed once.
        with suppress(OSError):
            while data := await client.read(CHUNK):
                self._requests.put_nowait((self._now() + self._proxy.delay, data))
        self._requests.put_nowait(None)

    async def send_requests(self, server):
        while request := await self._requests.get():
            due, data = request
            await asyncio.sleep(due - self._now())
            if cut := self._cut_due_at(data):
                if not cut.deliver:
                    cut.happened.set()
                    return
                self._awaiting_answer = cut
            server.write(data)
            await server.drain()

    async def return_answers(self, server, client):
        while data := await server.read(CHUNK):
            if self._awaiting_answer:
                self._awaiting_answer.happened.set()
                return
            client.write(data)
            await client.drain()

    def _cut_due_at(self, data):
        cut = self._proxy._cut
        if cut is None:
            return None
        seen = self._tail + data  # The text may straddle two chunks.
        self._tail = seen[max(0, len(seen) - len(cut.after) + 1) :]
        if cut.after in seen:
            self._matched = cut
        if self._matched is cut and COMMIT.match(data):
            self._proxy._cut = None
            return cut
        return None

    @staticmethod
    def _now():
        return asyncio.get_running_loop().time()
