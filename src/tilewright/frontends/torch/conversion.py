"""Casts as eager mode makes them on this kind of processor.

PyTorch converts a float to an integer with C++'s cast, so a value out of range gives whatever the processor's
instruction does. AArch64's saturates, as our own cast does, and x86's gives the lowest integer. Either converts to 32
or 64 bits, of which a narrower type keeps the low ones: on both, 300.0 is 44 as an int8.
"""

from __future__ import annotations

import platform

from tilewright.ir import scalar
from tilewright.ir.dtypes import FLOAT8_E4M3FN, INT32, INT64, UINT8, UINT32, UINT64, DType
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators.conversion import saturated
from tilewright.operators.elementwise import cast, elementwise

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


def converted(x: Tensor, dtype: DType) -> Tensor:
    """`x.to(dtype)`."""
    if x.dtype.is_float and dtype.is_integer:
        return elementwise(lambda v: _to_integer(scalar.cast(v, v.dtype.working), dtype), x)
    if dtype is FLOAT8_E4M3FN and x.dtype is not dtype:  # the one float that PyTorch saturates
        return elementwise(lambda v: saturated(v, dtype), x)
    return cast(x, dtype)


def _to_integer(x: Expr, dtype: DType) -> Expr:
    if dtype is UINT8:  # which PyTorch takes through int64
        return scalar.cast(_by_instruction(x, INT64), dtype)
    if dtype.bits < 32:
        return scalar.cast(_by_instruction(x, INT32), dtype)
    return _by_instruction(x, dtype)


def _by_instruction(x: Expr, dtype: DType) -> Expr:
    """To an integer of 32 or 64 bits. Before AVX-512, x86 converts only to signed ones."""
    if not _IS_X86:
        return scalar.cast(x, dtype)
    if dtype is UINT32:
        return scalar.cast(_by_instruction(x, INT64), dtype)
    if dtype is UINT64:
        top_bit = 1 << 63
        low, high = (scalar.cast(_by_instruction(part, INT64), dtype) for part in (x, x - float(top_bit)))
        return scalar.where(x >= float(top_bit), high ^ top_bit, low)
    # Our cast gives the lowest integer below the range already. NaN fails the comparison.
    return scalar.where(x < -float(dtype.lowest), scalar.cast(x, dtype), dtype.lowest)
