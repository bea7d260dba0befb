"""The approximations of exp, reciprocals, tanh and the logistic function that TFLite's integer kernels use.

They come from gemmlowp. Each number has a sign, some integer bits and a fraction, and a product has the integer bits
of both its factors.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.frontends.tflite.fixed_point import (
    MANTISSA_BITS,
    Multiplier,
    bit_length,
    high_product,
    round_away,
    rounding_shift,
    saturating_shift,
)
from tilewright.ir import scalar
from tilewright.ir.dtypes import INT16, INT32, DType
from tilewright.ir.expr import Expr

RECIPROCAL_STEPS = 3  # of Newton's method
INVERSE_ROOT_STEPS = 5
MAX_EXP_INTEGER_BITS = 5  # exp(-32) is zero in every format


@dataclass(frozen=True)
class FixedPoint:
    """Functions on numbers as wide as `storage`. An operand or a result has no integer bits, unless it says so."""

    storage: DType

    @property
    def fraction_bits(self) -> int:
        return self.storage.bits - 1

    @property
    def one(self) -> int:
        """As near as a number with no integer bits can come."""
        return int(self.storage.highest)

    def number(self, real: float, integer_bits: int = 0) -> int:
        return round_away(real * 2 ** (self.fraction_bits - integer_bits))

    def times(self, a: Expr, b: Expr | int) -> Expr:
        return high_product(a, b, self.fraction_bits)

    def doubled(self, x: Expr, count: int) -> Expr:
        """Also gives the same number with `count` fewer integer bits."""
        return saturating_shift(x, count, self.storage)

    def exp(self, x: Expr, integer_bits: int) -> Expr:
        """For x <= 0. A polynomial takes the part above -1/4, and each higher bit of x contributes a factor."""
        quarter = self.number(0.25, integer_bits)
        small = (x & (quarter - 1)) - quarter
        result, rest = self._exp_near_zero(self.doubled(small, integer_bits)), small - x
        for power in range(-2, min(integer_bits, MAX_EXP_INTEGER_BITS)):
            has_bit = scalar.ne(rest & self.number(2.0**power, integer_bits), 0)
            result = scalar.where(has_bit, self.times(result, self.number(math.exp(-(2.0**power)))), result)
        if integer_bits > MAX_EXP_INTEGER_BITS:
            result = scalar.where(x < self.number(-(2**MAX_EXP_INTEGER_BITS), integer_bits), 0, result)
        return scalar.where(scalar.eq(x, 0), self.one, result)

    def inverse_of_one_plus(self, x: Expr) -> Expr:
        return self.doubled(self._two_over_one_plus(x), 1)

    def logistic(self, x: Expr, integer_bits: int) -> Expr:
        upper = self.inverse_of_one_plus(self.exp(-scalar.absolute(x), integer_bits))
        return scalar.where(x > 0, upper, scalar.where(x < 0, self.one - upper, self.number(0.5)))

    def tanh(self, x: Expr, integer_bits: int) -> Expr:
        falling = self.exp(-scalar.absolute(x), integer_bits + 1)  # the extra bit doubles x
        upper = self.doubled(self._two_over_one_plus(falling) - self.number(1, integer_bits=2), 2)
        return scalar.where(x > 0, upper, scalar.where(x < 0, -upper, 0))

    def _exp_near_zero(self, x: Expr) -> Expr:
        """Taylor's series around -1/8, to the fourth power."""
        center = self.number(math.exp(-1 / 8))
        d = x + self.number(1 / 8)
        square = self.times(d, d)
        cube, fourth = self.times(square, d), self.times(square, square)
        higher = rounding_shift(self.times(rounding_shift(fourth, 2) + cube, self.number(1 / 3)) + square, 1)
        result = center + self.times(d + higher, center)
        return scalar.minimum(result, self.one)

    def _two_over_one_plus(self, x: Expr) -> Expr:
        """The result has two integer bits."""
        divisor = (x >> 1) + self.number(0.5)
        guess = self.number(48 / 17, integer_bits=2) + self.times(divisor, self.number(-32 / 17, integer_bits=2))
        for _ in range(RECIPROCAL_STEPS):
            error = self.number(1, integer_bits=2) - self.times(divisor, guess)
            guess = guess + self.doubled(self.times(guess, error), 2)
        return guess


SHORT = FixedPoint(INT16)
LONG = FixedPoint(INT32)


def reciprocal(x: Expr) -> Multiplier:
    """Returns 1 / x, for a positive integer."""
    bits = bit_length(x)
    fraction = (x << (INT32.bits - bits)) & LONG.one  # what follows the leading bit
    return Multiplier(LONG.inverse_of_one_plus(fraction), 1 - bits)


def inverse_root(x: Expr) -> Multiplier:
    """Returns 1 / sqrt(x) for an integer, and 1 for zero."""
    # Pairs of bits bring x between 2 ** 27 and 2 ** 29, and each pair is one bit of the root.
    pairs = ((MANTISSA_BITS - bit_length(x)) >> 1) - 1
    normal = scalar.where(pairs < 0, x >> 2, x << (2 * scalar.maximum(pairs, 0)))
    half = rounding_shift(normal >> 1, 1)
    guess = scalar.const(LONG.number(1, integer_bits=3), INT32)
    for _ in range(INVERSE_ROOT_STEPS):
        cube = LONG.doubled(LONG.times(LONG.times(guess, guess), guess), 6)
        guess = LONG.doubled(LONG.times(guess, LONG.number(1.5, integer_bits=3)) - LONG.times(half, cube), 3)
    mantissa, exponent = LONG.times(guess, LONG.number(math.sqrt(0.5))), pairs - 11
    return Multiplier(
        scalar.where(x > 1, mantissa << scalar.maximum(exponent, 0), LONG.one),
        scalar.where(x > 1, scalar.minimum(exponent, 0), 0),
    )
