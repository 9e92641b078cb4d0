"""The engineer's pages. These only read."""

from collections import Counter
from typing import Any

from starlette.responses import RedirectResponse, Response

from backfill_dagster.console.badges import GROUPS
from backfill_dagster.console.charts import chart_of
from backfill_dagster.console.context import PageContext, checked_id, not_found
from backfill_dagster.console.forms import as_typed
from backfill_dagster.console.rendering import PAGE_SIZE, Paging, link
from backfill_dagster.dry_run import DryRunReport
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.pacing import throttle_settings
from backfill_dagster.engine.target import has_tenants
from backfill_dagster.events import EventKind
from backfill_dagster.spec import Action
from backfill_dagster.state.store import State
from backfill_dagster.status import Summary

CHART_POINTS = 600
HISTORY = [kind for kind in EventKind if kind is not EventKind.PROGRESS]


def overview(context: PageContext) -> Response:
    reading, search, group = context.site.statuses.read(), context.query("q").strip(), context.query("show")
    words = search.casefold().split()
    found = [
        (run, badge)
        for run, badge, _ in reading.visible_to(context.person)
        if all(word in f"{run.name} {run.tenant or ''}".casefold() for word in words)
    ]
    counts = Counter(badge.group for _, badge in found)
    rank = {name: place for place, name in enumerate(GROUPS)}
    chosen = sorted(
        (pair for pair in found if group not in GROUPS or pair[1].group == group),
        key=lambda pair: (rank[pair[1].group], pair[1].tone != "bad", pair[0].name, pair[0].tenant or ""),
    )
    paging = Paging(len(chosen), context.page_number())
    return context.render(
        "overview.html",
        rows=chosen[paging.start : paging.stop],
        backfills=context.site.catalog.backfills,
        groups=GROUPS,
        counts=counts,
        group=group,
        search=search,
        paging=paging,
        age=reading.age,
    )


def run_page(context: PageContext) -> Response:
    if has_tenants(context.backfill) and not context.query("tenant"):
        return RedirectResponse(link(context.request, "/", q=context.backfill.name), 303)
    target, wanted = context.target, context.query("run")
    run = latest = control.status(target)
    with target.store.reading() as state:
        if wanted and wanted != latest.run_id:
            found = state.runs.find(checked_id(wanted))
            if found is None or found.scope != target.scope:
                raise not_found()
            run = state.summaries.of_run(found.id)
        records = _records(state, run)
    left, throttle = failed_rows.counts(target), throttle_settings(target)
    return context.render(
        "run.html", run=run, is_latest=run is latest, left=left, throttle=throttle, **records
    )


def _records(state: State, run: Summary) -> dict[str, Any]:
    waiting = {request.action for request in state.queue.open(run.scope)}
    progress = state.events.history(run.run_id, [EventKind.PROGRESS], CHART_POINTS) if run.run_id else []
    return {
        "runs": state.summaries.recent(run.scope, 10),
        "requests": state.queue.recent(run.scope, 5),
        "dry_run_is_queued": Action.DRY_RUN in waiting,
        "work_is_queued": bool(waiting - {Action.DRY_RUN}),
        "history": state.events.history(run.run_id, HISTORY, 100)[::-1] if run.run_id else [],
        "batches": chart_of(progress, "batch_ms"),
        "lag": chart_of(progress, "lag_seconds"),
    }


def rows_page(context: PageContext, *, in_doubt: bool) -> Response:
    left = failed_rows.counts(context.target)
    paging = Paging(left.in_doubt if in_doubt else left.failed, context.page_number())
    rows = failed_rows.listed_rows(context.target, in_doubt=in_doubt, limit=PAGE_SIZE, offset=paging.start)
    return context.render("rows.html", rows=rows, in_doubt=in_doubt, paging=paging)


def request_page(context: PageContext) -> Response:
    request = context.stored_request()
    report = request.report and DryRunReport.model_validate(request.report)
    answers = [block.splitlines() for block in report.text().split("\n\n")[1:]] if report else []
    again = {f"param.{name}": as_typed(value) for name, value in request.params.items()}
    again |= {f"setting.{name}": as_typed(value) for name, value in request.settings.items()}
    return context.render("request.html", request=request, answers=answers, again=again)
