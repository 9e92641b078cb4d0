"""What Dagster costs by itself: three ops that do nothing, in process."""

import dagster as dg


@dg.op(ins={"after": dg.In(dg.Nothing)}, out=dg.Out(dg.Nothing))
def step() -> None:
    pass


@dg.job(executor_def=dg.in_process_executor)
def empty() -> None:
    step(step(step()))
