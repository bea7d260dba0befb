"""The rule for any reduction: a register tile with its vectors along any axis, within blocks that suit the caches.

`cost/iteration_spaces.py` shows the nest. Some of the structures that it covers:

    a depthwise convolution     vectors along a row, several rows, and a column of taps unrolled, so rows share loads
    a matrix times a vector     vectors along K, so each result is a dot product; a few rows share the vector's loads
    a vector times a matrix     K blocks of a few rows, so the matrix is read straight through
    a softmax's sum             vectors along the row, with a partial result in each lane
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.ir.cost import arithmetic
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import Expr
from tilewright.schedule.cost import tilings
from tilewright.schedule.cost.accesses import Access, can_be_packed
from tilewright.schedule.cost.iteration_spaces import IterationSpace, Tiling, iteration_space
from tilewright.schedule.cost.loop_nests import Counts, counts_of
from tilewright.schedule.cost.tiling_options import (
    block_options,
    is_small_enough,
    k_block_options,
    reduce_orders,
    tile_options,
    tile_orders,
    vector_axis_options,
)
from tilewright.schedule.cpu.elementwise import schedule_elementwise
from tilewright.schedule.cpu.stage_groups import LIGHT_BODY, StageGroup, keep_in_registers
from tilewright.schedule.cpu.strided_weights import pack_strided_weights
from tilewright.schedule.derived import axes_of_copy
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.schedule import Axis, Stage
from tilewright.target import Target

WEIGHT_SHARE = 1 / 2  # of L2

Loops = dict[int, Axis]  # by the number of the axis that each steps along


class _Levels(NamedTuple):
    """The loops that a stage's axes are cut into."""

    blocks: Loops
    tiles: Loops  # within a block
    in_tile: Loops


def is_reduction(group: StageGroup) -> bool:
    return bool(group.anchor.reduce_axes)


def estimate_tiling(group: StageGroup, target: Target) -> Counts:
    space = space_of(group, target)
    return counts_of(space, tilings.best_tiling(space))


def space_of(group: StageGroup, target: Target) -> IterationSpace:
    """Returns the part of the anchor that is left to a rule."""
    anchor = group.anchor
    whole = iteration_space(anchor.compute, target)
    in_tiles = {stage.buffer for stage in anchor.schedule.stages if stage.compute_level is not None}
    reads = [
        replace(read, is_in_l2=load.value in in_tiles or _stays_from_tile_to_tile(read, group, target))
        for read, load in zip(whole.reads, anchor.compute.loads, strict=True)
    ]
    sizes = (*(max(size, 1) for size in group.sizes), *whole.sizes[whole.rank :])
    write = replace(whole.write, is_in_l2=group.consumer.compute_level is not None)
    return replace(whole, sizes=sizes, reads=tuple(reads), write=write, threads=group.threads)


def _stays_from_tile_to_tile(read: Access, group: StageGroup, target: Target) -> bool:
    """Whether a read is of weights that the fusion tile before used too, and that are few enough to be left in L2."""
    is_reused = any(is_tiled and not read.strides[n] for n, is_tiled in enumerate(group.is_tiled))
    return read.is_packed and is_reused and read.size * read.element_bytes <= WEIGHT_SHARE * target.l2_bytes


def choose_tiling(group: StageGroup, space: IterationSpace) -> Tiling:
    """Asks for each choice in turn. Each default is that of the best tiling, given the choices before it."""
    return _choose_blocks(group, space, _choose_register_tile(group, space))


def _choose_register_tile(group: StageGroup, space: IterationSpace) -> Tiling:
    vector_axis = group.estimated_choice(
        "vector axis", vector_axis_options(space), lambda: tilings.best_vector_axis(space)
    )
    best = functools.partial(tilings.best_tiling_along, space, vector_axis)
    tile = [1] * len(space.sizes)
    tile[vector_axis] = space.lanes

    def choose_size(axis: int) -> int:
        options = tile_options(space, axis, vector_axis)
        fitting = [n for n in options if is_small_enough(space, vector_axis, [*tile[:axis], n, *tile[axis + 1 :]])]
        return group.estimated_choice(f"tile{axis}", fitting, lambda: best().tile[axis])

    for axis in (vector_axis, *(n for n in range(len(tile)) if n != vector_axis)):
        tile[axis] = choose_size(axis)
    reduce_order = group.estimated_choice("reduce order", reduce_orders(space), lambda: best().reduce_order)
    return tilings.unblocked(space, vector_axis, tile, reduce_order)


def _choose_blocks(group: StageGroup, space: IterationSpace, tiling: Tiling) -> Tiling:
    best = functools.partial(tilings.best_blocks, space, tiling)

    def choose_size(axis: int) -> int:
        options = block_options(space, axis, tiling.tile[axis])
        return group.estimated_choice(f"block{axis}", options, lambda: best().block[axis])

    k_block = group.estimated_choice("k block", [None, *k_block_options(space, tiling)], lambda: best().k_block)
    block = tuple(choose_size(axis) for axis in space.spatial_axes)
    inner_loops = sum(block[axis] > tiling.tile[axis] for axis in space.spatial_axes)
    orders = tile_orders(space) if inner_loops > 1 else [tiling.tile_order]
    tile_order = group.estimated_choice("tile order", orders, lambda: best().tile_order)
    return tiling._replace(block=block, tile_order=tile_order, k_block=k_block)


def schedule_tiling(group: StageGroup, target: Target) -> None:
    space = space_of(group, target)
    tiling = choose_tiling(group, space)
    if tiling.k_block is not None and group.consumer is group.anchor and group.switch("cached write", default=False):
        group.anchor = group.consumer.cache_write()
    consumer, anchor = group.consumer, group.anchor

    if consumer is anchor:
        levels = _split_spatial_axes(consumer, group.loops, tiling)
        outer = list(levels.blocks.values())
        _arrange_anchor(anchor, levels, tiling)
    elif tiling.k_block is None:
        outer = _finish_each_tile(group, tiling)
    else:
        outer = _finish_each_block(group, space, tiling, target)
    group.parallelize_outermost(outer)
    _pack_weights(group, tiling)
    if consumer is not anchor:
        pack_strided_weights(consumer)


def _finish_each_tile(group: StageGroup, tiling: Tiling) -> list[Axis]:
    """Runs the epilogue on each register tile, straight after its reduction. Returns the loops over blocks."""
    consumer, anchor = group.consumer, group.anchor
    levels = _split_spatial_axes(consumer, group.loops, tiling)
    around = [*levels.blocks.values(), *_in_order(levels.tiles, tiling.tile_order)]
    in_tile = _vector_last(levels.in_tile, tiling.vector_axis)
    consumer.reorder(*around, *in_tile.values())
    if in_tile and arithmetic(consumer.compute.body) <= LIGHT_BODY:
        keep_in_registers(consumer, list(in_tile.values()))
    elif in_tile:
        consumer.vectorize(list(in_tile.values())[-1])
    group.compute_anchor_inside(around)

    single = {n: axis for n, axis in enumerate(anchor.axes) if n not in in_tile}
    _arrange_anchor(anchor, _Levels(single, {}, {n: anchor.axes[n] for n in levels.in_tile}), tiling)
    if list(in_tile) != sorted(in_tile):
        anchor.store_as(*single.values(), *(anchor.axes[n] for n in in_tile))
    return list(levels.blocks.values())


def _finish_each_block(group: StageGroup, space: IterationSpace, tiling: Tiling, target: Target) -> list[Axis]:
    """Keeps a block's sums in memory of its own, and runs the epilogue on them last. Returns the loops over blocks."""
    consumer, anchor = group.consumer, group.anchor
    splits = [consumer.split(loop, size) for loop, size in zip(group.loops, tiling.block, strict=True)]
    blocks, in_block = [outer for outer, _ in splits], [inner for _, inner in splits]
    consumer.reorder(*blocks, *in_block)
    sizes = list(map(min, tiling.block, group.sizes))
    schedule_elementwise(StageGroup(consumer, consumer, in_block, sizes, [True] * len(sizes), Knobs()), target)
    group.compute_anchor_inside(blocks)

    tiles, in_tile = dict(enumerate(anchor.axes)), {}
    for n in space.spatial_axes:
        if tiling.tile[n] > 1:
            tiles[n], in_tile[n] = anchor.split(anchor.axes[n], tiling.tile[n])
    _arrange_anchor(anchor, _Levels({}, tiles, in_tile), tiling)
    return blocks


def _split_spatial_axes(stage: Stage, loops: Sequence[Axis], tiling: Tiling) -> _Levels:
    levels = _Levels({}, {}, {})
    for n, loop in enumerate(loops):
        if tiling.tile[n] > 1:
            loop, levels.in_tile[n] = stage.split(loop, tiling.tile[n])
        if tiling.block[n] > tiling.tile[n]:
            loop, levels.tiles[n] = stage.split(loop, tiling.block[n] // tiling.tile[n])
        levels.blocks[n] = loop
    return levels


def _arrange_anchor(anchor: Stage, spatial: _Levels, tiling: Tiling) -> None:
    """Splits the reduction axes, and orders and marks all the anchor's loops."""
    rank = len(anchor.axes)
    steps: Loops = {}
    in_tile: Loops = {}
    for n in tiling.reduce_order:
        axis = anchor.reduce_axes[n - rank]
        if tiling.tile[n] == 1:
            steps[n] = axis
        elif tiling.tile[n] == axis.extent and n != tiling.vector_axis and not tiling.k_block:
            in_tile[n] = axis
        else:
            steps[n], in_tile[n] = anchor.split(axis, tiling.tile[n])
    k_blocks = []
    if tiling.k_block is not None:
        n = tiling.reduce_order[0]
        outer, steps[n] = anchor.split(steps[n], tiling.k_block // tiling.tile[n])
        k_blocks.append(outer)

    register_tile = list(_vector_last(in_tile | spatial.in_tile, tiling.vector_axis).values())
    tiles = _in_order(spatial.tiles, tiling.tile_order)
    anchor.reorder(*spatial.blocks.values(), *k_blocks, *tiles, *steps.values(), *register_tile)
    keep_in_registers(anchor, register_tile)


def _in_order(loops: Mapping[int, Axis], order: Sequence[int]) -> list[Axis]:
    return [loops[n] for n in order if n in loops]


def _vector_last(loops: Loops, vector_axis: int) -> Loops:
    return dict(sorted(loops.items(), key=lambda item: item[0] == vector_axis))


def _pack_weights(group: StageGroup, tiling: Tiling) -> None:
    """Has the anchor read each of its weights from a copy that is in the order of its loops."""
    anchor = group.anchor
    for load in anchor.compute.loads:
        if can_be_packed(anchor.compute, load) and not load.variables.isdisjoint(anchor.compute.reduce_axes):
            _pack(group, tiling, load)
    pack_strided_weights(anchor)


def _pack(group: StageGroup, tiling: Tiling, load: Expr) -> None:
    compute = group.anchor.compute
    rank = len(compute.shape)
    copy = group.anchor.cache_read(compute.loads.index(load))
    fusion_tiles: Loops = {}
    outer = dict(zip(_axes_of_copy(compute, load), copy.axes, strict=True))
    inner: Loops = {}
    for n in [n for n in outer if tiling.tile[n] > 1]:
        if n < rank and group.is_tiled[n] and group.sizes[n] % tiling.tile[n]:  # each starts a new register tile
            fusion_tiles[n], outer[n] = copy.split(outer[n], group.sizes[n])
        outer[n], inner[n] = copy.split(outer[n], tiling.tile[n])
    spatial, reduced = range(rank), tiling.reduce_order
    in_tile = _vector_last({n: inner[n] for n in (*reduced, *spatial) if n in inner}, tiling.vector_axis)
    copy.store_as(*fusion_tiles.values(), *_in_order(outer, [*spatial, *reduced]), *in_tile.values())


def _axes_of_copy(compute: Compute, load: Expr) -> list[int]:
    """Returns the number in `compute` of each axis of a load's copy."""
    axes = compute.axes + compute.reduce_axes
    return [axes.index(axis) for axis in axes_of_copy(compute, load)]
