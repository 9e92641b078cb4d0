"""Who is behind a request, as the host sees it."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from backfill_dagster.errors import InvalidInput

if TYPE_CHECKING:
    from starlette.requests import Request

Role = Literal["engineer", "operator", "monitor"]  # a monitor reads /metrics and nothing else


@dataclass(frozen=True)
class Person:
    """`name` is recorded with every action. With `tenants`, the person reaches only those tenants."""

    name: str
    role: Role
    tenants: Collection[Any] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip() and self.name.isprintable()):
            raise InvalidInput(f"A person needs a printable name to be recorded under, not {self.name!r}.")
        if self.role not in get_args(Role):
            raise InvalidInput(f"There is no role {self.role!r}. Choose from: {', '.join(get_args(Role))}.")
        if isinstance(self.tenants, str):
            raise InvalidInput(f"Give a person's tenants as a list: tenants=[{self.tenants!r}].")

    def tenant_names(self) -> frozenset[str] | None:
        return None if self.tenants is None else frozenset(map(str, self.tenants))


Authenticate = Callable[["Request"], Person | Awaitable[Person | None] | None]
