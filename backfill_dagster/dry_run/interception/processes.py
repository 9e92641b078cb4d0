"""Block new processes, signals and work for those that run already, and work for other interpreters."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from .hooks import Audit, Hook, Patch
from .interceptor import Interceptor, blocking, let_through


def _block_program(interceptor: Interceptor, path: Any, *_: Any) -> NoReturn:
    # Only the program is named: its arguments may hold secrets.
    interceptor.block("subprocess", "exec" if isinstance(path, int) else Path(os.fsdecode(path)).name)


def _block_as(target: str) -> Callable[..., None]:
    return lambda interceptor, *_: interceptor.block("subprocess", target)


def _check_signal(interceptor: Interceptor, process_id: int, signal: int) -> None:
    if signal and process_id != os.getpid():
        interceptor.block("subprocess", f"signal {int(signal)}")


block_multiprocessing = blocking("subprocess", lambda *_, **__: "multiprocessing")
# Another interpreter has its own modules and audit hooks, so it is as far out of reach as a process.
_block_interpreter = blocking("subprocess", lambda *_, **__: "another interpreter")

HOOKS: list[Hook] = [
    *(Audit(event, _block_program) for event in ("subprocess.Popen", "os.exec", "os.posix_spawn")),
    *(Audit(event, _block_as("fork")) for event in ("os.fork", "os.forkpty", "os.spawn")),
    *(Audit(event, _check_signal) for event in ("os.kill", "os.killpg")),
    Audit("os.system", _block_as("sh")),
    Patch("multiprocessing.process", "BaseProcess", "start", block_multiprocessing),
    Patch("multiprocessing.queues", "Queue", "put", block_multiprocessing),
    Patch("multiprocessing.queues", "JoinableQueue", "put", block_multiprocessing),
    Patch("multiprocessing.connection", "Connection", "send", block_multiprocessing),
    Patch("concurrent.futures.process", "ProcessPoolExecutor", "submit", block_multiprocessing),
    # The tracker only hears of each lock that is made or dropped, as by a thread pool or a progress bar.
    Patch("multiprocessing.resource_tracker", "ResourceTracker", "_send", let_through),
    Patch("concurrent.futures.interpreter", "InterpreterPoolExecutor", "submit", _block_interpreter),
    Patch("concurrent.interpreters", "Interpreter", "exec call call_in_thread", _block_interpreter),
    Patch("concurrent.interpreters", "Queue", "put put_nowait", _block_interpreter),
    Patch(
        "uvloop",
        "Loop",
        "subprocess_exec subprocess_shell",
        blocking("subprocess", lambda *_, **__: "uvloop"),
    ),
]
