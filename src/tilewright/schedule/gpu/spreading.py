"""Shares the loops of a stage among threads, so that neighbouring threads touch neighbouring memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.ir import polynomial
from tilewright.ir.contraction import is_weight
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import ZERO, Expr, as_size, index
from tilewright.ir.indexing import offset_of, typical
from tilewright.ir.rewrite import substitute
from tilewright.schedule import derived
from tilewright.schedule.schedule import Axis, Stage, is_conditional

VECTOR_BYTES = 16
MAX_UNROLLED = 16
MIN_SHARED_DEPTH = 16  # a shorter reduction is left to one thread


def power_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def is_along_memory(load: Expr, axis: Expr) -> bool:
    """Whether the first step of an axis takes a load to the next element. Later ones may jump, as between rows."""
    if axis not in load.variables or any(i.sources and axis in i.variables for i in load.args):
        return False
    offset, start = offset_of(load), {v: 0 for v in load.variables if v.op == "var"}
    return as_size(substitute(offset, start | {axis: 1}) - substitute(offset, start)) == 1


def main_load(compute: Compute) -> Expr | None:
    """The one that moves the most data."""
    return max(compute.loads, key=lambda load: (len(load.variables), not is_weight(load)), default=None)


def vector_width(compute: Compute, axis: Expr, size: int) -> int:
    """How many steps of an axis a thread should take at once, of the `size` that it has."""
    load = main_load(compute)
    if axis.is_const or (load is not None and axis in load.variables and not is_along_memory(load, axis)):
        return 1
    width = math.gcd(VECTOR_BYTES // min(max(e.dtype.bytes for e in (compute.body, *compute.loads)), 8), size, 8)
    lengths = [axis.extent] + [load.value.shape[-1] for load in [load] if load is not None and load.args]
    while any(polynomial.exact_quotient(index(length), index(width)) is None for length in lengths):
        width //= 2
    return width


def spread(
    stage: Stage, loops: Sequence[Axis], sizes: Sequence[int], threads: int, width: int = 1, around: Sequence[Axis] = ()
) -> None:
    """Gives the threads to the loops from the last, and has each thread go through the rest. `around` go outside."""
    outer, bound, vector = list[Axis](), list[Axis](), list[Axis]()
    loops, sizes = list(loops), list(sizes)
    if width > 1:
        loops[-1], lanes = stage.split(loops[-1], width)
        sizes[-1], vector = -(-sizes[-1] // width), [lanes]
    turns: list[int] = []
    for loop, size in reversed(list(zip(loops, sizes, strict=True))):
        count = -(-size // -(-size // threads)) if size else 1  # as few as take no more turns
        if count > 1:
            loop, inner = stage.split(loop, count)
            bound.insert(0, inner)
        outer.insert(0, loop)
        threads, turns = threads // count, [-(-size // count), *turns]
    is_fixed = stage.compute_level is not None or all(isinstance(loop.extent, int) for loop in outer)
    is_short = is_fixed and math.prod(turns) <= MAX_UNROLLED
    stage.reorder(*around, *bound, *outer, *stage.reduce_axes, *vector)
    mark(
        stage, bound, [loop for loop, count in zip(outer, turns, strict=True) if count > 1] if is_short else (), vector
    )


def mark(stage: Stage, threads: Sequence[Axis], unrolled: Sequence[Axis], vector: Sequence[Axis]) -> None:
    for loop in threads:
        stage.bind(loop, "thread")
    for loop in unrolled:
        stage.unroll(loop)
    for loop in vector:
        stage.vectorize(loop)


def spread_elements(
    stage: Stage, loops: Sequence[Axis], sizes: Sequence[int], threads: int, around: Sequence[Axis] = ()
) -> None:
    width = vector_width(stage.compute, stage.compute.axes[-1], sizes[-1]) if sizes else 1
    while width > 1 and math.prod(sizes) < threads * width // 2:  # idle threads would cost more than narrow reads
        width //= 2
    spread(stage, loops, sizes, threads, width, around)


def runs_along_memory(reduction: Compute) -> bool:
    load = main_load(reduction)
    return load is not None and any(is_along_memory(load, axis) for axis in reduction.reduce_axes[-1:])


def spread_reduction(stage: Stage, sizes: Sequence[int], threads: int) -> None:
    """Of a stage within a block. The threads that its results leave over share each reduction."""
    compute = stage.compute
    is_row = runs_along_memory(compute)
    width = 1 if is_row or not sizes else vector_width(compute, compute.axes[-1], sizes[-1])
    steps = [*sizes[:-1], *(size // width for size in sizes[-1:])]
    spare = threads // math.prod(map(power_above, steps))
    depth = math.prod(map(typical, compute.reduce_shape))
    if spare < 2 or depth < MIN_SHARED_DEPTH:
        spread(stage, stage.axes, sizes, threads, width)
        return
    results, vector = list(stage.axes), list[Axis]()
    loop = stage.fuse(*stage.reduce_axes) if len(stage.reduce_axes) > 1 else stage.reduce_axes[0]
    if is_row and len(stage.reduce_axes) == 1:
        width = vector_width(compute, compute.reduce_axes[0], power_above(depth // spare))
        if width > 1:
            loop, *vector = stage.split(loop, width)
        depth //= width
    elif width > 1:
        results[-1], *vector = stage.split(results[-1], width)
    turns, parts = stage.split(loop, min(spare, power_above(depth)))
    bound = [*results, parts] if is_row else [parts, *results]
    stage.reorder(*bound, turns, *vector)
    is_short = isinstance(turns.extent, int) and turns.extent <= MAX_UNROLLED
    if not is_short:  # several reads in flight
        turns = stage.split(turns, MAX_UNROLLED // 2)[1]
    mark(stage, bound, [turns], vector)


def pack_weights(stage: Stage) -> None:
    """Lays out the weights of a reduction as its threads read them: with the last axis innermost."""
    compute = stage.compute
    for n, load in enumerate(compute.loads if compute.axes and not runs_along_memory(compute) else ()):
        is_scattered = compute.axes[-1] in load.variables and not is_along_memory(load, compute.axes[-1])
        if is_scattered and can_pack(compute, load) and compute.axes[-1] is not ZERO:
            stage.cache_read(n)


def can_pack(compute: Compute, load: Expr) -> bool:
    return not is_conditional(compute.body, load) and derived.rearranges_weights(derived.copy_of_load(compute, load)[0])
