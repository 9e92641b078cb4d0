"""One request by a known person, and what that person can reach."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from backfill_dagster.backfill import Backfill
from backfill_dagster.console.person import Person
from backfill_dagster.console.rendering import link, render
from backfill_dagster.console.site import Site
from backfill_dagster.engine.target import Target, all_targets, has_tenants
from backfill_dagster.state.queue import QueuedLaunch

Form = dict[str, list[str | bytes]]  # an upload is bytes


def not_found() -> HTTPException:
    """The same answer for what does not exist and for what is not offered."""
    return HTTPException(404, "There is no such page.")


@dataclass
class PageContext:
    request: Request
    site: Site
    person: Person
    form: Form

    @property
    def is_operator(self) -> bool:
        return self.person.role == "operator"

    def offered(self) -> dict[str, type[Backfill]]:
        """A backfill without tenants spans them all, so a person limited to some does not get it."""
        return {
            name: cls
            for name, cls in self.site.catalog.backfills.items()
            if (cls.operator_runnable or not self.is_operator)
            and (self.person.tenants is None or has_tenants(cls))
        }

    @cached_property
    def backfill(self) -> type[Backfill]:
        if cls := self.offered().get(self.request.path_params["name"]):
            return cls
        raise not_found()

    @cached_property
    def targets(self) -> dict[str, Target]:
        allowed = self.person.tenant_names()
        found = {target.scope.tenant: target for target in all_targets(self.backfill, self.site.deployment())}
        return {tenant: target for tenant, target in found.items() if allowed is None or tenant in allowed}

    @cached_property
    def target(self) -> Target:
        if target := self.targets.get(self.query("tenant")):
            return target
        raise not_found()

    def query(self, name: str) -> str:
        return self.request.query_params.get(name, "")

    def page_number(self) -> int:
        return int(self.query("page")) if re.fullmatch(r"[1-9][0-9]{0,8}", self.query("page")) else 1

    def field(self, name: str) -> str:
        return next((value for value in self.form.get(name, ()) if isinstance(value, str)), "")

    def find_request(self, request_id: str) -> QueuedLaunch | None:
        with self.target.store.reading() as state:
            return state.queue.find(request_id)

    def stored_request(self) -> QueuedLaunch:
        """The request that the path names. An operator gets only their own."""
        found = self.find_request(checked_id(self.request.path_params["request"]))
        if found is None or found.scope != self.target.scope:
            raise not_found()
        if self.is_operator and (found.requested_by, found.action) != (self.person.name, "run"):
            raise not_found()
        return found

    def request_id(self, action: str) -> str:
        """The id of the request that this form stores, however often it is sent."""
        if not (ticket := self.field("ticket")):
            raise HTTPException(400, "This form is incomplete. Load its page again.")
        identity = json.dumps([ticket, self.person.name, str(self.target.scope), action])
        return hashlib.sha256(identity.encode()).hexdigest()[:16]

    def here(self, page: str = "", /, **query: Any) -> str:
        """A link to one of the pages of this backfill and tenant."""
        path = f"/{'operator' if self.is_operator else 'backfills'}/{self.backfill.name}{page}"
        return link(self.request, path, **{"tenant": self.query("tenant")} | query)

    def redirect(self, page: str = "", **query: Any) -> Response:
        return RedirectResponse(self.here(page, **query), 303)

    def render(self, template: str, status_code: int = 200, /, **values: Any) -> Response:
        shared = {"person": self.person, "here": self.here, "dagster_link": self.site.dagster_link}
        if "name" in self.request.path_params:
            shared |= {"backfill": self.backfill, "tenant": self.query("tenant")}
        return render(self.request, template, status_code, **shared, **values)


def checked_id(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{1,16}", text):
        raise not_found()
    return text
