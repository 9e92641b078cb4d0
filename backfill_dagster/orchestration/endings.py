"""How a step ends when it does not succeed: with one sentence, and no traceback."""

from __future__ import annotations

import dagster as dg
from dagster._core.errors import DagsterUserCodeProcessError
from dagster._utils.error import SerializableErrorInfo  # type: ignore[attr-defined]

from backfill_dagster.errors import BackfillError, Refused
from backfill_dagster.orchestration import reporting

REFUSAL = "refusal"


# Dagster prints a stack of its own frames with any error, except one that brings its record ready made.
# It has no public way to ask for that.
class _Ended(dg.Failure, DagsterUserCodeProcessError):
    def __init__(self, error: BackfillError) -> None:
        metadata = reporting.figures(error.summary) if error.summary else {}
        if isinstance(error, Refused):
            metadata[REFUSAL] = type(error).__name__
        vars(self).update(vars(dg.Failure(str(error), metadata, allow_retries=False)))
        _record(self, error)


class _Again(dg.RetryRequested, DagsterUserCodeProcessError):
    def __init__(self, error: BackfillError, max_retries: int) -> None:
        vars(self).update(vars(dg.RetryRequested(max_retries)))
        _record(self, error)


def failure(context: dg.OpExecutionContext, error: BackfillError) -> dg.Failure:
    """An ending that Dagster must not retry, as a step or as a run."""
    context.instance.add_run_tags(context.run_id, {"dagster/retry_on_asset_or_op_failure": "false"})
    return _Ended(error)


def retry(context: dg.OpExecutionContext, error: BackfillError) -> dg.RetryRequested:
    """The engine counts the attempts, so Dagster is always allowed one more."""
    return _Again(error, context.retry_number + 1)


def _record(ending: DagsterUserCodeProcessError, error: BackfillError) -> None:
    ending.args = (str(error),)
    ending.user_code_process_error_infos = [SerializableErrorInfo(f"{error}\n", [], type(error).__name__)]
