"""Keeps the garbage collector's pauses out of batches."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def frozen_heap() -> Iterator[None]:
    """A full collection spends some 200 ms on Dagster's objects alone, while a batch holds its locks."""
    if gc.get_freeze_count():  # by another shard, or by the host, and theirs to undo
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
