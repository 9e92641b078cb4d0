"""The net under every other hook: block what is written to a socket or a pipe.

Data is refused before it enters any buffer or TLS session, so nothing is sent later and the connection
stays usable.
"""

import io
import os
import socket
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .hooks import Audit, Hook, Patch
from .interceptor import Interceptor, blocking

_CONSOLE = (1, 2)


def _describe(address: Any) -> str:
    if isinstance(address, tuple):
        return f"{address[0]}:{address[1]}"
    return os.fsdecode(address) if isinstance(address, str | bytes) and address else "an open connection"


def _peer(connection: socket.socket) -> Any:
    try:
        return connection.getpeername()
    except OSError:
        return None


def _check_address(interceptor: Interceptor, connection: socket.socket, address: Any) -> None:
    interceptor.block("socket", _describe(address or _peer(connection)))


def _check_lookup(
    interceptor: Interceptor, host: str | bytes | None, port: int | str | None, *_: Any
) -> None:
    # A lookup with a port is the start of a connection, which must count even if the name is unknown.
    if host and port:
        interceptor.block("socket", _describe((os.fsdecode(host), port)))


def _is_wake_up(data: Any) -> bool:
    """Event loops wake themselves with one byte through a private pipe or socket pair."""
    return isinstance(data, bytes) and len(data) <= 1


def _send(
    interceptor: Interceptor, original: Callable[..., Any], connection: Any, /, *args: Any, **kwargs: Any
) -> Any:
    peer = _peer(connection)
    if not (peer == "" and args and _is_wake_up(args[0])):
        interceptor.block("socket", _describe(peer))
    return original(connection, *args, **kwargs)


def _is_console(status: os.stat_result) -> bool:
    return any(os.path.samestat(status, os.fstat(descriptor)) for descriptor in _CONSOLE)


def _write(
    interceptor: Interceptor, original: Callable[..., Any], stream: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(getattr(stream, "buffer", None), io.BufferedRWPair):  # a socket that hides its descriptor
        interceptor.block("socket", _describe(None))
    with suppress(OSError, ValueError, AttributeError):  # closed, or in memory
        status = os.fstat(stream if isinstance(stream, int) else stream.fileno())
        if stat.S_ISSOCK(status.st_mode) and not _is_console(status):
            interceptor.block("socket", _describe(None))
        wakes_a_loop = isinstance(stream, int) and args and _is_wake_up(args[0])
        if stat.S_ISFIFO(status.st_mode) and not wakes_a_loop and not _is_console(status):
            interceptor.block("subprocess", "an open pipe")
    return original(stream, *args, **kwargs)


def _transport_peer(transport: Any, /, *_: Any, **__: Any) -> str:
    return _describe(transport.get_extra_info("peername"))


def _loop_address(
    _loop: object, _factory: object = None, host: Any = None, port: Any = None, **options: Any
) -> str:
    return _describe((host, port) if port else host or options.get("remote_addr") or options.get("path"))


_transport_write = blocking("socket", _transport_peer)
_loop_connect = blocking("socket", _loop_address)

HOOKS: list[Hook] = [
    *(Audit(event, _check_address) for event in ("socket.connect", "socket.sendto", "socket.sendmsg")),
    Audit("socket.getaddrinfo", _check_lookup),
    Patch("socket", "SocketType", "send sendall", _send),
    Patch("socket", "socket", "sendfile", _send),
    Patch("ssl", "SSLSocket", "send sendall write", _send),
    Patch(
        "ssl", "SSLObject", "write", blocking("socket", lambda session, *_: session.server_hostname or "TLS")
    ),
    Patch("os", "", "write writev sendfile" if os.name == "posix" else "write", _write),
    *(Patch("io", stream, "write", _write) for stream in ("FileIO", "BufferedWriter", "TextIOWrapper")),
    Patch("asyncio.selector_events", "_SelectorSocketTransport", "write writelines", _transport_write),
    Patch("asyncio.selector_events", "_SelectorDatagramTransport", "sendto", _transport_write),
    Patch("asyncio.sslproto", "_SSLProtocolTransport", "write writelines", _transport_write),
    Patch(
        "uvloop", "Loop", "create_connection create_unix_connection create_datagram_endpoint", _loop_connect
    ),
    Patch("uvloop", "loop.UVStream", "write writelines", _transport_write),
    Patch("uvloop", "loop._SSLProtocolTransport", "write writelines", _transport_write),
    Patch("uvloop", "loop.UDPTransport", "sendto", _transport_write),
]
