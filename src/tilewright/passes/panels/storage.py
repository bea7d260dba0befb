"""Two ways to store a matrix [columns, K] in panels of a few columns, and the formula that reads an element of each."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant
from tilewright.ir.definitions import Compute, Deferred
from tilewright.ir.dtypes import BFLOAT16, FLOAT32, INT32, DType, dtype_of
from tilewright.ir.expr import Expr, Size, index
from tilewright.ir.graph import Node, Tensor
from tilewright.ir.integers import ceil_div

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

    def __init__(self, code: Callable[[Expr, Expr], Expr], shape: tuple[int, int], dtype: DType, width: int) -> None:
        """`code` gives the code at a column and a step, as a formula of stored tensors."""
        self.width = width
        self._dtype = dtype
        self.offset = SIGNED_OFFSET if dtype.is_signed else 0  # of the stored nibbles from the codes
        columns, steps = shape

        def packed(panel: Expr, block: Expr, word: Expr, lane: Expr) -> Expr:
            column = scalar.minimum(panel * width + lane, columns - 1)  # the last panel may be short
            result = scalar.const(0, INT32)
            for n in range(NIBBLES_PER_WORD):
                nibble = scalar.cast(code(column, self.step(block, word, index(n))), INT32) + self.offset
                result |= nibble << 4 * n
            return result

        node = compute((ceil_div(columns, width), steps // BLOCK, WORDS_PER_BLOCK, width), packed).node
        assert isinstance(node.definition, Compute)
        arrays = tuple(tensor.array for tensor in node.inputs if tensor.array is not None)
        self._tensor = Node(Deferred(node.definition, arrays), ()).output

    @staticmethod
    def step(block: Expr, word: Expr, nibble: Expr) -> Expr:
        return block * BLOCK + nibble // 2 * 8 + word * 2 + nibble % 2

    @staticmethod
    def place(step: Expr) -> tuple[Expr, Expr]:
        """Returns the word and the nibble that hold a step of a block."""
        return step % 8 // 2, step // 8 * 2 + step % 2

    def word(self, column: Expr, block: Size, word: Size) -> Expr:
        return self._tensor[column // self.width, block, word, column % self.width]

    def nibble(self, column: Expr, block: Expr, word: Expr, nibble: Expr) -> Expr:
        return (self.word(column, block, word) >> scalar.cast(4 * nibble, INT32)) & NIBBLE_MASK

    def at(self, column: Expr, k: Expr) -> Expr:
        nibble = self.nibble(column, k // BLOCK, *self.place(k % BLOCK))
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
