"""Dagster's own options for a backfill's asset, given to `build_definitions` or on the class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import dagster as dg

from backfill_dagster.backfill import Backfill
from backfill_dagster.errors import InvalidBackfill


@dataclass(frozen=True)
class AssetOptions:
    tags: Mapping[str, str] | None = None
    owners: Sequence[str] | None = None
    group_name: str | None = None
    key_prefix: str | Sequence[str] | None = None
    pool: str | None = None
    automation_condition: dg.AutomationCondition[Any] | None = None

    def of(self, cls: type[Backfill]) -> Self:
        """The class's own options win, and its tags are added to these."""
        own = {f.name: value for f in fields(self) if (value := getattr(cls, f.name)) is not None}
        if isinstance(own.get("tags"), Mapping):
            own["tags"] = {**(self.tags or {}), **own["tags"]}
        return replace(self, **own).checked(f"of {cls.__name__}")

    def key(self, name: str) -> dg.AssetKey:
        return dg.AssetKey(name).with_prefix(self.key_prefix or [])

    def checked(self, where: str) -> Self:
        """Dagster judges each option alone, so that the refusal can name it."""
        for name, value in vars(self).items():
            try:
                if value is None:
                    continue
                if name == "pool":
                    dg.op(name="op", pool=value)(lambda: None)
                elif name == "key_prefix":
                    dg.asset(name="asset", key_prefix=value)(lambda: None)
                else:
                    dg.AssetSpec("asset", **{name: value})
            except Exception as error:
                raise InvalidBackfill(
                    f"Dagster does not accept the `{name}` {where}: {str(error).rstrip('.')}. "
                    "Mend it, or start the name with an underscore if it is an attribute of your own."
                ) from None
        return self
