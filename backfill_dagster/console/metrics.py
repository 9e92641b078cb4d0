"""The dashboard's figures for Prometheus, read from the state tables at each scrape."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.responses import Response

from backfill_dagster.console.context import PageContext
from backfill_dagster.console.rendering import HEADERS
from backfill_dagster.console.site import Entry
from backfill_dagster.status import Summary

LABELS = ["backfill", "tenant"]

# A reading of None leaves the series out.
RUN_GAUGES: dict[str, tuple[str, Callable[[Summary], float | None]]] = {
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
    entries: list[Entry]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = _gauge("status", "1 for the status that the latest run has.", "status")
        attention = _gauge("needs_attention", "1 if the dashboard lists a problem.")
        done = _gauge("done", "1 if the latest run is done.")
        earlier = _gauge("rows_left_earlier", "Rows that earlier runs left failed or in doubt.")
        of_runs = [(_gauge(name, meaning), read) for name, (meaning, read) in RUN_GAUGES.items()]
        for run, badge, left_earlier in self.entries:
            labels = [run.name, run.tenant or ""]
            status.add_metric([*labels, "unreadable" if run.problem else run.status.value], 1)
            attention.add_metric(labels, badge.group == "attention")
            if not run.problem:
                done.add_metric(labels, run.done)
            if left_earlier:
                earlier.add_metric(labels, left_earlier)
            for gauge, read in of_runs if run.run_id else ():
                if (value := read(run)) is not None:
                    gauge.add_metric(labels, value)
        yield from (status, attention, done, earlier, *(gauge for gauge, _ in of_runs))


def scrape(context: PageContext) -> Response:
    figures = Figures(context.site.statuses.read().visible_to(context.person))
    return Response(generate_latest(figures), headers=HEADERS, media_type=CONTENT_TYPE_LATEST)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"backfill_{name}", meaning, labels=[*LABELS, *labels])
