"""Turns a register tile into instructions that each sum a square of 2 x 2, such as Arm's `smmla`.

A vector then holds two columns of two rows, so the sums are put back in rows at the end:

    for k in the other reduction loops:
        for each pair of rows i:
            for each pair of columns j:
                squares[i, j] = dot(squares[i, j], word(a[2 * i]), word(a[2 * i + 1]), words(b[2 * j], b[2 * j + 1]))
    for each row i:
        c[i] = its half of each of squares[i // 2]

An odd last row is taken twice. The columns past the last are those that pad the right operand's panel.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.codegen.loops.tensorize import MarkedProduct, MatrixLoops, NoIntrinsicError, spatial_extents
from tilewright.ir import scalar
from tilewright.ir.expr import ONE, ZERO, Expr, index, variable
from tilewright.ir.indexing import typical
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.loops import Block, Buffer, For, If, LoopKind, Store
from tilewright.ir.reducer import SUM
from tilewright.ir.rewrite import substitute
from tilewright.schedule.nest import Nest
from tilewright.schedule.schedule import Axis

SIDE = 2
LANES = SIDE * SIDE


def tensorize_squares(
    nest: Nest, inner: Sequence[Axis], target: Expr, product: MarkedProduct, *, is_whole: bool
) -> MatrixLoops:
    """Sums the loops `inner` into `target`, which has the total so far unless they are the whole reduction."""
    intrinsic, column = product.intrinsic, product.lane
    extents = {nest.variables[loop]: extent for loop, extent in spatial_extents(nest, inner).items()}
    width = extents.pop(column)
    if len(extents) > 1 or any(axis in product.right.variables or axis in width.variables for axis in extents):
        raise NoIntrinsicError("only one loop may be unrolled, over the rows")
    row, height = extents.popitem() if extents else (ZERO, ONE)
    _check_whole_pairs(product)

    row_pairs, column_pairs = (ceil_div(int(axis.hi) + 1, SIDE) for axis in (row, column))
    squares = Buffer(f"{nest.stage.name}_squares", (row_pairs, column_pairs, LANES), target.dtype, "stack")
    sums = Buffer(f"{nest.stage.name}_sums", (round_up(column_pairs * SIDE, LANES),), target.dtype, "stack")
    pair = variable("pair", column_pairs) if column_pairs > 1 else ZERO
    lane, half = variable("quarter", LANES), variable("half", SIDE)

    def for_each_row(body: Block) -> Block:
        return (If(height > 0, body),) if row is ZERO else (For(row, height, body, "unrolled"),)

    def for_each_square(value: Expr) -> Block:
        store = Store(squares.at(row // SIDE, pair, lane), value)
        return for_each_row((If(scalar.eq(row % SIDE, 0), _loop(pair, "unrolled", _loop(lane, "vector", (store,)))),))

    upper = substitute(product.left, {product.step: 0})
    lower = upper if row is ZERO else substitute(upper, {row: scalar.minimum(row + 1, height - 1)})
    word_steps = intrinsic.k // SIDE
    right = substitute(product.right, {column: pair * SIDE + lane // SIDE, product.step: lane % SIDE * word_steps})
    words = scalar.word(upper, intrinsic.k), scalar.word(lower, intrinsic.k), scalar.word(right, word_steps)
    updated = scalar.dot(intrinsic, squares.at(row // SIDE, pair, lane), *words)

    unpack = Store(sums.at(pair * SIDE + half), squares.at(row // SIDE, pair, row % SIDE * SIDE + half))
    store = For(column, width, (Store(target, sums.at(column), None if is_whole else SUM),), "vector")
    finish = for_each_row((*_loop(pair, "unrolled", _loop(half, "vector", (unpack,))), store))
    return MatrixLoops(for_each_square(SUM.identity(target.dtype)), for_each_square(updated), finish, (squares, sums))


def _check_whole_pairs(product: MarkedProduct) -> None:
    right, column = product.right, product.lane
    (*others, dimension) = (n for n, i in enumerate(right.args) if column in i.variables)
    spare_columns = typical(column.extent) % SIDE
    if others or right.args[dimension].hi + spare_columns >= index(right.value.shape[dimension]).lo:
        raise NoIntrinsicError(f"{right.value} must lie in whole panels of an even width: use store_as")


def _loop(axis: Expr, kind: LoopKind, body: Block) -> Block:
    return body if axis is ZERO else (For(axis, index(axis.extent), body, kind),)
