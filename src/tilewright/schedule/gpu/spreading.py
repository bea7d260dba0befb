"""Spreads the loops of a stage over blocks and threads, so that neighbouring threads touch neighbouring memory.

Take a stage of 64 x 32 floats in a block of 128 threads. Each thread takes 4 neighbours in one wide access, so 8
threads cover a row and the block covers 16 rows. Each thread then has 4 iterations to go through:

    for i_inner in 16 (thread), for j in 8 (thread), for i_outer in 4 (unrolled), for lane in 4 (vector)
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.ir import polynomial
from tilewright.ir.contraction import is_weight
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import ZERO, Expr, as_size, index
from tilewright.ir.indexing import offset_of, typical
from tilewright.ir.integers import ceil_div
from tilewright.ir.rewrite import substitute
from tilewright.schedule import derived
from tilewright.schedule.derived import is_conditional
from tilewright.schedule.schedule import Axis, Stage

WARP_THREADS = 32
VECTOR_BYTES = 16  # of a thread's widest access
MAX_VECTOR_LANES = 8
MAX_ELEMENT_BYTES = 8
MAX_UNROLLED = 16  # iterations of one thread
READS_IN_FLIGHT = 8  # the unrolling of a reduction that is too long to unroll whole
MIN_COOPERATIVE_EXTENT = 16  # a shorter reduction is always left to one thread


def next_power_of_two(count: int) -> int:
    """Returns the least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def reduction_extent(compute: Compute) -> int:
    """Returns the number of terms in each result, at typical sizes."""
    return math.prod(map(typical, compute.reduce_shape))


def is_contiguous(load: Expr, axis: Expr) -> bool:
    """Whether the first step of an axis takes a load to the next element. Later steps may jump, as between rows."""
    if axis not in load.variables or any(i.sources and axis in i.variables for i in load.args):
        return False
    offset = offset_of(load)
    origin = {variable: 0 for variable in load.variables if variable.op == "var"}
    return as_size(substitute(offset, origin | {axis: 1}) - substitute(offset, origin)) == 1


def main_load(compute: Compute) -> Expr | None:
    """Returns the load that moves the most data: the one with the most axes, and an activation before a weight."""
    return max(compute.loads, key=lambda load: (len(load.variables), not is_weight(load)), default=None)


def reduces_rows(reduction: Compute) -> bool:
    """Whether the terms of each result are neighbours in memory."""
    load = main_load(reduction)
    return load is not None and bool(reduction.reduce_axes) and is_contiguous(load, reduction.reduce_axes[-1])


def vector_width(compute: Compute, axis: Expr, size: int) -> int:
    """Returns how many steps of an axis a thread should take at once. It divides `size`, and keeps accesses aligned."""
    load = main_load(compute)
    is_strided = load is not None and axis in load.variables and not is_contiguous(load, axis)
    if axis.is_const or is_strided:
        return 1
    element_bytes = min(max(value.dtype.bytes for value in (compute.body, *compute.loads)), MAX_ELEMENT_BYTES)
    width = math.gcd(VECTOR_BYTES // element_bytes, size, MAX_VECTOR_LANES)
    row_lengths = [axis.extent]
    if load is not None and load.args:
        row_lengths.append(load.value.shape[-1])
    while any(polynomial.exact_quotient(index(length), index(width)) is None for length in row_lengths):
        width //= 2
    return width


def mark(
    stage: Stage, *, threads: Sequence[Axis] = (), unrolled: Sequence[Axis] = (), vector: Sequence[Axis] = ()
) -> None:
    for loop in threads:
        stage.bind(loop, "thread")
    for loop in unrolled:
        stage.unroll(loop)
    for loop in vector:
        stage.vectorize(loop)


def split_into_blocks(stage: Stage, sizes: Sequence[int | None]) -> tuple[list[Axis], list[Axis]]:
    """Tiles a stage. An axis whose size is None stays whole.

    Returns the loops over the blocks, and for each axis its loop within a block.
    """
    block_loops = []
    inner = list(stage.axes)
    for position, size in enumerate(sizes):
        if size is not None:
            outer, inner[position] = stage.split(inner[position], size)
            block_loops.append(outer)
    if not block_loops:  # there is one block, but other stages need a loop to be computed at
        outer, inner[0] = stage.split(inner[0], max(typical(inner[0].extent), 1))
        block_loops.append(outer)
    stage.reorder(*block_loops, *inner)
    return block_loops, inner


def spread_over_blocks(
    stage: Stage, sizes: Sequence[int | None], region: Sequence[int], threads: int, order: Sequence[int] = ()
) -> Axis:
    """Gives each block one tile of a stage, and spreads that over its threads. Returns the innermost block loop.

    `region` is the tile's typical shape, and `order` rearranges the block loops.
    """
    block_loops, inner = split_into_blocks(stage, sizes)
    if order:
        block_loops = [block_loops[position] for position in order]
    spread_elements(stage, inner, region, threads, around=block_loops)
    for loop in block_loops:
        stage.bind(loop, "block")
    return block_loops[-1]


def spread_elements(
    stage: Stage, loops: Sequence[Axis], sizes: Sequence[int], threads: int, around: Sequence[Axis] = ()
) -> None:
    """Spreads an elementwise stage over a block's threads, in the widest vectors that keep half of them busy."""
    width = vector_width(stage.compute, stage.compute.axes[-1], sizes[-1]) if sizes else 1
    while width > 1 and math.prod(sizes) < threads * width // 2:
        width //= 2
    spread(stage, loops, sizes, threads, width, around)


def spread(
    stage: Stage, loops: Sequence[Axis], sizes: Sequence[int], threads: int, width: int = 1, around: Sequence[Axis] = ()
) -> None:
    """Deals out the threads to `loops`, from the last, and has each thread iterate over what remains.

    `sizes` are the loops' typical extents. The last loop goes in vectors of `width`, and `around` stay outermost.
    """
    loops, sizes = list(loops), list(sizes)
    vector: list[Axis] = []
    if width > 1:
        loops[-1], lanes = stage.split(loops[-1], width)
        sizes[-1] = ceil_div(sizes[-1], width)
        vector = [lanes]

    thread_loops: list[Axis] = []
    iterations = [1] * len(loops)
    for position in reversed(range(len(loops))):
        size = sizes[position]
        # Use the fewest threads that need no more iterations than all of them would.
        used = ceil_div(size, ceil_div(size, threads)) if size else 1
        if used > 1:
            loops[position], inner = stage.split(loops[position], used)
            thread_loops.insert(0, inner)
        iterations[position] = ceil_div(size, used)
        threads //= used

    unrolled: list[Axis] = []
    is_bounded = stage.compute_level is not None or all(isinstance(loop.extent, int) for loop in loops)
    if is_bounded and math.prod(iterations) <= MAX_UNROLLED:
        unrolled = [loop for loop, count in zip(loops, iterations, strict=True) if count > 1]
    terms = [axis for axis in stage.reduce_axes if axis not in around]
    stage.reorder(*around, *thread_loops, *loops, *terms, *vector)
    mark(stage, threads=thread_loops, unrolled=unrolled, vector=vector)


def spread_reduction(stage: Stage, sizes: Sequence[int], threads: int) -> None:
    """Spreads a reduction over a block's threads. Where they outnumber its results, several cooperate on each."""
    compute = stage.compute
    width = 1
    vector_counts = list(sizes)
    if sizes and not reduces_rows(compute):
        width = vector_width(compute, compute.axes[-1], sizes[-1])
        vector_counts[-1] //= width
    threads_per_result = threads // math.prod(map(next_power_of_two, vector_counts))
    if threads_per_result < 2 or reduction_extent(compute) < MIN_COOPERATIVE_EXTENT:
        spread(stage, stage.axes, sizes, threads, width)
    else:
        _spread_cooperatively(stage, threads_per_result, width)


def _spread_cooperatively(stage: Stage, threads_per_result: int, result_width: int) -> None:
    """Binds the results and a part of the reduction to threads. Whichever is contiguous is innermost, in vectors."""
    compute = stage.compute
    is_row = reduces_rows(compute)
    extent = reduction_extent(compute)
    results = list(stage.axes)
    terms = stage.fuse(*stage.reduce_axes) if len(stage.reduce_axes) > 1 else stage.reduce_axes[0]
    vector: list[Axis] = []
    if is_row and len(stage.reduce_axes) == 1:
        width = vector_width(compute, compute.reduce_axes[0], next_power_of_two(extent // threads_per_result))
        if width > 1:
            terms, lanes = stage.split(terms, width)
            vector = [lanes]
            extent //= width
    elif result_width > 1:
        results[-1], lanes = stage.split(results[-1], result_width)
        vector = [lanes]

    iterations, cooperating = stage.split(terms, min(threads_per_result, next_power_of_two(extent)))
    thread_loops = [*results, cooperating] if is_row else [cooperating, *results]
    stage.reorder(*thread_loops, iterations, *vector)
    if not isinstance(iterations.extent, int) or iterations.extent > MAX_UNROLLED:
        _, iterations = stage.split(iterations, READS_IN_FLIGHT)
    mark(stage, threads=thread_loops, unrolled=[iterations], vector=vector)


def pack_weights(stage: Stage) -> None:
    """Lays out the weights of a reduction as its threads read them, with the result's last axis innermost."""
    compute = stage.compute
    if not compute.axes or reduces_rows(compute) or compute.axes[-1] is ZERO:
        return
    last_axis = compute.axes[-1]
    for operand, load in enumerate(compute.loads):
        if last_axis in load.variables and not is_contiguous(load, last_axis) and can_pack(compute, load):
            stage.cache_read(operand)


def can_pack(compute: Compute, load: Expr) -> bool:
    """Whether a copy of a load can be made at compile time."""
    if is_conditional(compute.body, load):
        return False
    copy, _ = derived.copy_of_load(compute, load)
    return derived.rearranges_weights(copy)
