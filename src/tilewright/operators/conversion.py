"""Conversions that a plain cast cannot do: saturating, to powers of two, of bits, and to and from text."""

from __future__ import annotations

import functools
import operator

import ml_dtypes

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import compute, host_call
from tilewright.ir.dtypes import (
    BOOL,
    FLOAT8_E8M0,
    FLOAT16,
    FLOAT64,
    INT32,
    INT64,
    STRING,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    DType,
)
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.sizes import require_shape
from tilewright.runtime.text_functions import parse_numbers, write_numbers

_UNSIGNED = {dtype.bits: dtype for dtype in (UINT8, UINT16, UINT32, UINT64)}
_FRACTION_BITS = 52  # of a double
_CARRIES = {"down": 0, "nearest": 1 << _FRACTION_BITS - 1, "up": (1 << _FRACTION_BITS) - 1}


def convert(x: Tensor, dtype: DType, saturate: bool = True, rounding: str = "up") -> Tensor:
    """`saturate` applies to floats of eight bits or fewer, and `rounding` to the type of powers of two."""
    if x.dtype is dtype:
        return x
    if dtype is STRING:
        return _to_text(x)
    if x.dtype is STRING:
        x = _from_text(x, INT64 if dtype.is_integer else FLOAT64)
    if dtype is FLOAT8_E8M0:
        return elementwise(lambda v: _power_of_two(v, saturate, rounding), x)
    if saturate and dtype.is_float and dtype.bits <= 8:
        return elementwise(lambda v: saturated(v, dtype), x)
    if x.dtype.is_float and dtype.is_integer and dtype.bits < 8:
        return elementwise(lambda v: _zero_outside(v, dtype), x)
    return cast(x, dtype)


def saturated(x: Expr, dtype: DType) -> Expr:
    """`x` cast to a type, with values beyond its finite range brought to the nearest end."""
    real = scalar.cast(x, x.dtype.working if x.dtype.is_float else FLOAT64)
    if dtype.is_float:
        largest = float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]
        return scalar.cast(scalar.clamp(real, -largest, largest), dtype)
    # A cast saturates at the ends of the working type.
    return scalar.cast(real if dtype.working is dtype else scalar.clamp(real, dtype.lowest, dtype.highest), dtype)


def reinterpret(x: Tensor, dtype: DType) -> Tensor:
    """The same bits as another type. A bool is a byte that is 0 or 1."""
    source, target = (UINT8 if kind is BOOL else kind for kind in (x.dtype, dtype))
    if source.bits != target.bits or STRING in (source, target):
        raise ModelError(f"the bits of {x.dtype} cannot be read as {dtype}: both must be numbers of one width")
    return elementwise(lambda v: scalar.cast(scalar.bitcast(scalar.cast(v, source), target), dtype), x)


def reinterpret_parts(x: Tensor, dtype: DType) -> Tensor:
    """Like `reinterpret`, for any two widths. The narrower type has a last axis for the parts, lowest first."""
    if x.dtype.bits == dtype.bits:
        return reinterpret(x, dtype)
    words, word_type = reinterpret(x, _UNSIGNED[x.dtype.bits]), _UNSIGNED[dtype.bits]
    if x.dtype.bits > dtype.bits:

        def part(*i: Expr) -> Expr:
            return scalar.cast(words[i[:-1]] >> scalar.cast(i[-1] * dtype.bits, words.dtype), word_type)

        return reinterpret(compute((*x.shape, x.dtype.bits // dtype.bits), part), dtype)
    count = dtype.bits // x.dtype.bits
    require_shape(x, (*x.shape[:-1], count), "the parts")

    def whole(*i: Expr) -> Expr:
        parts = [scalar.cast(words[[*i, n]], word_type) << n * x.dtype.bits for n in range(count)]
        return functools.reduce(operator.or_, parts)

    return reinterpret(compute(x.shape[:-1], whole), dtype)


def _zero_outside(x: Expr, dtype: DType) -> Expr:
    """A float that an integer of a few bits cannot hold becomes zero, as in NumPy."""
    whole = scalar.cast(x, INT32)
    return scalar.cast(scalar.where((whole >= dtype.lowest) & (whole <= dtype.highest), whole, 0), dtype)


def _power_of_two(x: Expr, saturate: bool, rounding: str) -> Expr:
    """Rounds by carrying into the exponent of a double, in which every value that matters is normal."""
    if rounding not in _CARRIES:
        raise ModelError(f"the rounding must be one of {', '.join(_CARRIES)}, but is {rounding!r}")
    magnitude = scalar.absolute(scalar.cast(x, FLOAT64))
    bounded = scalar.clamp(magnitude, 2.0**-127, 2.0**127) if saturate else magnitude
    code = (scalar.bitcast(bounded, UINT64) + _CARRIES[rounding] >> _FRACTION_BITS) - (1023 - 127)
    not_a_number = 255  # a code below zero has wrapped, so it too is larger
    return scalar.bitcast(scalar.cast(scalar.minimum(code, not_a_number), UINT8), FLOAT8_E8M0)


def _to_text(x: Tensor) -> Tensor:
    plain = UINT8 if x.dtype is BOOL else x.dtype if x.dtype is FLOAT16 else x.dtype.working
    return host_call(write_numbers, [cast(x, plain)], [(x.shape, STRING)])[0]


def _from_text(x: Tensor, dtype: DType) -> Tensor:
    return host_call(functools.partial(parse_numbers, type_name=dtype.name), [x], [(x.shape, dtype)])[0]
