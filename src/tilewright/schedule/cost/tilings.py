"""Derives the tilings of a reduction from its formula, and finds the one that `loop_nests.py` expects to be fastest.

Any axis may hold the vectors. A spatial one gives an outer product, or a pool or a depthwise convolution across its
results. A reduction axis gives dot products, or the partial sums of a row. For each, the search first picks the
register tile that suits the core, and then the blocks that suit the caches.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

from tilewright.ir.integers import ceil_div
from tilewright.schedule.cost.accesses import MAX_SHUFFLED_STRIDE
from tilewright.schedule.cost.core_counts import core_counts
from tilewright.schedule.cost.iteration_spaces import IterationSpace, Tiling
from tilewright.schedule.cost.loop_nests import CORE_PRICES, counts_of, priced
from tilewright.schedule.cost.tiling_options import (
    block_options,
    is_small_enough,
    k_block_options,
    reduce_orders,
    tile_options,
    tile_orders,
    vector_axis_options,
)

CODE_SIZE_PRICE = 0.0004  # the share of its time that each copy of the body must save
BLOCK_SHARE = 1 / 4  # of L2, for the results of a block that K blocks pass over
SHORT_AXIS = 16
SPARE_REGISTERS = 2  # one for a broadcast value, and one for LLVM
FINALISTS = 3  # register tiles for each vector axis, whose use of memory is weighed too
MIN_GAIN = 0.96  # of a change to the blocks, to the time without it


def cycles_of(space: IterationSpace, tiling: Tiling) -> float:
    return counts_of(space, tiling).cycles() * _code_size_factor(space, tiling)


def best_tiling(space: IterationSpace) -> Tiling:
    return best_tiling_along(space, best_vector_axis(space))


@functools.lru_cache(maxsize=1024)
def best_vector_axis(space: IterationSpace) -> int:
    """Weighs only the axes that gather no more than need be."""
    axes = vector_axis_options(space)

    def gathers(axis: int) -> int:
        return sum(read.strides[axis] > MAX_SHUFFLED_STRIDE for read in space.reads if not read.is_packed)

    filling = [n for n in axes if space.sizes[n] >= 2 * space.lanes] or axes
    fewest = min(map(gathers, filling))
    likely = [n for n in axes if gathers(n) <= fewest]
    if len(likely) == 1:
        return likely[0]
    return min(likely, key=lambda axis: cycles_of(space, best_tiling_along(space, axis)))


@functools.lru_cache(maxsize=1024)
def best_register_tiles(space: IterationSpace, vector_axis: int) -> tuple[Tiling, ...]:
    """Returns the few that suit the core best, from the best, with no blocks around them."""

    def core_cycles(tiling: Tiling) -> float:
        return priced(core_counts(space, tiling), CORE_PRICES) * _code_size_factor(space, tiling)

    return tuple(sorted(dict.fromkeys(_register_tiles(space, vector_axis)), key=core_cycles)[:FINALISTS])


@functools.lru_cache(maxsize=1024)
def best_tiling_along(space: IterationSpace, vector_axis: int) -> Tiling:
    finalists = list(best_register_tiles(space, vector_axis))
    if _is_bound_by_core(space, finalists[0]):
        return finalists[0]
    # A wide tile reads longer runs, which may be worth more than what it costs the core.
    widest = max(tile_options(space, vector_axis, vector_axis))
    finalists.append(unblocked(space, vector_axis, _with(_ones(space), vector_axis, widest), finalists[0].reduce_order))
    arranged = [best_blocks(space, tiling) for tiling in dict.fromkeys(finalists)]
    return min(arranged, key=functools.partial(cycles_of, space))


@functools.lru_cache(maxsize=1024)
def best_blocks(space: IterationSpace, tiling: Tiling, *, may_block_k: bool = True) -> Tiling:
    """Arranges the loops around a register tile, by changing one choice at a time for as long as that pays."""
    if _is_bound_by_core(space, tiling):
        return tiling
    best = _with_best_block_sizes(space, tiling)
    k_blocks = k_block_options(space, tiling) if may_block_k else []
    if k_blocks:
        whole = _with_largest_block(space, tiling)
        streamed = (whole._replace(k_block=k, tile_order=order) for k in k_blocks for order in tile_orders(space))
        best = _improved(space, best, [_with_best_block_sizes(space, _improved(space, next(streamed), streamed))])
    return best


def unblocked(space: IterationSpace, vector_axis: int, tile: Sequence[int], reduce_order: Sequence[int]) -> Tiling:
    return Tiling(vector_axis, tuple(tile), tuple(reduce_order), tuple(tile[: space.rank]), tuple(space.spatial_axes))


def _register_tiles(space: IterationSpace, vector_axis: int) -> Iterator[Tiling]:
    """Yields tiles of a few vectors by a few steps of another axis, with the innermost taps unrolled or not."""
    for results in _result_tiles(space, vector_axis):
        for order in reduce_orders(space):
            taps = [n for n in order if n != vector_axis]
            tiles = [results]
            if taps:
                tiles += [_with(results, taps[-1], n) for n in tile_options(space, taps[-1], vector_axis)[-1:]]
            if len(taps) > 1 and tiles[-1][taps[-1]] == space.sizes[taps[-1]]:
                tiles.append(_with(tiles[-1], taps[-2], tile_options(space, taps[-2], vector_axis)[-1]))
            for tile in tiles:
                if is_small_enough(space, vector_axis, tile):
                    yield unblocked(space, vector_axis, tile, order)


def _result_tiles(space: IterationSpace, vector_axis: int) -> Iterator[tuple[int, ...]]:
    """Yields the shapes of accumulators that fill all or half of the registers, or that are a single row."""
    registers = space.target.isa.registers - SPARE_REGISTERS
    others = [n for n in space.spatial_axes if n != vector_axis and space.sizes[n] > 1]
    for width in tile_options(space, vector_axis, vector_axis):
        row = _with(_ones(space), vector_axis, width)
        yield row
        vectors = width // space.lanes
        for axis in filter(lambda n: _shares_reads(space, n) or n == others[-1], others):
            most = tile_options(space, axis, vector_axis)[-1]
            for fitting in (registers // vectors - 1, registers // vectors // 2):
                if (height := _even_tile(space, axis, min(fitting, most))) > 1:
                    yield _with(row, axis, height)
        if vector_axis >= space.rank and len(others) > 1 and vectors == 1:  # dot products of rows with columns
            rows, columns = others[-2:]
            for width in tile_options(space, columns, vector_axis)[1 : math.isqrt(space.target.isa.registers) + 1]:
                fitting = min(registers // width - 1, tile_options(space, rows, vector_axis)[-1])
                yield _with(_with(row, columns, width), rows, _even_tile(space, rows, fitting))


def _shares_reads(space: IterationSpace, axis: int) -> bool:
    """Whether neighbours along a spatial axis read any of the same elements, as under one weight or one window."""
    return any(
        read.strides[axis] == 0 or any(read.strides[axis] % read.strides[n] == 0 for n in read.axes if n >= space.rank)
        for read in space.reads
    )


def _even_tile(space: IterationSpace, axis: int, most: int) -> int:
    """Returns the least size that cuts an axis into as few tiles as `most` does."""
    size, most = space.sizes[axis], max(most, 1)
    return most if axis in space.dynamic_axes else ceil_div(size, ceil_div(size, most))


def _is_bound_by_core(space: IterationSpace, tiling: Tiling) -> bool:
    """Whether no better use of the caches or of the threads could make a tiling clearly faster."""
    counts = counts_of(space, tiling)
    return MIN_GAIN * counts.cycles() <= priced(counts.core, CORE_PRICES) / space.threads


def _with_best_block_sizes(space: IterationSpace, tiling: Tiling) -> Tiling:
    for axis in space.spatial_axes:
        sizes = block_options(space, axis, tiling.tile[axis])
        tiling = _improved(space, tiling, [tiling._replace(block=_with(tiling.block, axis, n)) for n in sizes])
    return tiling


def _with_largest_block(space: IterationSpace, tiling: Tiling) -> Tiling:
    """Takes the innermost axes whole, as far as the result's block stays in L2 and each thread gets one."""
    block = list(tiling.block)
    capacity = min(BLOCK_SHARE * space.target.l2_bytes / space.write.element_bytes, space.write.size / space.threads)
    # Short axes come first, as they cost the block little and mostly reuse an operand.
    for axis in sorted(space.spatial_axes, key=lambda n: (space.sizes[n] > SHORT_AXIS, -n)):
        others = math.prod(map(min, block, space.sizes)) // min(block[axis], space.sizes[axis])
        options = block_options(space, axis, tiling.tile[axis])
        block[axis] = max((n for n in options if (n - tiling.tile[axis]) * others < capacity), default=block[axis])
    return tiling._replace(block=tuple(block))


def _improved(space: IterationSpace, tiling: Tiling, others: Iterable[Tiling]) -> Tiling:
    """Returns the fastest of some other tilings, if it is clearly faster than this one."""
    cycles = {other: cycles_of(space, other) for other in others if other != tiling}
    best = min(cycles, key=cycles.__getitem__, default=None)
    return best if best is not None and cycles[best] < MIN_GAIN * cycles_of(space, tiling) else tiling


def _code_size_factor(space: IterationSpace, tiling: Tiling) -> float:
    """Prefers the shorter code, which compiles sooner. A dynamic tile has a version for each length of its tail."""
    copies = math.prod(tiling.tile) / space.lanes
    versions = math.prod(tiling.tile[n] / 2 + 1 / 2 for n in space.dynamic_axes if n != tiling.vector_axis)
    return 1 + CODE_SIZE_PRICE * copies * versions


def _ones(space: IterationSpace) -> tuple[int, ...]:
    return (1,) * len(space.sizes)


def _with(values: tuple[int, ...], position: int, value: int) -> tuple[int, ...]:
    return (*values[:position], value, *values[position + 1 :])
