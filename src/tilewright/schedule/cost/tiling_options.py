"""The options of each choice in a tiling. The default weighs some of them, and the tuner is offered them all."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.ir.integers import ceil_div, round_up
from tilewright.schedule.cost.iteration_spaces import IterationSpace, Tiling

VECTOR_COUNTS = (1, 2, 3, 4, 6, 8)
MAX_UNROLLED_RESULTS = 14  # along one axis
MAX_DYNAMIC_RESULTS = 6  # along a dynamic axis, where each possible length of the last tile needs its own code
MAX_UNROLLED_TAPS = 16  # of a reduction axis that is unrolled whole
PARTIAL_UNROLLING = (2, 4)  # of a longer one
MAX_INSTRUCTIONS = 256  # in one step of a register tile
K_BLOCKS = (4, 8, 16, 32, 64, 128, 256)


def vector_axis_options(space: IterationSpace) -> list[int]:
    """Returns the axes that could hold the vectors, from the last."""
    axes = [n for n, size in enumerate(space.sizes) if size > 1 or n in space.dynamic_axes]
    return [n for n in reversed(axes) if n not in space.untiled_axes] or [len(space.sizes) - 1]


def tile_options(space: IterationSpace, axis: int, vector_axis: int) -> list[int]:
    size, is_dynamic = space.sizes[axis], axis in space.dynamic_axes
    if axis == vector_axis:
        return [n * space.lanes for n in VECTOR_COUNTS if n <= ceil_div(size, space.lanes)]
    if axis in space.untiled_axes:
        return [1]
    if axis < space.rank:
        return list(range(1, min(size, MAX_DYNAMIC_RESULTS if is_dynamic else MAX_UNROLLED_RESULTS) + 1))
    if is_dynamic:
        return [1]
    return sorted({1, *(n for n in PARTIAL_UNROLLING if size % n == 0), size if size <= MAX_UNROLLED_TAPS else 1})


def reduce_orders(space: IterationSpace) -> list[tuple[int, ...]]:
    """Returns the orders that put each reduction axis innermost, starting with the formula's own."""
    return [tuple(space.reduce_axes)] if space.untiled_axes else _each_innermost(space.reduce_axes)


def tile_orders(space: IterationSpace) -> list[tuple[int, ...]]:
    return _each_innermost(space.spatial_axes)


def k_block_options(space: IterationSpace, tiling: Tiling) -> list[int]:
    if space.untiled_axes:  # a block's rows would share the bounds of the longest
        return []
    axis = tiling.reduce_order[0]
    lengths = dict.fromkeys(round_up(n, tiling.tile[axis]) for n in K_BLOCKS)
    has_several_tiles = any(space.sizes[n] > tiling.tile[n] for n in space.spatial_axes)
    return [n for n in lengths if n < space.sizes[axis] and has_several_tiles]


def block_options(space: IterationSpace, axis: int, tile: int) -> list[int]:
    """Returns the sizes that cut an axis evenly into 1, 2, 4... blocks, and the tile's own."""
    tiles = ceil_div(space.sizes[axis], tile)
    counts = [space.threads << n for n in range(tiles.bit_length())]
    return sorted({tile, *(ceil_div(tiles, count) * tile for count in (1, 2, *counts))})


def is_small_enough(space: IterationSpace, vector_axis: int, tile: Sequence[int]) -> bool:
    """Whether a register tile's results fit in the registers, and its code is of a fair length."""
    vectors = ceil_div(tile[vector_axis], space.lanes)
    copies = math.prod(tile) // tile[vector_axis] * vectors
    accumulators = math.prod(tile[n] for n in space.spatial_axes if n != vector_axis) * vectors
    dynamic_rows = sum(tile[n] > 1 for n in space.dynamic_axes if n != vector_axis)
    is_short = copies == 1 or copies * (space.instructions + len(space.reads) / 2) <= MAX_INSTRUCTIONS
    return accumulators < space.target.isa.registers and is_short and dynamic_rows <= 1


def _each_innermost(axes: range) -> list[tuple[int, ...]]:
    return [(*(n for n in axes if n != axis), axis) for axis in reversed(axes)] or [()]
