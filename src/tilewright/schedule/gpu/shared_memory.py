"""The layout of a buffer in a block's shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.ir.dtypes import DType
from tilewright.ir.integers import ceil_div

BANK_GROUP_BYTES = 16  # the four banks that one wide access covers


def padded_shape(shape: Sequence[int], dtype: DType) -> tuple[int, ...]:
    """Pads each row to an odd number of bank groups, so that threads which read down a column hit different banks.

    A float32 tile of 8 x 32 has rows of 8 groups, so it is stored as 8 x 36.
    """
    if math.prod(shape[:-1]) == 1 or shape[-1] * dtype.bytes < BANK_GROUP_BYTES:
        return tuple(shape)
    groups = ceil_div(shape[-1] * dtype.bytes, BANK_GROUP_BYTES)
    if groups % 2 == 0:
        groups += 1
    return (*shape[:-1], groups * BANK_GROUP_BYTES // dtype.bytes)


def padded_bytes(shape: Sequence[int], dtype: DType) -> int:
    """Returns the shared memory that a buffer may take, with room to align it."""
    return math.prod(padded_shape(shape, dtype)) * dtype.bytes + BANK_GROUP_BYTES
