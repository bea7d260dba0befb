"""The rule for a reduction that is not a tiled matmul.

The fewer the results, the more threads cooperate on each: one thread, a warp, a block, or several blocks. In the last
case each block writes a partial result, and a second launch combines them.
"""

from __future__ import annotations

import math

from tilewright.ir.indexing import typical
from tilewright.ir.integers import ceil_div
from tilewright.schedule.gpu.elementwise import SHORT_REDUCTION, schedule_per_thread
from tilewright.schedule.gpu.spreading import (
    MIN_COOPERATIVE_EXTENT,
    WARP_THREADS,
    next_power_of_two,
    pack_weights,
    reduces_rows,
    reduction_extent,
    spread_over_blocks,
    spread_reduction,
)
from tilewright.schedule.gpu.stage_groups import BUSY_THREADS, FULL_BLOCK_THREADS, GpuStageGroup
from tilewright.schedule.schedule import Axis, Stage

TERMS_PER_THREAD = 16  # of a row, where a block has enough threads
BLOCK_RESULTS = (1, 2, 4, 8, 16, 32, 64)  # the options for the results of one block
BLOCK_COLUMNS = 8  # the default for a reduction down columns: one 32-byte sector of float32
MANY_COLUMNS = 2048  # with more than this, there are blocks enough at twice that width
SPLIT_BLOCKS = 2  # for each multiprocessor, which is as many as splitting aims at
MIN_SPLIT_TERMS = 8192  # for each block, of a reduction that is split


def is_reduction(group: GpuStageGroup) -> bool:
    return bool(group.anchor.compute.reducer)


def schedule_reduction(group: GpuStageGroup, *, may_split: bool = True) -> None:
    consumer, anchor = group.consumer, group.anchor
    if not _choose_to_cooperate(group):
        schedule_per_thread(group)
        return
    threads = group.knobs.block_threads(anchor, FULL_BLOCK_THREADS)
    tile = _choose_block_tile(group, threads)
    splits = _choose_splits(group, tile) if may_split else 1
    extent = _split_axis(anchor).extent

    if splits > 1 and isinstance(extent, int):
        partial = split_reduction(anchor, ceil_div(extent, splits))
        schedule_reduction(group, may_split=False)
        schedule_reduction(group.of(partial), may_split=False)
    elif not tile:  # the result is a scalar, so there is no axis to make a block loop of
        spread_reduction(anchor, [], threads)
        if consumer is not anchor:
            schedule_per_thread(group.of(consumer))
    else:
        anchor = group.separate_anchor()
        pack_weights(anchor)
        anchor.compute_at(consumer, spread_over_blocks(consumer, tile, tile, threads))
        spread_reduction(anchor, tile, threads)


def split_reduction(reduction: Stage, steps: int) -> Stage:
    """Returns a new stage with a partial result for every `steps` steps, and leaves `reduction` to combine them.

    The new stage's first axis counts the partial results.
    """
    outer, _ = reduction.split(_split_axis(reduction), steps)
    return reduction.rfactor(outer)


def _split_axis(reduction: Stage) -> Axis:
    return next(axis for axis in reduction.reduce_axes if axis.extent != 1)


def _choose_to_cooperate(group: GpuStageGroup) -> bool:
    """Chooses whether several threads share each result."""
    compute = group.anchor.compute
    extent = reduction_extent(compute)
    fills_gpu = math.prod(map(typical, compute.shape)) >= BUSY_THREADS * group.gpu.multiprocessors
    # With a thread for each row, neighbouring threads would read far apart.
    by_default = extent > SHORT_REDUCTION and (reduces_rows(compute) or not fills_gpu)
    options = [by_default]
    if extent >= MIN_COOPERATIVE_EXTENT:
        options.append(not by_default)
    return group.knobs.choice(group.anchor, "shared", options)


def _choose_block_tile(group: GpuStageGroup, threads: int) -> list[int]:
    """Chooses the shape of a block's results, which are neighbours along the last axis."""
    compute = group.anchor.compute
    shape = [typical(size) for size in compute.shape]
    if not shape:
        return []
    if reduces_rows(compute):
        threads_per_row = max(next_power_of_two(reduction_extent(compute) // TERMS_PER_THREAD), WARP_THREADS)
        default = max(threads // threads_per_row, 1)
    else:
        default = 2 * BLOCK_COLUMNS if math.prod(shape) > MANY_COLUMNS else BLOCK_COLUMNS
    results = group.knobs.choice(group.anchor, "results", [default, *BLOCK_RESULTS])
    tile = [1] * len(shape)
    tile[-1] = min(results, next_power_of_two(shape[-1]))
    return tile


def _choose_splits(group: GpuStageGroup, tile: list[int]) -> int:
    """Chooses how many blocks share each result."""
    compute = group.anchor.compute
    blocks = math.prod(map(typical, compute.shape)) // math.prod(tile)
    to_fill_gpu = SPLIT_BLOCKS * group.gpu.multiprocessors // max(blocks, 1)
    worthwhile = reduction_extent(compute) * math.prod(tile) // MIN_SPLIT_TERMS
    most = min(to_fill_gpu, worthwhile)
    return group.knobs.choice(group.anchor, "parts", [max(most, 1), 1, max(most // 4, 1)])
