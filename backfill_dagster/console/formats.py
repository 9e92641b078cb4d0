"""How numbers, times and messages are written on a page."""

import json
import re
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

from markupsafe import Markup, escape

from backfill_dagster.advice import Advice, NextStep, advised
from backfill_dagster.backfill import Backfill, description
from backfill_dagster.state.columns import now
from backfill_dagster.status import Scope, counted

_UNITS = (("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1))


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{round(value, 1):g}"


def duration(seconds: float, units: int = 2) -> str:
    left = max(round(seconds), 0)
    parts = []
    for unit, size in [pair for pair in _UNITS if pair[1] <= max(left, 1)][:units]:
        amount, left = divmod(left, size)
        if amount:
            parts.append(f"{amount} {unit}")
    return " ".join(parts) or "0 s"


def ago(moment: datetime) -> Markup:
    seconds = (now() - moment).total_seconds()
    return Markup('<time datetime="{}" title="{:%Y-%m-%d %H:%M:%S} UTC">{}</time>').format(
        moment.isoformat(), moment, "just now" if seconds < 5 else f"{duration(seconds, 1)} ago"
    )


def prose(message: str) -> Markup:
    """Our messages put commands between backticks."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(message))))


def for_console(advice: Advice) -> str:
    """The wording for an engineer, in terms of the buttons on a backfill's page."""
    page = f"the page of {Scope(advice.name, advice.tenant)}"
    return {
        NextStep.START: f"To start one, press Run or dry run on {page}.",
        NextStep.RESUME: f"To continue it, press Resume on {page}.",
        NextStep.VERIFY: f"To verify it, run it again with the same parameters from {page}.",
        NextStep.START_FRESH: "To start again from the first row, choose Fresh run in the launch's settings.",
        NextStep.FORCE: "To go ahead anyway, check the launch and press Run anyway.",
        NextStep.RETRY_FAILED_ROWS: f"The failed rows are under See and retry on {page}.",
        NextStep.SETTLE_DOUBTS: f"The rows in doubt are under Confirm or release on {page}.",
        NextStep.WAIT_OR_PAUSE: f"Wait for it, or press Pause on {page}.",
        NextStep.WAIT_OR_WITHDRAW: f"Wait for it to end. You can follow it on {page}.",
        NextStep.FINISH_OR_CANCEL: f"On {page}, press Resume to finish it or Cancel run to drop it.",
        NextStep.SEE_STATUS: f"Its runs are listed on {page}.",
    }[advice.step]


def with_advice(facts: str, advice: Iterable[Advice]) -> Markup:
    return prose(advised(facts, advice, for_console))


def headline(cls: type[Backfill]) -> str:
    first = " ".join(description(cls).partition("\n\n")[0].split()).removesuffix(".")
    return first or cls.name.replace("_", " ").capitalize()


def explanation(cls: type[Backfill]) -> str:
    return description(cls).partition("\n\n")[2]


def brief(value: Any, limit: int = 10) -> str:
    """A parameter's value, short enough for a page."""
    if isinstance(value, list):
        more = f" and {len(value) - limit:,} more" if len(value) > limit else ""
        return ", ".join(map(brief, value[:limit])) + more or "(none)"
    if isinstance(value, bool):
        return "Yes" if value else "No"
    if value is None or value == "":
        return "(none)"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 500 else f"{text[:500]}…"


def fault(problem: str, label: str) -> str:
    """A parameter's problem as a sentence. Some are worded to follow the field's name."""
    follows = problem.split(" ")[0] in {"is", "has", "holds", "must", "may", "cannot"}
    return f"{label}{' ' if follows else ': '}{problem.rstrip('.')}."


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (number, counted, duration, ago, prose, with_advice, headline, explanation, brief, fault)
}
