"""Answer HTTP clients with an empty success, above their connection pools, which stay untouched."""

import io
import sys
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from .hooks import Hook, Patch
from .interceptor import Interceptor, do_nothing

_BODY = b"{}"
_HEADERS = {"Content-Type": "application/json", "Content-Length": str(len(_BODY))}


def _record(interceptor: Interceptor, method: str, url: str, host: str = "") -> None:
    # On the way to a proxy, the URL is whole and names the real host.
    named_host = None if url.startswith("/") else urlsplit(url).hostname
    interceptor.record("http", f"{method.upper()} {named_host or host.rpartition('@')[2]}", stood_in=True)


def _start_request(
    interceptor: Interceptor, _original: object, connection: Any, method: str, url: str, *_: Any, **__: Any
) -> None:
    _record(interceptor, method, url, connection._tunnel_host or connection.host)


def _standard_response(_interceptor: Interceptor, _original: object, connection: Any) -> Any:
    head = "".join(f"{name}: {value}\r\n" for name, value in _HEADERS.items())
    reply = io.BytesIO(f"HTTP/1.1 200 OK\r\n{head}\r\n".encode() + _BODY)
    response = connection.response_class(SimpleNamespace(makefile=lambda _mode: reply))
    response.begin()
    return response


def _urllib3_response(
    interceptor: Interceptor, _original: object, pool: Any, method: str, url: str, *_: Any, **options: Any
) -> Any:
    _record(interceptor, method, url, pool.host)
    return sys.modules["urllib3"].HTTPResponse(
        io.BytesIO(_BODY), _HEADERS, 200, reason="OK", preload_content=options.get("preload_content", True)
    )


def _httpx_response(interceptor: Interceptor, _original: object, _transport: object, request: Any) -> Any:
    _record(interceptor, request.method, str(request.url))
    httpx = sys.modules["httpx"]
    return httpx.Response(200, headers=_HEADERS, stream=httpx.ByteStream(_BODY))


async def _async_httpx_response(
    interceptor: Interceptor, original: object, transport: object, request: Any
) -> Any:
    return _httpx_response(interceptor, original, transport, request)


def _aws_response(
    interceptor: Interceptor, _original: object, _endpoint: object, operation: Any, request: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """AWS speaks several formats, so the reply is given already parsed, in the operation's own shape."""
    _record(interceptor, request["method"], request["url"])
    reply: dict[str, Any] = {
        "ResponseMetadata": {"HTTPStatusCode": 200, "HTTPHeaders": {}, "RetryAttempts": 0}
    }
    for name, shape in getattr(operation.output_shape, "members", {}).items():
        if shape.type_name == "list":
            reply[name] = []
        elif shape.type_name in ("integer", "long"):
            reply[name] = 0
        elif shape.type_name == "blob":
            reply[name] = io.BytesIO() if shape.serialization.get("streaming") else b""
        elif shape.type_name == "string" and name.endswith(("Id", "Arn", "ETag")):
            reply[name] = "dry-run"
    raw = sys.modules["urllib3"].HTTPResponse(io.BytesIO(), preload_content=False)
    return sys.modules["botocore.awsrequest"].AWSResponse(request["url"], 200, {}, raw), reply


HOOKS: list[Hook] = [
    Patch("http.client", "HTTPConnection", "putrequest", _start_request),
    Patch("http.client", "HTTPConnection", "connect putheader endheaders send", do_nothing),
    Patch("http.client", "HTTPSConnection", "connect", do_nothing),
    Patch("http.client", "HTTPConnection", "getresponse", _standard_response),
    Patch("urllib3.connectionpool", "HTTPConnectionPool", "urlopen", _urllib3_response),
    Patch("httpx", "HTTPTransport", "handle_request", _httpx_response),
    Patch("httpx", "AsyncHTTPTransport", "handle_async_request", _async_httpx_response),
    Patch("botocore.endpoint", "Endpoint", "make_request", _aws_response),
]
