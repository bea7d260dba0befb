"""On quantised data the method is exact.

The filters are transformed without its fractions, which are applied to the sums instead, as multiplications modulo
2 ** 32 and a shift. That costs the top bits, so the true sums must be small.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from tilewright.ir.definitions import Compute
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.passes.winograd.transforms import METHODS

MAX_CODE = 255  # the largest difference of two bytes


def is_exact(data: Tensor, filters: np.ndarray, tile: int) -> bool:
    """Whether the transforms fit 16 bits, and the sums of the filters, [3, 3, channels, filters], leave room."""
    made = data.node.definition
    if not isinstance(made, Compute) or made.reducer or _magnitude(made.body) > MAX_CODE:
        return False
    magnitudes = np.abs(filters.astype(np.int64))
    largest_sum = MAX_CODE * int(magnitudes.sum((0, 1, 2)).max())
    return bool(magnitudes.max() <= MAX_CODE) and largest_sum << whole_rows(tile).shift < 2**31


def _magnitude(e: Expr) -> float:
    """A bound on an integer, where it is a difference of bytes."""

    def bounds(e: Expr) -> tuple[float, float]:
        low, high = e.dtype.lowest, e.dtype.highest
        if e.is_const:
            return e.value, e.value
        if e.op == "select":
            (a, b), (c, d) = map(bounds, e.args[1:])
            return min(a, c), max(b, d)
        if e.op == "sub":
            (a, b), (c, d) = map(bounds, e.args)
            found = a - d, b - c
        else:
            found = bounds(e.args[0]) if e.op == "cast" and e.args[0].dtype.is_integer else (low, high)
        return found if low <= found[0] and found[1] <= high else (low, high)

    return max(map(abs, bounds(e)))


class WholeRows(NamedTuple):
    """The filters' matrix in whole numbers, and what then undoes that: a factor for each point, and a shift."""

    matrix: np.ndarray
    factors: np.ndarray
    shift: int


@functools.cache
def whole_rows(tile: int) -> WholeRows:
    matrix = METHODS[tile][1]
    denominators = np.array([round(1 / row[np.flatnonzero(row)[0]]) for row in matrix])
    common = math.lcm(*denominators)
    shift = (common**2 & -(common**2)).bit_length() - 1
    factors = np.outer(common // denominators, common // denominators) * pow(common**2 >> shift, -1, 2**32)
    return WholeRows(np.rint(matrix * denominators[:, None]), factors, shift)
