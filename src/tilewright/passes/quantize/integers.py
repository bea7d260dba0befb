"""Multiplies quantised operands as integers, exactly, and scales the sums afterwards.

Where the instruction takes 16 bits, the zero points are subtracted first. Otherwise they come out of the sum:

    sum of (x - a) * (w - b)  =  sum of x * w  -  a * sum of (w - b)  -  b * sum of x
"""

from __future__ import annotations

import functools
import operator

from tilewright.ir import scalar
from tilewright.ir.builder import compute, total
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from tilewright.ir.expr import Expr, index
from tilewright.ir.intrinsics import PMADDWD, Intrinsic, select_intrinsic
from tilewright.passes.quantize.factors import Factor, KAxis, centered_weights, k_axis_of
from tilewright.target import Target

MAX_EXACT_K = 2**31 // 255**2  # a longer sum of int32 could overflow, where the model's sum of floats would not
SIGN_OFFSET = 128  # adding this maps the range of int8 onto that of uint8


def integer_matmul(definition: Compute, x: Factor, w: Factor, target: Target, *, has_weights: bool) -> Expr | None:
    """Returns an element of the contraction as a scaled int32 sum, unless a scale or zero point varies along K."""
    cannot_overflow = index(scalar.product(definition.reduce_shape)).hi <= MAX_EXACT_K
    if definition.dtype is FLOAT32 and not (has_weights and cannot_overflow):
        return None
    scales = [factor.at_load(factor.operand.scale) for factor in (x, w) if factor.operand.scale is not None]
    zero_points = [factor.at_load(factor.zero_point) for factor in (x, w)]
    if any(not e.variables.isdisjoint(definition.reduce_axes) for e in (*scales, *zero_points)):
        return None
    if has_weights:
        w = centered_weights(w)
    intrinsic = select_intrinsic(target.fast_intrinsics, [UINT8, INT8], [INT8, w.dtype])
    k = k_axis_of(definition, x.load, w.load, intrinsic or PMADDWD)
    if k is None:
        return None
    int32_sum = _sum_in_16_bits(x, w, k) if intrinsic is None else _sum_in_8_bits(x, w, k, intrinsic)
    scale = functools.reduce(operator.mul, scales, scalar.const(1, definition.dtype))
    sums = compute(definition.shape, lambda *_: int32_sum)
    return scalar.cast(sums[definition.axes], definition.dtype) * scale


def _sum_in_16_bits(x: Factor, w: Factor, k: KAxis) -> Expr:
    """Subtracts the zero points before multiplying. Weights that then fit a byte are stored as one."""
    zero = scalar.const(0, INT32)
    weights_fit_int8 = w.zero_point is zero and w.dtype.is_signed
    data = x.stored_as(x.centered, INT16, k, padding=zero)
    weights = w.stored_as(w.centered, INT8 if weights_fit_int8 else INT16, k, padding=zero)
    return total(scalar.cast(data, INT32) * scalar.cast(weights, INT32), k.reduce_axes)


def _sum_in_8_bits(x: Factor, w: Factor, k: KAxis, intrinsic: Intrinsic) -> Expr:
    """Multiplies the bytes as they are, and corrects the sum for the zero points."""
    data, data_zero_point = _with_signedness_of(intrinsic.left, x, k)
    weights, weights_zero_point = _with_signedness_of(intrinsic.right, w, k)
    zero = scalar.const(0, INT32)
    result = total(data * weights, k.reduce_axes)
    if data_zero_point is not zero:
        result = result - data_zero_point * total(weights - weights_zero_point, k.reduce_axes)
    if weights_zero_point is not zero:
        result = result - weights_zero_point * total(data, k.reduce_axes)
    return result


def _with_signedness_of(dtype: DType, factor: Factor, k: KAxis) -> tuple[Expr, Expr]:
    """Stores a factor as `dtype`. Returns its load and its zero point as int32, both shifted into that type's range."""
    shift = 0
    if factor.dtype.is_signed != dtype.is_signed:
        shift = SIGN_OFFSET if factor.dtype.is_signed else -SIGN_OFFSET
    zero_point = factor.zero_point + shift
    load = factor.stored_as(scalar.cast(factor.operand.value, INT32) + shift, dtype, k, padding=zero_point)
    return scalar.cast(load, INT32), factor.at_load(zero_point)
