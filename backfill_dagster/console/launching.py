"""From a form, through a check of what it would do, to a stored request. Both roles take this path."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from backfill_dagster.console import forms
from backfill_dagster.console.looks import plain_words
from backfill_dagster.console.visit import Visit
from backfill_dagster.engine import control
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.plan import LaunchPlan, plan
from backfill_dagster.engine.target import has_tenants
from backfill_dagster.errors import InvalidInput, Refused
from backfill_dagster.params import describe, validate
from backfill_dagster.settings import LaunchSettings, checked
from backfill_dagster.spec import LaunchSpec
from backfill_dagster.status import Launcher

SETTINGS = {"batch_size": "Batch size", "sleep_ms": "Sleep", "shards": "Shards", "fresh": "Fresh run"}
UNMATCHED_SHOWN = 1_000


class Draft:
    """The launch that a form describes. An operator gets no settings and no secret's field."""

    def __init__(self, visit: Visit) -> None:
        self.visit, self.target = visit, visit.target
        fields = describe(visit.backfill.Params)
        offered = [field for field in fields if not (visit.is_operator and field.kind == "secret")]
        # Blank means the class's own value, which the model's default would hide.
        settings = [
            replace(field, label=SETTINGS[field.name], default=False if field.kind == "boolean" else None)
            for field in describe(LaunchSettings)
            if field.name in SETTINGS and not visit.is_operator
        ]
        self.params = forms.read_boxes(offered, "param", visit.form)
        self.settings = forms.read_boxes(settings, "setting", visit.form)
        self.problem: str | None = None  # with the parameters together
        self.values: dict[str, Any] = {}

    def is_valid(self) -> bool:
        try:
            self.values = validate(self.target.cls.Params, forms.supplied(self.params)).values
        except InvalidInput as error:
            self._blame(self.params, error)
        try:
            checked(LaunchSettings, forms.supplied(self.settings), "on the form")
        except InvalidInput as error:
            self._blame(self.settings, error)
        return not self.problem and not any(box.problem for box in self.params + self.settings)

    def launch(self, request_id: str | None = None, **choices: Any) -> Launch:
        spec = LaunchSpec(self._supplied_params(), forms.supplied(self.settings) | choices)
        launcher = Launcher.OPERATOR if self.visit.is_operator else Launcher.PERSON
        return Launch(self.target, spec, self.visit.person.name, launcher, request_id=request_id)

    def plan(self) -> LaunchPlan:
        """Raises Refused where the person may go no further. An engineer is shown the guards' objections."""
        planned = plan(self.launch(), need_secrets=False)
        if planned.refusal or self.visit.is_operator:
            planned.check()
        return planned

    def form_page(self, status: int = 200) -> Response:
        earlier = []
        if self.visit.is_operator:
            with self.target.store.reading() as state:
                earlier = state.queue.recent(self.target.scope, 5, by=self.visit.person.name)
        return self.visit.render("form.html", status, draft=self, earlier=earlier)

    def _supplied_params(self) -> dict[str, Any]:
        """What was typed, and any default on the form that has changed since the run it would mean."""
        typed: dict[str, Any] = forms.supplied(self.params)
        with self.target.store.reading() as state:
            run = state.runs.latest_with(self.target.scope, validate(self.target.cls.Params, typed))
            stored = state.runs.params(run.id) if run else {}
        shown = {box.field.name: box.field.default for box in self.params if box.field.default is not None}
        return {
            name: v for name, v in shown.items() if name in stored and stored[name] != self.values[name]
        } | typed

    def _blame(self, boxes: list[forms.Box], error: InvalidInput) -> None:
        if error.fields.keys() - {box.field.name for box in boxes}:
            raise error  # no box on this form could mend it
        for box in boxes:
            box.problem = box.problem or error.fields.get(box.field.name)
        if not error.fields:
            self.problem = str(error)


def form(visit: Visit) -> Response:
    if visit.query("tenant") or not has_tenants(visit.backfill):
        return Draft(visit).form_page()
    if len(visit.targets) == 1:
        [only] = visit.targets
        return visit.redirect("/launch", tenant=only)
    return visit.render("tenants.html", tenants=sorted(visit.targets))


def check(visit: Visit) -> Response:
    draft = Draft(visit)
    if not draft.is_valid():
        return draft.form_page(400)
    try:
        planned = draft.plan()
        counted = planned.action == "start" and not planned.guard_objections
        found: dict[str, Any] = {
            "action": planned.action,
            "objections": planned.objections,
            "count": planned.count if counted else None,
            "unmatched_ids": planned.unmatched_ids if counted else {},
        }
    except Refused as refusal:
        if visit.is_operator:
            raise
        found = {"action": None, "objections": [], "count": None, "refusal": refusal}
    return visit.render("check.html", draft=draft, shown=UNMATCHED_SHOWN, **found)


def run(visit: Visit) -> Response:
    draft = Draft(visit)
    if not draft.is_valid():
        return draft.form_page(400)
    if visit.is_operator:
        return _run_for_operator(draft)
    force = {"force": True} if visit.field("force") else {}
    control.enqueue(draft.launch(visit.request_id("run"), **force))
    return visit.redirect()


def dry_run(visit: Visit) -> Response:
    draft = Draft(visit)
    if not draft.is_valid():
        return draft.form_page(400)
    request = control.enqueue(draft.launch(visit.request_id("dry_run"), dry_run=True))
    return visit.redirect(f"/requests/{request.id}")


def tasks(visit: Visit) -> Response:
    """What an operator can run."""
    return visit.render("tasks.html", tasks=list(visit.offered().values()))


def follow(visit: Visit) -> Response:
    """How an operator's own run is going."""
    request, run = visit.stored_request(), None
    if request.run_id:
        with visit.target.store.reading() as state:
            run = state.summaries.of_run(request.run_id)
    words = plain_words(request, run)
    return visit.render("follow.html", request=request, run=run, words=words, shown=UNMATCHED_SHOWN)


def _run_for_operator(draft: Draft) -> Response:
    visit, request_id = draft.visit, draft.visit.request_id("run")
    try:
        draft.plan()
        request = control.enqueue(draft.launch(request_id))
    except Refused:
        # The first of two clicks may be the very thing that stands in the way of the second.
        if (first := visit.find_request(request_id)) is None:
            raise
        request = first
    if request.requested_by != visit.person.name:
        raise HTTPException(409, "Someone else has just started this very run. Ask an engineer if in doubt.")
    return visit.redirect(f"/requests/{request.id}")
