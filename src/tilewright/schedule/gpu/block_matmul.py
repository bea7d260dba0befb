"""The schedule of a matmul within one block: operands go through shared memory, and accumulators stay in registers.

for each tile of the block's results
    for each K block
        copy both operands to shared memory        (all the threads, and pipelined)
        for each K group, row and column of threads    (thread loops)
            for the group's steps of K, and the thread's rows and columns    (unrolled)
                accumulator += left * right
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilewright.ir.contraction import is_weight
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Buffer
from tilewright.schedule import derived
from tilewright.schedule.gpu.spreading import (
    VECTOR_BYTES,
    can_pack,
    is_contiguous,
    main_load,
    mark,
    spread,
    vector_width,
)
from tilewright.schedule.gpu.tiles import MatmulTile
from tilewright.schedule.schedule import Axis, Stage

RUN_LENGTH = 4  # neighbours that a thread reads from shared memory in one access
MMA_ROWS, MMA_COLUMNS, MMA_K = 16, 8, 16  # the shape of a tensor-core instruction
WARP_ROWS, WARP_COLUMNS = 8, 4  # the threads of a warp, as that instruction lays them over its result


class MatmulAxes(NamedTuple):
    """The positions of the two axes that are tiled. Any others are batch axes."""

    row: int
    column: int


class _TileLoops(NamedTuple):
    """The loops of a tiled matmul, before its rows and columns are dealt out to threads."""

    outer: Sequence[Axis]  # over the batch, the tiles and the K blocks
    k_groups: Axis
    k: Axis  # within a group's share of a K block
    rows: Axis
    columns: Axis


def tile_shape(stage: Stage, axes: MatmulAxes, tile: MatmulTile) -> list[int]:
    """Returns the size of a tile along each axis of a stage."""
    shape = [1] * len(stage.axes)
    shape[axes.row] = tile.rows
    shape[axes.column] = tile.columns
    return shape


def schedule_block_matmul(
    stage: Stage, axes: MatmulAxes, tile: MatmulTile, threads: int, feeders: Collection[Buffer], *, tensor_cores: bool
) -> None:
    """Tiles a matmul that is computed inside a block. Its `feeders` are computed on the way into shared memory."""
    operands = range(len(stage.compute.loads))
    is_packed = [_pack_weights(stage, operand, axes, tile, k_innermost=tensor_cores) for operand in operands]
    shape = tile_shape(stage, axes, tile)
    stage.pad(*shape, tile.k_block)
    copies = [
        _SharedCopy(stage, operand, axes, is_packed=is_packed[operand], tensor_cores=tensor_cores)
        for operand in operands
    ]
    for feeder in reversed(stage.schedule.stages):
        if feeder.buffer in feeders and any(copy.stage in stage.schedule.consumers(feeder) for copy in copies):
            feeder.compute_inline()

    k_blocks, k_block = stage.split(stage.reduce_axes[0], tile.k_block)
    k_groups, k = stage.split(k_block, tile.k_block // tile.k_groups)
    row_tiles, rows = stage.split(stage.axes[axes.row], tile.rows)
    column_tiles, columns = stage.split(stage.axes[axes.column], tile.columns)
    batch = [axis for position, axis in enumerate(stage.axes) if position not in axes]
    loops = _TileLoops([*batch, row_tiles, column_tiles, k_blocks], k_groups, k, rows, columns)
    if tensor_cores:
        _arrange_for_tensor_cores(stage, loops, tile)
    else:
        runs = {copy.tiled_axis: 1 if copy.has_k_innermost() else RUN_LENGTH for copy in copies}
        _arrange_for_fma(stage, loops, tile, row_run=runs[axes.row], column_run=runs[axes.column])

    for copy in copies:
        copy.stage.compute_at(stage, k_blocks)
        copy.spread(shape[copy.tiled_axis], tile, threads)


def _pack_weights(stage: Stage, operand: int, axes: MatmulAxes, tile: MatmulTile, *, k_innermost: bool) -> bool:
    """Stores an operand tile by tile, in the order that it is read, if it is a weight. Returns whether it did."""
    compute = stage.compute
    load = compute.loads[operand]
    k = compute.reduce_axes[0]
    if not is_weight(load) or k not in load.variables or not can_pack(compute, load):
        return False
    _, used_axes = derived.copy_of_load(compute, load)
    if compute.axes[axes.row] in used_axes:
        position, size = used_axes.index(compute.axes[axes.row]), tile.rows
    else:
        position, size = used_axes.index(compute.axes[axes.column]), tile.columns
    k_position = used_axes.index(k)

    packed = stage.cache_read(operand)
    panels, within_panel = packed.split(packed.axes[position], size)
    k_blocks, within_k_block = packed.split(packed.axes[k_position], tile.k_block)
    batch = [axis for n, axis in enumerate(packed.axes) if n not in (position, k_position)]
    inner = (within_panel, within_k_block) if k_innermost else (within_k_block, within_panel)
    packed.store_as(*batch, panels, k_blocks, *inner)
    return True


class _SharedCopy:
    """The copy of one operand in shared memory. It keeps the innermost axis of its source, so it is made in vectors."""

    def __init__(self, matmul: Stage, operand: int, axes: MatmulAxes, *, is_packed: bool, tensor_cores: bool) -> None:
        compute = matmul.compute
        k = compute.reduce_axes[0]
        _, used_axes = derived.copy_of_load(compute, derived.with_padding(compute, compute.loads[operand]))
        self.tiled_axis = next(position for position in axes if compute.axes[position] in used_axes)  # of the matmul
        self.stage = matmul.cache_read(operand)
        # These two are positions among the copy's own axes.
        self._position = used_axes.index(compute.axes[self.tiled_axis])
        self._k_position = used_axes.index(k) if k in used_axes else None
        self._is_packed = is_packed
        self._tensor_cores = tensor_cores

    def has_k_innermost(self) -> bool:
        if self._is_packed:
            return self._tensor_cores
        if self._k_position is None:
            return False
        source = main_load(self.stage.compute)
        return source is None or not is_contiguous(source, self.stage.compute.axes[self._position])

    def spread(self, tile_size: int, tile: MatmulTile, threads: int) -> None:
        """Has all the block's threads copy `tile_size` rows or columns of one K block."""
        stage = self.stage
        positions, sizes = [self._position], [tile_size]
        if self._k_position is not None:
            place = 1 if self.has_k_innermost() else 0
            positions.insert(place, self._k_position)
            sizes.insert(place, tile.k_block)
        loops = [stage.axes[position] for position in positions]
        batch = [axis for position, axis in enumerate(stage.axes) if position not in positions]
        stage.store_as(*batch, *loops)
        if self._is_packed:
            width = math.gcd(VECTOR_BYTES // stage.buffer.dtype.bytes, sizes[-1])
        else:
            width = vector_width(stage.compute, stage.compute.axes[positions[-1]], sizes[-1])
        spread(stage, loops, sizes, threads, width, around=batch)
        if tile.pipeline_stages > 1:
            stage.pipeline(tile.pipeline_stages)


def _arrange_for_fma(stage: Stage, loops: _TileLoops, tile: MatmulTile, *, row_run: int, column_run: int) -> None:
    row_runs, threads_down, rows = _interleave(stage, loops.rows, tile.thread_rows, row_run)
    column_runs, threads_across, columns = _interleave(stage, loops.columns, tile.thread_columns, column_run)
    threads = [loops.k_groups, threads_down, threads_across]
    unrolled = [loops.k, row_runs, rows, column_runs, columns]
    stage.reorder(*loops.outer, *threads, *unrolled)
    mark(stage, threads=threads, unrolled=unrolled)


def _interleave(stage: Stage, loop: Axis, per_thread: int, run_length: int) -> tuple[Axis, Axis, Axis]:
    """Deals out a loop in runs of neighbours, so that neighbouring threads read neighbouring runs.

    With 4 steps for each of two threads, in runs of 2, the steps go to threads 0 0 1 1 0 0 1 1.
    Returns the loops over a thread's runs, over the threads, and within a run.
    """
    all_runs, within_run = stage.split(loop, math.gcd(run_length, per_thread))
    runs, threads = stage.split(all_runs, typical(loop.extent) // per_thread)
    return runs, threads, within_run


def _arrange_for_tensor_cores(stage: Stage, loops: _TileLoops, tile: MatmulTile) -> None:
    """Gives each thread the results that it holds in an instruction: two rows 8 apart, of two adjacent columns."""
    warps_down, rows = stage.split(loops.rows, WARP_ROWS * tile.thread_rows)
    mmas_down, rows = stage.split(rows, MMA_ROWS)
    row_pair, threads_down = stage.split(rows, WARP_ROWS)

    warps_across, columns = stage.split(loops.columns, WARP_COLUMNS * tile.thread_columns)
    mmas_across, columns = stage.split(columns, MMA_COLUMNS)
    threads_across, column_pair = stage.split(columns, MMA_COLUMNS // WARP_COLUMNS)

    mmas_along_k, k = stage.split(loops.k, MMA_K)
    threads = [loops.k_groups, warps_down, warps_across, threads_down, threads_across]
    mmas = [mmas_along_k, mmas_down, mmas_across]
    stage.reorder(*loops.outer, *threads, *mmas, k, row_pair, column_pair)
    mark(stage, threads=threads, unrolled=[*mmas, row_pair, column_pair])
    stage.dot(k)
