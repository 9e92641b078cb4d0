"""The engineer's dashboard, the operator panel and /metrics, as one ASGI app."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from backfill_dagster.console.person import Authenticate, Person
from backfill_dagster.errors import Refused

if TYPE_CHECKING:
    from dagster import Definitions
    from starlette.applications import Starlette

    from backfill_dagster.orchestration.catalog import Catalog

__all__ = ["Authenticate", "Person", "create_console", "serve"]


def create_console(
    defs_or_catalog: Definitions | Catalog, *, authenticate: Authenticate, dagster_url: str | None = None
) -> Starlette:
    """An app to mount under any path. `authenticate` maps a request to a `Person`, or to None."""
    _require_extra()
    from backfill_dagster.console.app import build_app

    return build_app(defs_or_catalog, authenticate, dagster_url)


def serve(
    catalog: Definitions | Catalog, host: str = "127.0.0.1", port: int = 8400, dagster_url: str | None = None
) -> None:
    """Print a secret link for each role, and serve the console until interrupted."""
    _require_extra()
    from backfill_dagster.console.standalone import run

    run(catalog, host, port, dagster_url)


def _require_extra() -> None:
    for module in ("jinja2", "prometheus_client", "python_multipart", "starlette", "uvicorn"):
        if find_spec(module) is None:
            raise Refused(
                f"The console needs {module}. Install the `console` extra, backfill-dagster[console]."
            )
