"""Applies a function to a few rows at a time, where its intermediate results are far larger than its input."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.ir import control, scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import TRUE, Expr, Size, as_size, index
from tilewright.ir.graph import Tensor

MAX_BLOCK_ROWS = 1024
MIN_VECTOR_ROWS = 8  # fewer are taken one by one, so that the vectors lie along another axis

RowFunction = Callable[[Tensor], Tensor]  # from a matrix to a matrix, each row of which depends only on its own


def in_row_blocks(function: RowFunction, x: Tensor) -> Tensor:
    """Returns `function(x)`, with working memory that does not grow with the number of rows."""
    rows = index(x.shape[0])
    count = scalar.ceildiv(rows, MAX_BLOCK_ROWS)
    height = scalar.maximum(scalar.ceildiv(rows, scalar.maximum(count, 1)), 1)
    (result,) = control.branch(
        rows < MIN_VECTOR_ROWS,
        lambda: [_by_blocks(function, x, rows, 1)],
        lambda: [_by_blocks(function, x, count, as_size(height))],
    )
    return result


def _by_blocks(function: RowFunction, x: Tensor, count: Expr, height: Size) -> Tensor:
    rows, width = x.shape
    if count.is_const and count.value <= 1:
        return function(x)

    def body(trip: Tensor, _: list[Tensor]) -> tuple[Expr, list[Tensor], list[Tensor]]:
        first = scalar.cast(trip[()], INDEX) * height
        # The last block is filled up with copies of the last row.
        block = compute((height, width), lambda row, column: x[scalar.minimum(first + row, rows - 1), column])
        return TRUE, [], [function(block)]

    _, (blocks,) = control.loop(count, TRUE, [], body)
    return compute((rows, blocks.shape[2]), lambda row, column: blocks[row // height, row % height, column])
