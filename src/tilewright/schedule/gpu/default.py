"""The default schedule for a GPU.

A kernel of several stage groups is fused into one launch if `fusion.py` finds a block tile for it. Otherwise each stage
group is a launch, which one of the rules in `rules.py` schedules. Each choice is a knob whose first option is the
analytic one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.reductions import epilogues
from tilewright.schedule.gpu.block_matmul import MMA_ROWS, schedule_block_matmul
from tilewright.schedule.gpu.fusion import BlockTile, block_tiles_of, feeders_in, stage_group_count
from tilewright.schedule.gpu.matmul import matmul_axes, matmul_problem
from tilewright.schedule.gpu.rules import RULES
from tilewright.schedule.gpu.spreading import (
    reduction_extent,
    spread,
    spread_elements,
    spread_over_blocks,
    spread_reduction,
)
from tilewright.schedule.gpu.stage_groups import FULL_BLOCK_THREADS, GpuKnobs, GpuStageGroup
from tilewright.schedule.gpu.tiles import has_tile
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.schedule import Level, Schedule, Stage
from tilewright.schedule.streaming import streamed_reduction
from tilewright.target import Gpu

ELEMENTS_PER_THREAD = 4  # of the largest stage of a fused kernel


def gpu_schedule(kernel: Kernel, gpu: Gpu, knobs: Knobs) -> Schedule:
    schedule = Schedule(kernel)
    feeders = feeders_in(kernel)
    block_tiles = block_tiles_of(kernel, gpu) if stage_group_count(kernel) > 1 else []
    if block_tiles:
        chosen = knobs.choice("band", range(len(block_tiles)))  # tuning records store this name
        _schedule_fused(schedule, block_tiles[chosen], GpuKnobs(knobs, gpu), feeders)
    else:
        _schedule_each_group(schedule, GpuKnobs(knobs, gpu), feeders)
    for stage in list(schedule.stages):
        if stage.buffer in feeders:  # its matmul got no tile, and so no copy to compute it in
            stage.compute_inline()
    return schedule


def _schedule_each_group(schedule: Schedule, knobs: GpuKnobs, feeders: Sequence[Buffer]) -> None:
    reduction_of = epilogues(schedule.kernel)
    for buffer, _ in schedule.kernel.stages:
        if buffer in reduction_of.values() or buffer in feeders:
            continue
        anchor = reduction_of.get(buffer, buffer)
        group = GpuStageGroup(schedule[buffer.name], schedule[anchor.name], knobs, feeders)
        rule = next(rule for rule in RULES if rule.applies(group))
        rule.apply(group)


def _schedule_fused(schedule: Schedule, block_tile: BlockTile, knobs: GpuKnobs, feeders: Sequence[Buffer]) -> None:
    """Has each block take one tile of the last stage through all the stages, with their values in shared memory."""
    for buffer in block_tile.inlined:
        schedule[buffer.name].compute_inline()
    regions = {stage: block_tile.regions[stage.buffer] for stage in schedule.stages if stage.buffer not in feeders}
    last = schedule.stages[-1]
    streamed = next((stage for stage in regions if stage.buffer == streamed_reduction(schedule.kernel)), None)
    if last.compute.reducer:
        worker = last.cache_write()
        regions[worker] = regions[last]
        streamed = worker if streamed is last else streamed

    matmul_count = sum(matmul_axes(stage.compute) is not None for stage in regions)
    if matmul_count:
        wanted_threads = FULL_BLOCK_THREADS
    else:
        largest = max(math.prod(region) * reduction_extent(stage.compute) for stage, region in regions.items())
        wanted_threads = largest // ELEMENTS_PER_THREAD
    threads = knobs.block_threads(last, wanted_threads)
    level = Level(last, spread_over_blocks(last, block_tile.sizes, regions.pop(last), threads))
    if streamed is not None:  # each thread keeps its part of the tile in registers, from one step to the next
        streamed.compute_at(level.stage, level.axis)
        spread(streamed, streamed.axes, regions.pop(streamed), threads, around=streamed.reduce_axes)
        level = Level(streamed, streamed.reduce_axes[0])

    bytes_per_matmul = (knobs.gpu.shared_bytes - block_tile.shared_bytes) // max(matmul_count, 1)
    for stage, region in regions.items():
        stage.compute_at(level.stage, level.axis)
        _schedule_in_block(stage, region, threads, bytes_per_matmul, knobs, feeders)


def _schedule_in_block(
    stage: Stage, region: Sequence[int], threads: int, shared_bytes: int, knobs: GpuKnobs, feeders: Sequence[Buffer]
) -> None:
    """Spreads a region of a fused stage over the block's threads. A matmul may use `shared_bytes` for its tiles."""
    if axes := matmul_axes(stage.compute):
        problem = matmul_problem(stage.compute, axes, region, knobs.gpu)
        tensor_cores = problem.has_tensor_cores and problem.rows >= MMA_ROWS
        problem = problem._replace(shared_bytes=shared_bytes, fused_threads=threads, has_tensor_cores=tensor_cores)
        if has_tile(problem, knobs.gpu):
            tile = knobs.matmul_tile(stage, problem)
            schedule_block_matmul(stage, axes, tile, threads, feeders, tensor_cores=tensor_cores)
            return
    if stage.compute.reducer:
        spread_reduction(stage, region, threads)
    else:
        spread_elements(stage, stage.axes, region, threads)
