"""The dashboard's figures for Prometheus, read from the state tables at each scrape."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.responses import Response

from backfill_dagster.console.looks import look_of
from backfill_dagster.console.rendering import HEADERS
from backfill_dagster.console.visit import Visit
from backfill_dagster.status import Summary

LABELS = ["backfill", "tenant"]
Gauges = dict[str, tuple[str, Callable[[Summary], float | None]]]

OF_EVERY_BACKFILL: Gauges = {
    "needs_attention": ("1 if the dashboard lists a problem.", lambda run: look_of(run).group == "attention"),
    "done": ("1 if the latest run is done.", lambda run: None if run.problem else run.done),
}
OF_A_RUN: Gauges = {
    "rows_expected": ("Rows that matched when the run started.", lambda run: run.total),
    "rows_processed": ("Rows that succeeded.", lambda run: run.processed),
    "rows_changed": ("Rows that were changed.", lambda run: run.changed),
    "rows_skipped": ("Rows that the ledger already held.", lambda run: run.skipped),
    "rows_failed": ("Rows left failed.", lambda run: run.failed),
    "rows_in_doubt": ("Rows left in doubt.", lambda run: run.in_doubt),
    "progress_ratio": ("Progress from 0 to 1.", lambda run: (run.percent or 0) / 100),
    "workers": ("Workers that are alive.", lambda run: len(run.workers) or None),
    "rows_per_second": ("The recent rate.", lambda run: run.rows_per_second),
    "eta_seconds": ("Time left at that rate.", lambda run: run.eta_seconds),
    "replica_lag_seconds": ("The lag that the run last read.", lambda run: run.lag_seconds),
    "throttled": ("1 if slowed or waiting.", lambda run: bool(run.throttle) if run.workers else None),
}


@dataclass
class Figures:
    summaries: list[Summary]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = GaugeMetricFamily("backfill_status", "1 for the present status.", labels=[*LABELS, "status"])
        for run in self.summaries:
            status.add_metric(
                [run.name, run.tenant or "", "unreadable" if run.problem else run.status.value], 1
            )
        yield status
        started = [run for run in self.summaries if run.run_id]
        for gauges, runs in ((OF_EVERY_BACKFILL, self.summaries), (OF_A_RUN, started)):
            for name, (meaning, read) in gauges.items():
                family = GaugeMetricFamily(f"backfill_{name}", meaning, labels=LABELS)
                for run in runs:
                    if (value := read(run)) is not None:
                        family.add_metric([run.name, run.tenant or ""], float(value))
                yield family


def scrape(visit: Visit) -> Response:
    figures = Figures(visit.site.board.read().visible_to(visit.person))
    return Response(generate_latest(figures), headers=HEADERS, media_type=CONTENT_TYPE_LATEST)
