"""Asks Dagster for a run of a backfill's job."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import dagster as dg

from backfill_dagster.backfill import Backfill
from backfill_dagster.engine.target import has_tenants
from backfill_dagster.errors import InvalidInput
from backfill_dagster.orchestration import config
from backfill_dagster.orchestration.config import LaunchConfig
from backfill_dagster.params import validate


def run_request(
    cls: type[Backfill],
    *,
    params: Mapping[str, Any] | None = None,
    tenant: Any = None,
    run_key: str | None = None,
    tags: Mapping[str, str] | None = None,
    **settings: Any,
) -> dg.RunRequest:
    """A checked request, for your own schedule or sensor on the backfill's job."""
    if has_tenants(cls) == (tenant is None):
        raise InvalidInput(f"{cls.name} {'needs a `tenant`' if tenant is None else 'has no tenants'}.")
    if not settings.get("resume"):
        validate(cls.Params, params)
    return request_for(cls, LaunchConfig(params or {}, settings), tenant, run_key, tags)


def request_for(
    cls: type[Backfill],
    launch: LaunchConfig,
    tenant: Any,
    run_key: str | None = None,
    tags: Mapping[str, str] | None = None,
) -> dg.RunRequest:
    return dg.RunRequest(
        run_key=run_key,
        job_name=cls.name,
        run_config=config.write(cls, launch),
        partition_key=None if tenant is None else str(tenant),
        tags=tags,
    )
