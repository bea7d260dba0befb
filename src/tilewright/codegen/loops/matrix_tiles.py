"""Turns a register tile into instructions on tile registers, such as those of Intel's AMX.

Its rows and its columns are cut into pieces of 16, as a vector loop is cut into vectors. So a tile of 32 x 32 takes
four registers for its sums, and two for each operand:

    configure the registers' shapes, unless they have them already
    zero c00, c01, c10, c11
    for k in the other reduction loops:
        load a0, b0;  c00 += a0 * b0;  load b1;  c01 += a0 * b1;  load a1;  c10 += a1 * b0;  c11 += a1 * b1
    store c00, c01, c10, c11

A short tile has shorter registers, so nothing outside the operands is read, and a piece that is empty is skipped.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.codegen.loops.tensorize import MarkedProduct, MatrixLoops, NoIntrinsicError, spatial_extents
from tilewright.ir import scalar
from tilewright.ir.contraction import stride
from tilewright.ir.expr import ONE, TRUE, ZERO, Expr, index, variable
from tilewright.ir.indexing import typical
from tilewright.ir.intrinsics import TILE_GROUP_BYTES, TILE_REGISTERS
from tilewright.ir.loops import Block, Buffer, If, Instruction, Statement, without_dead_code
from tilewright.ir.rewrite import substitute
from tilewright.schedule.nest import Nest
from tilewright.schedule.schedule import Axis

CONFIGURE = "configure_tiles"  # takes the rows of each register in use, and the bytes of each row
ZERO_TILE = "zero_tile"  # takes a register's number
# These take a register's number, its first element in memory, and the elements from one row to the next.
LOAD_TILE = "load_tile"
STORE_TILE = "store_tile"
# The name of an `Intrinsic` is an instruction too. It takes the numbers of the sums, the left and the right register.


class _Piece(NamedTuple):
    """Up to one instruction's rows, or its columns."""

    start: Mapping[Expr, int]  # the values of the loops' variables there
    length: Expr  # at least one
    exists: Expr


def tensorize_tiles(
    nest: Nest, inner: Sequence[Axis], target: Expr, product: MarkedProduct, *, is_whole: bool
) -> MatrixLoops:
    """Sums the loops `inner` into `target`, which has the total so far unless they are the whole reduction."""
    intrinsic, left, right = product.intrinsic, product.left, product.right
    assert intrinsic.n is not None
    extents = {nest.variables[loop]: extent for loop, extent in spatial_extents(nest, inner).items()}
    columns = _pieces({product.lane: extents.pop(product.lane)}, intrinsic.n)
    if any(axis in right.variables for axis in extents):
        raise NoIntrinsicError(f"{right.value} must not vary along its unrolled loops")
    rows = _pieces(extents, intrinsic.m)
    if len(rows) * len(columns) + len(rows) + len(columns) > TILE_REGISTERS:
        raise NoIntrinsicError(
            f"{len(rows)} x {len(columns)} tiles of sums and their operands need over {TILE_REGISTERS} registers"
        )

    row = next(reversed(extents), ZERO)
    steps = typical(product.step.extent)
    group = variable("group", steps // intrinsic.k_group)
    left_stride, target_stride = _row_stride(left, row), _row_stride(target, row)
    right_stride = _row_stride(substitute(right, {product.step: group * intrinsic.k_group}), group)
    if stride(target, product.lane) is not ONE:
        raise NoIntrinsicError(f"the lanes must be neighbours in {target.value}")

    shapes: list[Expr] = []

    def register(height: Expr, row_bytes: Expr) -> Expr:
        shapes.extend([height, row_bytes])
        return index(len(shapes) // 2 - 1)

    def transfer(name: str, number: Expr, access: Expr, row_stride: Expr, *pieces: _Piece) -> Instruction:
        start = {axis: value for piece in pieces for axis, value in piece.start.items()}
        return Instruction(name, (number, substitute(access, {**start, product.step: 0}), row_stride))

    right_registers = [register(index(group.extent), piece.length * TILE_GROUP_BYTES) for piece in columns]
    before: list[Statement] = []
    step: list[Statement] = []
    after: list[Statement] = []
    for row_piece in rows:
        left_register = register(row_piece.length, index(steps * left.dtype.bytes))
        step.append(If(row_piece.exists, (transfer(LOAD_TILE, left_register, left, left_stride, row_piece),)))
        for column_piece, right_register in zip(columns, right_registers, strict=True):
            exists = row_piece.exists & column_piece.exists
            sums = register(row_piece.length, column_piece.length * target.dtype.bytes)
            place = (sums, target, target_stride, row_piece, column_piece)
            before.append(If(exists, (Instruction(ZERO_TILE, (sums,)) if is_whole else transfer(LOAD_TILE, *place),)))
            if row_piece is rows[0]:
                step.append(If(exists, (transfer(LOAD_TILE, right_register, right, right_stride, column_piece),)))
            step.append(If(exists, (Instruction(intrinsic.name, (sums, left_register, right_register)),)))
            after.append(If(exists, (transfer(STORE_TILE, *place),)))
    return MatrixLoops(_merged([Instruction(CONFIGURE, tuple(shapes)), *before]), _merged(step), _merged(after))


def written_by(instruction: Instruction) -> list[Buffer]:
    return [instruction.args[1].value] if instruction.name == STORE_TILE else []


def _pieces(extents: Mapping[Expr, Expr], most: int) -> list[_Piece]:
    """Cuts the last of some loops into pieces, for each step of the others. The first exists if any does."""
    if not extents:
        return [_Piece({}, ONE, TRUE)]
    *others, last = extents
    pieces = []
    for *outer, first in itertools.product(*(range(int(axis.hi) + 1) for axis in extents)):
        if first % most == 0:
            start = {axis: value for axis, value in zip(extents, [*outer, first], strict=True) if axis is not ZERO}
            left_over = substitute(extents[last], start) - first
            exists = scalar.all_of(substitute(axis < extents[axis], start) for axis in others) & (left_over > 0)
            pieces.append(_Piece(start, scalar.maximum(scalar.minimum(left_over, most), 1), exists))
    return pieces


def _row_stride(access: Expr, row: Expr) -> Expr:
    distance = ZERO if row is ZERO else stride(access, row)
    if distance is None:
        raise NoIntrinsicError(f"the rows of {access.value} must be a fixed distance apart")
    return distance


def _merged(statements: Sequence[Statement]) -> Block:
    """Joins neighbours that have the same condition, and drops the conditions that are constant."""
    joined: list[Statement] = []
    for statement in statements:
        last = joined[-1] if joined else None
        if isinstance(statement, If) and isinstance(last, If) and last.condition is statement.condition:
            joined[-1] = If(last.condition, last.body + statement.body)
        else:
            joined.append(statement)
    return without_dead_code(joined)
