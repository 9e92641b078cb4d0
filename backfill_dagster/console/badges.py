"""How a run's state is named and coloured: for an engineer, and in plain words for an operator."""

from dataclasses import dataclass
from typing import Literal

from backfill_dagster.state.columns import now
from backfill_dagster.state.queue import QueuedLaunch
from backfill_dagster.status import Launcher, Status, StopCode, Summary, counted, may_continue

# In the dashboard's order.
GROUPS = {
    "attention": "Need attention",
    "running": "Running",
    "paused": "Paused",
    "idle": "Not run",
    "done": "Done",
}
LONG_WAIT_SECONDS = 120

Tone = Literal["bad", "warn", "busy", "plain", "good"]


@dataclass(frozen=True)
class StatusBadge:
    label: str
    tone: Tone
    group: str
    note: str | None = None


def badge_of(run: Summary, left_earlier: int = 0, left_by_cancelled: int = 0) -> StatusBadge:
    """The counts are of the listed rows of earlier runs, and of this run if it is cancelled."""
    badge = _own_badge(run)
    if left_by_cancelled and badge.group == "idle":
        note = f"It was cancelled, and left {counted(left_by_cancelled, 'row')} failed or in doubt."
        return StatusBadge("Rows left over", "warn", "attention", note)
    if left_earlier and badge.group in {"idle", "done"}:
        note = f"Earlier runs left {counted(left_earlier, 'row')} failed or in doubt."
        return StatusBadge("Rows left over", "warn", "attention", note)
    return badge


def _own_badge(run: Summary) -> StatusBadge:
    if run.problem:
        return StatusBadge("Unreadable", "bad", "attention", run.problem)
    if run.status is Status.INTERRUPTED:
        return StatusBadge(
            "Worker died", "bad", "attention", run.queued or "No worker is alive. Resume it to go on."
        )
    if run.status is Status.RUNNING or run.pass_total:
        return _running(run)
    if run.queued and run.stop_code and may_continue(Launcher.AUTOMATIC, run.stop_code):
        return StatusBadge("Next slice", "busy", "running", run.queued)
    stopped = _stopped(run)
    if not run.queued:
        return stopped
    if stopped.group == "attention":  # the request may never be picked up, so the problem stays in sight
        return StatusBadge(stopped.label, stopped.tone, stopped.group, run.queued)
    return StatusBadge("Queued", "busy", "running", run.queued)


def _running(run: Summary) -> StatusBadge:
    if run.requested:
        label = "Cancelling" if run.requested is StopCode.CANCELLED else "Pausing"
        return StatusBadge(label, "warn", "running", "It stops after the batch in flight.")
    if run.retry_at:
        return StatusBadge(
            "Retrying", "warn", "attention", f"The next attempt is at {run.retry_at:%H:%M:%S} UTC."
        )
    if run.throttle:
        return StatusBadge("Holding" if run.holding else "Throttled", "warn", "running", run.throttle)
    return StatusBadge("Running", "busy", "running")


def _stopped(run: Summary) -> StatusBadge:
    match run.status:
        case Status.FAILED:
            return StatusBadge("Failed", "bad", "attention", run.stop_reason)
        case Status.PAUSED if run.automatic:
            return StatusBadge("Paused itself", "warn", "attention", run.stop_reason)
        case Status.PAUSED:
            return StatusBadge("Paused", "plain", "paused", run.stop_reason)
        case Status.CANCELLED:
            return StatusBadge("Cancelled", "plain", "idle", run.stop_reason)
        case Status.NOT_STARTED:
            return StatusBadge("Not started", "plain", "idle")
    if run.done:
        return StatusBadge("Done", "good", "done")
    if run.workers:
        return StatusBadge("Finishing", "busy", "running")
    if run.failed or run.in_doubt:
        return StatusBadge("Rows left over", "warn", "attention")
    return StatusBadge(
        "Not verified", "bad", "attention", run.verify_problem or "Launch it again to run `verify`."
    )


@dataclass(frozen=True)
class OperatorMessage:
    headline: str
    tone: Tone
    advice: str = ""


def operator_message(request: QueuedLaunch, run: Summary | None) -> OperatorMessage:
    ask = "Ask an engineer, and give them the reference below."
    if run is None:
        if request.closed_at:
            return OperatorMessage("Could not start", "bad", f"Nothing was changed. {ask}")
        if (now() - request.requested_at).total_seconds() > LONG_WAIT_SECONDS:
            return OperatorMessage(
                "Still waiting to start", "warn", f"This is taking longer than usual. {ask}"
            )
        return OperatorMessage("Waiting to start", "busy", "This usually takes less than a minute.")
    done, left = f"{run.processed:,} done", run.failed + run.in_doubt
    if run.done:
        return OperatorMessage(f"Finished: {done}", "good", "There is nothing more to do.")
    if run.status is Status.COMPLETED and left and not run.workers:
        return OperatorMessage(f"Not everything worked: {done}, {left:,} not", "warn", ask)
    going_on = may_continue(Launcher.AUTOMATIC, run.stop_code) and run.status is not Status.INTERRUPTED
    if run.workers or run.status is Status.RUNNING or (going_on and not request.closed_at):
        return OperatorMessage(f"Working: {done} so far", "busy", "It carries on if you close this page.")
    if run.status is Status.COMPLETED:
        return OperatorMessage(f"{done}, but the final check did not pass", "warn", ask)
    return OperatorMessage(f"Stopped: {done} so far", "bad", ask)
