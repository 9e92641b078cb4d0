"""The code location that a command works on, and the targets that its arguments choose."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import click

from backfill_dagster.cli import text
from backfill_dagster.cli.workspace import load_definitions
from backfill_dagster.engine import control, failed_rows
from backfill_dagster.engine.launch import local_user
from backfill_dagster.engine.target import Deployment, Target, all_targets, has_tenants, open_target
from backfill_dagster.errors import InvalidInput, Refused
from backfill_dagster.settings import suggest
from backfill_dagster.status import Summary

if TYPE_CHECKING:
    from backfill_dagster.orchestration.catalog import Catalog


@dataclass
class Location:
    actor: str = field(default_factory=local_user)
    problems: list[str] = field(default_factory=list)  # what a command over many targets had to leave out

    @cached_property
    def catalog(self) -> Catalog:
        return load_definitions()

    @cached_property
    def deployment(self) -> Deployment:
        return click.get_current_context().with_resource(self.catalog.deployment())

    def chosen(self, name: str, tenant: str | None, all_tenants: bool) -> list[Target]:
        """For a command that changes something: every tenant only when it is asked for."""
        cls = self.catalog.get(name)
        if not all_tenants:
            return [open_target(cls, self.deployment, tenant)]
        if tenant is not None:
            raise InvalidInput("Give --tenant or --all-tenants, not both.")
        if not has_tenants(cls):
            raise InvalidInput(f"{name} has no tenants. Leave out --all-tenants.")
        return all_targets(cls, self.deployment)

    def matching(self, name: str | None, tenant: str | None) -> list[Target]:
        """For a search: whatever is left out means all."""
        if name is not None:
            return self.chosen(name, tenant, tenant is None and has_tenants(self.catalog.get(name)))
        targets, deployment = [], self.deployment
        for cls in self.catalog.backfills.values():
            try:
                targets += all_targets(cls, deployment)
            except Refused as refusal:
                self.leave_out(cls.name, refusal)
        if tenant is None:
            return targets
        tenants = {target.scope.tenant for target in targets} - {""}
        if tenant not in tenants:
            raise InvalidInput(f"No backfill has the tenant {tenant!r}. {suggest(tenant, tenants)}")
        return [target for target in targets if target.scope.tenant == tenant]

    def leave_out(self, subject: object, refusal: Refused) -> None:
        self.problems.append(f"{subject}: {refusal}")
        click.echo(f"Error: {text.line(self.problems[-1])}", err=True)

    def each[Result](self, targets: Iterable[Target], action: Callable[[Target], Result]) -> Iterator[Result]:
        """Act on each target. Among several, one that is refused is reported and the rest go on."""
        targets = list(targets)
        for target in targets:
            try:
                yield action(target)
            except Refused as refusal:
                if len(targets) == 1:
                    raise
                self.leave_out(target.scope, refusal)

    def narrowed(self, targets: Sequence[Target], wanted: Callable[[Summary], object]) -> list[Target]:
        """Those whose latest run is wanted. One whose state cannot be read is reported and left out."""
        kept = []
        for target, summary in zip(targets, control.statuses(targets), strict=True):
            if summary.problem:
                self.leave_out(target.scope, Refused(summary.problem))
            elif wanted(summary):
                kept.append(target)
        return kept

    def having_failed_rows(self, targets: Sequence[Target]) -> list[Target]:
        started = self.narrowed(targets, lambda summary: summary.run_id)
        return [target for target in started if failed_rows.listed_rows(target, in_doubt=False, limit=1)]
