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
from tilewright.passes.quantize.factors import Factor, KAxis, centred, k_axis_of
from tilewright.target import Target

MAX_EXACT_DEPTH = 2**31 // 255**2  # a longer sum could overflow, which one of floats would not


def integer_matmul(definition: Compute, x: Factor, w: Factor, has_weights: bool, target: Target) -> Expr | None:
    is_short = index(scalar.product(definition.reduce_shape)).hi <= MAX_EXACT_DEPTH
    if definition.dtype is FLOAT32 and not (has_weights and is_short):
        return None
    scales = [factor.at(factor.quantized.scale) for factor in (x, w) if factor.quantized.scale is not None]
    if any(not e.variables.isdisjoint(definition.reduce_axes) for e in (*scales, x.at(x.zero), w.at(w.zero))):
        return None
    w = centred(w) if has_weights else w
    intrinsic = select_intrinsic(target.intrinsics, [UINT8, INT8], [INT8, w.quantized.code.dtype])
    if (depth := k_axis_of(definition, x.load, w.load, (intrinsic or PMADDWD).k_multiple)) is None:
        return None
    sums = _of_bytes(x, w, intrinsic, depth) if intrinsic else _of_differences(x, w, depth)
    scale = functools.reduce(operator.mul, scales, scalar.const(1, definition.dtype))
    return scalar.cast(compute(definition.shape, lambda *_: sums)[definition.axes], definition.dtype) * scale


def _of_differences(x: Factor, w: Factor, depth: KAxis) -> Expr:
    nothing = scalar.const(0, INT32)
    is_byte = w.zero is nothing and w.quantized.code.dtype.is_signed
    data = x.stored(x.difference, nothing, INT16, depth)
    weights = w.stored(w.difference, nothing, INT8 if is_byte else INT16, depth)
    return total(scalar.cast(data, INT32) * scalar.cast(weights, INT32), depth.summed)


def _of_bytes(x: Factor, w: Factor, intrinsic: Intrinsic, depth: KAxis) -> Expr:
    def recoded(factor: Factor, dtype: DType) -> tuple[Expr, Expr]:
        """The load and the zero point, both shifted into the range of another type."""
        shift = 128 * (factor.quantized.code.dtype.is_signed - dtype.is_signed)
        zero = factor.zero + shift
        load = factor.stored(scalar.cast(factor.quantized.code, INT32) + shift, zero, dtype, depth)
        return scalar.cast(load, INT32), factor.at(zero)

    (data, a), (weights, b) = recoded(x, intrinsic.left), recoded(w, intrinsic.right)
    sums, nothing = total(data * weights, depth.summed), scalar.const(0, INT32)
    for zero, term in ((a, weights - b), (b, data)):
        sums = sums if zero is nothing else sums - zero * total(term, depth.summed)
    return sums
