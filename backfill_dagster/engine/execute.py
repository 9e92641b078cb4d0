"""A whole launch in this process, doing the retries and the fan-out that Dagster would."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from backfill_dagster.engine.finish import finish
from backfill_dagster.engine.launch import Launch
from backfill_dagster.engine.shard import AttemptFailed, walk
from backfill_dagster.engine.start import run_of, start
from backfill_dagster.status import Status, Stop, Summary


def execute(launch: Launch) -> Summary:
    steps = [partial(_with_retries, launch, partial(walk, launch, shard)) for shard in start(launch).shards]
    if len(steps) > 1 and not launch.target.database.dialect.single_writer:
        with ThreadPoolExecutor(len(steps)) as pool:
            for running in [pool.submit(step) for step in steps]:
                running.result()
    else:
        for step in steps:
            step()
    return _with_retries(launch, partial(finish, launch))


def back_off(launch: Launch, seconds: float) -> None:
    """Wait before the next attempt, but no longer than the run is running."""
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0 and run_of(launch).status is Status.RUNNING:
        if stop := launch.interruption():
            stop_run(launch, stop)
            return
        time.sleep(min(left, 0.25))


def stop_run(launch: Launch, stop: Stop) -> None:
    """For an interruption that came while no batch was there to obey it."""
    run = run_of(launch)
    with launch.target.transaction() as state:
        state.stop(state.runs.get(run.id), stop)


def _with_retries(launch: Launch, step: Callable[[], Summary]) -> Summary:
    while True:
        try:
            return step()
        except AttemptFailed as failure:
            back_off(launch, failure.delay)
