"""How a stage lies in a block's shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.ir.dtypes import DType

BANK_GROUP = 16  # bytes


def pitched(shape: Sequence[int], dtype: DType) -> tuple[int, ...]:
    """Rows take an odd number of 16-byte groups, so that threads which read down a column meet different banks."""
    if math.prod(shape[:-1]) == 1 or shape[-1] * dtype.bytes < BANK_GROUP:
        return tuple(shape)
    return (*shape[:-1], (-(-shape[-1] * dtype.bytes // BANK_GROUP) | 1) * BANK_GROUP // dtype.bytes)


def shared_bytes(shape: Sequence[int], dtype: DType) -> int:
    return math.prod(pitched(shape, dtype)) * dtype.bytes + BANK_GROUP
