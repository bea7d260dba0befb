"""The formulas of products whose weights are in panels.

With four-bit weights, the data is either multiplied as it is, by weights that are unpacked in registers, or it is first
rounded to bytes, with a scale for each block of 32. A block's products are then a few integer dot instructions:

    y[i, j] = sum over blocks b of (sum of bytes[i, k] * (codes[j, k] - zero[j, b])) * data_scale[i, b] * scale[j, b]

A matrix unit would have to stop for each block's scales. So with many rows, it multiplies the data and the unpacked
weights as bfloat16 instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.ir import builder, scalar
from tilewright.ir.builder import reduce, reduce_axis, total
from tilewright.ir.dtypes import BFLOAT16, FLOAT32, INDEX, INT8, INT32, UINT4, UINT8
from tilewright.ir.expr import FALSE, TRUE, Expr, as_size, index
from tilewright.ir.intrinsics import Intrinsic, select_intrinsic
from tilewright.ir.reducer import MAXIMUM
from tilewright.ir.rewrite import renaming
from tilewright.passes.panels.storage import BLOCK, NIBBLES_PER_WORD, WORDS_PER_BLOCK, NibblePanels
from tilewright.target import Target

DATA_WORDS = BLOCK // INT32.bytes  # in a block
LOW_NIBBLES = 0x0F0F0F0F
BYTE_MASK = 255
ROUNDER = np.float32(1.5 * 2**23)  # adding it leaves a number's nearest integer in the low bits
MIN_MATRIX_ROWS = 32  # fewer do not repay unpacking the weights to bfloat16
LEAST_PEAK = 1e-30  # so that the reciprocal of a block's scale is finite

AtWeight = Callable[[Expr, Expr], Expr]  # gives something for a column and a step of K


class Operands(NamedTuple):
    data: Callable[[Expr], Expr]  # at a step of K
    rows: Sequence[Expr]  # the axes of the result that the data has
    column: Expr
    k_extent: int


class Codes(NamedTuple):
    """A weight is (nibble - zero) * scale."""

    panels: NibblePanels
    zero: AtWeight  # an int32
    scale: AtWeight


def nibble_instruction(target: Target) -> Intrinsic | None:
    in_vectors = (row for row in target.fast_intrinsics if row.scope == "vector")
    return select_intrinsic(in_vectors, [UINT8, INT8, UINT4], [INT8])


def plain_product(operands: Operands, weight: AtWeight) -> Expr:
    k = reduce_axis(operands.k_extent)
    return total(operands.data(k) * scalar.cast(weight(operands.column, k), FLOAT32), [k])


def unpacking_product(operands: Operands, codes: Codes) -> Expr:
    block, word, nibble = map(reduce_axis, (operands.k_extent // BLOCK, WORDS_PER_BLOCK, NIBBLES_PER_WORD))
    weight = _unpacked(codes, operands.column, block, word, nibble)
    return total(operands.data(NibblePanels.step(block, word, nibble)) * weight, [block, word, nibble])


def rounded_product(operands: Operands, codes: Codes, intrinsic: Intrinsic, *, has_matrix_unit: bool) -> Expr:
    """The zero point and the scale must not change within a block."""
    block = reduce_axis(operands.k_extent // BLOCK)
    rows = index(scalar.product(axis.extent for axis in operands.rows))
    is_few = rows < MIN_MATRIX_ROWS if has_matrix_unit else TRUE
    if is_few is TRUE:
        return total(_integer_term(operands, codes, intrinsic, block), [block])
    step = reduce_axis(as_size(BLOCK - (BLOCK - 1) * scalar.cast(is_few, INDEX)))  # an integer term is a whole block
    weight = _unpacked(codes, operands.column, block, *NibblePanels.place(step))
    term = _as_bfloat16(operands.data(block * BLOCK + step)) * _as_bfloat16(weight)
    if is_few is not FALSE:
        term = scalar.where(is_few, _integer_term(operands, codes, intrinsic, block), term)
    return total(term, [block, step])


def _unpacked(codes: Codes, column: Expr, block: Expr, word: Expr, nibble: Expr) -> Expr:
    k = NibblePanels.step(block, word, nibble)
    centered = codes.panels.nibble(column, block, word, nibble) - codes.zero(column, k)
    return scalar.cast(centered, FLOAT32) * codes.scale(column, k)


def _as_bfloat16(x: Expr) -> Expr:
    return scalar.cast(scalar.cast(x, BFLOAT16), FLOAT32)


def _integer_term(operands: Operands, codes: Codes, intrinsic: Intrinsic, block: Expr) -> Expr:
    zero = codes.zero(operands.column, block * BLOCK)
    data = _rounded(operands, block, times=-zero.value if zero.is_const else 1)
    sums = data.total if zero.is_const else -zero * data.total
    for word in range(WORDS_PER_BLOCK):
        packed = codes.panels.word(operands.column, block, word)
        for half in range(2):
            pair = ((packed >> 4 * half) & LOW_NIBBLES, data.words[2 * word + half])
            sums = scalar.dot(intrinsic, sums, *(reversed(pair) if intrinsic.left.is_signed else pair))
    return scalar.cast(sums, FLOAT32) * (data.scale * codes.scale(operands.column, block * BLOCK))


class _RoundedBlock(NamedTuple):
    words: list[Expr]  # word n has the bytes of steps n, n + 8, n + 16 and n + 24
    scale: Expr
    total: Expr  # of the bytes, times a constant


def _rounded(operands: Operands, block: Expr, times: int) -> _RoundedBlock:
    """Adds the stages that round the data. Equal ones, of products that share their data, are merged later."""
    axes = [*operands.rows, block]

    def stage(formula: Expr, *inner: Expr) -> Callable[..., Expr]:
        own = [*axes, *inner]
        tensor = builder.compute([axis.extent for axis in own], lambda *i: renaming(own, i)(formula))
        return lambda *at: tensor[[*axes, *at]]

    step, word = reduce_axis(BLOCK), reduce_axis(DATA_WORDS)
    x = operands.data(block * BLOCK + step)
    # Magnitudes order as their bits do, with NaN the highest. So a NaN reaches the scale, and then the result.
    peak_bits = stage(reduce(MAXIMUM, scalar.bitcast(x, INT32) & INT32.highest, [step]))()
    scale = stage(scalar.maximum(scalar.bitcast(peak_bits, FLOAT32), LEAST_PEAK) * (1 / INT8.highest))()
    whole = stage(scalar.bitcast(x * (1 / scale) + float(ROUNDER), INT32) - int(ROUNDER.view(np.int32)), step)
    packed = scalar.const(0, INT32)
    for n in range(INT32.bytes):
        packed |= (whole(word + n * DATA_WORDS) & BYTE_MASK) << 8 * n
    words = stage(packed, word)
    return _RoundedBlock([words(n) for n in range(DATA_WORDS)], scale, stage(total(whole(step), [step]) * times)())
