"""The default executor: in process for one shard, and a process for each where there are more."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import dagster as dg

from backfill_dagster.backfill import Backfill
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.plan import plan
from backfill_dagster.engine.signals import STOPS
from backfill_dagster.engine.target import open_target
from backfill_dagster.errors import BackfillError
from backfill_dagster.orchestration import compat, config
from backfill_dagster.orchestration.catalog import Catalog
from backfill_dagster.orchestration.step import TERMINATED, is_terminated, stop_own_run
from backfill_dagster.spec import Action
from backfill_dagster.status import Stop

OPTIONS: dict[str, Any] = {"retries": {"enabled": {}}, "max_concurrent": 64}


def is_parallel(
    catalog: Catalog, cls: type[Backfill], tenant: str | None, run_config: Mapping[str, Any]
) -> bool:
    """Whether the launch will have several shards to work on at once."""
    with suppress(Exception), catalog.deployment() as deployment:  # the plan op reports what is wrong
        written = config.as_written(cls, catalog.defaults, run_config, {})
        launch = Launch(open_target(cls, deployment, tenant), config.read(cls, catalog.defaults, written))
        if launch.spec.action is Action.RUN and not launch.target.database.dialect.single_writer:
            planned = plan(launch)
            return not planned.refusal and planned.shards_to_walk() > 1
    return False


def executor_for(catalog: Catalog, cls: type[Backfill]) -> dg.ExecutorDefinition:
    @dg.executor(name="by_shards")
    def by_shards(context: dg.InitExecutorContext) -> dg.Executor:
        return _ByShards(catalog, cls, context)

    return by_shards


class _ByShards(dg.Executor):
    def __init__(self, catalog: Catalog, cls: type[Backfill], context: dg.InitExecutorContext) -> None:
        self._catalog = catalog.among(context.job.get_definition().resource_defs)
        self._cls, self._context = cls, context

    @property
    def retries(self) -> Any:
        return self._build(dg.in_process_executor).retries

    def execute(self, plan_context: Any, execution_plan: Any) -> Iterator[dg.DagsterEvent]:
        run, instance = plan_context.dagster_run, self._context.instance
        tenant = run.tags.get(compat.PARTITION_TAG)
        parallel = not compat.is_ephemeral(instance) and is_parallel(
            self._catalog, self._cls, tenant, run.run_config
        )
        executor = self._build(dg.multiprocess_executor if parallel else dg.in_process_executor)
        with _passing_sigterm_on(to_children=parallel) as sigterm:
            try:
                yield from executor.execute(plan_context, execution_plan)
            except dg.DagsterExecutionInterruptedError, KeyboardInterrupt:
                stop = STOPS[signal.SIGTERM if sigterm.is_set() else signal.SIGINT]
                self._store(TERMINATED if is_terminated(instance, run.run_id) else stop, run.run_id, tenant)
                raise

    def _store(self, stop: Stop, launch_id: str, tenant: str | None) -> None:
        """Store the stop here, because a signal that comes between two steps reaches no worker."""
        with suppress(BackfillError), self._catalog.deployment() as deployment:
            stop_own_run(Launch(open_target(self._cls, deployment, tenant), id=launch_id), stop)

    def _build(self, definition: dg.ExecutorDefinition) -> dg.Executor:
        return compat.build_executor(definition, OPTIONS, self._context)


@contextmanager
def _passing_sigterm_on(*, to_children: bool) -> Iterator[threading.Event]:
    """Dagster passes SIGTERM on as Ctrl-C, which would make a deploy look like a person's stop."""
    previous, received = signal.getsignal(signal.SIGTERM), threading.Event()
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield received
        return

    def handle(number: int, frame: Any) -> None:
        received.set()
        for child in multiprocessing.active_children() if to_children else ():
            with suppress(ProcessLookupError):
                os.kill(child.pid, number)  # type: ignore[arg-type]
        previous(number, frame)

    signal.signal(signal.SIGTERM, handle)
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, previous)
