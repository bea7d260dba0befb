"""Replaces a marked loop of a sum by an instruction of the tensor cores, or says why none fits.

A warp's 32 threads are 8 along the rows and 4 along the columns. For an instruction of 16 x 8 x 16, each thread then
has 2 rows, 2 columns and all 16 steps of the sum. The threads keep the sums that they would anyway, but each reads only
its share of the operands, as NVIDIA's PTX ISA lays the fragments out.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from tilewright.codegen.gpu.instructions import access_width
from tilewright.codegen.loops.tensorize import NoIntrinsicError, Tensorized, matching_intrinsic
from tilewright.ir import scalar
from tilewright.ir.dtypes import INT32, UINT16
from tilewright.ir.expr import TRUE, Expr, loads, variable
from tilewright.ir.intrinsics import Intrinsic
from tilewright.ir.loops import Instruction
from tilewright.ir.rewrite import substitute
from tilewright.schedule.bounds import Nest
from tilewright.schedule.schedule import Axis

ROW_THREADS, COLUMN_THREADS = 8, 4
PAIR = 2  # neighbours along the sum that share one 32-bit register
_HALF = variable("half", PAIR)


def tensorize_warp(nest: Nest, cell: Expr, term: Expr, available: Iterable[Intrinsic]) -> Tensorized:
    """Adds `term` to the accumulator `cell` for every step of the last three loops. Raises NoIntrinsicError."""
    factors = [factor.args[0] for factor in term.args if factor.op == "cast"] if term.op == "mul" else []
    if len(factors) != 2:
        raise NoIntrinsicError("each term must be a product of two widened values")
    intrinsic = matching_intrinsic(available, factors[0], factors[1], term)
    warp = _warp_loops(nest, intrinsic)
    if any(load.value.scope == "stack" for load in loads(term)):
        raise NoIntrinsicError("a thread reads its neighbours' columns, so no operand may be in its own registers")
    row_thread, column_thread, k, row, column = (nest.variables[loop] for loop in warp)
    rows, columns = range(int(row.hi) + 1), range(int(column.hi) + 1)
    steps = [first + column_thread * PAIR + _HALF for first in range(0, intrinsic.k, COLUMN_THREADS * PAIR)]
    # For the right operand, a thread's place along the rows picks the column that it reads.
    own_column = {column_thread: row_thread // len(columns), column: row_thread % len(columns)}
    for left, right in itertools.permutations(factors):
        if left.variables.isdisjoint((column_thread, column)) and right.variables.isdisjoint((row_thread, row)):
            sums = [substitute(cell, {row: i, column: j}) for i in rows for j in columns]
            lefts = [substitute(left, {k: step, row: i}) for step in steps for i in rows]
            rights = [substitute(right, {k: step, **own_column}) for step in steps]
            return Tensorized(Instruction(intrinsic.name, (*sums, *map(_word, lefts + rights))), warp[-3:])
    raise NoIntrinsicError("one operand must vary only along the rows, and the other only along the columns")


def _warp_loops(nest: Nest, intrinsic: Intrinsic) -> list[Axis]:
    """The loops of the threads along the rows and the columns, and then each thread's steps, rows and columns."""
    assert intrinsic.n is not None
    loops = nest.stage.loops
    warp = [loop for loop in loops if loop.kind == "thread"][-2:] + loops[-3:]
    shape = [ROW_THREADS, COLUMN_THREADS, intrinsic.k, intrinsic.m // ROW_THREADS, intrinsic.n // COLUMN_THREADS]
    if (
        len(set(warp)) != len(shape)
        or [nest.bounds[loop] for loop in warp] != shape
        or [loop for loop in warp if loop.is_reduction] != [warp[2]]
        or not warp[2].tensorization
    ):
        raise NoIntrinsicError(
            "the last two thread loops must have {} rows and {} columns, and the last three loops {} steps of the sum, "
            "{} rows and {} columns".format(*shape)
        )
    if any(level.axis in warp[-3:] for level in nest.stage.schedule.levels()):
        raise NoIntrinsicError("another stage is computed inside it")
    for n, loop in enumerate(loops):
        is_whole = nest.extent(loop, loops[:n]).lo == nest.bounds[loop] and nest.guard(loop, loops[:n]) is TRUE
        if not is_whole and any(outer.kind == "thread" for outer in loops[: n + 1]):
            raise NoIntrinsicError(f"{loop} may be cut short, and a warp's threads must stay together: use pad")
    return warp


def _word(pair: Expr) -> Expr:
    low, high = (substitute(pair, {_HALF: n}) for n in range(2))
    if pair.op == "load" and pair.value.scope == "shared" and access_width(pair, _HALF) == 2:
        return scalar.word(low, 2)
    low, high = (scalar.cast(scalar.bitcast(half, UINT16), INT32) for half in (low, high))
    return low | high << 16
