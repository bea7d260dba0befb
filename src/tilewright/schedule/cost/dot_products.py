"""Recognises a sum that has too few filters to fill a vector, and is long enough to be vectorised along K instead."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.ir.contraction import factors_of, is_weight, stride
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import ONE, Expr
from tilewright.ir.indexing import typical
from tilewright.ir.reducer import SUM

MAX_FILTERS = 4
MIN_CONTIGUOUS_K = 8
MIN_K_PER_FILTER = 40  # a shorter sum does not repay adding up its lanes


class DotProducts(NamedTuple):
    weights: Expr
    filters: int  # the size of the last axis, or 1 if there is no axis of filters
    row_axis: int  # the position of the last axis that only the data uses


def dot_products_of(compute: Compute) -> DotProducts | None:
    is_float_sum = compute.reducer is SUM and compute.dtype is FLOAT32 and bool(compute.reduce_shape)
    factors = factors_of(compute.body) if is_float_sum else None
    if factors is None or not all(isinstance(size, int) for size in compute.reduce_shape):
        return None
    data, weights = sorted(factors, key=is_weight)
    if is_weight(data) or not is_weight(weights) or not weights.variables.issuperset(compute.reduce_axes):
        return None
    if stride(data, compute.reduce_axes[-1]) is not ONE or typical(compute.reduce_shape[-1]) < MIN_CONTIGUOUS_K:
        return None

    filter_axes = [axis for axis in compute.axes if axis in weights.variables]
    if filter_axes not in ([], list(compute.axes[-1:])) or not data.variables.isdisjoint(filter_axes):
        return None
    filters = compute.shape[-1] if filter_axes else 1
    row_axis = len(compute.shape) - 1 - len(filter_axes)
    if not isinstance(filters, int) or not 0 < filters <= MAX_FILTERS or row_axis < 0:
        return None
    k = math.prod(map(typical, compute.reduce_shape))
    return DotProducts(weights, filters, row_axis) if k >= MIN_K_PER_FILTER * filters else None
