"""From a form, through a check of what it would do, to a stored request. Both roles take this path."""

from dataclasses import replace
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from backfill_dagster.console import forms
from backfill_dagster.console.badges import operator_message
from backfill_dagster.console.context import PageContext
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


class LaunchForm:
    """The launch that a form describes. An operator gets no settings and no secret's field."""

    def __init__(self, context: PageContext) -> None:
        self.context, self.target = context, context.target
        fields = describe(context.backfill.Params)
        offered = [field for field in fields if not (context.is_operator and field.kind == "secret")]
        # Blank means the class's own value, which the model's default would hide.
        settings = [
            replace(field, label=SETTINGS[field.name], default=False if field.kind == "boolean" else None)
            for field in describe(LaunchSettings)
            if field.name in SETTINGS and not context.is_operator
        ]
        self.params = forms.read_fields(offered, "param", context.form)
        self.settings = forms.read_fields(settings, "setting", context.form)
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
        return not self.problem and not any(form_field.problem for form_field in self.params + self.settings)

    def launch(self, request_id: str | None = None, **choices: Any) -> Launch:
        spec = LaunchSpec(self._supplied_params(), forms.supplied(self.settings) | choices)
        launcher = Launcher.OPERATOR if self.context.is_operator else Launcher.PERSON
        return Launch(self.target, spec, self.context.person.name, launcher, request_id=request_id)

    def plan(self) -> LaunchPlan:
        """Raises Refused where the person may go no further. An engineer is shown the guards' objections."""
        planned = plan(self.launch(), need_secrets=False)
        if planned.refusal or self.context.is_operator:
            planned.check()
        return planned

    def form_page(self, status: int = 200) -> Response:
        earlier = []
        if self.context.is_operator:
            with self.target.store.reading() as state:
                earlier = state.queue.recent(self.target.scope, 5, by=self.context.person.name)
        return self.context.render("form.html", status, launch_form=self, earlier=earlier)

    def _supplied_params(self) -> dict[str, Any]:
        """What was typed, and the form's defaults where they decide which run is meant."""
        typed: dict[str, Any] = forms.supplied(self.params)
        shown = {f.field.name: f.field.default for f in self.params if f.field.default is not None}
        scope, model = self.target.scope, self.target.cls.Params
        with self.target.store.reading() as state:
            if state.runs.latest_with(scope, validate(model, shown | typed)):
                return shown | typed
            run = state.runs.latest_with(scope, validate(model, typed))
            stored = state.runs.params(run.id) if run else {}
        return {n: v for n, v in shown.items() if n in stored and stored[n] != self.values[n]} | typed

    def _blame(self, form_fields: list[forms.FormField], error: InvalidInput) -> None:
        if error.fields.keys() - {form_field.field.name for form_field in form_fields}:
            raise error  # no field on this form could mend it
        for form_field in form_fields:
            form_field.problem = form_field.problem or error.fields.get(form_field.field.name)
        if not error.fields:
            self.problem = str(error)


def form(context: PageContext) -> Response:
    if context.query("tenant") or not has_tenants(context.backfill):
        return LaunchForm(context).form_page()
    if len(context.targets) == 1:
        [only] = context.targets
        return context.redirect("/launch", tenant=only)
    return context.render("tenants.html", tenants=sorted(context.targets))


def check(context: PageContext) -> Response:
    launch_form = LaunchForm(context)
    if not launch_form.is_valid():
        return launch_form.form_page(400)
    try:
        planned = launch_form.plan()
        counted = planned.action == "start" and not planned.guard_objections
        found: dict[str, Any] = {
            "action": planned.action,
            "objections": planned.objections,
            "count": planned.count if counted else None,
            "unmatched_ids": planned.unmatched_ids if counted else {},
        }
    except Refused as refusal:
        if context.is_operator:
            raise
        found = {"action": None, "objections": [], "count": None, "refusal": refusal}
    return context.render("check.html", launch_form=launch_form, shown=UNMATCHED_SHOWN, **found)


def run(context: PageContext) -> Response:
    launch_form = LaunchForm(context)
    if not launch_form.is_valid():
        return launch_form.form_page(400)
    if context.is_operator:
        return _run_for_operator(launch_form)
    force = {"force": True} if context.field("force") else {}
    control.enqueue(launch_form.launch(context.request_id("run"), **force))
    return context.redirect()


def dry_run(context: PageContext) -> Response:
    launch_form = LaunchForm(context)
    if not launch_form.is_valid():
        return launch_form.form_page(400)
    request = control.enqueue(launch_form.launch(context.request_id("dry_run"), dry_run=True))
    return context.redirect(f"/requests/{request.id}")


def tasks(context: PageContext) -> Response:
    """What an operator can run."""
    return context.render("tasks.html", tasks=list(context.offered().values()))


def follow(context: PageContext) -> Response:
    """How an operator's own run is going."""
    request, run = context.stored_request(), None
    if request.run_id:
        with context.target.store.reading() as state:
            run = state.summaries.of_run(request.run_id)
    message = operator_message(request, run)
    return context.render("follow.html", request=request, run=run, message=message, shown=UNMATCHED_SHOWN)


def _run_for_operator(launch_form: LaunchForm) -> Response:
    context, request_id = launch_form.context, launch_form.context.request_id("run")
    try:
        launch_form.plan()
        request = control.enqueue(launch_form.launch(request_id))
    except Refused:
        # The first of two clicks may be the very thing that stands in the way of the second.
        if (first := context.find_request(request_id)) is None:
            raise
        request = first
    if request.requested_by != context.person.name:
        raise HTTPException(409, "Someone else has just started this very run. Ask an engineer if in doubt.")
    return context.redirect(f"/requests/{request.id}")
