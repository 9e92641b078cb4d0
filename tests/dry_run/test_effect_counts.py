import smtplib

import pytest

from backfill_dagster import EffectBackfill, RowBackfill
from tests.dry_run.helpers import backfill, dry
from tests.support.processes import HOST, free_port


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("kind", [EffectBackfill, RowBackfill])
def test_a_row_that_is_sampled_and_timed_counts_once(url, table, kind):
    def mail(self, item):
        with smtplib.SMTP(HOST, port, "test") as client:
            client.sendmail("shop@example.com", ["kim@example.com"], "Hello")

    table.fill(3)
    port = free_port()
    effects = dry(backfill(mail, kind), url).side_effects
    assert [(effect.seen, effect.total) for effect in effects] == [(3, 3)]
