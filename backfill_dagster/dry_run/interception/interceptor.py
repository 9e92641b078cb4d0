"""The record of one guarded block, and the answer to "is the running code inside one?"."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from backfill_dagster.errors import BackfillError

Kind = Literal[
    "mail", "http", "job", "subprocess", "socket", "database", "file", "grpc", "thread", "unwatched"
]


@dataclass(frozen=True)
class BlockedCall:
    """One attempt to reach outside. `target` never holds a payload or a credential.

    Two kinds are warnings that something may have left: `thread` is work that outlived the block, and
    `unwatched` is a loaded client whose traffic cannot be seen.
    """

    kind: Kind
    target: str
    stood_in: bool = False


class Blocked(BackfillError):
    """A dry run stopped a side effect. It is no `OSError`, which clients would retry."""

    def __init__(self, call: BlockedCall) -> None:
        super().__init__(
            f"The dry run stopped a side effect ({call.kind}: {call.target}). "
            "Work that cannot be rolled back belongs in an EffectBackfill."
        )
        self.call = call


class Interceptor:
    def __init__(self, own: Iterable[object]) -> None:
        self.blocked_calls: list[BlockedCall] = []
        self.is_open = True
        self.on_close = ExitStack()
        enclosing = current()
        # Our own connections, each with a function that sees its statements first.
        self.own: dict[object, Callable[[str], None]] = dict(enclosing.own) if enclosing else {}
        self.own |= {getattr(connection, "dbapi_connection", connection): do_nothing for connection in own}
        self._states: dict[type, Any] = {}

    def state[State](self, kind: type[State]) -> State:
        """The one instance of `kind` that lasts as long as this block."""
        state: State = self._states.get(kind) or self._states.setdefault(kind, kind())
        return state

    def record(self, kind: Kind, target: str, *, stood_in: bool = False) -> BlockedCall:
        call = BlockedCall(kind, target, stood_in)
        self.blocked_calls.append(call)
        return call

    def block(self, kind: Kind, target: str) -> NoReturn:
        raise Blocked(self.record(kind, target))

    def close(self) -> None:
        self.is_open = False
        self.on_close.close()
        self._states.clear()


# A context variable follows asyncio tasks, even onto a loop in another thread.
active: ContextVar[Interceptor | None] = ContextVar("dry_run_interceptor", default=None)


def current() -> Interceptor | None:
    interceptor = active.get()
    return interceptor if interceptor is not None and interceptor.is_open else None


@contextmanager
def intercepting(interceptor: Interceptor | None) -> Iterator[None]:
    token = active.set(interceptor)
    try:
        yield
    finally:
        active.reset(token)


def unintercepted() -> AbstractContextManager[None]:
    """Let our own work through from inside a guarded block."""
    return intercepting(None)


@contextmanager
def owning(connection: object, vet: Callable[[str], None]) -> Iterator[None]:
    """Let a driver connection pass for a while. `vet` sees each statement, and may raise."""
    interceptor = current()
    own = interceptor.own if interceptor else {}
    own[connection] = vet
    try:
        yield
    finally:
        del own[connection]


def block(kind: Kind, target: str) -> NoReturn:
    interceptor = current()
    raise Blocked(interceptor.record(kind, target) if interceptor else BlockedCall(kind, target))


def let_through(_interceptor: Interceptor, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with unintercepted():
        return original(*args, **kwargs)


def blocking(kind: Kind, target: Callable[..., str]) -> Callable[..., NoReturn]:
    """A replacement that blocks every call; `target` names it from the call's arguments."""

    def replacement(interceptor: Interceptor, _original: object, /, *args: Any, **kwargs: Any) -> NoReturn:
        interceptor.block(kind, target(*args, **kwargs))

    return replacement


def do_nothing(*_args: Any, **_kwargs: Any) -> None:
    return None
