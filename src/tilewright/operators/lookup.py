"""Finds values among stored keys, by a binary search with no branches."""

from __future__ import annotations

import numpy as np

from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant
from tilewright.ir.dtypes import INT32, INT64, STRING
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators.creation import full
from tilewright.operators.elementwise import elementwise
from tilewright.operators.sorting import rising_key, rising_keys


def positions_among(x: Tensor, keys: np.ndarray) -> Tensor:
    """Returns the position of the last key that equals each element, or the number of keys if none does.

    NaN equals NaN. The keys of strings are their numbers in the string table.
    """
    absent = len(keys)
    if absent == 0:
        return full(x.shape, scalar.const(absent, INT32))
    ranks = rising_keys(keys.astype(x.dtype.numpy) if x.dtype.is_float else keys)
    order = np.argsort(ranks, kind="stable")
    ordered, positions = constant(ranks[order], INT64), constant(order, INT32)
    wanted = elementwise(_rank, x)

    def advanced(low: Tensor, distance: int) -> Tensor:
        def element(*i: Expr) -> Expr:
            return low[i] + scalar.cast(ordered[low[i] + distance] <= wanted[i], INT32) * distance

        return compute(x.shape, element)

    low, remaining = full(x.shape, scalar.const(0, INT32)), len(keys)
    while remaining > 1:
        low = advanced(low, remaining // 2)
        remaining -= remaining // 2
    return elementwise(lambda at, rank: scalar.where(scalar.eq(ordered[at], rank), positions[at], absent), low, wanted)


def _rank(value: Expr) -> Expr:
    return scalar.bitcast(value, INT64) if value.dtype is STRING else scalar.cast(rising_key(value), INT64)
