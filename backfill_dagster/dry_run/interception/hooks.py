"""Put replacements in place while any guarded block is open, and take them out again."""

import ctypes
import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from .interceptor import current

_IMMUTABLE_TYPE = 1 << 8
_INHERITED = object()

# These send from native code, past every hook. Naming them is all that we can do.
_NATIVE_CLIENTS = """
    MySQLdb OpenSSL.SSL _mysql_connector adbc_driver_manager apsw awscrt confluent_kafka curl_cffi
    cx_Oracle duckdb ldap mariadb oracledb pycurl pymssql pyodbc zmq
"""


@dataclass(frozen=True)
class Patch:
    """Guarded code that calls `owner.name` gets `replacement(interceptor, original, *arguments)` instead.

    `names` is separated by spaces. With `everywhere`, other code gets it too, with None for a interceptor.
    """

    module: str
    owner: str
    names: str
    replacement: Callable[..., Any]
    everywhere: bool = False


@dataclass(frozen=True)
class Audit:
    """Guarded code that raises the audit event calls `check(interceptor, *arguments)` first."""

    event: str
    check: Callable[..., None]


Hook = Patch | Audit


class Installation:
    """Blocks may overlap: the first installs the hooks and the last removes them."""

    def __init__(self, hooks: Iterable[Hook]) -> None:
        self._patches: dict[str, list[Patch]] = {}
        self._audits: dict[str, Callable[..., None]] = {}
        for hook in hooks:
            if isinstance(hook, Audit):
                self._audits[hook.event] = hook.check
            else:
                self._patches.setdefault(hook.module, []).append(hook)
        self._lock = threading.RLock()
        self._holders = 0
        self._undo = ExitStack()
        self._missing: list[str] = []
        self._is_auditing = False

    @contextmanager
    def held(self) -> Iterator[None]:
        try:
            with self._lock:
                self._holders += 1
                if self._holders == 1:
                    self._install()
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()

    def blind_spots(self) -> list[str]:
        """Loaded native clients, and functions that this version of a library does not have."""
        return [name for name in _NATIVE_CLIENTS.split() if name in sys.modules] + self._missing

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """As an import finder, patch a library the moment that a handler imports it."""
        spec = PathFinder.find_spec(name, path, target) if name in self._patches else None
        if spec is None or spec.loader is None:
            return None
        loader = spec.loader
        if not isinstance(loader, SourceFileLoader):
            self._missing.append(name)
            return None

        def execute_and_patch(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            with self._lock:
                if self._holders:
                    self._patch_module(module)

        vars(loader)["exec_module"] = execute_and_patch
        return spec

    def _install(self) -> None:
        gc.collect()  # Under guard, the finalizers of older garbage would be blocked and blamed on a handler.
        if not self._is_auditing:
            # Python cannot remove an audit hook. Outside a guarded block ours does nothing.
            sys.addaudithook(self._audit)
            self._is_auditing = True
        self._missing = []
        sys.meta_path.insert(0, self)
        self._undo.callback(lambda: sys.meta_path.remove(self))
        for module in [sys.modules.get(name) for name in self._patches]:
            if module is not None:
                self._patch_module(module)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in self._audits and (interceptor := current()):
            self._audits[event](interceptor, *arguments)

    def _patch_module(self, module: ModuleType) -> None:
        for patch in self._patches[module.__name__]:
            for name in patch.names.split():
                try:
                    owner = functools.reduce(getattr, patch.owner.replace(".", " ").split(), module)
                    original = getattr(owner, name)
                except AttributeError:
                    self._missing.append(".".join(filter(None, (patch.module, patch.owner, name))))
                    continue
                self._undo.callback(_assign, owner, name, vars(owner).get(name, _INHERITED))
                _assign(owner, name, _wrap(original, patch))


def _wrap(original: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
    @functools.wraps(original)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        interceptor = current()
        if interceptor is None and not patch.everywhere:
            return original(*args, **kwargs)
        return patch.replacement(interceptor, original, *args, **kwargs)

    return guarded


def _assign(owner: object, name: str, value: object) -> None:
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE:
        # A class written in C refuses setattr. Editing the dictionary behind it is the only way to
        # reach objects that exist already, such as an open sqlite3 or psycopg2 connection.
        (attributes,) = gc.get_referents(vars(owner))
        previous = attributes.get(name)  # kept alive until the method cache has forgotten it
        if value is _INHERITED:
            del attributes[name]
        else:
            attributes[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
        del previous
    elif value is _INHERITED:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
