"""Keeps the cost model's estimates between compiles, since grouping asks for many, and mostly for the same ones."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator

from tilewright.driver import cache
from tilewright.passes.group import Estimates
from tilewright.target import Target

MAX_ESTIMATES = 8192  # for each target; the newest stay


@contextlib.contextmanager
def remembered_estimates(target: Target) -> Iterator[Estimates]:
    """Yields those in the cache, and stores any that the block adds. Of two compiles at once, the last one wins."""
    name = cache.key("estimates", target)
    estimates: Estimates = json.loads(cache.load_note(name) or "{}")
    known = len(estimates)
    yield estimates
    if len(estimates) > known:
        cache.store_note(name, json.dumps(dict(list(estimates.items())[-MAX_ESTIMATES:])).encode())
