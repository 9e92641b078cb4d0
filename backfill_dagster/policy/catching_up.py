"""When to stop passing over a collection that the application keeps filling."""

from collections.abc import Sequence
from itertools import pairwise

MOST_RISES = 3
MOST_STALLS = 10


def falls_behind(counts: Sequence[int]) -> bool:
    """`counts` has the new rows that were waiting before each pass, the next one included."""
    recent = counts[-MOST_RISES - 1 :]
    rising = len(recent) > MOST_RISES and all(earlier < later for earlier, later in pairwise(recent))
    return rising or len(counts) - counts.index(min(counts)) > MOST_STALLS
