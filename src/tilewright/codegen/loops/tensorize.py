"""Replaces a marked loop of a sum by one matrix instruction, or says why none fits.

With `vpdpbusd`, whose k is 4, the two inner loops become one statement on a whole vector of sums:

    for k in dot(4):                              for j in vector(8):
        for j in vector(8):                 ->        c[j] = dot(c[j], word(a[0]), word(b[j, 0]))
            c[j] += int32(a[k]) * int32(b[j, k])

A `word` is the bits of k neighbouring elements. `codegen/gpu/tensor_cores.py` does the same for a warp.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilewright.ir import polynomial, scalar
from tilewright.ir.contraction import factors_of
from tilewright.ir.expr import ONE, TRUE, ZERO, Expr, index
from tilewright.ir.indexing import offset_of
from tilewright.ir.intrinsics import Intrinsic, select_intrinsic
from tilewright.ir.loops import Statement, Store
from tilewright.ir.rewrite import substitute
from tilewright.schedule.nest import Nest
from tilewright.schedule.schedule import Axis


class NoIntrinsicError(Exception):
    """The reason that no instruction fits a marked loop."""


class Tensorized(NamedTuple):
    statement: Statement
    replaced: Sequence[Axis]  # the loops whose work it does


def matching_intrinsic(available: Iterable[Intrinsic], left: Expr, right: Expr, term: Expr) -> Intrinsic:
    """The instruction that multiplies two operands and sums them in the type of `term`."""
    available = list(available)
    intrinsic = select_intrinsic(available, [left.dtype], [right.dtype])
    if intrinsic is None or intrinsic.accumulator is not term.dtype:
        known = ", ".join(f"{row.left} x {row.right} -> {row.accumulator}" for row in available) or "none"
        raise NoIntrinsicError(
            f"the target has no instruction for {left.dtype} x {right.dtype} -> {term.dtype} (it has {known})"
        )
    return intrinsic


def tensorize_vector(nest: Nest, cell: Expr, term: Expr, available: Iterable[Intrinsic]) -> Tensorized:
    """Adds `term` to the accumulator `cell` for every step of the marked loop. Raises NoIntrinsicError."""
    marked, lanes = _marked_and_vector_loop(nest)
    step, lane = nest.variables[marked], nest.variables[lanes]
    factors = factors_of(term)
    if factors is None:
        raise NoIntrinsicError("each term must be a product of two unconditional loads")
    left, right = sorted(factors, key=lambda load: lane in load.variables)
    intrinsic = matching_intrinsic(available, left, right, term)
    if step is ZERO or step.extent != intrinsic.k:
        raise NoIntrinsicError(f"{intrinsic} takes {intrinsic.k} steps, and the loop has {nest.bounds[marked]}")
    if lane is ZERO or lane in left.variables:
        raise NoIntrinsicError(f"exactly one operand must vary along the vector loop {lanes}")
    for load in factors:
        if polynomial.coefficient_of(offset_of(load), step) is not ONE:
            raise NoIntrinsicError(f"its steps must be neighbours in {load.value}: copy that, and use store_as")
    if polynomial.coefficient_of(offset_of(right), lane) is not index(intrinsic.k):
        raise NoIntrinsicError(f"each lane must be {intrinsic.k} elements on in {right.value}: use store_as")
    words = [scalar.word(substitute(load, {step: 0}), intrinsic.k) for load in (left, right)]
    return Tensorized(Store(cell, scalar.dot(intrinsic, cell, *words)), [marked])


def _marked_and_vector_loop(nest: Nest) -> tuple[Axis, Axis]:
    loops = nest.stage.loops
    marked = [loop for loop in loops if loop.tensorization]
    if marked != loops[-2:-1] or loops[-1].is_reduction or loops[-1].kind != "vector":
        raise NoIntrinsicError("it must be the one marked loop, just outside a vector loop that is not a reduction")
    loop, outer = marked[0], loops[:-2]
    if nest.extent(loop, outer) is not index(loop.extent) or nest.guard(loop, outer) is not TRUE:
        raise NoIntrinsicError("its last tile may be cut short: split by a factor that divides the sum")
    if any(level.axis is loop for level in nest.stage.schedule.levels()):
        raise NoIntrinsicError("another stage is computed inside it")
    return loop, loops[-1]
