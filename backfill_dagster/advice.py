"""The next step after a refusal or a stop, as a value. Each interface has a `Wording` of its own."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum, auto


class NextStep(StrEnum):
    """The values are stored with refused requests, so none may be renamed."""

    START = auto()
    RESUME = auto()
    VERIFY = auto()
    START_FRESH = auto()
    FORCE = auto()
    RETRY_FAILED_ROWS = auto()
    SETTLE_DOUBTS = auto()
    WAIT_OR_PAUSE = auto()
    WAIT_OR_WITHDRAW = auto()
    FINISH_OR_CANCEL = auto()
    SEE_STATUS = auto()


@dataclass(frozen=True)
class Advice:
    """A next step, and the backfill and tenant to take it on."""

    step: NextStep
    name: str
    tenant: str = ""

    def command(self, verb: str, flags: str = "") -> str:
        tenant = f"--tenant {shlex.quote(self.tenant)}" if self.tenant else ""
        return "`" + " ".join(filter(None, ["backfill", verb, self.name, tenant, flags])) + "`"


Wording = Callable[[Advice], str]


def for_terminal(advice: Advice) -> str:
    """The wording of the command line and of Python's exceptions."""
    command = advice.command
    return {
        NextStep.START: f"Start one with {command('run')}.",
        NextStep.RESUME: f"Continue it with {command('resume')}.",
        NextStep.VERIFY: f"Verify it with {command('resume')}.",
        NextStep.START_FRESH: f"To start again from the first row, use {command('run', '--fresh')}.",
        NextStep.FORCE: "To go ahead anyway, launch with `force` (--force).",
        NextStep.RETRY_FAILED_ROWS: (
            f"List the failed rows with {command('failed')}, and retry them with {command('retry-failed')}."
        ),
        NextStep.SETTLE_DOUBTS: f"List and settle the rows in doubt with {command('doubts')}.",
        NextStep.WAIT_OR_PAUSE: f"Wait for it, or stop it with {command('pause')}.",
        NextStep.WAIT_OR_WITHDRAW: f"Wait for it, or withdraw it with {command('cancel', '--queued')}.",
        NextStep.FINISH_OR_CANCEL: (
            f"Finish it with {command('resume')}, or drop it with {command('cancel')}."
        ),
        NextStep.SEE_STATUS: f"See {command('status')}.",
    }[advice.step]


def advised(facts: str, advice: Iterable[Advice], wording: Wording = for_terminal) -> str:
    """What happened, followed by what to do about it."""
    return " ".join(filter(None, [facts, *dict.fromkeys(map(wording, advice))]))
