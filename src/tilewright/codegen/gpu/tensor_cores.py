"""Replaces a marked loop of a sum by an instruction of the tensor cores, or says why none fits.

A warp's 32 threads stand 8 along the rows and 4 along the columns. In an instruction of 16 x 8 x 16, each thread then
accumulates 2 rows and 2 columns over 16 steps of K. Those are the accumulators that the plain loops would give it. But
it reads only its fragment of each operand, as NVIDIA's PTX ISA lays them out: the thread in column 1 of the warp reads
steps 2, 3, 10 and 11, as two pairs.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from tilewright.codegen.gpu.instructions import access_width, lane_count
from tilewright.codegen.loops.tensorize import NoIntrinsicError, Tensorized, matching_intrinsic
from tilewright.ir import scalar
from tilewright.ir.dtypes import INT32, UINT16
from tilewright.ir.expr import TRUE, Expr, loads, variable
from tilewright.ir.intrinsics import Intrinsic
from tilewright.ir.loops import Instruction
from tilewright.ir.rewrite import substitute
from tilewright.schedule.nest import Nest
from tilewright.schedule.schedule import Axis

ROW_THREADS, COLUMN_THREADS = 8, 4
PAIR = 2  # neighbours along K that share one 32-bit register
_HALF = variable("half", PAIR)


class _WarpLoops(NamedTuple):
    """The last two thread loops of a nest, and its last three loops, which the instruction replaces."""

    row_thread: Axis
    column_thread: Axis
    k: Axis
    row: Axis
    column: Axis

    @property
    def replaced(self) -> list[Axis]:
        return [self.k, self.row, self.column]


def tensorize_warp(nest: Nest, cell: Expr, term: Expr, available: Iterable[Intrinsic]) -> Tensorized:
    """Adds `term` to the accumulator `cell` for every step of the last three loops. Raises NoIntrinsicError."""
    factors = [factor.args[0] for factor in term.args if factor.op == "cast"] if term.op == "mul" else []
    if len(factors) != 2:
        raise NoIntrinsicError("each term must be a product of two widened values")
    intrinsic = matching_intrinsic(available, factors[0], factors[1], term)
    warp = _warp_loops(nest, intrinsic)
    _check_warp_stays_together(nest)
    if any(load.value.scope == "stack" for load in loads(term)):
        raise NoIntrinsicError("a thread reads its neighbours' columns, so no operand may be in its own registers")
    row_thread, column_thread, k, row, column = (nest.variables[loop] for loop in warp)
    rows, columns = range(lane_count(row)), range(lane_count(column))
    k_pairs = [first + column_thread * PAIR + _HALF for first in range(0, intrinsic.k, COLUMN_THREADS * PAIR)]
    # For the right operand, a thread's place along the rows picks the column that it reads.
    read_column = {column_thread: row_thread // len(columns), column: row_thread % len(columns)}
    for left, right in itertools.permutations(factors):
        if left.variables.isdisjoint((column_thread, column)) and right.variables.isdisjoint((row_thread, row)):
            accumulators = [substitute(cell, {row: i, column: j}) for i in rows for j in columns]
            left_words = [_as_word(substitute(left, {k: pair, row: i})) for pair in k_pairs for i in rows]
            right_words = [_as_word(substitute(right, {k: pair, **read_column})) for pair in k_pairs]
            return Tensorized(Instruction(intrinsic.name, (*accumulators, *left_words, *right_words)), warp.replaced)
    raise NoIntrinsicError("one operand must vary only along the rows, and the other only along the columns")


def _warp_loops(nest: Nest, intrinsic: Intrinsic) -> _WarpLoops:
    assert intrinsic.n is not None
    loops = nest.stage.loops
    thread_loops = [loop for loop in loops if loop.kind == "thread"]
    found = thread_loops[-2:] + loops[-3:]
    rows, columns = intrinsic.m // ROW_THREADS, intrinsic.n // COLUMN_THREADS
    extents = [ROW_THREADS, COLUMN_THREADS, intrinsic.k, rows, columns]
    mismatch = NoIntrinsicError(
        f"the last two thread loops must have {ROW_THREADS} rows and {COLUMN_THREADS} columns, and the last three "
        f"loops {intrinsic.k} steps of the sum, {rows} rows and {columns} columns"
    )
    if len(set(found)) != len(extents) or [nest.bounds[loop] for loop in found] != extents:
        raise mismatch
    warp = _WarpLoops(*found)
    if [loop for loop in warp if loop.is_reduction] != [warp.k] or not warp.k.tensorization:
        raise mismatch
    if any(level.axis in warp.replaced for level in nest.stage.schedule.levels()):
        raise NoIntrinsicError("another stage is computed inside it")
    return warp


def _check_warp_stays_together(nest: Nest) -> None:
    loops = nest.stage.loops
    first_thread = next(position for position, loop in enumerate(loops) if loop.kind == "thread")
    for position in range(first_thread, len(loops)):
        loop, outer = loops[position], loops[:position]
        is_whole = nest.extent(loop, outer).lo == nest.bounds[loop] and nest.guard(loop, outer) is TRUE
        if not is_whole:
            raise NoIntrinsicError(f"{loop} may be cut short, and a warp's threads must stay together: use pad")


def _as_word(pair: Expr) -> Expr:
    """Packs the two 16-bit values of an expression over `_HALF` into one register, with one load if it can."""
    low, high = (substitute(pair, {_HALF: half}) for half in range(PAIR))
    if pair.op == "load" and pair.value.scope == "shared" and access_width(pair, _HALF) == PAIR:
        return scalar.word(low, PAIR)
    low_bits, high_bits = (scalar.cast(scalar.bitcast(half, UINT16), INT32) for half in (low, high))
    return low_bits | (high_bits << UINT16.bits)
