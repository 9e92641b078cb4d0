"""Real servers on loopback that remember whatever reaches them."""

import socket
import socketserver
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import redis
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

HOST = "127.0.0.1"


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.005)


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


class Listeners(ExitStack):
    """Each attribute named after a protocol is its port. Subprocesses leave files in `directory`."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.received = []
        authority = trustme.CA()
        self.ca_file = str(directory / "ca.pem")
        authority.cert_pem.write_to_path(self.ca_file)
        self.client_tls = ssl.create_default_context(cafile=self.ca_file)
        self._server_tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(HOST).configure_cert(self._server_tls)

    def __enter__(self):
        with ExitStack() as unless_started:
            unless_started.push(self)
            self.smtp = self._mail(tls_context=self._server_tls)
            self.smtps = self._mail(ssl_context=self._server_tls)
            self.http = self._serve(ThreadingHTTPServer, _Web)
            self.https = self._serve(ThreadingHTTPServer, _Web, tls=True)
            self.tcp = self._serve(socketserver.ThreadingTCPServer, _Stream)
            self.tls = self._serve(socketserver.ThreadingTCPServer, _Stream, tls=True)
            self.udp = self._serve(socketserver.UDPServer, _Datagram)
            self.grpc = self._grpc()
            self.redis = self._redis()
            unless_started.pop_all()
        return self

    def saw(self, token):
        return (
            any(token.encode() in data for data in list(self.received))
            or (self.directory / token).exists()
            or any(self._redis_client.scan_iter(f"*{token}*"))
        )

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        self.received.append(envelope.content)
        return "250 OK"

    def _mail(self, **options):
        controller = Controller(
            self, HOST, free_port(), authenticator=lambda *_: AuthResult(success=True), **options
        )
        controller.start()
        self.callback(controller.stop)
        return controller.port

    def _serve(self, server_class, handler, tls=False):
        server = server_class((HOST, 0), handler)
        server.received, server.daemon_threads = self.received, True
        if tls:
            server.socket = self._server_tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self.callback(server.server_close)
        self.callback(server.shutdown)
        return server.server_address[1]

    def _grpc(self):
        def note(request, context):
            self.received.append(request)
            return b"noted"

        methods = {"Note": grpc.unary_unary_rpc_method_handler(note)}
        server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("Desk", methods)])
        port = server.add_insecure_port(f"{HOST}:0")
        server.start()
        self.callback(lambda: server.stop(None).wait())
        return port

    def _redis(self):
        port = free_port()
        command = ["redis-server", "--bind", HOST, "--port", str(port), "--save", ""]
        process = self.enter_context(subprocess.Popen(command, cwd=self.directory, stdout=subprocess.DEVNULL))
        self.callback(process.terminate)
        self._redis_client = self.enter_context(redis.Redis(HOST, port))

        def answers():
            with suppress(redis.ConnectionError):
                return self._redis_client.ping()

        wait_until(answers)
        return port


class _Web(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.server.received.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_PUT(self):
        self.do_POST()

    def log_message(self, *_):
        pass


class _Stream(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError):
            while data := self.request.recv(4096):
                self.server.received.append(data)


class _Datagram(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.received.append(self.request[0])
