"""A whole launch in this process, doing the retries and the fan-out that Dagster would."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from backfill_dagster.engine.attempts import AttemptFailed, run_of
from backfill_dagster.engine.journal import journal
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.plan import plan
from backfill_dagster.engine.steps import finish, work
from backfill_dagster.state import runs
from backfill_dagster.status import Status, Stop, Summary


def execute(launch: Launch) -> Summary:
    shards = plan(launch).shards
    steps = [partial(with_retries, launch, partial(work, launch, shard)) for shard in shards]
    if len(steps) > 1 and not launch.target.database.dialect.single_writer:
        with ThreadPoolExecutor(len(steps)) as pool:
            for running in [pool.submit(step) for step in steps]:
                running.result()
    else:
        for step in steps:
            step()
    return with_retries(launch, partial(finish, launch))


def with_retries(launch: Launch, step: Callable[[], Summary]) -> Summary:
    while True:
        try:
            return step()
        except AttemptFailed as failure:
            back_off(launch, failure.delay)


def back_off(launch: Launch, seconds: float) -> None:
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0 and run_of(launch).status == Status.RUNNING:
        if stop := launch.interruption():
            stop_run(launch, stop)
            return
        time.sleep(min(left, 0.25))


def stop_run(launch: Launch, stop: Stop) -> None:
    """For an interruption that came while no batch was there to obey it."""
    run = run_of(launch)
    with journal(launch.target) as entries:
        entries.stop(runs.get(entries.connection, run.id), stop)
