"""Winograd's method on quantised data, where it is exact.

The filter transform has fractions, which are left out of it and applied to the sums instead. Dividing by an odd number
is multiplying by its inverse modulo 2 ** 32, and dividing by a power of two is a shift. The shift loses the top bits,
so the true sums must be small.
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

MAX_MAGNITUDE = 255  # the largest difference of two bytes


class IntegerFilterTransform(NamedTuple):
    """The filter matrix scaled to integers. A factor for each point and a final right shift undo that scaling."""

    matrix: np.ndarray
    factors: np.ndarray
    shift: int


@functools.cache
def integer_filter_transform(tile: int) -> IntegerFilterTransform:
    matrix = METHODS[tile].filter_matrix
    leading_entries = [row[np.flatnonzero(row)[0]] for row in matrix]
    denominators = np.array([round(1 / entry) for entry in leading_entries])
    common = math.lcm(*denominators)
    odd_part, shift = common**2, 0  # Squared, as the transform is applied along both axes.
    while odd_part % 2 == 0:
        odd_part //= 2
        shift += 1
    factors = np.outer(common // denominators, common // denominators) * pow(odd_part, -1, 2**32)
    return IntegerFilterTransform(np.rint(matrix * denominators[:, None]), factors, shift)


def is_exact(data: Tensor, filters: np.ndarray, tile: int) -> bool:
    """Whether the transforms fit 16 bits, and the sums leave room for the shift. `filters` is [3, 3, in, out]."""
    producer = data.node.definition
    if not isinstance(producer, Compute) or producer.reducer:
        return False
    low, high = _bounds(producer.body)
    if max(abs(low), abs(high)) > MAX_MAGNITUDE:
        return False
    magnitudes = np.abs(filters.astype(np.int64))
    largest_sum = MAX_MAGNITUDE * int(magnitudes.sum(axis=(0, 1, 2)).max())
    return bool(magnitudes.max() <= MAX_MAGNITUDE) and (largest_sum << integer_filter_transform(tile).shift) < 2**31


def _bounds(e: Expr) -> tuple[float, float]:
    """Returns the least and greatest value of an integer. They are tight for a padded difference of bytes."""
    if e.is_const:
        return e.value, e.value
    whole_range = e.dtype.lowest, e.dtype.highest
    match e.op, e.args:
        case "select", (_, then, otherwise):
            (then_low, then_high), (otherwise_low, otherwise_high) = _bounds(then), _bounds(otherwise)
            return min(then_low, otherwise_low), max(then_high, otherwise_high)
        case "sub", (left, right):
            (left_low, left_high), (right_low, right_high) = _bounds(left), _bounds(right)
            low, high = left_low - right_high, left_high - right_low
        case "cast", (x,) if x.dtype.is_integer:
            low, high = _bounds(x)
        case _:
            return whole_range
    may_wrap = low < e.dtype.lowest or high > e.dtype.highest
    return whole_range if may_wrap else (low, high)
