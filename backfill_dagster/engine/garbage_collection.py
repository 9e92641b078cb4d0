"""Keeps Python's garbage collector from running while a batch holds its locks."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

ALLOCATIONS_PER_COLLECTION = 200_000


@contextmanager
def rare_garbage_collection() -> Iterator[None]:
    """With Dagster loaded a full collection takes 200 ms. Reference counting frees a batch's objects."""
    thresholds = gc.get_threshold()
    if not 0 < thresholds[0] < ALLOCATIONS_PER_COLLECTION:  # It is off, or another shard has raised it.
        yield
        return
    ours = gc.get_freeze_count() == 0  # Unfreezing would also undo a freeze that the host has made.
    if ours:
        gc.freeze()
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION, 2, 2)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        if ours:
            gc.unfreeze()
