"""Finds which stages can share a launch, and how.

A feeder is a light stage that a matmul computes as it copies its operand to shared memory. Other stages share a launch
if the result has a block tile: a part for which one block can hold all that it needs, while other blocks repeat little
of that work.

Take a softmax over the rows of a matrix. If a block took one column, every block would compute every row's maximum. If
it takes one row, nothing is repeated. So the tile is one row, which is then widened to a few rows to give the block
enough work. The norms and attention are found in the same way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tilewright.ir.contraction import is_weight
from tilewright.ir.cost import arithmetic
from tilewright.ir.expr import FAILURE, Size
from tilewright.ir.indexing import typical
from tilewright.ir.integers import ceil_div
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.ordered import is_ordered
from tilewright.ir.reductions import epilogues
from tilewright.schedule.bounds import Bounds
from tilewright.schedule.cost.repetition import tiling_repeats_work
from tilewright.schedule.gpu.matmul import matmul_axes
from tilewright.schedule.gpu.shared_memory import padded_bytes
from tilewright.schedule.gpu.spreading import split_into_blocks
from tilewright.schedule.schedule import Level, Schedule
from tilewright.schedule.streaming import has_few_rows, streamed_reduction
from tilewright.target import Gpu

MAX_FEEDER_COST = 2  # instructions for each element
MAX_RECOMPUTATION = 1.25  # the elements of a stage that all the blocks compute, over the stage's size
WORKING_BYTES = 24 << 10  # of shared memory, left for the operands and partial results of matmuls
MAX_SHARED_BYTES = 96 << 10  # for the values that pass between stages
MAX_WEIGHT_ELEMENTS = 1 << 13  # of a weight that a reduction reads, as every block may read all of it
MAX_BLOCK_ELEMENTS = 1 << 17  # that a block goes through in one stage
MAX_FEW_BLOCKS_ELEMENTS = 1 << 13  # the same, where most of the GPU would be idle
FEW_BLOCKS = 0.25  # for each multiprocessor
WANTED_BLOCK_ELEMENTS = 512
MIN_LAST_AXIS_SIZE = 8  # so that a block's accesses cover whole 32-byte sectors of float32
SMALLER_TILE_BIAS = 0.3  # in powers of two: a size between two others leans to the smaller
WIDENED_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
MAX_OPTIONS = 4
MATMUL_ROWS = (16, 8, 32, 4)  # of a block tile, from the best

TileSizes: TypeAlias = tuple[int | None, ...]  # along each axis of the result, with None for one that stays whole
Regions: TypeAlias = dict[Buffer, tuple[Size, ...]]


class BlockTile(NamedTuple):
    """The part of a fused kernel that one block computes."""

    sizes: TileSizes
    regions: dict[Buffer, tuple[int, ...]]  # the shape that it computes of each stage, at typical sizes
    shared_bytes: int  # that those regions take
    inlined: tuple[Buffer, ...]  # stages whose regions are dynamic, or too large to hold


def feeders_in(kernel: Kernel) -> list[Buffer]:
    """Returns the light elementwise stages that are read by one matmul and nothing else."""
    epilogue_stages = epilogues(kernel)
    feeders = []
    for buffer, compute in kernel.stages:
        readers = [reader for _, reader in kernel.stages if buffer in reader.operands]
        is_light = not compute.reducer and arithmetic(compute.body) <= MAX_FEEDER_COST
        must_stay = buffer in epilogue_stages or buffer in kernel.results or FAILURE in compute.body.sources
        if is_light and not must_stay and len(readers) == 1 and matmul_axes(readers[0]):
            feeders.append(buffer)
    return feeders


def stage_group_count(kernel: Kernel) -> int:
    return len(kernel.stages) - len(epilogues(kernel)) - len(feeders_in(kernel))


def launches(kernel: Kernel, gpu: Gpu) -> float:
    """Returns the cost that grouping minimises. It is infinite unless the kernel can be one launch."""
    return 1 if stage_group_count(kernel) == 1 or block_tiles_of(kernel, gpu) else math.inf


@functools.lru_cache(maxsize=1024)
def block_tiles_of(kernel: Kernel, gpu: Gpu) -> list[BlockTile]:
    """Returns the block tiles with which a kernel can be one launch, with the best first. There may be none."""
    if len(kernel.results) > 1 or not _result_shape(kernel) or _rereads_weights(kernel):
        return []
    if any(is_ordered(compute) for _, compute in kernel.stages):
        return []
    if streamed_reduction(kernel) is not None and has_few_rows(kernel):  # a launch for each stage fills more blocks
        return []
    smallest = _smallest_tile(kernel)
    if any(matmul_axes(compute) for _, compute in kernel.stages):
        return _fitting(kernel, _widened_for_matmuls(kernel, smallest), gpu)
    options = _widened(kernel, smallest)
    return _fitting(kernel, options, gpu) or _fitting(kernel, options, gpu, inlined=_inlinable(kernel))


def _rereads_weights(kernel: Kernel) -> bool:
    """Whether each block would read all the weights of a matmul, or a large weight of another reduction."""
    for _, compute in kernel.stages:
        weights = [load.value for load in compute.loads if is_weight(load)]
        if weights and matmul_axes(compute):
            return True
        if compute.reducer and any(typical(weight.size) > MAX_WEIGHT_ELEMENTS for weight in weights):
            return True
    return False


def _smallest_tile(kernel: Kernel) -> TileSizes:
    """Cuts each axis in turn down to one step, unless that makes blocks repeat each other's work."""
    sizes: TileSizes = (None,) * len(_result_shape(kernel))
    for axis in range(len(sizes)):
        trial = _resized(sizes, axis, 1)
        if _recomputes_little(kernel, trial) and not tiling_repeats_work(kernel, _cut_axes(kernel, trial)):
            sizes = trial
    return sizes


def _recomputes_little(kernel: Kernel, sizes: TileSizes) -> bool:
    blocks = _block_count(kernel, sizes)
    feeders = feeders_in(kernel)
    whole = _whole_regions(kernel)
    return all(
        blocks * math.prod(map(typical, region)) <= MAX_RECOMPUTATION * math.prod(map(typical, whole[buffer]))
        for buffer, region in _regions(kernel, sizes).items()
        if buffer not in feeders
    )


def _widened(kernel: Kernel, smallest: TileSizes) -> list[TileSizes]:
    """Returns tiles with enough steps of the innermost cut axis to keep a block busy, with the best first."""
    shape = _result_shape(kernel)
    cut_axes = _cut_axes(kernel, smallest)
    if not cut_axes:
        return [smallest]
    axis = cut_axes[-1]
    elements = max(_block_elements(kernel, _regions(kernel, smallest)), 1)
    least = MIN_LAST_AXIS_SIZE if axis == len(shape) - 1 else 1
    wanted = max(WANTED_BLOCK_ELEMENTS // elements, least)
    sizes = [size for size in WIDENED_SIZES if size < 2 * typical(shape[axis])]
    sizes.sort(key=lambda size: abs(math.log2(size / wanted) + SMALLER_TILE_BIAS))
    return [_resized(smallest, axis, size) for size in sizes[:MAX_OPTIONS]]


def _widened_for_matmuls(kernel: Kernel, smallest: TileSizes) -> list[TileSizes]:
    """Returns tiles that give every matmul several whole rows, with the best first. There may be none."""
    for size, extent in zip(smallest, _result_shape(kernel), strict=True):
        if size is None and not isinstance(extent, int):
            return []
    for axis in reversed(_cut_axes(kernel, smallest)):
        if _is_row_axis(kernel, smallest, axis):
            return [_resized(smallest, axis, rows) for rows in MATMUL_ROWS]
    return []


def _is_row_axis(kernel: Kernel, smallest: TileSizes, axis: int) -> bool:
    """Whether two steps of an axis of the result take two whole rows of every matmul."""
    regions = _regions(kernel, _resized(smallest, axis, 2))
    for buffer, compute in kernel.stages:
        if axes := matmul_axes(compute):
            region = regions[buffer]
            if not (region[axes.row] == 2 and region[axes.column] == _whole_regions(kernel)[buffer][axes.column]):
                return False
    return True


def _fitting(
    kernel: Kernel, options: Sequence[TileSizes], gpu: Gpu, inlined: tuple[Buffer, ...] = ()
) -> list[BlockTile]:
    block_tiles = [_block_tile(kernel, sizes, inlined, gpu) for sizes in options]
    return [block_tile for block_tile in block_tiles if block_tile is not None]


def _block_tile(kernel: Kernel, sizes: TileSizes, inlined: tuple[Buffer, ...], gpu: Gpu) -> BlockTile | None:
    """Returns None if a block cannot hold its regions in shared memory, or would have too much to do."""
    regions = _regions(kernel, sizes, inlined)
    typical_regions = {buffer: tuple(map(typical, region)) for buffer, region in regions.items()}
    not_held = feeders_in(kernel)
    last, last_compute = kernel.stages[-1]
    if not last_compute.reducer:  # it is written straight to global memory
        not_held.append(last)
    held = [buffer for buffer in regions if buffer not in not_held]
    if not all(isinstance(size, int) and size > 0 for buffer in held for size in regions[buffer]):
        return None

    # A matmul's rows are rounded up to its tiles, which `tiles.footprint` allows for.
    shared_bytes = sum(padded_bytes(typical_regions[buffer], buffer.dtype) for buffer in held)
    if shared_bytes > min(gpu.shared_bytes - WORKING_BYTES, MAX_SHARED_BYTES):
        return None
    has_few_blocks = _block_count(kernel, sizes) < FEW_BLOCKS * gpu.multiprocessors
    if _block_elements(kernel, regions) > (MAX_FEW_BLOCKS_ELEMENTS if has_few_blocks else MAX_BLOCK_ELEMENTS):
        return None
    return BlockTile(sizes, typical_regions, shared_bytes, inlined)


def _inlinable(kernel: Kernel) -> tuple[Buffer, ...]:
    """Returns the stages that each reader can compute again, rather than read from shared memory.

    A multiplication is not one: its copies could round differently, as one reader may make an FMA of it.
    """
    kept = {*epilogues(kernel), *kernel.results}
    return tuple(
        buffer
        for buffer, compute in kernel.stages
        if not compute.reducer and buffer not in kept and compute.body.op != "mul"
    )


def _whole_regions(kernel: Kernel) -> Regions:
    """Returns the shape of each stage, or if they are streamed, of what one step needs."""
    if streamed_reduction(kernel) is None:
        return {buffer: buffer.shape for buffer, _ in kernel.stages}
    return _regions(kernel, (None,) * len(_result_shape(kernel)))


def _regions(kernel: Kernel, sizes: TileSizes, inlined: Sequence[Buffer] = ()) -> Regions:
    """Returns the largest part of each stage that a block computes, by bound inference on a trial schedule."""
    schedule = Schedule(kernel)
    for buffer in inlined:
        schedule[buffer.name].compute_inline()
    *producers, last = schedule.stages
    block_loops, inner = split_into_blocks(last, sizes)
    level = Level(last, block_loops[-1])
    streamed = streamed_reduction(kernel)
    if streamed == last.buffer:
        last.reorder(*last.reduce_axes, *inner)
        level = Level(last, last.reduce_axes[0])
    for stage in reversed(producers):
        stage.compute_at(level.stage, level.axis)
        if stage.buffer == streamed:
            stage.reorder(*stage.reduce_axes, *stage.axes)
            level = Level(stage, stage.reduce_axes[0])
    nests = Bounds(schedule).nests
    regions = {stage.buffer: tuple(nests[stage].bounds[axis] for axis in stage.axes) for stage in producers}
    regions[last.buffer] = tuple(nests[last].bounds[loop] for loop in inner)
    return regions


def _block_elements(kernel: Kernel, regions: Regions) -> int:
    """Returns the most elements that a block goes through in one stage. A matmul counts for its results alone."""
    counts = []
    for buffer, compute in kernel.stages:
        if buffer in regions:
            is_by_results = matmul_axes(compute) or buffer == streamed_reduction(kernel)
            extents = regions[buffer] if is_by_results else regions[buffer] + compute.reduce_shape
            counts.append(math.prod(map(typical, extents)))
    return max(counts)


def _block_count(kernel: Kernel, sizes: TileSizes) -> int:
    shape = _result_shape(kernel)
    return math.prod(ceil_div(typical(extent), size) for extent, size in zip(shape, sizes, strict=True) if size)


def _cut_axes(kernel: Kernel, sizes: TileSizes) -> list[int]:
    shape = _result_shape(kernel)
    return [axis for axis, size in enumerate(sizes) if size is not None and shape[axis] != 1]


def _resized(sizes: TileSizes, axis: int, size: int) -> TileSizes:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def _result_shape(kernel: Kernel) -> tuple[Size, ...]:
    result, _ = kernel.stages[-1]
    return result.shape
