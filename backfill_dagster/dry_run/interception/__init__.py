"""Stop and count whatever a handler sends out of the process."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from . import databases, files, mail, processes, remote_calls, sockets, threads, web
from .hooks import Installation
from .watch import Blocked, Escape, Watch, block, owning, unwatched, watching

__all__ = ["Blocked", "Escape", "block", "intercept", "owning", "unwatched"]

_installation = Installation(
    hook
    for part in (databases, files, mail, processes, remote_calls, sockets, threads, web)
    for hook in part.HOOKS
)


@contextmanager
def intercept(own: Iterable[object] = (), *, grace_seconds: float = 2.0) -> Iterator[list[Escape]]:
    """Stop the side effects of the block, and of the work that it hands to other threads.

    The driver connections in `own` pass. On leaving, background work gets `grace_seconds` to finish
    under guard; the list is complete only after that.
    """
    watch = Watch(own)
    with _installation.held():
        try:
            with watching(watch):
                yield watch.escapes
        finally:
            try:
                threads.settle(watch, grace_seconds)
            finally:
                for name in _installation.blind_spots():
                    watch.record("unwatched", name)
                watch.close()
