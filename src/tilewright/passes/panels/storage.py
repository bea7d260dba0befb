"""Two ways to store a matrix [columns, K] in panels of a few columns, and the formula that reads an element of each."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tilewright.ir import scalar
from tilewright.ir.builder import constant
from tilewright.ir.dtypes import BFLOAT16, FLOAT32, INT32, UINT8, DType, dtype_of
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.runtime.memory import aligned_array

BLOCK = 32  # steps of K that are packed together
WORDS_PER_BLOCK = 4
NIBBLES_PER_WORD = 8
NIBBLE_MASK = 15
SIGNED_OFFSET = 8  # which makes a signed code unsigned
_FIRST_SAMPLES = 64


class Panels:
    """Stores `[j, k]` at `[j // width, k, j % width]`."""

    def __init__(self, matrix: np.ndarray, width: int) -> None:
        self.width = width
        self._dtype = dtype_of(matrix)
        self._tensor = _in_panels(_narrowed(matrix), width)

    def at(self, column: Expr, k: Size) -> Expr:
        return scalar.cast(self._tensor[column // self.width, k, column % self.width], self._dtype)


class NibblePanels:
    """Stores four-bit codes, eight to a word, with a block's four words at `[j // width, block, word, j % width]`.

    Nibble `t` of word `w` is step `8 * (t // 2) + 2 * w + t % 2` of its block. So the low nibbles of a word, or its
    high ones, are four steps that lie eight apart. The data can be packed in that order with no shuffle.
    """

    def __init__(self, chunks: Iterable[np.ndarray], shape: tuple[int, int], dtype: DType, width: int) -> None:
        """The codes come a few columns at a time, since each takes a whole byte until it is packed."""
        self.width = width
        self._dtype = dtype
        self.offset = SIGNED_OFFSET if dtype.is_signed else 0  # of the stored nibbles from the codes
        packed = aligned_array((shape[0], shape[1] // BLOCK, WORDS_PER_BLOCK, INT32.bytes), UINT8.numpy)
        start = 0
        for codes in chunks:
            nibbles = (codes.view(np.uint8) + np.uint8(self.offset)) & np.uint8(NIBBLE_MASK)
            pairs = nibbles.reshape(len(codes), -1, INT32.bytes, WORDS_PER_BLOCK, 2)
            packed[start : start + len(codes)] = (pairs[..., 0] | (pairs[..., 1] << 4)).swapaxes(-1, -2)
            start += len(codes)
        self._tensor = _in_panels(packed.view("<i4")[..., 0], width)

    @staticmethod
    def step(block: Expr, word: Expr, nibble: Expr) -> Expr:
        return block * BLOCK + nibble // 2 * 8 + word * 2 + nibble % 2

    def word(self, column: Expr, block: Size, word: Size) -> Expr:
        return self._tensor[column // self.width, block, word, column % self.width]

    def nibble(self, column: Expr, block: Expr, word: Expr, nibble: Expr) -> Expr:
        return (self.word(column, block, word) >> scalar.cast(4 * nibble, INT32)) & NIBBLE_MASK

    def at(self, column: Expr, k: Expr) -> Expr:
        nibble = self.nibble(column, k // BLOCK, k % 8 // 2, k % BLOCK // 8 * 2 + k % 2)
        return scalar.cast(nibble - self.offset, self._dtype)


def as_exact_bfloat16(array: np.ndarray) -> np.ndarray | None:
    """Returns a view of the upper halves of float32 values whose lower halves are all zero.

    Language models are mostly trained in bfloat16, and their float32 files hold nothing more.
    """
    if array.dtype != FLOAT32.numpy:
        return None
    lower, upper = np.moveaxis(array[..., None].view("<u2"), -1, 0)
    return None if lower.flat[:_FIRST_SAMPLES].any() or lower.any() else upper.view(BFLOAT16.numpy)


def _narrowed(array: np.ndarray) -> np.ndarray:
    if array.dtype == INT32.numpy and np.array_equal(array, small := array.astype(np.int8)):  # as zero points are
        return small
    halves = as_exact_bfloat16(array)
    return array if halves is None else halves


def _in_panels(array: np.ndarray, width: int) -> Tensor:
    """It is a view unless the last panel needs padding, so that the weights are copied only into the model."""
    if missing := -len(array) % width:
        array = np.concatenate([array, np.zeros_like(array, shape=(missing, *array.shape[1:]))])
    return constant(np.moveaxis(array.reshape(-1, width, *array.shape[1:]), 1, -1))
