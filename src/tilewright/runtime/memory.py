"""Memory for weights, results and other large arrays."""

from __future__ import annotations

import ctypes
import math
import os
from typing import Any

import numpy as np

from tilewright.errors import ResourceError
from tilewright.runtime import _native

ALIGNMENT = 64  # of every buffer, as TW_ALIGNMENT in the C runtime
_BYTES, _INTEGERS = ctypes.c_char * (1 << 60), ctypes.c_int64 * (1 << 56)  # as ctypes keeps a type for each length

if hasattr(os, "register_at_fork"):
    # A child shares these pages with its parent, so it would fault on them anyway, and it has no thread to free them.
    os.register_at_fork(after_in_child=_native.free_spare_results)


def aligned_bytes(count: int, purpose: str) -> np.ndarray:
    """Uninitialised bytes that start on a cache line, and lie on huge pages if they are many."""
    try:
        return np.frombuffer(_native.allocate(count), np.uint8)
    except (MemoryError, OverflowError):
        raise ResourceError(f"cannot allocate {count:,} bytes for {purpose}") from None


def aligned_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """Like the arena's memory, so that no vector straddles two cache lines."""
    return aligned_bytes(math.prod(shape) * dtype.itemsize, "an array").view(dtype).reshape(shape)


def result_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """An uninitialised, aligned array whose memory is recycled once it and all its views have been dropped."""
    count = math.prod(shape) * dtype.itemsize
    try:
        return np.ndarray(shape, dtype, _native.allocate_result(count))
    except (MemoryError, OverflowError):
        raise ResourceError(f"cannot allocate {count:,} bytes for an output") from None


def bytes_at(address: int, count: int) -> np.ndarray:
    """A view of memory that native code owns."""
    return np.frombuffer(memoryview(_BYTES.from_address(address)), np.uint8, count)


def frame_at(address: int) -> Any:
    """The integers that generated code passes when it calls Python, to be indexed and sliced."""
    return _INTEGERS.from_address(address)
