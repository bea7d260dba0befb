"""Softmax and the norms, which all work along the last axis."""

from __future__ import annotations

import numpy as np

from tilewright.frontends.tflite.call import Operand, TfliteCall, handles
from tilewright.frontends.tflite.fixed_point import (
    MANTISSA_BITS,
    Multiplier,
    bit_length,
    high_product,
    rescaled,
    rounding_shift,
    within_range,
)
from tilewright.frontends.tflite.fixed_point_functions import LONG, inverse_root, reciprocal
from tilewright.frontends.tflite.lookup_tables import BYTE_VALUES, SHORT_VALUES, Scale, interpolated, tabulated
from tilewright.frontends.tflite.model import TensorInfo
from tilewright.frontends.tflite.quantized import centered, dequantized, from_steps, quantized
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import INDEX, INT16, INT32, INT64
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, SUM
from tilewright.operators import normalization
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.reduction import l2_norm, reduce, sum_of_squares
from tilewright.operators.views import move_axis

LOGIT_INTEGER_BITS = 5
POWER_SUM_INTEGER_BITS = 12
SHORT_LOGIT_RANGE = 10.0  # on 16 bits, a logit this far below the peak counts as any lower one
MIN_L2_NORM = 1e-6
UNIT_VECTOR_BITS = 7  # of fraction, in a quantised result of L2_NORMALIZATION


@handles("SOFTMAX")
def softmax(call: TfliteCall) -> Tensor:
    x, beta = call.operand(0), call.option("beta", 0.0)
    if not x.info.is_quantized:
        return normalization.softmax(elementwise(lambda v: v * beta, x.tensor), [-1])
    wide = cast(x.tensor, INT32)
    gaps = elementwise(scalar.sub, reduce(MAXIMUM, wide, [-1], keep=True), wide)
    if x.tensor.dtype is INT16:
        return _softmax_of_shorts(gaps, float(x.info.scale * np.float32(beta)))
    return _softmax_of_bytes(gaps, float(x.info.scale) * beta, call.result)


def _softmax_of_bytes(gaps: Tensor, scale: float, result: TensorInfo) -> Tensor:
    """`gaps` has the steps by which each logit lies below its row's peak."""
    fraction_bits = MANTISSA_BITS - LOGIT_INTEGER_BITS
    factor = Multiplier.of(min(scale * 2**fraction_bits, INT32.highest))
    max_gap = int((2**LOGIT_INTEGER_BITS - 1) * 2.0 ** (fraction_bits - factor.exponent.value))

    def power(gap: Expr) -> Expr:
        logit = rescaled(-scalar.cast(gap, INT32), factor)
        return scalar.where(gap <= max_gap, LONG.exp(logit, LOGIT_INTEGER_BITS), 0)

    table = compute([BYTE_VALUES], power)
    powers = elementwise(lambda gap: table[scalar.cast(gap, INDEX)], gaps)
    sums = reduce(SUM, powers, [-1], keep=True, of=lambda v: rounding_shift(v, POWER_SUM_INTEGER_BITS))
    mantissas = elementwise(lambda total: reciprocal(total).mantissa, sums)
    shifts = elementwise(lambda total: POWER_SUM_INTEGER_BITS - result.dtype.bits - reciprocal(total).exponent, sums)

    def element(value: Expr, mantissa: Expr, shift: Expr) -> Expr:
        steps = rounding_shift(scalar.cast(high_product(value, mantissa), INT64), shift)  # which may exceed 31 bits
        return scalar.cast(within_range(scalar.cast(steps, INT32) + result.dtype.lowest, result.dtype), result.dtype)

    return elementwise(element, powers, mantissas, shifts)


def _softmax_of_shorts(gaps: Tensor, scale: float) -> Tensor:
    """Both exp and the reciprocal come from tables."""
    step_count, highest, lowest = SHORT_VALUES - 1, int(INT16.highest), int(INT16.lowest)
    logits, fractions = Scale(SHORT_LOGIT_RANGE / step_count, highest), Scale(2 / step_count, 0)
    exps = tabulated(scalar.exp, logits, fractions)
    inverses = tabulated(lambda v: 1 / (1 + v), Scale(1 / step_count, lowest), fractions)
    factor = Multiplier.of(scale / logits.scale)
    powers = elementwise(lambda gap: interpolated(exps, within_range(rescaled(-gap, factor) + highest, INT16)), gaps)
    sums = reduce(SUM, powers, [-1], keep=True)

    def inverse(total: Expr) -> Expr:
        """The sum is scaled into [1, 2), and the table takes what exceeds 1."""
        normal = rounding_shift(total << (MANTISSA_BITS - bit_length(total)), MANTISSA_BITS - INT16.bits - 1)
        return interpolated(inverses, within_range(normal - SHORT_VALUES + lowest, INT16))

    def element(value: Expr, factor: Expr, bits: Expr) -> Expr:
        return scalar.cast(scalar.clamp(rounding_shift(value * factor, bits - 1), 0, highest), INT16)

    return elementwise(element, powers, elementwise(inverse, sums), elementwise(bit_length, sums))


@handles("LOG_SOFTMAX")
def log_softmax(call: TfliteCall) -> Tensor:
    logs = normalization.log_softmax(dequantized(call.operand(0)), [-1])
    return quantized(logs, call.result) if call.result.is_quantized else logs


@handles("L2_NORMALIZATION")
def l2_normalize(call: TfliteCall) -> Tensor:
    x = call.operand(0)
    if x.info.is_quantized:
        return _unit_vectors(x, call.result)
    norms = l2_norm(x.tensor, [-1], keep=True)
    return elementwise(lambda v, norm: v / scalar.maximum(norm, MIN_L2_NORM), x.tensor, norms)


def _unit_vectors(x: Operand, result: TensorInfo) -> Tensor:
    steps = centered(x)
    squares = sum_of_squares(steps, [-1], keep=True)
    mantissas = elementwise(lambda total: inverse_root(total).mantissa, squares)
    exponents = elementwise(lambda total: inverse_root(total).exponent, squares)

    def element(value: Expr, mantissa: Expr, exponent: Expr) -> Expr:
        factor = Multiplier(mantissa, exponent)
        if result.dtype.is_signed:
            return from_steps(rescaled(value, factor.shifted(UNIT_VECTOR_BITS)), result)
        return from_steps(rescaled(value << UNIT_VECTOR_BITS, factor), result)

    return elementwise(element, steps, mantissas, exponents)


@handles("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalize(call: TfliteCall) -> Tensor:
    size = 2 * call.option("radius", 0) + 1
    alpha, beta, bias = (call.option(name, 0.0) for name in ("alpha", "beta", "bias"))
    # TFLite's alpha multiplies the sum of the squares, and the library's their mean.
    return move_axis(
        normalization.local_response_norm(move_axis(call[0], -1, 1), size, alpha * size, beta, bias), 1, -1
    )
