"""Contractions that sum in float32, but read low-precision operands and widen them in registers."""

from __future__ import annotations

from tilewright.ir import scalar
from tilewright.ir.builder import reduce_axis, total
from tilewright.ir.contraction import is_windowed
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Expr, walk
from tilewright.ir.intrinsics import Intrinsic
from tilewright.ir.rewrite import Rewriter
from tilewright.passes.quantize.factors import Factor, KAxis, centered_weights, k_axis_of

MAX_ROWS = 64  # from here on, integer weights are best widened at compile time


def half_precision_matmul(definition: Compute, x: Factor, w: Factor, intrinsic: Intrinsic | None) -> Expr | None:
    """Multiplies two operands of one 16-bit type. The sum is padded to suit an instruction, if one is given."""
    k = k_axis_of(definition, x.load, w.load, intrinsic)
    if k is None:
        return None
    return total(_widened(x, k) * _widened(w, k), k.reduce_axes)


def weight_only_matmul(definition: Compute, data: Expr, w: Factor) -> Expr | None:
    """Multiplies float data by low-precision weights, and applies their scale to the sum, or to each block's sum.

    This only saves memory traffic, so a convolution, which reads each weight many times, is left alone.
    """
    axes = tuple(axis for axis in definition.reduce_axes if not axis.is_const)
    if not axes or definition.dtype is not FLOAT32 or is_windowed(data, *axes):
        return None
    k = axes[-1]
    scale = scalar.const(1, FLOAT32) if w.operand.scale is None else w.at_load(w.operand.scale)
    block_size = None
    if not scale.variables.isdisjoint(axes):
        block_size = _block_size(scale, k)
        if block_size is None or len(axes) > 1:
            return None
    if w.dtype.is_integer:
        if _has_many_rows(definition, w):
            return None
        w = centered_weights(w)
        if w.operand.zero_point is not None:
            return None
    term = scalar.cast(data, FLOAT32) * _widened(w, KAxis(original=k, padded=k, reduce_axes=axes))
    if block_size is None:
        return total(term, axes) * scale
    block, offset = reduce_axis(k.extent // block_size), reduce_axis(block_size)
    block_sum = total(Rewriter({k: block * block_size + offset})(term), [offset])
    return total(block_sum * Rewriter({k: block * block_size})(scale), [block])


def _has_many_rows(definition: Compute, w: Factor) -> bool:
    rows = scalar.product(axis.extent for axis in definition.axes if axis not in w.load.variables and not axis.is_const)
    return isinstance(rows, int) and rows >= MAX_ROWS


def _block_size(scale: Expr, k: Expr) -> int | None:
    """Returns the n of a scale that is indexed by `k // n`, if n divides the K extent."""
    uses = [e for e in walk(scale) if k in e.args]
    if len(uses) != 1 or uses[0].op != "floordiv" or not uses[0].args[1].is_const or not isinstance(k.extent, int):
        return None
    size = int(uses[0].args[1].value)
    return size if k.extent % size == 0 else None


def _widened(factor: Factor, k: KAxis) -> Expr:
    load = factor.stored_as(factor.operand.value, factor.dtype, k, padding=scalar.const(0, factor.dtype))
    return scalar.cast(load, FLOAT32)
