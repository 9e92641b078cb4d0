"""Tells people of endings that they did not ask for, by mail, Slack or a webhook."""

import importlib.util
import re
from collections.abc import Sequence

import dagster as dg

from backfill_dagster.advice import advised
from backfill_dagster.errors import BackfillError, Refused
from backfill_dagster.events import Event, EventKind
from backfill_dagster.orchestration.resources import from_environment
from backfill_dagster.status import Scope

# Chat services read <!channel> and @everyone as mentions, and <url|words> as a link.
MARKUP = re.compile(r"[<>]|(?<!\w)@")
LOOKALIKES = {
    "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
    ">": "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}",
    "@": "\N{FULLWIDTH COMMERCIAL AT}",
}


def _as_text(words: str) -> str:
    return MARKUP.sub(lambda found: LOOKALIKES[found[0]], words)


class Notices:
    """A subscriber. It runs in the worker, so it needs no daemon, and its errors are only logged."""

    def __init__(self, urls: Sequence[str]) -> None:
        if importlib.util.find_spec("apprise") is None:
            raise Refused("`notify` needs the `notify` extra. Install backfill-dagster[notify].")
        for number, url in enumerate(urls, 1):
            if not isinstance(url, dg.EnvVar) and "://" not in url:
                raise Refused(f"The address {number} of `notify` is no URL such as mailto://… or slack://….")
        self._urls = urls

    def __call__(self, event: Event) -> None:
        if not (event.kind in {EventKind.COMPLETED, EventKind.FAILED} or event.data.get("automatic")):
            return
        import apprise  # slow to import, and seldom needed

        done = bool(event.data.get("done"))
        ending = "needs attention" if event.kind is EventKind.COMPLETED and not done else event.kind.value
        title = " ".join(f"Backfill {Scope(event.name, event.tenant or '')} {ending}".split())
        undelivered = []
        for number, url in enumerate(self._urls, 1):
            try:
                service = apprise.Apprise()
                delivered = service.add(from_environment(url)) and service.notify(
                    title=_as_text(title),
                    body=_as_text(advised(event.message, event.advice)),
                    body_format=apprise.NotifyFormat.TEXT,
                    notify_type=apprise.NotifyType.SUCCESS if done else apprise.NotifyType.FAILURE,
                )
            except BackfillError:
                delivered = False
            if not delivered:
                undelivered.append(str(number))  # a URL holds its token, so it is named by its place
        if undelivered:
            raise BackfillError(f"No notice reached address {', '.join(undelivered)} of `notify`.")
