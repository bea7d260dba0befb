"""Joins stores that together fill whole words, as those that pack an operand for a matrix instruction do.

    for j in vector(16): b[j * 2] = x[j]          ->      one store of 16 words
    for j in vector(16): b[j * 2 + 1] = y[j]

Each alone would be a scatter of bytes or halves, which no processor has.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir import polynomial, scalar
from tilewright.ir.dtypes import BOOL, INT32, UINT8, UINT16
from tilewright.ir.expr import Expr, index
from tilewright.ir.indexing import offset_of
from tilewright.ir.loops import For, Store

MAX_JOINED = INT32.bytes


class Joined(NamedTuple):
    loops: int  # how many it stands for
    target: Expr  # the first element of each word
    words: Expr


def as_words(vectors: Sequence[For]) -> Joined | None:
    """Returns the one store that the first few of some vector loops come to, if they fill words."""
    first = vectors[0].body[0]
    if not isinstance(first, Store) or first.target.dtype is BOOL or first.target.dtype.bytes >= INT32.bytes:
        return None
    count = INT32.bytes // first.target.dtype.bytes
    if polynomial.coefficient_of(offset_of(first.target), vectors[0].variable) is not index(count):
        return None
    stores = [store for vector in vectors[:count] for store in vector.body if isinstance(store, Store)]
    if len(stores) != count or any(len(vector.body) != 1 for vector in vectors[:count]):
        return None
    is_plain = not any(store.reducer or first.buffer in store.value.sources for store in stores)
    if not is_plain or not _are_neighbours([store.target for store in stores]):
        return None
    return Joined(count, first.target, _joined([store.value for store in stores]))


def _are_neighbours(accesses: Sequence[Expr]) -> bool:
    first = accesses[0]
    return all(
        access.op == "load" and access.value == first.value and offset_of(access) is offset_of(first) + n
        for n, access in enumerate(accesses)
    )


def _joined(values: Sequence[Expr]) -> Expr:
    if _are_neighbours(values):
        return scalar.word(values[0], len(values))
    word = scalar.const(0, INT32)
    for n, value in enumerate(values):
        bits = scalar.bitcast(value, UINT8 if value.dtype.bytes == 1 else UINT16)
        word |= scalar.cast(bits, INT32) << n * bits.dtype.bits
    return word
