"""When Python collects garbage during a compile. Left to itself, it would take a tenth of the time."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000


@contextlib.contextmanager
def seldom_collecting() -> Iterator[None]:
    """Of several threads, the one that raised the threshold restores it."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < ALLOCATIONS_BETWEEN_COLLECTIONS:
        yield
        return
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def collect_graphs() -> None:
    """Frees the graphs that are no longer used, whose cycles would keep the model's own arrays."""
    gc.collect()
    gc.collect()  # as the table of expressions held their tensors until the expressions themselves had gone
