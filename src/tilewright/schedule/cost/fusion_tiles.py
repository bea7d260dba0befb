"""Chooses a kernel's fusion tile: the part of its result that one task takes through all the stages.

Small tiles keep the stages' results in cache and the threads even. They also repeat the work on their borders, and
read the weights again. Where a 3 x 3 window reads an earlier stage, a tile of 4 rows needs 6 rows of that stage, which
is half as much work again, while a tile of 28 rows needs 30 but may not fit in L2.

The estimate of cycles that weighs these up also decides which stages share a kernel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tilewright.ir.expr import Shape
from tilewright.ir.indexing import typical
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.panels import with_one_formula
from tilewright.ir.reductions import epilogues
from tilewright.schedule.cost.joined_rows import has_rows_to_join
from tilewright.schedule.cost.memory_counts import L3_RESIDENT_BYTES
from tilewright.schedule.cost.register_tiles import L2_BYTES_PER_CYCLE, Counts
from tilewright.schedule.cost.repetition import tiling_repeats_work
from tilewright.schedule.cost.stages import (
    WHOLE_AXIS,
    Region,
    StageModels,
    cold_buffers,
    region_bytes,
    regions_of,
    stage_models,
    tile_alignments,
)
from tilewright.schedule.streaming import first_step, streamed_reduction
from tilewright.target import Target

LAUNCH_CYCLES = 4000  # to start a kernel's threads and wait for them
STAGE_ENTRY_CYCLES = 60  # for each stage, in each tile
LOAD_IMBALANCE = 0.25  # of a task: how long the other threads wait for the last

L3_BYTES_PER_CYCLE = 8  # for one core, from the shared cache or another core
MEMORY_BYTES_PER_CYCLE = 5
SPILLED_BYTES_PER_CYCLE = 3  # for a tensor too large for L3: it is written to memory too, and nothing prefetches it
RUN_START_BYTES = 128  # what each run of a partial row wastes, before the processor sees where it is going

L3_BYTES_PER_CORE = 4 << 20  # about what one core's intermediates can keep of the shared cache
CACHE_SHARE = 0.6  # of a cache, which can be filled before misses begin
EXPOSED_INTERMEDIATE_SHARE = 0.3  # of the time to move an intermediate through L2, which arithmetic does not hide
EXPOSED_PREFETCH_SHARE = 0.4  # of the shorter of arithmetic and loading weights, which the longer does not hide
# The chance that a tile of an operand or of the result is in this core's L2. Neighbouring kernels mostly share out
# whole rows, so those are likelier to be.
WHOLE_ROW_HIT_RATE = 0.6
PARTIAL_ROW_HIT_RATE = 0.3

MAX_TALL_SLOWDOWN = 1.15  # at the typical size, of a taller tile that suits a narrow image too
MAX_CANDIDATES = 4000
MAX_EXHAUSTIVE_TILE_COUNT = 16  # along one axis; above this, the counts that are tried grow by a quarter each


class FusionTile(NamedTuple):
    sizes: tuple[int, ...]  # along each axis of the result
    options: tuple[tuple[int, ...], ...]  # for each axis, the sizes that were weighed
    alignments: tuple[int, ...]
    cycles: float  # for the whole kernel, on all threads


@functools.lru_cache(maxsize=1024)
def best_fusion_tile(kernel: Kernel, target: Target) -> FusionTile:
    """Returns the fastest tile. All are estimated at once, as arrays with a dimension for each axis of the result."""
    if (streamed := streamed_reduction(kernel)) is not None:
        tile = best_fusion_tile(first_step(kernel, streamed), target)
        steps = typical(dict(kernel.stages)[streamed].reduce_shape[0])
        return tile._replace(cycles=(tile.cycles - LAUNCH_CYCLES) * steps + LAUNCH_CYCLES)
    kernel = with_one_formula(kernel, for_few_rows=True)  # as the other is never fused
    (result,) = kernel.results
    stages = stage_models(kernel, target)
    alignments = tile_alignments(stages)
    for n in _axes_to_keep_whole(kernel, alignments):
        alignments[n] = WHOLE_AXIS
    options = _candidate_sizes(result.shape, alignments)
    regions = regions_of(stages, np.ix_(*options))
    cycles = np.broadcast_to(_kernel_cycles(kernel, stages, regions, target), [len(sizes) for sizes in options])
    best = _best_position(cycles, has_rows_to_join(kernel, regions, target))
    return FusionTile(
        sizes=tuple(sizes[at] for sizes, at in zip(options, best, strict=True)),
        options=tuple(tuple(sizes) for sizes in options),
        alignments=tuple(alignments),
        cycles=float(cycles.min()),
    )


def _best_position(cycles: np.ndarray, is_preferred: Counts) -> tuple[int, ...]:
    """Returns the fastest tile, or a preferred one that holds it and is nearly as fast. Larger tiles come first."""
    fastest = np.unravel_index(cycles.argmin(), cycles.shape)
    holders = np.where(is_preferred, cycles, np.inf)[tuple(slice(at + 1) for at in fastest)]
    is_close = holders.min() <= MAX_TALL_SLOWDOWN * cycles[fastest]
    return tuple(map(int, np.unravel_index(holders.argmin(), holders.shape) if is_close else fastest))


def _axes_to_keep_whole(kernel: Kernel, alignments: list[int]) -> list[int]:
    """Returns dynamic axes of the result, from the innermost, until tiles along the others repeat no growing work."""
    (result,) = kernel.results
    if len(kernel.stages) - len(epilogues(kernel)) == 1:
        return []
    tiled = [n for n, size in enumerate(result.shape) if alignments[n] != WHOLE_AXIS and not isinstance(size, int)]
    whole = []
    while tiling_repeats_work(kernel, tiled):
        whole.append(tiled.pop())
    return whole


def _candidate_sizes(shape: Shape, alignments: list[int]) -> list[list[int]]:
    """Returns the tile sizes to weigh along each axis, thinned out until their combinations are few enough."""
    options = [_sizes_along(typical(extent), alignment) for extent, alignment in zip(shape, alignments, strict=True)]
    for sizes, extent in zip(options[:-1], shape[:-1], strict=True):
        if not isinstance(extent, int) and len(sizes) > 1:  # a dynamic axis may be long, so count on cutting it
            del sizes[0]
    while math.prod(map(len, options)) > MAX_CANDIDATES:
        longest = max(options, key=len)
        del longest[1::2]
    return options


def _sizes_along(extent: int, alignment: int) -> list[int]:
    """Returns aligned sizes that cut an extent nearly evenly, from the whole extent down."""
    sizes = [max(extent, 1)]
    count = 2
    while alignment < sizes[-1]:
        size = round_up(ceil_div(extent, count), alignment)
        if size < sizes[-1]:
            sizes.append(size)
        count += 1 if count < MAX_EXHAUSTIVE_TILE_COUNT else count // 4
    return sizes


def _kernel_cycles(kernel: Kernel, stages: StageModels, regions: Mapping[Buffer, Region], target: Target) -> Counts:
    """Returns the time of one tile, times the rounds of tiles that the threads take."""
    (result,) = kernel.results
    tiles_along = [max(typical(extent), 1) / size for extent, size in zip(result.shape, regions[result], strict=True)]
    tiles = math.prod(tiles_along)  # counts a short tile as a fraction
    tasks = math.prod(map(np.ceil, tiles_along))

    # A reduction that has an epilogue stays in registers.
    uncached = {*epilogues(kernel).values(), *cold_buffers(stages)}
    footprints = {buffer: region_bytes(buffer, region) for buffer, region in regions.items() if buffer not in uncached}
    intermediates = [buffer for buffer in footprints if buffer in stages and buffer != result]
    miss_rate = _l2_miss_rate(stages, footprints, intermediates, target)
    spill_rate = _overflow(sum(footprints[buffer] for buffer in intermediates), L3_BYTES_PER_CORE)
    all_fit = sum(footprints.values()) <= CACHE_SHARE * target.l2_bytes

    weights: Counts = 0.0
    traffic: Counts = 0.0
    for buffer, size in footprints.items():
        if buffer.scope == "constant":
            # Weights come from memory once. After that they come from L3: once for each other thread if all of them
            # stay in its L2, and otherwise for every tile.
            total = _typical_bytes(buffer)
            fresh = np.minimum(size, total / tiles)
            reload_rate = np.where(all_fit & (size == total), np.minimum(1, (target.threads - 1) / tasks), 1)
            weights = weights + fresh / MEMORY_BYTES_PER_CYCLE + (size - fresh) * reload_rate / L3_BYTES_PER_CYCLE
        elif buffer in intermediates:
            per_byte = EXPOSED_INTERMEDIATE_SHARE / L2_BYTES_PER_CYCLE + miss_rate / L3_BYTES_PER_CYCLE
            per_byte = per_byte + spill_rate / SPILLED_BYTES_PER_CYCLE
            traffic = traffic + 2 * size * per_byte  # written, and then read
        else:
            traffic = traffic + size * _external_cycles_per_byte(buffer, regions[buffer], target)

    work = sum(stage.cycles(regions[buffer]) + STAGE_ENTRY_CYCLES for buffer, stage in stages.items())
    per_tile = np.maximum(work, weights) + EXPOSED_PREFETCH_SHARE * np.minimum(work, weights) + traffic
    return per_tile * _rounds(tiles, tasks, target.threads) + LAUNCH_CYCLES


def _l2_miss_rate(
    stages: StageModels, footprints: Mapping[Buffer, Counts], intermediates: list[Buffer], target: Target
) -> Counts:
    """Returns the share of the intermediates that leave L2 before they are read.

    A stage's memory is in use only while it is written and read. So the working set is taken to be halfway between
    that of the busiest stage and all the intermediates together.
    """
    working_sets = [
        sum(footprints.get(used, 0) for used in (buffer, *stage.reads) if used.scope != "constant")
        for buffer, stage in stages.items()
    ]
    busiest = functools.reduce(np.maximum, working_sets)
    working_set = (busiest + sum(footprints[buffer] for buffer in intermediates)) / 2
    return _overflow(working_set, CACHE_SHARE * target.l2_bytes)


def _overflow(working_set: Counts, usable_bytes: float) -> Counts:
    """Returns the share of a working set that misses a cache. Misses begin when half of the usable cache is full."""
    return np.clip(working_set / usable_bytes - 0.5, 0, 1)


def _external_cycles_per_byte(buffer: Buffer, region: Region, target: Target) -> Counts:
    """Returns the cost of moving an operand or the result, which pass between this kernel and its neighbours."""
    total = _typical_bytes(buffer)
    if buffer.shape:
        is_whole_rows = region[-1] == typical(buffer.shape[-1])
        run_bytes = np.maximum(region[-1] * buffer.dtype.bytes, 1)
    else:
        is_whole_rows, run_bytes = True, 1
    fits_in_l2 = 2 * total <= CACHE_SHARE * target.l2_bytes * target.threads  # beside another tensor of its size
    hit_rate = np.where(is_whole_rows, WHOLE_ROW_HIT_RATE, PARTIAL_ROW_HIT_RATE) if fits_in_l2 else 0.0
    missed = (1 - hit_rate) * np.where(is_whole_rows, 1, 1 + RUN_START_BYTES / run_bytes)
    miss_bytes_per_cycle = L3_BYTES_PER_CYCLE if total <= L3_RESIDENT_BYTES else SPILLED_BYTES_PER_CYCLE
    return hit_rate / L2_BYTES_PER_CYCLE + missed / miss_bytes_per_cycle


def _rounds(tiles: Counts, tasks: Counts, threads: int) -> Counts:
    """Returns how many whole tiles' time passes until the last thread has finished."""
    saved_by_short_tiles = tasks - tiles
    busiest_thread = np.maximum(tiles / threads, np.ceil(tasks / threads) - saved_by_short_tiles)
    return np.maximum(busiest_thread, 1) + (LOAD_IMBALANCE if threads > 1 else 0)


def _typical_bytes(buffer: Buffer) -> int:
    return typical(buffer.size) * buffer.dtype.bytes
