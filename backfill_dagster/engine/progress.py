"""Tells the world about committed batches: subscribers at once, the state tables every few seconds."""

import time

from backfill_dagster.engine.batches.worker import BatchResult, Worker
from backfill_dagster.engine.pacing import Pacer
from backfill_dagster.events import Event, EventKind
from backfill_dagster.state import failures
from backfill_dagster.status import counted

FIRST_REPORT_SECONDS, REPORT_SECONDS = 1.0, 3.0
FIGURES = {
    *("processed", "changed", "failed", "skipped", "in_doubt", "total", "percent"),
    *("rows_per_second", "eta_seconds", "lag_seconds", "pass_total", "pass_handled", "holding"),
}


class Progress:
    def __init__(self, worker: Worker, pacer: Pacer) -> None:
        self._worker, self._pacer = worker, pacer
        self._since = time.monotonic()
        self._due = self._since + FIRST_REPORT_SECONDS
        self._rows = 0
        self._rate: float | None = None
        self._slowest = 0.0
        self._throttle: str | None = None

    def committed(self, batch: BatchResult) -> None:
        target, backfill = self._worker.target, self._worker.backfill
        rows = batch.counters.processed + batch.counters.skipped + len(batch.failed)
        self._rows += rows
        self._slowest = max(self._slowest, batch.seconds)
        for failure in batch.failed:
            key = failures.label(failure.identity)
            data = {"key": key, "error": failure.error, "in_doubt": failure.in_doubt}
            target.announce(self._event(EventKind.ROW_FAILED, f"Row {key} failed: {failure.error}", data))
            with target.log_errors("`on_row_failed`"):
                backfill.on_row_failed(key, failure.exception or RuntimeError(failure.error))
        if rows:
            data = {
                "rows": rows,
                "changed": batch.counters.changed,
                "failed": len(batch.failed),
                "seconds": batch.seconds,
            }
            target.announce(self._event(EventKind.BATCH, f"Committed {counted(rows, 'row')}.", data))

    def report_if_due(self, *, held: bool = False) -> None:
        moment, throttle = time.monotonic(), self._pacer.sentence or self._pacer.receiver_sentence
        holding = held and bool(throttle)
        if moment < self._due and (bool(throttle), holding) == (bool(self._throttle), self._rate == 0):
            return
        worker = self._worker
        if holding:
            self._rate, self._since = 0, moment
        elif self._rows:
            latest = self._rows / max(moment - self._since, 1e-3)
            self._rate, self._since = (self._rate + latest) / 2 if self._rate else latest, moment
        else:  # A rate that only decayed would give an ever longer ETA.
            self._since, self._rate = moment if self._rate == 0 else self._since, None
        # This uses the batch's own connection, or SQLite would take it for another writer.
        with worker.transaction():
            state = worker.target.store.on(worker.connection)
            worker.lease.note(
                worker.connection,
                rows_per_second=self._rate,
                lag_seconds=self._pacer.reading.lag,
                throttle=throttle,
            )
            summary = state.summaries.of_run(worker.run.id, params=False)
            data = summary.model_dump(include=FIGURES) | {"batch_ms": round(self._slowest * 1000, 1)}
            event = self._event(EventKind.PROGRESS, summary.progress(), data | {"shard": worker.lease.shard})
            state.events.append(event)
        self._due, self._throttle = moment + REPORT_SECONDS, throttle
        self._rows, self._slowest = 0, 0.0
        worker.target.announce(event)

    def _event(self, kind: EventKind, message: str, data: dict[str, object]) -> Event:
        scope = self._worker.target.scope
        return Event(kind, scope.name, scope.tenant or None, self._worker.run.id, message, data)
