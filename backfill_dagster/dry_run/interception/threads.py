"""Make the guard follow a handler's work into other threads, and leave all other work alone."""

import asyncio
import ctypes
import logging.handlers
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .hooks import Hook, Patch
from .interceptor import Blocked, BlockedCall, Interceptor, active, intercepting, let_through
from .processes import block_multiprocessing

_POLL_SECONDS = 0.002

# What handlers have put on queues that other code reads: (queue, item) by identity.
_handed_over: dict[tuple[int, int], list[tuple[Interceptor, queue.Queue[Any], object]]] = {}


class _Ended(BaseException):
    """Ends a thread that a handler left running, before it can act unguarded."""


class _Background:
    """The work that one block has set going."""

    def __init__(self) -> None:
        self.threads: set[threading.Thread] = set()
        self.borrowed: set[threading.Thread] = set()
        self.tasks: list[tuple[str, Callable[[], bool]]] = []
        self.own_queues: weakref.WeakSet[queue.Queue[Any]] = weakref.WeakSet()
        self.taken: dict[int, object] = {}

    def unfinished(self) -> list[str]:
        busy = [thread.name for thread in self.threads | self.borrowed if _is_busy(thread)]
        return busy + [name for name, is_done in self.tasks if not is_done()]


def await_background_work(interceptor: Interceptor, grace_seconds: float) -> None:
    """Wait for the block's background work; name what is left, and stop as much of it as we can."""
    background = interceptor.state(_Background)
    deadline = time.monotonic() + grace_seconds
    while (_waiting_items(interceptor) or background.unfinished()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    for inbox, item in _waiting_items(interceptor):
        _withdraw(interceptor, inbox, item)
    for name in background.unfinished():
        interceptor.record("thread", name)
    for thread in list(background.threads):
        if _is_busy(thread):
            identity = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(_Ended))
        if isinstance(thread, threading.Timer):
            thread.cancel()  # wakes it, so that it ends now


def _is_busy(thread: threading.Thread) -> bool:
    """A worker that waits on an empty queue has finished, though it lives on."""
    frame = sys._current_frames().get(thread.ident or 0) if thread.is_alive() else None
    if frame is None:
        return thread.is_alive()
    while frame.f_back and frame.f_code.co_filename == threading.__file__:
        caller = frame.f_back
        if frame.f_code.co_name == "wait" and caller.f_code is queue.Queue.get.__code__:
            return bool(caller.f_locals["self"]._qsize())
        frame = caller
    return True


def _carry(interceptor: Interceptor, work: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if not interceptor.is_open:
            raise Blocked(BlockedCall("thread", "work that had not begun when the dry run ended"))
        with intercepting(interceptor):
            return work(*args, **kwargs)

    return guarded


def _start(interceptor: Interceptor, original: Callable[..., Any], thread: threading.Thread) -> None:
    work = _carry(interceptor, thread.run)

    def run() -> None:
        with suppress(_Ended, Blocked):  # a blocked effect is on record already
            work()

    vars(thread)["run"] = run
    original(thread)
    interceptor.state(_Background).threads.add(thread)


def _awaited(interceptor: Interceptor, name: str, work: Callable[..., Any]) -> Callable[..., Any]:
    """`work`, guarded wherever it runs, and waited for at the end of the block."""
    finished = threading.Event()
    interceptor.state(_Background).tasks.append((name, finished.is_set))

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            with intercepting(interceptor):
                return work(*args, **kwargs)
        finally:
            finished.set()

    return run


def _start_bare(
    interceptor: Interceptor, original: Callable[..., Any], work: Callable[..., Any], *args: Any, **kw: Any
) -> Any:
    return original(_awaited(interceptor, "a bare thread", work), *args, **kw)


def _add_callback(
    interceptor: Interceptor, original: Callable[..., Any], future: Any, fn: Callable[..., Any]
) -> None:
    original(future, _awaited(interceptor, "a future's callback", fn))


def _submit(
    interceptor: Interceptor, original: Callable[..., Any], pool: Any, work: Any, /, *args: Any, **kw: Any
) -> Any:
    # The task is guarded, not the pool's thread, which goes on to serve others.
    future = let_through(interceptor, original, pool, _carry(interceptor, work), *args, **kw)
    interceptor.state(_Background).tasks.append(("a thread pool task", future.done))
    return future


def _apply(
    interceptor: Interceptor, original: Callable[..., Any], pool: Any, func: Any, *args: Any, **kw: Any
) -> Any:
    if not isinstance(pool, sys.modules["multiprocessing.pool"].ThreadPool):
        block_multiprocessing(interceptor, original)
    interceptor.state(_Background).tasks.append(("a thread pool task", lambda: not pool._cache))
    kw = {name: _carry(interceptor, value) if callable(value) else value for name, value in kw.items()}
    return let_through(interceptor, original, pool, _carry(interceptor, func), *args, **kw)


def _create_task(interceptor: Interceptor, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    task: asyncio.Task[Any] = original(*args, **kwargs)
    loop = task.get_loop()
    interceptor.state(_Background).tasks.append(("an asyncio task", lambda: task.done() or loop.is_closed()))
    interceptor.on_close.callback(
        lambda: task.done() or loop.is_closed() or loop.call_soon_threadsafe(task.cancel)
    )
    return task


def _call_on_loop(
    interceptor: Interceptor, original: Callable[..., Any], loop: Any, /, *args: Any, **kw: Any
) -> Any:
    handle = original(loop, *args, **kw)
    reached = threading.Event()
    with suppress(RuntimeError):  # the callback has already ended the loop
        original(loop, reached.set)
    tasks = interceptor.state(_Background).tasks
    tasks.append(("an asyncio callback", lambda: reached.is_set() or not loop.is_running()))
    return handle


def _create_queue(
    interceptor: Interceptor, original: Callable[..., Any], inbox: Any, /, *args: Any, **kw: Any
) -> None:
    original(inbox, *args, **kw)
    interceptor.state(_Background).own_queues.add(inbox)


def _put(
    interceptor: Interceptor, original: Callable[..., Any], inbox: queue.Queue[Any], item: object
) -> None:
    background = interceptor.state(_Background)
    # Returning what was taken, as to a pool of connections, hands nobody any work.
    if inbox not in background.own_queues and id(item) not in background.taken:
        _handed_over.setdefault((id(inbox), id(item)), []).append((interceptor, inbox, item))
    original(inbox, item)


def _get(interceptor: Interceptor | None, original: Callable[..., Any], inbox: queue.Queue[Any]) -> Any:
    """A thread that takes a handler's item is guarded until it takes someone else's."""
    item = original(inbox)
    senders = _handed_over.get((id(inbox), id(item)))
    sender = senders[0][0] if senders else None
    if interceptor is not None and threading.current_thread() not in interceptor.state(_Background).borrowed:
        interceptor.state(_Background).taken[id(item)] = item
    elif interceptor is not sender:
        if interceptor is not None:
            interceptor.state(_Background).borrowed.discard(threading.current_thread())
        if sender is not None:
            sender.state(_Background).borrowed.add(threading.current_thread())
        active.set(sender)
    _claim(inbox, item)  # This is last, so that the block's end always sees the item or the thread.
    return item


def _claim(inbox: queue.Queue[Any], item: object) -> Interceptor | None:
    key = (id(inbox), id(item))
    if key not in _handed_over:
        return None
    sender = _handed_over[key].pop(0)[0]
    if not _handed_over[key]:
        del _handed_over[key]
    return sender


def _waiting_items(interceptor: Interceptor) -> list[tuple[queue.Queue[Any], object]]:
    entries = [entry for group in list(_handed_over.values()) for entry in group]
    return [(inbox, item) for sender, inbox, item in entries if sender is interceptor]


def _withdraw(interceptor: Interceptor, inbox: queue.Queue[Any], item: object) -> None:
    with inbox.mutex:
        position = next((at for at, waiting in enumerate(inbox.queue) if waiting is item), None)
        if _claim(inbox, item) is None or position is None:
            return
        del inbox.queue[position]
        inbox.not_full.notify()
    inbox.task_done()
    interceptor.record("job", "an in-process queue")


def _log(
    interceptor: Interceptor, original: Callable[..., Any], handler: logging.Handler, record: Any
) -> Any:
    """Logs reach their store, such as Dagster's event log. A log sent as mail or a request is an effect."""
    if isinstance(handler, logging.handlers.SMTPHandler | logging.handlers.HTTPHandler):
        return original(handler, record)
    return let_through(interceptor, original, handler, record)


HOOKS: list[Hook] = [
    Patch("threading", "Thread", "start", _start),
    Patch("_thread", "", "start_new_thread start_joinable_thread", _start_bare),
    Patch("concurrent.futures.thread", "ThreadPoolExecutor", "submit", _submit),
    Patch("concurrent.futures", "Future", "add_done_callback", _add_callback),
    Patch("multiprocessing.pool", "ThreadPool", "__init__", let_through),
    Patch("multiprocessing.pool", "Pool", "apply_async map_async starmap_async", _apply),
    Patch("multiprocessing.pool", "Pool", "map starmap imap imap_unordered", _apply),
    Patch("asyncio", "BaseEventLoop", "create_task", _create_task),
    Patch("asyncio", "BaseEventLoop", "call_soon_threadsafe", _call_on_loop),
    Patch("queue", "Queue", "__init__", _create_queue),
    Patch("queue", "Queue", "_put", _put),
    Patch("queue", "Queue", "_get", _get, everywhere=True),
    Patch("logging", "Handler", "handle", _log),
]
