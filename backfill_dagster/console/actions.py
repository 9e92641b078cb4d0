"""What an engineer does to a run that exists. Each action records the person."""

import json
from collections.abc import Callable, Sequence

from starlette.exceptions import HTTPException
from starlette.responses import Response

from backfill_dagster.console.context import PageContext
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.target import Target
from backfill_dagster.privacy import scrub
from backfill_dagster.spec import Action, LaunchSpec
from backfill_dagster.status import Summary


def stop(context: PageContext, *, how: Callable[[Target, str, str | None], Summary]) -> Response:
    _refuse_if_outdated(context)
    how(context.target, context.person.name, " ".join(context.field("why")[:500].split()) or None)
    return context.redirect()


def withdraw_dry_runs(context: PageContext) -> Response:
    control.withdraw(context.target, context.person.name, actions=[Action.DRY_RUN])
    return context.redirect()


def resume(context: PageContext) -> Response:
    _refuse_if_outdated(context)
    spec, request_id = LaunchSpec(settings={"resume": True}), context.request_id("resume")
    control.enqueue(Launch(context.target, spec, context.person.name, request_id=request_id))
    return context.redirect()


def retry(context: PageContext) -> Response:
    spec, request_id = LaunchSpec(retry_failed=True), context.request_id("retry_failed")
    if not failed_rows.counts(context.target).failed:
        raise HTTPException(409, "There are no failed rows to retry.")
    control.enqueue(Launch(context.target, spec, context.person.name, request_id=request_id))
    return context.redirect()


def settle(context: PageContext, *, how: Callable[[Target, str, Sequence[str]], int]) -> Response:
    """Keys travel as JSON, because a browser rewrites the line breaks in a plain value."""
    try:
        keys = [scrub(str(json.loads(value))) for value in context.form.get("key", ())]
    except ValueError, RecursionError:
        keys = []
    if not keys:  # to the engine, none would mean all
        raise HTTPException(400, "Tick at least one row first.")
    how(context.target, context.person.name, keys)
    return context.redirect()


def _refuse_if_outdated(context: PageContext) -> None:
    """A button acts on the run that its page showed, and on no later one."""
    if context.field("run") != (control.status(context.target).run_id or ""):
        raise HTTPException(409, "Another run has started since that page was loaded. Look at it first.")
