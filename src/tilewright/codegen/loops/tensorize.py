"""Replaces a marked loop of a sum by one matrix instruction, or says why none fits.

With `vpdpbusd`, whose k is 4, the two inner loops become one statement on a whole vector of sums:

    for k in dot(4):                              for j in vector(8):
        for j in vector(8):                 ->        c[j] = dot(c[j], word(a[0]), word(b[j, 0]))
            c[j] += int32(a[k]) * int32(b[j, k])

A `word` is the bits of k neighbouring elements. Instructions that take several rows at once have `matrix_tiles.py` and
`matrix_squares.py`, and those of a warp have `codegen/gpu/tensor_cores.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilewright.ir import scalar
from tilewright.ir.contraction import factors_of, stride
from tilewright.ir.expr import ONE, TRUE, ZERO, Expr, Size, index, variable
from tilewright.ir.intrinsics import Intrinsic, intrinsics_for, select_intrinsic
from tilewright.ir.loops import Block, Buffer, Statement, Store
from tilewright.ir.rewrite import substitute
from tilewright.schedule.nest import Nest
from tilewright.schedule.schedule import Axis


class NoIntrinsicError(Exception):
    """The reason that no instruction fits a marked loop."""


class Tensorized(NamedTuple):
    statement: Statement
    replaced: Sequence[Axis]  # the loops whose work it does


class MatrixLoops(NamedTuple):
    """A whole register tile, for an instruction that has its own kind of accumulators."""

    before: Block
    step: Block  # goes inside the reduction loops that are left
    after: Block
    buffers: tuple[Buffer, ...] = ()  # to allocate around all three


class MarkedProduct(NamedTuple):
    """The product in a marked loop, and the instruction that suits its types and the length of that loop."""

    intrinsic: Intrinsic
    left: Expr
    right: Expr
    loop: Axis
    step: Expr  # the marked loop's variable
    lane: Expr  # that of the vector loop inside it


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


def marked_product(nest: Nest, term: Expr, available: Sequence[Intrinsic]) -> MarkedProduct:
    """Chooses the instruction for the marked loop, and checks how its operands lie. Raises NoIntrinsicError."""
    marked, lanes = _marked_and_vector_loop(nest)
    step, lane = nest.variables[marked], nest.variables[lanes]
    factors = factors_of(term)
    if factors is None:
        raise NoIntrinsicError("each term must be a product of two unconditional loads")
    left, right = sorted(factors, key=lambda load: lane in load.variables)
    matching_intrinsic(available, left, right, term)
    intrinsic = _with_steps(intrinsics_for(available, [left.dtype], [right.dtype]), nest.bounds[marked])
    if lane is ZERO or lane in left.variables:
        raise NoIntrinsicError(f"exactly one operand must vary along the vector loop {lanes}")
    group = intrinsic.k_group
    member = variable("member", group)
    in_groups = substitute(right, {step: variable("group", step.extent // group) * group + member})
    for load, axis in ((left, step), (in_groups, member)):
        if stride(load, axis) is not ONE:
            raise NoIntrinsicError(f"its steps must be neighbours in {load.value}: copy that, and use store_as")
    if stride(right, lane) is not index(group):
        raise NoIntrinsicError(f"each lane must be {group} elements on in {right.value}: use store_as")
    return MarkedProduct(intrinsic, left, right, marked, step, lane)


def tensorize_vector(product: MarkedProduct, cell: Expr) -> Tensorized:
    """Adds the product to the accumulator `cell` for every step of the marked loop."""
    intrinsic = product.intrinsic
    words = [scalar.word(substitute(load, {product.step: 0}), intrinsic.k) for load in (product.left, product.right)]
    return Tensorized(Store(cell, scalar.dot(intrinsic, cell, *words)), [product.loop])


def spatial_extents(nest: Nest, inner: Sequence[Axis]) -> dict[Axis, Expr]:
    """Returns the extents of the spatial loops among `inner`, if a matrix can stand for those loops."""
    loops = nest.stage.loops
    if any(level.axis in inner for level in nest.stage.schedule.levels()):
        raise NoIntrinsicError("another stage is computed inside the loops of its sum")
    extents = {}
    for loop in inner:
        outer = loops[: loops.index(loop)]
        extent = nest.extent(loop, outer)
        others = {nest.variables[other] for other in inner if other.is_reduction != loop.is_reduction}
        if nest.guard(loop, outer) is not TRUE or not others.isdisjoint(extent.variables):
            raise NoIntrinsicError(f"{loop} is fused or ragged")
        if not loop.is_reduction:
            extents[loop] = extent
    return extents


def _with_steps(candidates: Sequence[Intrinsic], steps: Size) -> Intrinsic:
    for row in candidates:
        if isinstance(steps, int) and row.takes(steps):
            return row
    lengths = (f"{row} takes {'up to ' * (row.scope == 'tile')}{row.k} steps" for row in candidates)
    raise NoIntrinsicError(f"{', '.join(lengths)}, and the loop has {steps}")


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
