"""Functions of single values that the IR lacks as primitives. `elementwise` makes operators of them."""

from __future__ import annotations

import math

from tilewright.ir import scalar
from tilewright.ir.dtypes import FLOAT64, INT64, UINT64
from tilewright.ir.expr import Expr
from tilewright.operators.elementwise import unless_zero

EXACT_FLOAT32_INTEGERS = 2**24  # float32 holds every integer below this
MIN_SQUARINGS = 3  # so that an exponent with any higher bit shifts an even base out of even a byte


def power(base: Expr, exponent: Expr) -> Expr:
    """In the type of the base, whatever that of the exponent."""
    if base.dtype.is_integer and exponent.dtype.is_integer:
        return _integer_power(base, scalar.cast(exponent, UINT64 if exponent.dtype is UINT64 else INT64))
    real = base.dtype.working if base.dtype.is_float else FLOAT64
    wide_base, wide_exponent = scalar.cast(base, real), scalar.cast(exponent, real)
    result = scalar.power(wide_base, wide_exponent)
    if exponent.dtype.is_integer:
        # A large odd exponent rounds to an even float, which would lose the sign of the base.
        is_odd = scalar.ne(scalar.cast(exponent, INT64) & 1, 0)
        is_large = scalar.absolute(wide_exponent) >= EXACT_FLOAT32_INTEGERS
        result = scalar.where(is_odd & is_large, copy_sign(result, wide_base), result)
    return scalar.cast(result, base.dtype)


def remainder(a: Expr, b: Expr) -> Expr:
    """What truncating division leaves, which has the sign of `a`."""
    return unless_zero(b, scalar.rem(a, b))


def modulo(a: Expr, b: Expr) -> Expr:
    """What flooring division leaves, which has the sign of `b`."""
    left = scalar.rem(a, b)
    result = scalar.where(_signs_differ(left, b), left + b, left)
    if a.dtype.is_float:
        # Zeros of both signs add up to a positive one. Unlike a constant, such a sum keeps the derivative.
        zero = scalar.where(b < 0, -(-left + 0.0), left + 0.0)
        return scalar.where(scalar.eq(left, 0), zero, result)
    return unless_zero(b, result)


def floor_divide(a: Expr, b: Expr) -> Expr:
    """The quotient that goes with `modulo`. For floats that is not always floor(a / b): 1 // 0.1 is 9."""
    left = scalar.rem(a, b)
    quotient = (a - left) / b
    quotient = scalar.where(_signs_differ(left, b), quotient - 1, quotient)
    if a.dtype.is_float:
        return scalar.where(scalar.eq(b, 0), a / b, scalar.round_even(quotient))
    return unless_zero(b, quotient)


def inverse_root(x: Expr) -> Expr:
    return 1 / scalar.sqrt(x)


def log2(x: Expr) -> Expr:
    return scalar.log(x) / math.log(2)


def log10(x: Expr) -> Expr:
    return scalar.log(x) / math.log(10)


def truncate(x: Expr) -> Expr:
    return scalar.where(x < 0, scalar.ceil(x), scalar.floor(x))


def round_half_away(x: Expr) -> Expr:
    """Rounds to a whole number, with halves away from zero."""
    whole = truncate(x)
    return scalar.where(scalar.absolute(x - whole) >= 0.5, whole + sign(x), whole)


def unfused(product: Expr) -> Expr:
    """A product that is rounded before anything is added to it. A sum would otherwise make one FMA of the two."""
    return scalar.where(scalar.is_nan(product), math.nan, product)


def cube_root(x: Expr) -> Expr:
    return sign(x) * scalar.power(scalar.absolute(x), 1 / 3)


def is_negative(x: Expr) -> Expr:
    """Also true of -0.0."""
    return (x < 0) | (1 / x < 0) if x.dtype.is_float else x < 0


def copy_sign(magnitude: Expr, x: Expr) -> Expr:
    return scalar.where(is_negative(x), -scalar.absolute(magnitude), scalar.absolute(magnitude))


def atan2(y: Expr, x: Expr) -> Expr:
    """It reflects the point into the first octant. `absolute` would lose the derivative on the axes."""
    rise, run = (scalar.where(is_negative(v), -v, v) for v in (y, x))
    is_steep = rise > run
    slope = scalar.where(is_steep, run, rise) / scalar.where(is_steep, rise, run)
    is_indeterminate = scalar.eq(rise, run) & (scalar.eq(run, 0) | is_infinite(run))
    slope = scalar.where(is_indeterminate, scalar.cast(rise > 0, y.dtype), slope)
    angle = scalar.unary("atan", slope)
    angle = scalar.where(is_steep, math.pi / 2 - angle, angle)
    angle = scalar.where(is_negative(x), math.pi - angle, angle)
    return scalar.where(is_negative(y), -angle, angle)


def shift_left(x: Expr, count: Expr) -> Expr:
    return scalar.where(_is_shift(count), x << count, 0)


def shift_right(x: Expr, count: Expr) -> Expr:
    """A count that is negative or too large leaves only the sign."""
    return scalar.where(_is_shift(count), x >> count, x >> x.dtype.bits - 1 if x.dtype.is_signed else 0)


def sign(x: Expr) -> Expr:
    return scalar.where(x > 0, 1, scalar.where(x < 0, -1, x))


def sign_or_zero(x: Expr) -> Expr:
    """Unlike `sign`, it gives zero for NaN."""
    return scalar.cast(x > 0, x.dtype) - scalar.cast(x < 0, x.dtype)


def is_finite(x: Expr) -> Expr:
    return scalar.absolute(x) < math.inf


def is_infinite(x: Expr, positive: bool = True, negative: bool = True) -> Expr:
    wide = scalar.cast(x, x.dtype.working)
    return (scalar.eq(wide, math.inf) & positive) | (scalar.eq(wide, -math.inf) & negative)


def _signs_differ(a: Expr, b: Expr) -> Expr:
    return ((a < 0) & (b > 0)) | ((a > 0) & (b < 0))


def _is_shift(count: Expr) -> Expr:
    return (count >= 0) & (count < count.dtype.bits)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """Exact, with wrapping, for every exponent. The low k bits of the exponent go by repeated squaring.

    That leaves (base ** 2**k) ** high. For an even base this wraps to zero. For an odd one, base ** 2**k is 1 + u,
    where 2 ** (k + 2) divides u. We take k so large that u ** 3 wraps to zero, and the binomial theorem then gives
    1 + high * u + high * (high - 1) / 2 * u ** 2.
    """
    dtype = base.dtype
    squarings = max(math.ceil(dtype.bits / 3) - 2, MIN_SQUARINGS)
    result, square = scalar.const(1, dtype), base
    for bit in range(squarings):
        result *= scalar.where(scalar.eq(exponent & (1 << bit), 0), 1, square)
        square *= square
    high, u = exponent >> squarings, square - 1
    pairs = scalar.cast((high * (high - 1)) >> 1, dtype)
    rest = scalar.where(scalar.eq(base & 1, 0), 0, 1 + u * (scalar.cast(high, dtype) + pairs * u))
    result *= scalar.where(scalar.eq(high, 0), 1, rest)
    reciprocal = unless_zero(base, scalar.where(scalar.eq(scalar.absolute(base), 1), result, 0))
    return scalar.where(exponent < 0, reciprocal, result)
