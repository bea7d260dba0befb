"""Products that sum floats, but read narrow weights and widen them in registers."""

from __future__ import annotations

from tilewright.ir import scalar
from tilewright.ir.builder import reduce_axis, total
from tilewright.ir.contraction import is_windowed
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Expr, walk
from tilewright.ir.intrinsics import select_intrinsic
from tilewright.ir.rewrite import Rewriter
from tilewright.passes.quantize.factors import Factor, KAxis, centred, k_axis_of
from tilewright.target import Target

MAX_ROWS = 64  # from here on, integer weights are best widened at compile time


def half_precision_matmul(definition: Compute, x: Factor, w: Factor, target: Target) -> Expr | None:
    """Of two operands of one 16-bit type, where there is an instruction for that."""
    intrinsic = select_intrinsic(target.intrinsics, [x.quantized.code.dtype], [w.quantized.code.dtype])
    if intrinsic is None or (depth := k_axis_of(definition, x.load, w.load, intrinsic.k_multiple)) is None:
        return None
    return total(_widened(x, depth) * _widened(w, depth), depth.summed)


def weight_only_matmul(definition: Compute, left: Expr, w: Factor) -> Expr | None:
    """This only saves traffic, which matters little in a convolution."""
    axes = tuple(axis for axis in definition.reduce_axes if not axis.is_const)
    if not axes or definition.dtype is not FLOAT32 or is_windowed(left, *axes):
        return None
    scale, k = scalar.const(1, FLOAT32) if w.quantized.scale is None else w.at(w.quantized.scale), axes[-1]
    block = None if scale.variables.isdisjoint(axes) else _block_length(scale, k)
    if not scale.variables.isdisjoint(axes) and (block is None or len(axes) > 1):
        return None
    rows = scalar.product(axis.extent for axis in definition.axes if axis not in w.load.variables and not axis.is_const)
    is_tall = isinstance(rows, int) and rows >= MAX_ROWS
    if w.quantized.code.dtype.is_integer and (is_tall or (w := centred(w)).quantized.zero is not None):
        return None
    term = scalar.cast(left, FLOAT32) * _widened(w, KAxis(k, k, axes))
    if block is None:
        return total(term, axes) * scale
    blocks, steps = reduce_axis(k.extent // block), reduce_axis(block)
    sums = total(Rewriter({k: blocks * block + steps})(term), [steps])
    return total(sums * Rewriter({k: blocks * block})(scale), [blocks])


def _block_length(scale: Expr, k: Expr) -> int | None:
    """How many steps of a sum share each scale, if whole blocks of one length do."""
    uses = [e for e in walk(scale) if k in e.args]
    if len(uses) != 1 or uses[0].op != "floordiv" or not uses[0].args[1].is_const or not isinstance(k.extent, int):
        return None
    length = int(uses[0].args[1].value)
    return None if k.extent % length else length


def _widened(factor: Factor, depth: KAxis) -> Expr:
    code = factor.quantized.code
    return scalar.cast(factor.stored(code, scalar.const(0, code.dtype), code.dtype, depth), FLOAT32)
