"""Conversions between the stored bits of a minifloat and its working type, in plain integer and float32 arithmetic.

They agree with NumPy and ml_dtypes bit for bit, apart from the payloads of NaNs.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir import dtypes, scalar
from tilewright.ir.dtypes import FLOAT32, INT32, UINT8, UINT16, UINT32, DType
from tilewright.ir.expr import Expr

# The layout of a float32.
_MANTISSA, _BIAS, _SIGN, _INFINITY, _NAN = 23, 127, 0x80000000, 0x7F800000, 0x7FC00000


@dataclass(frozen=True)
class _FloatFormat:
    """A float format. A code is a bit pattern without its sign; codes above `largest` are not finite."""

    exponent: int
    mantissa: int
    bias: int
    largest: int  # the code of the largest finite number
    nan: int  # what NaN becomes: a negative zero, in a format that has none
    infinite: bool = False  # whether the code after `largest` is infinity
    saturates: bool = False  # whether an overflow gives `largest`, rather than the code after it

    @property
    def sign(self) -> int:
        return 1 << self.exponent + self.mantissa

    @property
    def shift(self) -> int:
        return _MANTISSA - self.mantissa

    @property
    def rebias(self) -> int:
        """What to add to a shifted code to have the bits of a float32."""
        return _BIAS - self.bias << _MANTISSA

    @property
    def least(self) -> float:
        """The spacing of the subnormal numbers."""
        return 2.0 ** (1 - self.bias - self.mantissa)

    @property
    def unsigned_zero(self) -> bool:
        """Whether NaN takes the place of the negative zero."""
        return self.nan == self.sign and not self.saturates


_FORMATS = {
    dtypes.FLOAT16: _FloatFormat(5, 10, 15, largest=0x7BFF, nan=0x7E00, infinite=True),
    dtypes.BFLOAT16: _FloatFormat(8, 7, 127, largest=0x7F7F, nan=0x7FC0, infinite=True),
    dtypes.FLOAT8_E5M2: _FloatFormat(5, 2, 15, largest=0x7B, nan=0x7E, infinite=True),
    dtypes.FLOAT8_E4M3FN: _FloatFormat(4, 3, 7, largest=0x7E, nan=0x7F),
    dtypes.FLOAT8_E5M2FNUZ: _FloatFormat(5, 2, 16, largest=0x7F, nan=0x80),
    dtypes.FLOAT8_E4M3FNUZ: _FloatFormat(4, 3, 8, largest=0x7F, nan=0x80),
    dtypes.FLOAT8_E8M0: _FloatFormat(8, 0, 127, largest=0xFE, nan=0xFF),  # powers of two only: no sign, and no zero
    dtypes.FLOAT6_E3M2: _FloatFormat(3, 2, 3, largest=0x1F, nan=0x20, saturates=True),
    dtypes.FLOAT6_E2M3: _FloatFormat(2, 3, 1, largest=0x1F, nan=0x20, saturates=True),
    dtypes.FLOAT4_E2M1: _FloatFormat(2, 1, 1, largest=0x7, nan=0x8, saturates=True),
}


def storage(dtype: DType) -> DType:
    """Returns the unsigned integer type that holds the bits of a minifloat."""
    return UINT16 if dtype.bytes == 2 else UINT8


def decode(bits: Expr, dtype: DType) -> Expr:
    """From `storage(dtype)` to `dtype.working`."""
    if dtype.is_float:
        return scalar.bitcast(_widen(scalar.cast(bits, UINT32), _FORMATS[dtype]), FLOAT32)
    unused = 8 - dtype.bits
    return scalar.bitcast(bits << unused, dtype.working) >> unused


def encode(value: Expr, dtype: DType) -> Expr:
    """From `dtype.working` to `storage(dtype)`. Floats round to the nearest, and ties to even; integers wrap."""
    if dtype.is_float:
        return scalar.cast(_narrow(scalar.bitcast(value, UINT32), _FORMATS[dtype]), storage(dtype))
    return scalar.bitcast(value, UINT8) & (1 << dtype.bits) - 1


def _widen(bits: Expr, form: _FloatFormat) -> Expr:
    if form.infinite and not form.rebias:  # the upper half of a float32
        return bits << form.shift
    code = bits & form.sign - 1
    wide = (code << form.shift) + form.rebias
    if form.mantissa:
        subnormal = scalar.cast(scalar.bitcast(code, INT32), FLOAT32) * form.least
        wide = scalar.where(code < 1 << form.mantissa, scalar.bitcast(subnormal, UINT32), wide)
    else:
        wide = scalar.maximum(wide, _bits(2.0**-form.bias))
    if form.infinite:
        wide = scalar.where(code > form.largest, wide | _INFINITY, wide)
    elif not form.saturates:
        wide = scalar.where(scalar.eq(bits if form.unsigned_zero else code, form.nan), _NAN, wide)
    return scalar.where(bits >= form.sign, wide | _SIGN, wide) if form.mantissa else wide


def _narrow(bits: Expr, form: _FloatFormat) -> Expr:
    if form.infinite and not form.rebias:  # the upper half of a float32, whose rounding carries into infinity by itself
        upper = bits >> form.shift
        rounded = bits + ((1 << form.shift - 1) - 1) + (upper & 1) >> form.shift
        value = scalar.bitcast(bits, FLOAT32)
        return scalar.where(scalar.eq(value, value), rounded, form.nan)
    magnitude = bits & _SIGN - 1
    odd = magnitude >> form.shift & 1 if form.mantissa else 1  # with no mantissa, the last digit is the leading one
    code = magnitude + ((1 << form.shift - 1) - 1 - form.rebias) + odd >> form.shift
    if form.rebias:
        # Adding a number whose last place is the subnormal spacing makes the float unit do the rounding.
        anchor = form.least * 2**_MANTISSA
        subnormal = scalar.bitcast(scalar.bitcast(magnitude, FLOAT32) + anchor, UINT32) - _bits(anchor)
        code = scalar.where(magnitude < _bits(2.0 ** (1 - form.bias)), subnormal, code)
    code = scalar.minimum(code, form.largest + (not form.saturates))
    if not form.mantissa:
        code = scalar.where(magnitude < _bits(1.5 * 2.0**-form.bias), 0, code)
        return scalar.where((bits > 0) & (bits < _INFINITY), code, form.nan)
    code = scalar.where(magnitude > _INFINITY, form.nan, code)
    signed = code ^ (bits >> 31 - form.exponent - form.mantissa & form.sign)
    return scalar.where(scalar.eq(code & form.sign - 1, 0), code, signed) if form.unsigned_zero else signed


def _bits(number: float) -> Expr:
    return scalar.bitcast(scalar.const(number, FLOAT32), UINT32)
