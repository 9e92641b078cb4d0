"""The console on its own: a secret link for each role stands in for a host's sign-in."""

import gc
import hmac
import ipaddress
import os
import secrets
import socket
from contextlib import suppress
from urllib.parse import quote, unquote

import uvicorn
from dagster import Definitions
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from backfill_dagster.console.access import read_form
from backfill_dagster.console.app import build_app
from backfill_dagster.console.person import Person, Role
from backfill_dagster.console.rendering import link, render
from backfill_dagster.errors import Refused
from backfill_dagster.orchestration.catalog import Catalog

HOMES: dict[Role, str] = {"engineer": "/", "operator": "/operator"}
METRICS_TOKEN = "BACKFILL_METRICS_TOKEN"
MAX_NAME = 60


class SecretLinks:
    """A link's key opens a page that asks for a name, and both are then kept in a cookie."""

    def __init__(self, port: int) -> None:
        self.keys = {role: secrets.token_urlsafe(24) for role in HOMES}
        self._cookie = f"backfill_{port}"  # a browser shares its cookies among the ports of a host
        self._metrics_token = os.environ.get(METRICS_TOKEN)

    def app(self, catalog: Definitions | Catalog, dagster_url: str | None) -> Starlette:
        app = build_app(catalog, self.authenticate, dagster_url)
        app.add_route("/enter", self.enter, ["GET", "POST"])
        return app

    def authenticate(self, request: Request) -> Person | None:
        if self._metrics_token and _same(
            request.headers.get("authorization"), f"Bearer {self._metrics_token}"
        ):
            return Person("metrics", "monitor")
        known = []
        for role, secret in self.keys.items():
            key, _, name = unquote(request.cookies.get(f"{self._cookie}_{role}", "")).partition(":")
            if _same(key, secret) and _is_a_name(name):
                known.append(Person(f"{name} ({role})", role))
        if request.url.path.startswith(HOMES["operator"]):  # one browser may hold both links
            known.reverse()
        return next(iter(known), None)

    async def enter(self, request: Request) -> Response:
        key = request.query_params.get("key")
        role = next((role for role, secret in self.keys.items() if _same(key, secret)), None)
        if role is None:
            raise HTTPException(
                403, "This link is not valid. The console makes new ones each time it starts."
            )
        form = await read_form(request) if request.method == "POST" else {}
        name = " ".join(str(form.get("name", [""])[0]).split())
        if not _is_a_name(name):
            return render(request, "enter.html", 400 if form else 200, person=None, role=role, limit=MAX_NAME)
        response = RedirectResponse(link(request, HOMES[role]), 303)
        secure = request.url.scheme == "https"
        response.set_cookie(
            f"{self._cookie}_{role}", quote(f"{key}:{name}", safe=""), httponly=True, secure=secure
        )
        return response


def run(catalog: Definitions | Catalog, host: str, port: int, dagster_url: str | None) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise Refused(f"Cannot listen on {host}, port {port}: {error}. Choose another address.") from None
    with listener, suppress(KeyboardInterrupt):
        port = listener.getsockname()[1]
        links = SecretLinks(port)
        app = links.app(catalog, dagster_url)
        address = f"http://{f'[{host}]' if family == socket.AF_INET6 else host}:{port}"
        for role, key in links.keys.items():
            print(f"{role.capitalize()}: {address}/enter?key={key}")
        if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            print("Other machines can reach this address over plain HTTP. Put TLS in front of it.")
        gc.freeze()  # or a page now and then waits while the collector walks all of Dagster
        print(
            "Whoever has a link has its role, until the console stops. Press Ctrl-C to stop it.", flush=True
        )
        # An access log would hold the keys.
        uvicorn.Server(uvicorn.Config(app, access_log=False, log_level="warning")).run([listener])


def _same(given: str | None, secret: str) -> bool:
    return hmac.compare_digest((given or "").encode(), secret.encode())


def _is_a_name(name: str) -> bool:
    return 0 < len(name.strip()) <= MAX_NAME and name.isprintable()
