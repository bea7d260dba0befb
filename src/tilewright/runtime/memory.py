"""Memory for weights and other large arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilewright.errors import ResourceError
from tilewright.runtime import _native

ALIGNMENT = 64  # of every buffer, as TW_ALIGNMENT in the C runtime


def aligned_bytes(count: int, purpose: str) -> np.ndarray:
    """Uninitialised bytes that start on a cache line, and lie on huge pages if they are many."""
    try:
        return np.frombuffer(_native.allocate(count), np.uint8)
    except (MemoryError, OverflowError):
        raise ResourceError(f"cannot allocate {count:,} bytes for {purpose}") from None


def aligned_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """Like the arena's memory, so that no vector straddles two cache lines."""
    return aligned_bytes(math.prod(shape) * dtype.itemsize, "an array").view(dtype).reshape(shape)
