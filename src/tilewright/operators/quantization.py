"""Linear quantisation, where a code stands for (code - zero point) * scale, and products of quantised operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import FLOAT32, INT32, UINT8, DType
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM
from tilewright.operators.conversion import saturated
from tilewright.operators.convolution import conv
from tilewright.operators.elementwise import cast, elementwise, onto
from tilewright.operators.linalg import matmul
from tilewright.operators.reduction import reduce
from tilewright.operators.sizes import normalize_axis, require_rank, same_size
from tilewright.operators.views import reshape
from tilewright.operators.windows import Window


class Granularity(NamedTuple):
    """What one scale or zero point serves, unless it serves all: a slice along `axis`, or a block of that length."""

    axis: int
    block: int = 0

    def spread(self, values: Tensor, x: Tensor) -> Tensor:
        """The values arranged to broadcast to `x`."""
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


FILTERS, CHANNELS, ROWS, COLUMNS = map(Granularity, (0, 1, -2, -1))


def quantize(
    x: Tensor, scale: Tensor, zero: Tensor | None, per: Granularity, dtype: DType, saturate: bool = True
) -> Tensor:
    """Divides in the type of the scale. Integer codes always saturate."""
    steps = onto(scalar.div, cast(x, scale.dtype), per.spread(scale, x), what="the scale")
    return _encode(steps, zero, per, dtype, saturate)


def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None, per: Granularity, dtype: DType) -> Tensor:
    steps, factor = cast(centered(x, zero, per), dtype.working), per.spread(cast(scale, dtype.working), x)
    return cast(onto(scalar.mul, steps, factor, what="the scale"), dtype)


def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Bytes that span the range of `x` and zero, with their scale and zero point."""
    low = scalar.minimum(reduce(MINIMUM, x, range(x.rank))[()], 0)
    span = scalar.maximum(reduce(MAXIMUM, x, range(x.rank))[()], 0) - low
    scale = compute((), lambda: scalar.where(scalar.eq(span, 0), 1, span / UINT8.highest))
    zero = compute((), lambda: saturated(scalar.round_even(-low / scale[()]), UINT8))
    return quantize(x, scale, zero, CHANNELS, UINT8), scale, zero


def centered(x: Tensor, zero: Tensor | None, per: Granularity) -> Tensor:
    """Codes less their zero point, in a type wide enough to accumulate their products."""
    wide = cast(x, INT32 if x.dtype.is_integer else FLOAT32)
    if zero is None:
        return wide
    return onto(scalar.sub, wide, per.spread(cast(zero, wide.dtype), x), what="the zero point")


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
    """Sums of products of codes, whose factors had `scales`, as codes with a new scale and zero point."""
    first, second, wanted = (per.spread(cast(s, FLOAT32), sums) for s, per in (*scales, (scale, COLUMNS)))
    factor = elementwise(lambda a, b, c: a * b / c, first, second, wanted)
    return _encode(onto(scalar.mul, cast(sums, FLOAT32), factor, what="a scale"), zero, COLUMNS, zero.dtype, True)


def _encode(steps: Tensor, zero: Tensor | None, per: Granularity, dtype: DType, saturate: bool) -> Tensor:
    def code(value: Expr) -> Expr:
        return saturated(value, dtype) if saturate or dtype.is_integer else scalar.cast(value, dtype)

    steps = cast(steps, steps.dtype.working)
    if dtype.is_integer:
        steps = elementwise(scalar.round_even, steps)
    if zero is not None:
        steps = onto(scalar.add, steps, per.spread(cast(zero, steps.dtype), steps), what="the zero point")
    return elementwise(code, steps)
