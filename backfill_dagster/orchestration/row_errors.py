"""The errors of failed rows, grouped for a run's log and metadata. Only what is stored is shown."""

import re
from collections import defaultdict
from typing import Any

import dagster as dg

from backfill_dagster.engine.failed_rows import listed_rows
from backfill_dagster.engine.target import Target
from backfill_dagster.state.failed_rows import FailedRow
from backfill_dagster.status import counted

ROWS_READ, GROUPS_SHOWN, KEYS_SHOWN = 1000, 5, 5
_VALUES = re.compile(r"""'[^']*'|"[^"]*"|\S*[\d@]\S*""")


def report_row_errors(context: dg.OpExecutionContext, target: Target) -> dict[str, Any]:
    """Log the commonest errors among the first rows, and return them as metadata."""
    records = []
    for state, in_doubt in {"failed": False, "in doubt": True}.items():
        rows = listed_rows(target, in_doubt=in_doubt, limit=ROWS_READ + 1)
        among = f" among the first {ROWS_READ:,}" if len(rows) > ROWS_READ else ""
        groups = _grouped(rows[:ROWS_READ])
        for group in groups[:GROUPS_SHOWN]:
            keys = ", ".join([*(row.key for row in group[:KEYS_SHOWN]), *["…"] * (len(group) > KEYS_SHOWN)])
            count, error = f"{counted(len(group), 'row')} {state}{among}", group[0].error
            context.log.error(f"{count} ({keys}). The first: {error}")
            records.append(dg.TableRecord({"rows": count, "keys": keys, "first error": error}))
        if others := sum(map(len, groups[GROUPS_SHOWN:])):
            context.log.error(f"{counted(others, 'row')} {state}{among} with other errors.")
    schema = dg.TableSchema([dg.TableColumn(name) for name in ("rows", "keys", "first error")])
    return {"errors": dg.MetadataValue.table(records, schema)} if records else {}


def _grouped(rows: list[FailedRow]) -> list[list[FailedRow]]:
    """Errors are alike if one line raised them, and they differ only by numbers and quoted values."""
    groups = defaultdict(list)
    for row in rows:
        line = row.trace.rpartition('File "')[2].partition("\n")[0]
        groups[line, _VALUES.sub("", row.error)].append(row)
    return sorted(groups.values(), key=len, reverse=True)
