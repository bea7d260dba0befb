"""The three ways in which TFLite computes a convolution or a matrix product, chosen by the types of its operands.

floats by floats        sum of x * w, plus the bias
integers by integers    the same in integers, and then rescaled in fixed point
floats by integers      "hybrid": each row of x is quantised as it arrives, and the integer sums are scaled back
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.tflite.call import Operand
from tilewright.frontends.tflite.fixed_point import (
    MANTISSA_BITS,
    Multiplier,
    rescaled,
    rescaled_once,
    rescaled_wide,
    split_factor,
)
from tilewright.frontends.tflite.model import TensorInfo
from tilewright.frontends.tflite.quantized import UNBOUNDED, Bounds, centered, from_steps
from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant
from tilewright.ir.dtypes import FLOAT32, INT8, INT16, INT32, INT64, UINT8, DType
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM
from tilewright.operators import quantization
from tilewright.operators.arithmetic import round_half_away, unfused
from tilewright.operators.conversion import reinterpret
from tilewright.operators.elementwise import cast, elementwise, onto
from tilewright.operators.quantization import ROWS
from tilewright.operators.reduction import reduce

INT8_STEPS = 255
MAX_FLOAT_SUM = 2**22  # from twice this to four times, float32 counts in steps of one

Product = Callable[[Tensor, Tensor], Tensor]  # of data and weights of one type; its result has the channels last


class Rounding(enum.Enum):
    """How a kernel rescales its integer sums."""

    TWICE = enum.auto()
    ONCE = enum.auto()


class RowQuantization(NamedTuple):
    """How a hybrid kernel quantises its data. A row is all that lies along the last `rank` axes."""

    rank: int
    is_asymmetric: bool


@dataclass(frozen=True)
class Contraction:
    product: Product
    rows: RowQuantization
    rounding: Rounding = Rounding.TWICE
    depthwise_taps: int | None = None  # the length of each sum, if it reads only one channel

    def __call__(
        self, x: Operand, weights: Operand, bias: Tensor | None, result: TensorInfo, bounds: Bounds = UNBOUNDED
    ) -> Tensor:
        if x.info.is_quantized:
            return self._of_integers(x, weights, bias, result, bounds)
        sums = with_bias(self.of_floats(x.tensor, weights), bias)
        return sums if bounds == UNBOUNDED else elementwise(bounds.clamp, sums)

    def of_floats(self, x: Tensor, weights: Operand) -> Tensor:
        """Returns the sums for data that is not quantised, whether or not the weights are."""
        if not weights.info.is_quantized:
            return self.product(x, cast(weights.tensor, x.dtype) if weights.tensor.dtype.is_float else weights.tensor)
        # The first converters stored signed weights under the type uint8. No hybrid kernel reads a zero point.
        signed = reinterpret(weights.tensor, INT8) if weights.tensor.dtype is UINT8 else weights.tensor
        steps, row_scales = _quantized_rows(x, self.rows)
        sums = self.product(steps, quantization.centered(signed, None, ROWS))

        def scaled(total: Expr, row_scale: Expr, weight_scale: Expr) -> Expr:
            return scalar.cast(total, FLOAT32) * (row_scale * weight_scale)

        return onto(scaled, sums, row_scales, constant(channel_scales(weights.info)), what="the scales")

    def _of_integers(
        self, x: Operand, weights: Operand, bias: Tensor | None, result: TensorInfo, bounds: Bounds
    ) -> Tensor:
        is_wide = x.tensor.dtype is INT16 and (bias is None or bias.dtype is INT64)
        sums = self._integer_sums(x, weights, INT64 if is_wide else INT32)
        if result.dtype is INT32 and result.quantization is None:
            return with_bias(sums, bias)
        parts = [split_factor(factor) for factor in _factors(x.info, weights.info, result)]
        mantissas, exponents = (_channel_table(column) for column in zip(*parts, strict=True))
        only_shrinks = all(exponent < 0 for _, exponent in parts)
        is_rectified = bounds.as_integers(result)[0] >= result.zero_point
        if self.rounding is Rounding.TWICE and not is_wide and only_shrinks and is_rectified:
            return _rectified(sums, bias, mantissas, exponents, result, bounds)
        rescale = rescaled_once if self.rounding is Rounding.ONCE else rescaled_wide if is_wide else rescaled

        def element(total: Expr, mantissa: Expr, exponent: Expr) -> Expr:
            return from_steps(rescale(total, Multiplier(mantissa, exponent)), result, bounds)

        return onto(element, with_bias(sums, bias), mantissas, exponents, what="the scales")

    def _integer_sums(self, x: Operand, weights: Operand, dtype: DType) -> Tensor:
        """No dot instruction serves a depthwise layer. There an FMA does the work of two integer instructions."""
        is_small = self.depthwise_taps is not None and self.depthwise_taps * INT8_STEPS**2 < MAX_FLOAT_SUM
        if not is_small or x.tensor.dtype.bytes > 1:
            return self.product(cast(centered(x), dtype), cast(centered(weights), dtype))
        return elementwise(_as_int32, self.product(cast(centered(x), FLOAT32), cast(centered(weights), FLOAT32)))


def _as_int32(whole: Expr) -> Expr:
    """Converts a small whole float by adding a number that leaves it in the low bits. A cast would have to saturate."""
    offset = scalar.const(3 * MAX_FLOAT_SUM, FLOAT32)
    return scalar.bitcast(whole + offset, INT32) - scalar.bitcast(offset, INT32)


def _rectified(
    sums: Tensor, bias: Tensor | None, mantissas: Tensor, exponents: Tensor, result: TensorInfo, bounds: Bounds
) -> Tensor:
    """Gives what `rescaled` does in half the instructions, for factors below 1/2 where no result is negative.

    Both roundings then go upward. So they and the bias become one constant for each channel:

        ((sum + bias) * mantissa + 2 ** 30 + 2 ** (30 + shift)) >> (31 + shift)
    """

    def rounding(exponent: Expr) -> Expr:
        half = scalar.const(1 << (MANTISSA_BITS - 1), INT64)
        return half + (half << scalar.cast(-exponent, INT64))

    def element(total: Expr, mantissa: Expr, offset: Expr, shift: Expr) -> Expr:
        product = scalar.cast(total, INT64) * scalar.cast(mantissa, INT64) + offset
        return from_steps(scalar.cast(product >> INT32.bits, INT32) >> shift, result, bounds)

    offsets = elementwise(rounding, exponents)
    if bias is not None:
        offsets = elementwise(lambda b, m, r: b * m + r, cast(bias, INT64), cast(mantissas, INT64), offsets)
    shifts = elementwise(lambda exponent: MANTISSA_BITS - exponent - INT32.bits, exponents)
    return onto(element, sums, mantissas, offsets, shifts, what="the scales and the bias")


def with_bias(sums: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return sums
    if bias.dtype.is_float != sums.dtype.is_float:
        raise ModelError(f"a bias of {bias.dtype} cannot be added to sums of {sums.dtype}")
    return onto(scalar.add, sums, cast(bias, sums.dtype), what="the bias")


def channel_scales(weights: TensorInfo) -> np.ndarray:
    """Returns one scale for each channel of the result, or one for all."""
    if weights.quantization is None:
        raise ModelError(f"the weights {weights.name!r} must be quantised, as the data is")
    return weights.quantization.scales


def _factors(x: TensorInfo, weights: TensorInfo, result: TensorInfo) -> list[float]:
    """Returns the step of each channel's sum, in steps of the result."""
    if x.dtype is UINT8:  # whose older kernels multiply the two scales in float32
        return [float(x.scale * scale) / float(result.scale) for scale in channel_scales(weights)]
    return [float(x.scale) * float(scale) / float(result.scale) for scale in channel_scales(weights)]


def _channel_table(values: tuple[int, ...]) -> Tensor:
    return constant(values[0] if len(set(values)) == 1 else values, INT32)


def _quantized_rows(x: Tensor, rows: RowQuantization) -> tuple[Tensor, Tensor]:
    """Returns `x` in steps of a scale for each row, as int32, and those scales."""
    axes = range(x.rank - rows.rank, x.rank)
    if not rows.is_asymmetric:
        peak = reduce(MAXIMUM, x, axes, keep=True, of=scalar.absolute)
        inverse = elementwise(lambda p: scalar.where(p > 0, INT8.highest / p, 1), peak)
        values = elementwise(lambda v, factor: scalar.cast(round_half_away(v * factor), INT8), x, inverse)
        return quantization.centered(values, None, ROWS), elementwise(lambda p: p / INT8.highest, peak)

    low, high = (reduce(reducer, x, axes, keep=True) for reducer in (MINIMUM, MAXIMUM))

    def scale_at(*i: Expr) -> Expr:
        span = scalar.maximum(high[i], 0) - scalar.minimum(low[i], 0)
        return scalar.where(scalar.eq(span, 0), 1, span / INT8_STEPS)

    def zero_point(least: Expr, scale: Expr) -> Expr:
        return scalar.cast(round_half_away(INT8.lowest - scalar.minimum(least, 0) / scale), INT8)

    def value(v: Expr, factor: Expr, zero: Expr) -> Expr:
        return scalar.cast(round_half_away(unfused(v * factor) + scalar.cast(zero, FLOAT32)), INT8)

    scales = compute(low.shape, scale_at)
    zero_points = elementwise(zero_point, low, scales)
    values = elementwise(value, x, elementwise(lambda scale: 1 / scale, scales), zero_points)
    return quantization.centered(values, zero_points, ROWS), scales
