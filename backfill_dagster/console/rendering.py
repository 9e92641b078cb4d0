"""Templates, links and the headers of every page."""

import secrets
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse

from backfill_dagster.console import formats
from backfill_dagster.console.badges import badge_of

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "private, no-cache",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
PAGE_SIZE = 50

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("backfill_dagster.console"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= formats.FILTERS | {"badge": badge_of}
_templates.globals["ticket"] = partial(secrets.token_hex, 16)


@dataclass(frozen=True)
class Paging:
    total: int
    wanted: int

    @property
    def last(self) -> int:
        return max(1, -(-self.total // PAGE_SIZE))

    @property
    def number(self) -> int:
        return min(self.wanted, self.last)

    @property
    def start(self) -> int:
        return (self.number - 1) * PAGE_SIZE

    @property
    def stop(self) -> int:
        return min(self.start + PAGE_SIZE, self.total)


def link(request: Request, path: str, **query: Any) -> str:
    """A path under wherever the console is mounted. It names no host, so it holds behind any proxy."""
    given = urlencode({name: value for name, value in query.items() if value})
    return quote(request.scope.get("root_path", "").rstrip("/") + path) + (given and f"?{given}")


def render(request: Request, template: str, status_code: int = 200, /, **values: Any) -> HTMLResponse:
    page = _templates.get_template(template).render(link=partial(link, request), **values)
    return HTMLResponse(page, status_code, HEADERS)
