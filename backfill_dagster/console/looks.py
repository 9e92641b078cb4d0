"""How a run's state is named and coloured: for an engineer, and in plain words for an operator."""

from __future__ import annotations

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
class Look:
    label: str
    tone: Tone
    group: str
    note: str | None = None


def look_of(run: Summary, left_earlier: int = 0, left_by_cancelled: int = 0) -> Look:
    """The counts are of the listed rows of earlier runs, and of this run if it is cancelled."""
    look = _own_look(run)
    if left_by_cancelled and look.group == "idle":
        note = f"It was cancelled, and left {counted(left_by_cancelled, 'row')} failed or in doubt."
        return Look("Rows left over", "warn", "attention", note)
    if left_earlier and look.group in {"idle", "done"}:
        note = f"Earlier runs left {counted(left_earlier, 'row')} failed or in doubt."
        return Look("Rows left over", "warn", "attention", note)
    return look


def _own_look(run: Summary) -> Look:
    if run.problem:
        return Look("Unreadable", "bad", "attention", run.problem)
    if run.status is Status.INTERRUPTED:
        return Look(
            "Worker died", "bad", "attention", run.queued or "No worker is alive. Resume it to go on."
        )
    if run.status is Status.RUNNING:
        return _running(run)
    if run.queued and run.stop_code and may_continue(Launcher.AUTOMATIC, run.stop_code):
        return Look("Next slice", "busy", "running", run.queued)
    stopped = _stopped(run)
    if not run.queued:
        return stopped
    if stopped.group == "attention":  # the request may never be picked up, so the problem stays in sight
        return Look(stopped.label, stopped.tone, stopped.group, run.queued)
    return Look("Queued", "busy", "running", run.queued)


def _running(run: Summary) -> Look:
    if run.requested:
        label = "Cancelling" if run.requested is StopCode.CANCELLED else "Pausing"
        return Look(label, "warn", "running", "It stops after the batch in flight.")
    if run.retry_at:
        return Look("Retrying", "warn", "attention", f"The next attempt is at {run.retry_at:%H:%M:%S} UTC.")
    if run.throttle:
        return Look("Throttled", "warn", "running", run.throttle)
    return Look("Running", "busy", "running")


def _stopped(run: Summary) -> Look:
    match run.status:
        case Status.FAILED:
            return Look("Failed", "bad", "attention", run.stop_reason)
        case Status.PAUSED if run.automatic:
            return Look("Paused itself", "warn", "attention", run.stop_reason)
        case Status.PAUSED:
            return Look("Paused", "plain", "paused", run.stop_reason)
        case Status.CANCELLED:
            return Look("Cancelled", "plain", "idle", run.stop_reason)
        case Status.NOT_STARTED:
            return Look("Not started", "plain", "idle")
    if run.done:
        return Look("Done", "good", "done")
    if run.workers:
        return Look("Finishing", "busy", "running")
    if run.failed or run.in_doubt:
        return Look("Rows left over", "warn", "attention")
    return Look("Not verified", "bad", "attention", run.verify_problem or "Launch it again to run `verify`.")


@dataclass(frozen=True)
class Words:
    headline: str
    tone: Tone
    advice: str = ""


def plain_words(request: QueuedLaunch, run: Summary | None) -> Words:
    ask = "Ask an engineer, and give them the reference below."
    if run is None:
        if request.closed_at:
            return Words("Could not start", "bad", f"Nothing was changed. {ask}")
        if (now() - request.requested_at).total_seconds() > LONG_WAIT_SECONDS:
            return Words("Still waiting to start", "warn", f"This is taking longer than usual. {ask}")
        return Words("Waiting to start", "busy", "This usually takes less than a minute.")
    done, left = f"{run.processed:,} done", run.failed + run.in_doubt
    if run.done:
        return Words(f"Finished: {done}", "good", "There is nothing more to do.")
    if run.status is Status.COMPLETED and left and not run.workers:
        return Words(f"Not everything worked: {done}, {left:,} not", "warn", ask)
    going_on = may_continue(Launcher.AUTOMATIC, run.stop_code) and run.status is not Status.INTERRUPTED
    if run.workers or run.status is Status.RUNNING or (going_on and not request.closed_at):
        return Words(f"Working: {done} so far", "busy", "It carries on if you close this page.")
    if run.status is Status.COMPLETED:
        return Words(f"{done}, but the final check did not pass", "warn", ask)
    return Words(f"Stopped: {done} so far", "bad", ask)
