"""Carries events from the steps of a job to the process that is executing it."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import pydantic

from backfill_dagster.events import Event, Subscriber

VARIABLE = "BACKFILL_EVENT_RELAY"
_listeners: ContextVar[Sequence[Subscriber]] = ContextVar("listeners", default=())


def listeners() -> Sequence[Subscriber]:
    """Who a step should tell, besides the subscribers of its code location."""
    if not (path := os.environ.get(VARIABLE)):
        return _listeners.get()
    adapter = pydantic.TypeAdapter(Event)

    def send(event: Event) -> None:
        with Path(path).open("ab", buffering=0) as file:  # one append, so that shards never mix their lines
            file.write(adapter.dump_json(event) + b"\n")

    return [send]


@contextmanager
def from_this_process(subscriber: Subscriber) -> Iterator[None]:
    token = _listeners.set([subscriber])
    try:
        yield
    finally:
        _listeners.reset(token)


@contextmanager
def from_child_processes(subscriber: Subscriber) -> Iterator[None]:
    adapter, finished = pydantic.TypeAdapter(Event), threading.Event()
    with tempfile.NamedTemporaryFile(prefix="backfill-events-") as file:

        def follow() -> None:
            rest, last = b"", False
            while not last:
                last = finished.wait(0.1)
                *lines, rest = (rest + file.read()).split(b"\n")
                for line in lines:
                    subscriber(adapter.validate_json(line))

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        os.environ[VARIABLE] = file.name
        try:
            yield
        finally:
            os.environ.pop(VARIABLE, None)
            finished.set()
            follower.join()
