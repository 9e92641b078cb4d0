"""Stop and count whatever a handler sends out of the process."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from . import databases, files, mail, processes, remote_calls, sockets, threads, web
from .hooks import Installation
from .interceptor import Blocked, BlockedCall, Interceptor, block, intercepting, owning, unintercepted

__all__ = ["Blocked", "BlockedCall", "block", "intercept", "owning", "unintercepted"]

_installation = Installation(
    hook
    for part in (databases, files, mail, processes, remote_calls, sockets, threads, web)
    for hook in part.HOOKS
)


@contextmanager
def intercept(own: Iterable[object] = (), *, grace_seconds: float = 2.0) -> Iterator[list[BlockedCall]]:
    """Stop the side effects of the block, and of the work that it hands to other threads.

    The driver connections in `own` pass. On leaving, background work gets `grace_seconds` to finish
    under guard; the list is complete only after that.
    """
    interceptor = Interceptor(own)
    with _installation.held():
        try:
            with intercepting(interceptor):
                yield interceptor.blocked_calls
        finally:
            try:
                threads.await_background_work(interceptor, grace_seconds)
            finally:
                for name in _installation.blind_spots():
                    interceptor.record("unwatched", name)
                interceptor.close()
