"""What an engineer does to a run that exists. Each action records the person."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence

from starlette.exceptions import HTTPException
from starlette.responses import Response

from backfill_dagster.console.visit import Visit
from backfill_dagster.engine import control, leftovers
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.target import Target
from backfill_dagster.privacy import scrub
from backfill_dagster.spec import Action, LaunchSpec
from backfill_dagster.status import Summary


def stop(visit: Visit, *, how: Callable[[Target, str, str | None], Summary]) -> Response:
    _refuse_if_outdated(visit)
    how(visit.target, visit.person.name, " ".join(visit.field("why")[:500].split()) or None)
    return visit.redirect()


def withdraw_dry_runs(visit: Visit) -> Response:
    control.withdraw(visit.target, visit.person.name, actions=[Action.DRY_RUN])
    return visit.redirect()


def resume(visit: Visit) -> Response:
    _refuse_if_outdated(visit)
    spec, request_id = LaunchSpec(settings={"resume": True}), visit.request_id("resume")
    control.enqueue(Launch(visit.target, spec, visit.person.name, request_id=request_id))
    return visit.redirect()


def retry(visit: Visit) -> Response:
    spec, request_id = LaunchSpec(retry_failed=True), visit.request_id("retry_failed")
    if not leftovers.counts(visit.target).failed:
        raise HTTPException(409, "There are no failed rows to retry.")
    control.enqueue(Launch(visit.target, spec, visit.person.name, request_id=request_id))
    return visit.redirect()


def settle(visit: Visit, *, how: Callable[[Target, str, Sequence[str]], int]) -> Response:
    """Keys travel as JSON, because a browser rewrites the line breaks in a plain value."""
    try:
        keys = [scrub(str(json.loads(value))) for value in visit.form.get("key", ())]
    except (ValueError, RecursionError):
        keys = []
    if not keys:  # to the engine, none would mean all
        raise HTTPException(400, "Tick at least one row first.")
    how(visit.target, visit.person.name, keys)
    return visit.redirect()


def _refuse_if_outdated(visit: Visit) -> None:
    """A button acts on the run that its page showed, and on no later one."""
    if visit.field("run") != (control.status(visit.target).run_id or ""):
        raise HTTPException(409, "Another run has started since that page was loaded. Look at it first.")
