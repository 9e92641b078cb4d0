"""Block the creating, changing and removing of files. Those that `tempfile` makes are scratch, and pass."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .hooks import Audit, Hook, Patch
from .interceptor import Interceptor, let_through

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# Shared by all blocks, since one may remove what another made.
_scratch: set[Path] = set()


def _absolute(path: Any) -> Path:
    return Path(os.fsdecode(path)).absolute()


def _note_scratch(_interceptor: Interceptor, path: Any) -> None:
    _scratch.add(_absolute(path))


def _check(interceptor: Interceptor, verb: str, target: Any) -> None:
    if isinstance(target, int):  # it is open already
        return
    path = _absolute(target)
    bytecode = "__pycache__" in path.parts or (sys.pycache_prefix and path.is_relative_to(sys.pycache_prefix))
    if not (bytecode or path.suffix == ".lock" or _scratch.intersection([path, *path.parents])):
        interceptor.block("file", verb)  # a path is often made of a row's values


def _check_open(interceptor: Interceptor, path: Any, _mode: str | None, flags: int) -> None:
    if flags & _WRITING and not isinstance(path, int):
        opened = _absolute(path)
        # `tempfile` opens its directory, and a device such as the null device stores nothing.
        if not (opened.is_dir() or opened.is_char_device()):
            _check(interceptor, "write", path)


def _check_mkdir(interceptor: Interceptor, path: Any, *_: Any) -> None:
    if not _absolute(path).exists():
        _check(interceptor, "write", path)


def _check_removal(interceptor: Interceptor, path: Any, directory: int | None = None) -> None:
    if directory in {None, -1}:  # otherwise it is a step of `rmtree`, which has been checked
        _check(interceptor, "remove", path)


def _checking(verb: str, paths: slice) -> Callable[..., None]:
    def check(interceptor: Interceptor, *arguments: Any) -> None:
        for path in arguments[paths]:
            _check(interceptor, verb, path)

    return check


HOOKS: list[Hook] = [
    Audit("open", _check_open),
    Audit("os.mkdir", _check_mkdir),
    Audit("os.rename", _checking("move", slice(2))),
    *(Audit(event, _check_removal) for event in ("os.remove", "os.rmdir", "shutil.rmtree")),
    *(Audit(f"os.{name}", _checking("write", slice(1))) for name in ("truncate", "chmod", "chown")),
    *(Audit(f"os.{name}", _checking("write", slice(1, 2))) for name in ("link", "symlink")),
    *(Audit(event, _note_scratch) for event in ("tempfile.mkstemp", "tempfile.mkdtemp")),
    Patch(tempfile.__name__, "", "_gettempdir", let_through),  # its first call writes a probe
]
