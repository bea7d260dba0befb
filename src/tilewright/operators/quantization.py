"""Linear quantisation, where a value stands for (value - zero point) * scale, and integer contractions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import FLOAT32, UINT8, DType
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.quantized import QuantizedOperand, difference_type, real_value
from tilewright.ir.reducer import MAXIMUM, MINIMUM
from tilewright.operators.conversion import saturated
from tilewright.operators.convolution import conv
from tilewright.operators.elementwise import cast, elementwise, onto
from tilewright.operators.linalg import matmul
from tilewright.operators.reduction import reduce
from tilewright.operators.sizes import broadcast_read, normalize_axis, require_broadcasts_to, require_rank, same_size
from tilewright.operators.views import reshape
from tilewright.operators.windows import Window


class Granularity(NamedTuple):
    """Which elements share a scale or zero point: those at one index of `axis`, or in one `block` of its indices.

    A single scale or zero point serves the whole tensor, whatever the granularity.
    """

    axis: int
    block: int = 0

    def spread(self, values: Tensor, x: Tensor) -> Tensor:
        """Returns scales or zero points in a shape that broadcasts to `x`."""
        if values.size == 1:
            return reshape(values, ())
        if self.block:
            return self._repeated(values, x)
        if values.rank > 1:
            return values
        return reshape(values, values.shape + (1,) * (x.rank - 1 - normalize_axis(self.axis, x.rank)))

    def _repeated(self, values: Tensor, x: Tensor) -> Tensor:
        if self.block < 0:
            raise ModelError(f"the size of a block must be positive, but is {self.block}")
        require_rank(values, "a blocked scale or zero point", x.rank, x.rank)
        blocks = [self.block if axis == normalize_axis(self.axis, x.rank) else 1 for axis in range(x.rank)]
        for count, size, block in zip(values.shape, x.shape, blocks, strict=True):
            same_size(count, scalar.ceildiv(size, block), "the numbers of scales or zero points and of blocks")
        return compute(x.shape, lambda *i: values[list(map(scalar.floordiv, i, blocks))])


FILTERS = Granularity(axis=0)
CHANNELS = Granularity(axis=1)
ROWS = Granularity(axis=-2)
COLUMNS = Granularity(axis=-1)


def quantize(
    x: Tensor, scale: Tensor, zero: Tensor | None, per: Granularity, dtype: DType, saturate: bool = True
) -> Tensor:
    """Returns x / scale + zero, rounded to `dtype`. It divides in the scale's type, and integers always saturate."""
    scaled = onto(scalar.div, cast(x, scale.dtype), per.spread(scale, x), what="the scale")
    return _rounded(scaled, zero, per, dtype, saturate=saturate)


def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None, per: Granularity, dtype: DType) -> Tensor:
    """Returns (x - zero) * scale as a `dtype`."""
    return cast(_real_values(x, zero, scale, per, dtype.working), dtype)


def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `x` as bytes that span its range and zero, and their scale and zero point."""
    low = scalar.minimum(reduce(MINIMUM, x, range(x.rank))[()], 0)
    span = scalar.maximum(reduce(MAXIMUM, x, range(x.rank))[()], 0) - low
    scale = compute((), lambda: scalar.where(scalar.eq(span, 0), 1, span / UINT8.highest))
    zero = compute((), lambda: saturated(scalar.round_even(-low / scale[()]), UINT8))
    return quantize(x, scale, zero, CHANNELS, UINT8), scale, zero


def centered(x: Tensor, zero: Tensor | None, per: Granularity) -> Tensor:
    """Returns x - zero, in a type wide enough to accumulate products of such differences."""
    wide = difference_type(x.dtype)
    if zero is None and x.dtype is wide:
        return x
    return _real_values(x, zero, scale=None, per=per, dtype=wide)


def _real_values(x: Tensor, zero: Tensor | None, scale: Tensor | None, per: Granularity, dtype: DType) -> Tensor:
    if zero is not None:
        zero = per.spread(cast(zero, difference_type(x.dtype)), x)
        require_broadcasts_to(zero, x.shape, "the zero point")
    if scale is not None:
        scale = per.spread(cast(scale, dtype), x)
        require_broadcasts_to(scale, x.shape, "the scale")

    def element(*indices: Expr) -> Expr:
        operand = QuantizedOperand(
            x[indices],
            zero_point=None if zero is None else broadcast_read(zero, indices),
            scale=None if scale is None else broadcast_read(scale, indices),
        )
        return real_value(operand, dtype)

    return compute(x.shape, element)


def integer_matmul(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    x, y = centered(a, a_zero, ROWS), centered(b, b_zero, COLUMNS)
    return matmul(x, y) if x.dtype is y.dtype else matmul(cast(x, FLOAT32), cast(y, FLOAT32))


def integer_conv(
    x: Tensor,
    x_zero: Tensor | None,
    weights: Tensor,
    weights_zero: Tensor | None,
    bias: Tensor | None,
    windows: Sequence[Window],
    groups: int = 1,
) -> Tensor:
    return conv(centered(x, x_zero, CHANNELS), centered(weights, weights_zero, FILTERS), bias, windows, groups)


def requantize(sums: Tensor, scales: Sequence[tuple[Tensor, Granularity]], scale: Tensor, zero: Tensor) -> Tensor:
    """Quantises the sums of an integer contraction, whose two operands had `scales`, to a new scale and zero point."""
    left_scale, right_scale = (per.spread(cast(values, FLOAT32), sums) for values, per in scales)
    new_scale = COLUMNS.spread(cast(scale, FLOAT32), sums)
    multiplier = elementwise(lambda left, right, new: left * right / new, left_scale, right_scale, new_scale)
    scaled = onto(scalar.mul, cast(sums, FLOAT32), multiplier, what="a scale")
    return _rounded(scaled, zero, COLUMNS, zero.dtype, saturate=True)


def _rounded(scaled: Tensor, zero: Tensor | None, per: Granularity, dtype: DType, *, saturate: bool) -> Tensor:
    """Finishes quantising values that have been divided by their scale."""

    def converted(value: Expr) -> Expr:
        return saturated(value, dtype) if saturate or dtype.is_integer else scalar.cast(value, dtype)

    values = cast(scaled, scaled.dtype.working)
    if dtype.is_integer:
        values = elementwise(scalar.round_even, values)
    if zero is not None:
        values = onto(scalar.add, values, per.spread(cast(zero, values.dtype), values), what="the zero point")
    return elementwise(converted, values)
