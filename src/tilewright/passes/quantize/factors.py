"""The narrow operands of a product, and the axis along which an instruction takes several at once."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant, reduce_axis
from tilewright.ir.contraction import is_windowed
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.dtypes import INT8, INT32, SMALL_INT8, DType
from tilewright.ir.expr import Expr, as_size, index
from tilewright.ir.interpret import constant_value
from tilewright.ir.rewrite import renaming
from tilewright.passes.quantize.operands import QuantizedOperand


@dataclass(frozen=True)
class Factor:
    load: Expr  # of a tensor
    quantized: QuantizedOperand  # over that tensor's own axes

    def at(self, e: Expr) -> Expr:
        """An expression of the tensor's axes, where the product reads it."""
        return renaming(axes_of(self.load.value.shape), self.load.args)(e)

    @property
    def zero(self) -> Expr:
        return scalar.const(0, INT32) if self.quantized.zero is None else self.quantized.zero

    @property
    def difference(self) -> Expr:
        return scalar.cast(self.quantized.code, INT32) - self.zero

    def stored(self, value: Expr, padding: Expr, dtype: DType, depth: KAxis) -> Expr:
        """The load, from a new tensor of these values that is padded along the depth."""
        old, inside = self.load.value.shape, self.quantized.inside
        shape = [depth.axis.extent if i is depth.old else size for i, size in zip(self.load.args, old, strict=True)]

        def element(*at: Expr) -> Expr:
            is_real = scalar.all_of(i < size for i, size in zip(at, old, strict=True))
            moved = renaming(axes_of(old), at)
            return scalar.where(is_real & moved(inside), *(scalar.cast(moved(e), dtype) for e in (value, padding)))

        return compute(shape, element)[[depth.axis if i is depth.old else i for i in self.load.args]]


@dataclass(frozen=True)
class KAxis:
    """The axis of a sum along which a dot product takes its few steps at once."""

    old: Expr
    axis: Expr  # longer, if the old one was no multiple of that many
    summed: tuple[Expr, ...]  # all the sum's axes, with this one last


def centred(weights: Factor) -> Factor:
    """With the zero point taken out, and in the smallest type that then holds them, if that is still a byte."""
    shape, found = weights.load.value.shape, weights.quantized
    values = constant_value(compute(shape, lambda *_: scalar.where(found.inside, weights.difference, 0)))
    low, high = (values.min(initial=0), values.max(initial=0)) if values is not None else (-math.inf, math.inf)
    dtype = next((dtype for dtype in (SMALL_INT8, INT8) if dtype.lowest <= low and high <= dtype.highest), None)
    return weights if dtype is None else Factor(weights.load, QuantizedOperand(constant(values, dtype)[axes_of(shape)]))


def k_axis_of(definition: Compute, left: Expr, right: Expr, count: int) -> KAxis | None:
    """The last axis that indexes each operand plainly, or else one that needs no padding."""

    def is_plain(axis: Expr, load: Expr) -> bool:
        uses = [(i, size) for i, size in zip(load.args, load.value.shape, strict=True) if axis in i.variables]
        return uses == [(axis, axis.extent)]

    axes = [axis for axis in definition.reduce_axes if not axis.is_const]
    for axis in (axis for axis in reversed(axes) if is_plain(axis, right)):
        others, length = [other for other in axes if other is not axis], scalar.ceildiv(axis.extent, count) * count
        if is_plain(axis, left):
            return KAxis(axis, longer := reduce_axis(as_size(length)), (*others, longer))
        if length is index(axis.extent) and not is_windowed(left, axis):
            return KAxis(axis, axis, (*others, axis))
    return None
