"""Ticks of the sensor with 1,000 tenants, each of which has a queued request and an event to report."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import dagster as dg

from backfill_dagster import DatabaseResource, build_definitions
from backfill_dagster.engine.target import Deployment, all_targets
from backfill_dagster.events import EventKind
from backfill_dagster.spec import LaunchSpec
from benchmarks import jobs
from benchmarks.data import Bench

TENANTS = [f"shop_{i}" for i in range(1_000)]


class ByColumn(jobs.Batches):
    def tenants(self) -> list[str]:
        return TENANTS


class BySchema(ByColumn):
    def tenant_schema(self) -> str:
        return str(self.tenant)


def sensor(bench: Bench, _repeats: int) -> Iterator[str]:
    bench.fill_users(1)
    yield f"a tenant column: {serve_everyone(ByColumn, bench.url)}"
    if bench.name == "postgresql":
        bench.execute(*(f"CREATE SCHEMA {tenant}" for tenant in TENANTS))
        yield f"a schema each: {serve_everyone(BySchema, bench.url)}"
    if bench.name == "sqlite":
        with tempfile.TemporaryDirectory() as folder:

            class ByDatabase(ByColumn):
                def tenant_url(self) -> str:
                    return f"sqlite:///{folder}/{self.tenant}"

            bench.clear()
            deployment = Deployment(bench.url)
            deployment.store_of(deployment.database).migrate()
            for tenant in TENANTS:
                shutil.copy(bench.url.removeprefix("sqlite:///"), Path(folder) / tenant)
            yield f"a database each: {serve_everyone(ByDatabase, bench.url)}"


def serve_everyone(cls: type[ByColumn], url: str) -> str:
    deployment = Deployment(url)
    with deployment.databases:
        for target in all_targets(cls, deployment):
            with target.transaction() as state:
                state.record_event(EventKind.REQUESTED, None, "Queued.")
                state.queue.add(target.scope, LaunchSpec(), "test", automatic=False)
    repository = build_definitions([cls], database=DatabaseResource(url=url)).get_repository_def()
    ticks, launched, cursor = [], set(), None
    with dg.instance_for_test({"telemetry": {"enabled": False}}) as instance:
        while len(launched) < len(TENANTS):
            if len(ticks) == 50:
                raise AssertionError(f"only {len(launched)} tenants were launched")
            context = dg.build_sensor_context(
                instance, cursor, repository_def=repository, instance_ref=instance.get_ref()
            )
            started = time.perf_counter()
            result = repository.get_sensor_def("backfill_sensor").evaluate_tick(context)
            ticks.append(time.perf_counter() - started)
            cursor, launched = (
                result.cursor,
                launched | {asked.partition_key for asked in result.run_requests},
            )
    return f"all launched in {len(ticks)} tick(s), the longest {max(ticks):.1f} s"
