"""Counts in what people read agree with their nouns."""

import re
from pathlib import Path

import pytest

from backfill_dagster.policy.breaker import Breaker
from backfill_dagster.status import counted

ROOT = Path(__file__).parents[1]
NOUNS = (
    "attempts|batches|calls|columns|databases|days|errors|events|exceptions|failures|ids|keys|problems|"
    "requests|rows|runs|shards|tables|tenants|times|tries|values|workers"
)
# A placeholder, perhaps an adjective, and a noun that is always plural.
COUNT = r"(:,\}|\{\w+\}|\{len\(\w+\)\}|\}\}|%d)"
FIXED_PLURAL = rf"{COUNT} ((more|failed|other) )?({NOUNS})\b(?![/=]| after)"
EITHER = r" [a-z]+\(e?s\)[\s.,:\"]"


def test_no_message_has_a_count_with_a_fixed_plural():
    found = [
        f"{path.relative_to(ROOT)}:{number}: {line.strip()}"
        for path in (ROOT / "backfill_dagster").rglob("*")
        if path.suffix in {".py", ".html", ".js"}
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if re.search(f"{FIXED_PLURAL}|{EITHER}", line)
    ]
    assert not found, "Use `counted`:\n" + "\n".join(found)


def test_counted():
    assert [counted(n, "batch", "batches") for n in (0, 1, 1200)] == ["0 batches", "1 batch", "1,200 batches"]


@pytest.mark.parametrize(
    ("ratio", "tried", "failed", "said"),
    [
        (0.25, 100, 50, "50%; the limit is 25%"),
        (0.25, 1000, 251, "25.1%; the limit is 25%"),
        (0.25, 1_000_000, 250_001, "25.0001%; the limit is 25%"),
        (0.005, 1000, 6, "0.6%; the limit is 0.5%"),
    ],
)
def test_the_breakers_share_is_seen_to_exceed_its_limit(ratio, tried, failed, said):
    assert said in Breaker(ratio, 1).judge(tried, failed, "so far")
