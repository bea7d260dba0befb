"""TFLite's integer arithmetic, bit for bit. One step of error in an early layer grows to many by the last.

A real factor is a 31-bit mantissa and a power of two. Multiplying by it rounds twice, which is not the same as once:

    x * 0.0123  ->  rounding_shift(high_product(x, 1690499128), 6)

All values here are int32 expressions, even those that stand for 16 bits.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.ir import scalar
from tilewright.ir.dtypes import INT32, INT64, DType
from tilewright.ir.expr import Expr

MANTISSA_BITS = 31
SHORT_MANTISSA_BITS = 15
WIDE_SUM_SPARE_BITS = 6


class Multiplier(NamedTuple):
    """The factor mantissa * 2 ** (exponent - 31). Its parts may vary, as by channel."""

    mantissa: Expr
    exponent: Expr

    @staticmethod
    def of(real: float) -> Multiplier:
        mantissa, exponent = split_factor(real)
        return Multiplier(scalar.const(mantissa, INT32), scalar.const(exponent, INT32))

    def shifted(self, bits: int) -> Multiplier:
        """Returns the factor times 2 ** bits."""
        return Multiplier(self.mantissa, self.exponent + bits)

    @property
    def short_mantissa(self) -> Expr:
        """The mantissa rounded to 15 bits."""
        rounded = rounding_shift(self.mantissa, MANTISSA_BITS - SHORT_MANTISSA_BITS)
        return scalar.minimum(rounded, 2**SHORT_MANTISSA_BITS - 1)


def split_factor(real: float) -> tuple[int, int]:
    """Returns the mantissa and the exponent of a `Multiplier`."""
    fraction, exponent = math.frexp(real)
    mantissa = round_away(fraction * 2**MANTISSA_BITS)
    if mantissa == 2**MANTISSA_BITS:
        mantissa, exponent = mantissa // 2, exponent + 1
    return (0, 0) if exponent < -MANTISSA_BITS else (mantissa, exponent)


def round_away(real: float) -> int:
    """Rounds to the nearest integer, and halves away from zero."""
    return int(math.copysign(math.floor(abs(float(real)) + 0.5), real))


def rescaled(x: Expr, factor: Multiplier) -> Expr:
    """Returns x * factor. This is TFLite's `MultiplyByQuantizedMultiplier`."""
    raised = x << scalar.maximum(factor.exponent, 0)
    return rounding_shift(high_product(raised, factor.mantissa), scalar.maximum(-factor.exponent, 0))


def rescaled_once(x: Expr, factor: Multiplier) -> Expr:
    """Returns x * factor, rounded just once. `x` may be an int64 of up to 38 bits."""
    spare = WIDE_SUM_SPARE_BITS if x.dtype is INT64 else 0  # the mantissa gives these up, or the product could overflow
    product = scalar.cast(x, INT64) * rounding_shift(scalar.cast(factor.mantissa, INT64), spare)
    return scalar.cast(rounding_shift(product, MANTISSA_BITS - spare - factor.exponent), INT32)


def rescaled_wide(x: Expr, factor: Multiplier) -> Expr:
    """Returns x * factor for an int64 of up to 48 bits, which leaves room only for a short mantissa."""
    bits = scalar.cast(SHORT_MANTISSA_BITS - factor.exponent, INT64)
    half = scalar.const(1, INT64) << (bits - 1)
    return scalar.cast((x * scalar.cast(factor.short_mantissa, INT64) + half) >> bits, INT32)


def high_product(a: Expr, b: Expr | int, bits: int = MANTISSA_BITS) -> Expr:
    """Returns a * b / 2 ** bits, with halves rounded up."""
    wide = INT64 if bits > SHORT_MANTISSA_BITS else INT32
    product = scalar.cast(a, wide) * scalar.cast(b, wide)
    return scalar.cast((product + (1 << (bits - 1))) >> bits, INT32)


def rounding_shift(x: Expr, bits: Expr | int) -> Expr:
    """Returns x / 2 ** bits, with halves rounded away from zero."""
    bits = scalar.cast(bits, x.dtype)
    if bits.is_const and bits.value == 0:
        return x
    mask = (scalar.const(1, x.dtype) << bits) - 1
    threshold = (mask >> 1) + scalar.cast(x < 0, x.dtype)
    return (x >> bits) + scalar.cast((x & mask) > threshold, x.dtype)


def saturating_shift(x: Expr, bits: int, dtype: DType) -> Expr:
    """Returns x * 2 ** bits, within the range of a type."""
    limit = int(dtype.highest) >> bits
    return scalar.where(x > limit, dtype.highest, scalar.where(x < -limit, dtype.lowest, x << bits))


def within_range(x: Expr, dtype: DType) -> Expr:
    """Clamps to the range of a type, without converting to it."""
    return scalar.clamp(x, dtype.lowest, dtype.highest)


def bit_length(x: Expr) -> Expr:
    """Returns the number of bits of a positive int32, by binary search."""
    top_bit = scalar.const(0, INT32)
    for step in (16, 8, 4, 2, 1):
        top_bit = scalar.where((x >> (top_bit + step)) > 0, top_bit + step, top_bit)
    return top_bit + 1
