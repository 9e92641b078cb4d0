"""Every route, with the roles that may use it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from dagster import Definitions
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from backfill_dagster.console import actions, dashboard, launching, metrics
from backfill_dagster.console.access import Page, error_page, guarded
from backfill_dagster.console.person import Authenticate, Role
from backfill_dagster.console.site import Site
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.errors import InvalidInput
from backfill_dagster.orchestration.catalog import Catalog, catalog_of

PAGES: dict[tuple[Role, ...], dict[str, Page]] = {
    ("engineer",): {
        "GET /": dashboard.overview,
        "GET /backfills/{name}": dashboard.run_page,
        "GET /backfills/{name}/failed": partial(dashboard.rows_page, in_doubt=False),
        "GET /backfills/{name}/doubts": partial(dashboard.rows_page, in_doubt=True),
        "GET /backfills/{name}/requests/{request}": dashboard.request_page,
        "GET,POST /backfills/{name}/launch": launching.form,
        "POST /backfills/{name}/check": launching.check,
        "POST /backfills/{name}/run": launching.run,
        "POST /backfills/{name}/dry-run": launching.dry_run,
        "POST /backfills/{name}/pause": partial(actions.stop, how=control.pause),
        "POST /backfills/{name}/cancel": partial(actions.stop, how=control.cancel),
        "POST /backfills/{name}/withdraw": actions.withdraw_dry_runs,
        "POST /backfills/{name}/resume": actions.resume,
        "POST /backfills/{name}/retry": actions.retry,
        "POST /backfills/{name}/release": partial(actions.settle, how=failed_rows.release_doubts),
        "POST /backfills/{name}/confirm": partial(actions.settle, how=failed_rows.confirm_doubts),
    },
    ("operator",): {
        "GET /operator": launching.tasks,
        "GET,POST /operator/{name}/launch": launching.form,
        "POST /operator/{name}/check": launching.check,
        "POST /operator/{name}/run": launching.run,
        "GET /operator/{name}/requests/{request}": launching.follow,
    },
    ("engineer", "monitor"): {"GET /metrics": metrics.scrape},
}


def build_app(
    source: Definitions | Catalog, authenticate: Authenticate, dagster_url: str | None
) -> Starlette:
    if not callable(authenticate):
        raise InvalidInput("`authenticate` must be a function from a request to a Person, or to None.")
    site = Site(catalog_of(source) if isinstance(source, Definitions) else source, dagster_url)
    routes: list[BaseRoute] = [
        Mount("/static", StaticFiles(packages=[("backfill_dagster.console", "static")]))
    ]
    for roles, pages in PAGES.items():
        for address, page in pages.items():
            methods, path = address.split()
            routes.append(Route(path, guarded(page, roles, site, authenticate), methods=methods.split(",")))

    @asynccontextmanager
    async def lifespan(_app: Starlette) -> AsyncIterator[None]:
        yield
        site.close()

    return Starlette(routes=routes, exception_handlers={HTTPException: error_page}, lifespan=lifespan)
