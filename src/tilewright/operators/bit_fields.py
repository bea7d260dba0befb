"""Numbers of a few bits, several to a byte."""

from __future__ import annotations

from tilewright.errors import ModelError, UnsupportedError
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import UINT8
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators.sizes import same_size


def fields_per_byte(bits: int) -> int:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"packed values must have 2, 4 or 8 bits, but have {bits}")
    return 8 // bits


def unpack_fields(x: Tensor, bits: int, count: Size) -> Tensor:
    """The `count` numbers along the last axis of `x`, low bits first, as a byte each."""
    if x.dtype is not UINT8:
        raise ModelError(f"packed values must be uint8, not {x.dtype}")
    per_byte = fields_per_byte(bits)
    same_size(x.shape[-1], scalar.ceildiv(count, per_byte), "the bytes in a row and those that its values need")

    def element(*i: Expr) -> Expr:
        return x[[*i[:-1], i[-1] // per_byte]] >> scalar.cast(i[-1] % per_byte * bits, UINT8) & (1 << bits) - 1

    return x if per_byte == 1 else compute((*x.shape[:-1], count), element)
