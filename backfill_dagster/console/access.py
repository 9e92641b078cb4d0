"""Runs before every page: checks the role and the origin, reads the form, and words what goes wrong."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Collection

import sqlalchemy as sa
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message

from backfill_dagster.console.context import Form, PageContext
from backfill_dagster.console.formats import for_console
from backfill_dagster.console.person import Authenticate, Person, Role
from backfill_dagster.console.rendering import render
from backfill_dagster.console.site import Site
from backfill_dagster.database import faults
from backfill_dagster.errors import BackfillError, InvalidInput, Unreachable
from backfill_dagster.params.ids import MAX_TEXT_BYTES

Page = Callable[[PageContext], Response]
MAX_BODY_BYTES = MAX_TEXT_BYTES + 256 * 1024  # room for the other fields beside the largest upload
TOO_LARGE = "That is more than 10 MB. Split the list, or remove the columns that are not needed."
TITLES = {403: "No access", 404: "Not found", 409: "That cannot be done", 413: "Too large"}

log = logging.getLogger("backfill.console")


def guarded(
    page: Page, roles: Collection[Role], site: Site, authenticate: Authenticate
) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        person = await run_in_threadpool(authenticate, request)
        if inspect.isawaitable(person):
            person = await person
        if not isinstance(person, Person):
            raise HTTPException(403, "Sign in first, or open the link that you were given.")
        request.state.backfill_person = person
        if person.role not in roles:
            raise HTTPException(403, f"This page is not for the {person.role} role.")
        form = await read_form(request) if request.method == "POST" else {}
        return await run_in_threadpool(_answer, page, PageContext(request, site, person, form))

    return endpoint


async def read_form(request: Request) -> Form:
    """The fields of a POST from one of our own pages."""
    if _is_from_another_origin(request):
        raise HTTPException(403, "This form was sent from another site, so nothing was done.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HTTPException(413, TOO_LARGE)
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > MAX_BODY_BYTES:
            raise HTTPException(413, TOO_LARGE)
        return message

    form: Form = {}
    async with Request(request.scope, receive).form(max_part_size=MAX_BODY_BYTES) as fields:
        for name, value in fields.multi_items():
            if isinstance(value, str):
                form.setdefault(name, []).append(value)
            elif value.filename:
                form.setdefault(name, []).append(await value.read())
    return form


def error_page(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    title = TITLES.get(error.status_code, "That did not work")
    person = getattr(request.state, "backfill_person", None)
    response = render(request, "error.html", error.status_code, person=person, title=title, text=error.detail)
    response.headers.update(error.headers or {})
    return response


def _is_from_another_origin(request: Request) -> bool:
    """A browser says where a POST comes from in one of these headers, which no page can set."""
    if site := request.headers.get("sec-fetch-site"):
        return site != "same-origin"
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def _answer(page: Page, context: PageContext) -> Response:
    try:
        return page(context)
    except BackfillError as error:
        status = 400 if isinstance(error, InvalidInput) else 503 if isinstance(error, Unreachable) else 409
        text = error.worded(for_console)
    except sa.exc.DBAPIError as error:
        cause = faults.describe(context.site.deployment().database.dialect, error, [])
        status, text = 503, f"The database did not answer: {cause.rstrip('.')}. Try again."
    if context.person.role != "engineer":
        log.warning("Refused %s: %s", context.person.name, text)
        text = "This cannot be done right now. Ask an engineer."
    raise HTTPException(status, text)
