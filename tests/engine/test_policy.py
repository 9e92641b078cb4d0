from datetime import datetime

import pytest

from backfill_dagster import FreezeWindow
from backfill_dagster.policy.guards import frozen
from backfill_dagster.policy.lock_budget import LockBudget
from backfill_dagster.policy.retries import busy_delay
from backfill_dagster.policy.sizing import Sizer
from backfill_dagster.policy.throttle import Reading, Throttle
from backfill_dagster.settings import ThrottleSettings


def tuned(seconds_for, budget=0.05, sizer=None):
    sizer = sizer or Sizer(None)
    for _ in range(20):
        sizer.committed(sizer.size, sizer.size, seconds_for(sizer.size) / budget, 0)
    return sizer.size


@pytest.mark.parametrize("per_row", [4e-6, 1e-4, 1e-3])
def test_the_size_settles_at_50_ms(per_row):
    assert tuned(lambda rows: rows * per_row) * per_row == pytest.approx(0.05, rel=0.1)


def test_latency_does_not_drive_the_size_to_its_floor():
    assert (
        tuned(lambda rows: 4 * 0.02 + rows * 1e-5, LockBudget(0.02, single_writer=False).hold_seconds) > 5000
    )


def test_a_sparse_stretch_does_not_inflate_the_size():
    sizer = Sizer(None)
    for _ in range(20):
        sizer.committed(sizer.size, 3, 0.01, 0)
    assert sizer.size == 1000


def test_a_given_size_shrinks_only_under_pressure_and_comes_back():
    sizer = Sizer(500)
    assert tuned(lambda rows: 9, sizer=sizer) == 500
    sizer.narrow(1)
    assert (sizer.size, tuned(lambda rows: 0, sizer=sizer)) == (1, 500)


@pytest.mark.parametrize(
    ("lag", "sleep_ms", "sleep", "size"),
    [(4.9, 10, 0.01, 1000), (5, 0, 0.1, 500), (17.5, 200, 1.2, 500), (29.99, 100, 1, 500), (30, 0, 1, 0)],
)
def test_the_bands(lag, sleep_ms, sleep, size):
    pace = Throttle(ThrottleSettings(), sleep_ms).decide(Reading(lag), 1000, now=0)
    assert (pace.sleep, pace.size) == (pytest.approx(sleep, rel=0.01), size)


@pytest.mark.parametrize(
    ("multiplier", "rows", "state"), [(5, 100, "slow"), (5, 1000, "clear"), (0, 100, "clear")]
)
def test_a_slow_batch_backs_off_unless_we_made_it_larger(multiplier, rows, state):
    throttle = Throttle(ThrottleSettings(slow_batch_multiplier=multiplier), 0)
    for _ in range(20):
        throttle.record(0.05, 100)
    throttle.record(0.5, rows)
    assert throttle.decide(Reading(), 1000, now=0).state == state


@pytest.mark.parametrize(
    ("moment", "inside"),
    [
        ("2026-01-02T20:59Z", False),
        ("2026-01-02T21:00Z", True),
        ("2026-01-03T04:59Z", True),
        ("2026-01-03T05:00Z", False),
        ("2026-01-03T22:00Z", False),
        ("2026-01-02T03:00Z", False),
        ("2026-07-03T20:00Z", True),
    ],
)
def test_a_friday_night_freeze_in_berlin(moment, inside):
    window = FreezeWindow(start="22:00", end="06:00", days=["fri"], timezone="Europe/Berlin")
    assert bool(frozen([window], datetime.fromisoformat(moment))) is inside


def test_a_busy_database_gets_three_doubling_retries():
    assert [busy_delay(n) for n in (1, 2, 3, 4)] == [
        *(pytest.approx(s, rel=0.26) for s in (0.25, 0.5, 1)),
        None,
    ]


def test_sqlite_is_left_to_other_writers():
    turns = LockBudget(0, single_writer=True)
    assert [turns.gap_after(held, 1, now=0) for held in (0.05, 0.05, 0.5)] == [0, 0.028, 0.105]
    assert [turns.gap_after(held, 2, now=2) for held in (0.01, 0.01)] == [0.012, 0.028]
    assert turns.hold_seconds == 0.009
    assert (turns.gap_after(0.01, 2, now=99), turns.hold_seconds) == (0, 0.05)


def test_a_slow_commit_does_not_drive_the_size_to_its_floor():
    turns = LockBudget(0, single_writer=False)
    turns.commit_took(0.08)
    assert tuned(lambda rows: 0.08 + rows * 1e-5, turns.hold_seconds) > 5000


def test_one_stall_of_a_throttled_batch_costs_half_the_tuned_size_at_most():
    sizer = Sizer(None)
    sizer.committed(50, 50, 3, 0)
    assert sizer.size == 500


@pytest.mark.parametrize(("total", "expected"), [(1_000_000, 4_000), (200_000, 3_000), (50_000, 2_000)])
def test_a_batch_that_is_a_large_share_of_the_rows_takes_half_its_budget(total, expected):
    sizer = Sizer(None, total=total)
    for _ in range(30):
        sizer.committed(sizer.size, sizer.size, sizer.size / 4_000, 0)
    assert sizer.size == pytest.approx(expected, abs=2)
