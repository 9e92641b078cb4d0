"""The report in words, laid out as plain text or Markdown."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from backfill_dagster.engine.batches.rows import lane_sentence
from backfill_dagster.status import Scope, counted

if TYPE_CHECKING:
    from backfill_dagster.dry_run.report import DryRunReport

_LISTED_IDS = 20


@dataclass(frozen=True)
class _Line:
    text: str
    depth: int = 0
    literal: bool = False  # SQL or a row's values


def as_text(report: DryRunReport) -> str:
    lines = [_title(report)]
    for heading, body in _sections(report):
        lines += ["", heading, *("  " * (line.depth + 1) + _printable(line.text) for line in body)]
    return "\n".join(lines)


def as_markdown(report: DryRunReport) -> str:
    lines = [f"**{_escaped(_title(report))}**"]
    for heading, body in _sections(report):
        lines += ["", f"### {heading}", ""]
        lines += [
            f"{'  ' * line.depth}- {(_code if line.literal else _escaped)(_printable(line.text))}"
            for line in body
        ]
    return "\n".join(lines)


def span(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= length * 2:
            return f"{seconds / length:,.1f} {unit}"
    return f"{max(seconds, 0.1):.1f} s"


def _title(report: DryRunReport) -> str:
    return _printable(f"Dry run of {Scope(report.name, report.tenant or '')}. Its changes were rolled back.")


def _sections(report: DryRunReport) -> list[tuple[str, list[_Line]]]:
    sections = {
        "How many rows?": _scope(report),
        "Does the walk use an index?": _index(report),
        "How long?": _duration(report),
        "Which lane?": _lane(report),
        "What would change?": _samples(report),
        "Side effects": _side_effects(report),
        "Warnings": map(_Line, report.warnings),
    }
    return [(heading, lines) for heading, body in sections.items() if (lines := list(body))]


def _scope(report: DryRunReport) -> Iterator[_Line]:
    rows = counted(report.rows, "row")
    yield _Line(
        f"About {rows} (an estimate: counting was cut off)." if report.rows_is_estimate else f"{rows}."
    )
    if report.already_in_ledger:
        yield _Line(f"At least {report.already_in_ledger:,} of them would be skipped: the ledger has them.")
    for name, ids in report.unmatched_ids.items():
        listed = ", ".join(ids[:_LISTED_IDS]) + (", …" if len(ids) > _LISTED_IDS else "")
        yield _Line(f"{len(ids):,} of {name} matched no row: {listed}.")
    yield _Line(report.launch)
    for refusal in report.refusals:
        yield _Line(f"Would be refused: {refusal}")


def _index(report: DryRunReport) -> Iterator[_Line]:
    index = report.index
    yield _Line(f"{'Yes' if index.ok else 'No' if index.plan else 'Unknown'}. {index.message}")
    for label, text in (("Plan:", index.plan), ("To cure it:", index.cure and f"{index.cure};")):
        if text and not index.ok:
            yield from (_Line(label), _Line(text, 1, literal=True))


def _duration(report: DryRunReport) -> Iterator[_Line]:
    duration = report.duration
    if duration is None:
        yield _Line("Unknown: no batch could be timed." if report.rows else "No row needs any work.")
        return
    yield _Line(
        f"About {span(duration.seconds)} with one worker, in {counted(duration.batches, 'batch', 'batches')} "
        f"of up to {duration.batch_size:,}, judged from {counted(duration.rows_timed, 'row')}."
    )
    yield _Line(f"That allows {duration.commit_seconds * 1000:.1f} ms for a commit.")
    if duration.sleep_seconds:
        yield _Line(f"It includes {span(duration.sleep_seconds)} of sleep between batches.")
    if calls := sum(effect.total for effect in report.side_effects):
        yield _Line(f"The side effects are not included. At 100 ms each they add {span(calls / 10)}.")


def _lane(report: DryRunReport) -> Iterator[_Line]:
    if lane := report.lane:
        yield _Line(lane_sentence(lane.reason))
        yield _Line(f"It sends about {lane.statements_per_row:.2g} statements for each row.")
        if lane.name == "plain":
            yield _Line(
                "To be faster, avoid that. Or, where the order of rows does not matter, `batch.rows()` in a "
                "BatchBackfill gives a plain unit of work for the whole batch."
            )


def _samples(report: DryRunReport) -> Iterator[_Line]:
    if not report.samples:
        yield _Line("No row was sampled.")
    for sample in report.samples:
        yield _Line(f"Row {sample.key}: {sample.outcome}" + (f". {sample.error}" if sample.error else ""))
        for change in sample.changes:
            yield _Line(f"{change.column}: {change.before} → {change.after}", 1, literal=True)
        for phrase, rows in sample.other_writes.items():
            yield _Line(f"{counted(rows, 'row')} {phrase}", 1)


def _side_effects(report: DryRunReport) -> Iterator[_Line]:
    for effect in report.side_effects:
        how, about = ("given a stand-in reply", "about") if effect.stood_in else ("blocked", "roughly")
        yield _Line(
            f"{effect.kind}, {effect.target}: {effect.seen:,} stopped ({how}), "
            f"{about} {effect.total:,} in a full run."
        )
    if not report.side_effects:
        tried = report.samples or report.duration
        yield _Line("None was seen in the rows that were tried." if tried else "Unknown: no row was tried.")
    yield from map(_Line, report.blind_spots)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&#!$@]|:(?=//)|(?<=www)\.)", r"\\\1", text)


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"
