"""What the server does that a statement does not show: views, functions, triggers and cascades."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import sqlalchemy as sa

from backfill_dagster.database.dialects.base import Dialect
from backfill_dagster.database.statements import Statement, Target, Words, statement


@dataclass(frozen=True)
class Triggers:
    """The worst that the triggers of a table may do."""

    reaching_out: str | None = None  # The name of one that may read or write other rows.
    counting: bool = False  # The result of one may depend on how often it fires.
    hidden: bool = False  # This role is not shown the table's triggers.


class ServerCatalog:
    """Asks the server about each name once."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._is_view: dict[str, bool] = {}
        self._is_function: dict[str, bool] = {}
        self._spreads: dict[Target, bool] = {}

    def opaque_name(self, connection: sa.Connection, words: Words, ignoring: str = "") -> str | None:
        """A view or function among the words, which could reach any table."""
        views = self._views_among(connection, words.names.keys() - {ignoring})
        return min(views + self._functions_among(connection, words.calls), default=None)

    def is_view(self, connection: sa.Connection, table: sa.TableClause) -> bool:
        return bool(self._views_among(connection, {table.name.lower()}))

    def only_reads(self, connection: sa.Connection, sent: Statement) -> bool:
        if sent.kind != "read" or sent.words.may_write:
            return False
        return not self._functions_among(connection, sent.words.calls)

    def writes_one_table(self, connection: sa.Connection, sent: Statement) -> bool:
        """Whether no view, function, trigger or cascade can take the write beyond the rows that it names."""
        if not (target := sent.target) or self._functions_among(connection, sent.words.calls):
            return False
        if target not in self._spreads:
            table = sa.table(target.name, schema=target.schema)
            triggers = self.triggers(connection, table, target.event)
            self._spreads[target] = bool(
                triggers.hidden
                or triggers.reaching_out
                or self.is_view(connection, table)
                or self._dialect.cascades(connection, table, target.event)
            )
        return not self._spreads[target]

    def stays_in_its_row(self, connection: sa.Connection, code: str) -> bool:
        """Whether an expression or the body of a trigger can reach nothing but the row that it is for."""
        words = statement(code).words
        queries = {"select", "from", "table"} & words.keywords
        return not (words.may_write or queries or self._functions_among(connection, words.calls))

    def triggers(self, connection: sa.Connection, table: sa.TableClause, event: str) -> Triggers:
        found = self._dialect.triggers(connection, table, event)
        if found is None:
            return Triggers(hidden=True)
        counting = False
        for name, body in found.items():
            if body is None or not self.stays_in_its_row(connection, body):
                return Triggers(reaching_out=name)
            counting |= columns_named(table, body) > 1  # A time stamp names only the column that it sets.
        return Triggers(counting=counting)

    def _views_among(self, connection: sa.Connection, names: set[str]) -> list[str]:
        return _among(self._is_view, names, partial(self._dialect.views_among, connection))

    def _functions_among(self, connection: sa.Connection, names: set[str]) -> list[str]:
        return _among(self._is_function, names, partial(self._dialect.user_functions_among, connection))


def _among(known: dict[str, bool], names: set[str], ask: Callable[[list[str]], set[str]]) -> list[str]:
    if new := sorted(names - known.keys()):
        found = ask(new)
        known |= {name: name in found for name in new}
    return [name for name in names if known[name]]


def columns_named(table: sa.TableClause, code: str) -> int:
    names = statement(code).words.names
    return sum(names[column.name.lower()] for column in table.columns)
