"""The operator's own pages: what can be run, and how their run is going."""

from __future__ import annotations

from starlette.responses import Response

from backfill_dagster.console.launching import UNMATCHED_SHOWN
from backfill_dagster.console.looks import plain_words
from backfill_dagster.console.visit import Visit


def tasks(visit: Visit) -> Response:
    return visit.render("tasks.html", tasks=list(visit.offered().values()))


def follow(visit: Visit) -> Response:
    request, run = visit.stored_request(), None
    if request.run_id:
        with visit.target.store.reading() as state:
            run = state.summaries.of_run(request.run_id)
    words = plain_words(request, run)
    return visit.render("follow.html", request=request, run=run, words=words, shown=UNMATCHED_SHOWN)
