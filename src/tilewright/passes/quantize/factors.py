"""The low-precision factors of a contraction, and the K axis along which an instruction takes several at once."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant, reduce_axis
from tilewright.ir.contraction import is_windowed
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.dtypes import INT8, INT32, SMALL_INT8, DType
from tilewright.ir.expr import Expr, as_size, index
from tilewright.ir.interpret import constant_value
from tilewright.ir.intrinsics import Intrinsic
from tilewright.ir.quantized import QuantizedOperand, real_value
from tilewright.ir.rewrite import renaming


@dataclass(frozen=True)
class KAxis:
    """The reduction axis along which an instruction multiplies several elements at once."""

    original: Expr
    padded: Expr  # replaces the original, with an extent that is a multiple of the instruction's K
    reduce_axes: tuple[Expr, ...]  # all the axes of the new sum, with the padded one last


@dataclass(frozen=True)
class Factor:
    """A contraction's load of a tensor, with the quantised form of that tensor's elements."""

    load: Expr
    operand: QuantizedOperand  # over the tensor's own axes

    @property
    def dtype(self) -> DType:
        return self.operand.value.dtype

    @property
    def zero_point(self) -> Expr:
        return scalar.const(0, INT32) if self.operand.zero_point is None else self.operand.zero_point

    @property
    def centered(self) -> Expr:
        """The integer value less its zero point, as an int32."""
        return real_value(QuantizedOperand(self.operand.value, self.operand.zero_point), INT32)

    def at_load(self, e: Expr) -> Expr:
        """Rewrites an expression over the tensor's axes into one over the contraction's."""
        return renaming(axes_of(self.load.value.shape), self.load.args)(e)

    def stored_as(self, value: Expr, dtype: DType, k: KAxis, *, padding: Expr) -> Expr:
        """Stores `value` in a new tensor of `dtype`, padded along K, and returns the contraction's load of that."""
        old_shape = self.load.value.shape
        shape = [
            k.padded.extent if i is k.original else size for i, size in zip(self.load.args, old_shape, strict=True)
        ]

        def element(*indices: Expr) -> Expr:
            is_in_range = scalar.all_of(i < size for i, size in zip(indices, old_shape, strict=True))
            here = renaming(axes_of(old_shape), indices)
            is_inside = is_in_range & here(self.operand.inside)
            return scalar.where(is_inside, scalar.cast(here(value), dtype), scalar.cast(here(padding), dtype))

        return compute(shape, element)[[k.padded if i is k.original else i for i in self.load.args]]


def centered_weights(weights: Factor) -> Factor:
    """Subtracts the zero point at compile time, if the differences fit a byte. The result has no scale either."""
    shape = weights.load.value.shape
    values = constant_value(compute(shape, lambda *_: scalar.where(weights.operand.inside, weights.centered, 0)))
    if values is None:
        return weights
    low, high = values.min(initial=0), values.max(initial=0)
    for dtype in (SMALL_INT8, INT8):
        if dtype.lowest <= low and high <= dtype.highest:
            return Factor(weights.load, QuantizedOperand(constant(values, dtype)[axes_of(shape)]))
    return weights


def k_axis_of(definition: Compute, left: Expr, right: Expr, intrinsic: Intrinsic | None) -> KAxis | None:
    """Picks the last reduction axis that is, or can be padded to, a multiple of the instruction's K.

    Padding needs the axis to be a whole dimension of both operands.
    """
    axes = [axis for axis in definition.reduce_axes if not axis.is_const]
    for axis in reversed(axes):
        if not _is_whole_dimension(axis, right):
            continue
        others = [other for other in axes if other is not axis]
        multiple = intrinsic.k_multiple(axis.extent) if intrinsic else 1
        padded_extent = scalar.ceildiv(axis.extent, multiple) * multiple
        if _is_whole_dimension(axis, left):
            padded = reduce_axis(as_size(padded_extent))
            return KAxis(axis, padded, (*others, padded))
        if padded_extent is index(axis.extent) and not is_windowed(left, axis):
            return KAxis(axis, axis, (*others, axis))
    return None


def _is_whole_dimension(axis: Expr, load: Expr) -> bool:
    """Whether a load uses an axis just once, as the whole index of a dimension of the same extent."""
    uses = [(i, size) for i, size in zip(load.args, load.value.shape, strict=True) if axis in i.variables]
    return uses == [(axis, axis.extent)]
