import sqlalchemy as sa

from backfill_dagster import BatchBackfill, EffectBackfill, RowBackfill, run_backfill
from tests.support.items import Item

HANDLERS = {RowBackfill: "process", BatchBackfill: "process_batch", EffectBackfill: "perform"}


def backfill(handler, kind=RowBackfill, where=True, **attributes):
    """A backfill over `items` with `handler(self, item_or_batch)`."""

    def collection(self):
        return sa.select(Item) if where is True else sa.select(Item).where(where)

    members = {"name": "trial", "collection": collection, HANDLERS[kind]: handler, **attributes}
    return type("Trial", (kind,), members)


def bump(self, item):
    item.n += 1


def dry(cls, url, **settings):
    return run_backfill(cls, url, dry_run=True, **settings).dry_run


def outcomes(report):
    return [sample.outcome for sample in report.samples]


def dump(engine):
    """Every table of the database, with its columns and rows."""
    with engine.connect() as connection:
        return {
            name: sorted(repr(row._asdict()) for row in connection.execute(sa.text(f"SELECT * FROM {name}")))
            for name in sa.inspect(connection).get_table_names()
        }
