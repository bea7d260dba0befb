"""Chooses how to cut a kernel's result into bands, each of which one task takes through all the stages.

Small bands keep the stages' results in cache and the threads even. They also repeat the work on their borders, and
read the weights again. The estimate of cycles that weighs these up also decides which stages share a kernel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tilewright.ir.indexing import typical
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.reductions import epilogues
from tilewright.schedule.cost.register_tiles import Counts
from tilewright.schedule.cost.stages import Region, Stages, cold_buffers, regions_of, stages_of, tile_alignments
from tilewright.target import Target

LAUNCH_CYCLES = 4000
TASK_CYCLES = 60
NEAR_BYTES_PER_CYCLE = 32  # for one core, from its second-level cache
FAR_BYTES_PER_CYCLE = 8  # from the shared cache or another core
MEMORY_BYTES_PER_CYCLE = 5
SHARED_CACHE_BYTES = 8 << 20  # the largest tensor that is likely to stay in the shared cache, beside its neighbours
SPILLED_BYTES_PER_CYCLE = 3  # for a larger one, which is written to memory too, and which nothing prefetches
RUN_START_BYTES = 128  # what each run of a partial row wastes, before the processor sees where it is going
CACHE_SHARE = 0.6
UNEVENNESS = 0.25  # of a band: how long the other threads wait for the last
MAX_CANDIDATES = 4000


class FusionTile(NamedTuple):
    sizes: tuple[int, ...]  # along each axis of the result
    options: tuple[tuple[int, ...], ...]  # the sizes that were weighed for each
    alignments: tuple[int, ...]
    cycles: float  # for the whole kernel, on all threads


@functools.lru_cache(maxsize=1024)
def best_fusion_tile(kernel: Kernel, target: Target) -> FusionTile:
    """Estimates every way of cutting at once, as arrays with a dimension for each axis of the result."""
    stages, (result,) = stages_of(kernel, target), kernel.results
    alignments = tile_alignments(stages)
    choices = [_sizes(typical(size), alignment) for size, alignment in zip(result.shape, alignments, strict=True)]
    for sizes, size in zip(choices[:-1], result.shape, strict=False):
        if not isinstance(size, int) and len(sizes) > 1:  # an open size may be large, so count on cutting it
            del sizes[0]
    while math.prod(map(len, choices)) > MAX_CANDIDATES:
        longest = max(choices, key=len)
        del longest[1::2]
    cycles = _cycles(kernel, stages, regions_of(stages, np.ix_(*choices)), target)
    cycles = np.broadcast_to(cycles, tuple(map(len, choices)))
    best = np.unravel_index(cycles.argmin(), cycles.shape)
    chosen = tuple(sizes[at] for sizes, at in zip(choices, best, strict=True))
    return FusionTile(chosen, tuple(map(tuple, choices)), tuple(alignments), float(cycles[best]))


def _cycles(kernel: Kernel, stages: Stages, regions: Mapping[Buffer, Region], target: Target) -> Counts:
    (result,) = kernel.results
    cuts = [max(typical(extent), 1) / size for extent, size in zip(result.shape, regions[result], strict=True)]
    tasks, fusion_tiles = math.prod(map(np.ceil, cuts)), math.prod(cuts)  # the latter counts a short band as a fraction
    uncached = {*epilogues(kernel).values(), *cold_buffers(stages)}
    footprints = {b: math.prod(region) * b.dtype.bytes for b, region in regions.items() if b not in uncached}
    cache = CACHE_SHARE * target.l2_bytes
    inner = [buffer for buffer in footprints if buffer in stages and buffer != result]
    # A stage's memory is in use only while it is written and read.
    busiest = functools.reduce(
        np.maximum,
        (
            sum(footprints.get(b, 0) for b in (buffer, *stage.reads) if b.scope != "constant")
            for buffer, stage in stages.items()
        ),
    )
    pressure = np.clip((busiest + sum(footprints[b] for b in inner)) / (2 * cache) - 0.5, 0, 1)
    are_weights_kept = sum(footprints.values()) <= cache
    weights: Counts = 0.0
    traffic: Counts = 0.0
    for buffer, size in footprints.items():
        total = typical(buffer.size) * buffer.dtype.bytes
        if buffer.scope == "constant":  # read from memory once, and again from the shared cache if they were evicted
            first = np.minimum(size, total / fusion_tiles)
            again = np.where(are_weights_kept & (size == total), np.minimum(1, (target.threads - 1) / tasks), 1)
            weights = weights + first / MEMORY_BYTES_PER_CYCLE + (size - first) * again / FAR_BYTES_PER_CYCLE
        elif buffer in inner:
            traffic = traffic + 2 * size * (0.3 / NEAR_BYTES_PER_CYCLE + pressure / FAR_BYTES_PER_CYCLE)
        else:  # neighbouring kernels mostly share out whole rows, so only those are likely to be on the right core
            is_whole_rows = regions[buffer][-1] == typical(buffer.shape[-1]) if buffer.shape else True
            nearness = np.where(is_whole_rows, 0.6, 0.3) * (2 * total <= cache * target.threads)
            run = np.maximum(regions[buffer][-1] * buffer.dtype.bytes, 1) if buffer.shape else 1
            far = (1 - nearness) * np.where(is_whole_rows, 1, 1 + RUN_START_BYTES / run)
            rate = FAR_BYTES_PER_CYCLE if total <= SHARED_CACHE_BYTES else SPILLED_BYTES_PER_CYCLE
            traffic = traffic + size * (nearness / NEAR_BYTES_PER_CYCLE + far / rate)
    work = sum(stage.cycles(regions[buffer]) + TASK_CYCLES for buffer, stage in stages.items())
    per_tile = np.maximum(work, weights) + 0.4 * np.minimum(work, weights) + traffic  # prefetching is not free
    rounds = np.maximum(fusion_tiles / target.threads, np.ceil(tasks / target.threads) - (tasks - fusion_tiles))
    return per_tile * (np.maximum(rounds, 1) + UNEVENNESS * (target.threads > 1)) + LAUNCH_CYCLES


def _sizes(extent: int, alignment: int) -> list[int]:
    """Band sizes from the whole extent down: every even cut into a few pieces, and fewer of the finer ones."""
    sizes, count = [max(extent, 1)], 2
    while alignment < sizes[-1]:
        size = -(-extent // (count * alignment)) * alignment
        sizes += [size] if size < sizes[-1] else []
        count += 1 if count < 16 else count // 4
    return sizes
