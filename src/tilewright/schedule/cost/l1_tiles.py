"""Estimates L1 tiles: finer cuts of a fusion tile along one axis, within which its last stages hand over in L1.

A softmax over a fusion tile of 64 long rows would send all 64 through L2 between one stage and the next. In L1 tiles
of 2 rows, each pair goes through all the stages while it is still in L1.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.reductions import epilogues
from tilewright.schedule.cost.fusion_tiles import CACHE_SHARE, STAGE_ENTRY_CYCLES
from tilewright.schedule.cost.register_tiles import L2_BYTES_PER_CYCLE, Counts
from tilewright.schedule.cost.stages import Region, StageModels, cold_buffers, region_bytes, regions_of, stage_models
from tilewright.target import Target

TRANSFERS_PER_MISS = 4  # of a stage's result: to fetch it, write it back and read it about twice
MAX_ALIGNED_SIZES = 32
WEIGHT_SHARE = 1 / 8  # of L2, for the weights of a stage that reads them again in each L1 tile
MAX_WORK_GROWTH = 1.01  # leaves room for rounding, but not for repeated borders


class L1Tile(NamedTuple):
    axis: int  # of the result
    size: int  # along that axis
    regions: Mapping[Buffer, tuple[int, ...]]  # of the stages that run once for each L1 tile
    saved_cycles: float  # in each fusion tile


def l1_tiles(kernel: Kernel, fusion_tile: tuple[int, ...], alignments: tuple[int, ...], target: Target) -> list[L1Tile]:
    """Returns the ways to cut a fusion tile along any axis but its last, from the one that saves most."""
    candidates = []
    for axis in range(len(fusion_tile) - 1):
        if alignments[axis] < fusion_tile[axis]:
            candidates += _l1_tiles_along(kernel, fusion_tile, axis, alignments[axis], target)
    return sorted(candidates, key=lambda tile: -tile.saved_cycles)


def _l1_tiles_along(
    kernel: Kernel, fusion_tile: tuple[int, ...], axis: int, alignment: int, target: Target
) -> list[L1Tile]:
    stages = stage_models(kernel, target)
    whole = fusion_tile[axis]
    # The first size is the fusion tile's own, which the others are compared with.
    sizes = np.array([whole, *range(alignment, min(whole, alignment * MAX_ALIGNED_SIZES), alignment)])
    counts = whole / sizes
    all_regions = regions_of(stages, (*fusion_tile[:axis], sizes, *fusion_tile[axis + 1 :]))
    regions = {buffer: all_regions[buffer] for buffer in _tileable_stages(kernel, all_regions, counts, target)}
    if not regions:
        return []
    cycles = _cycles(kernel, stages, regions, counts, target)
    extents = {
        buffer: [np.broadcast_to(extent, sizes.shape).tolist() for extent in region]
        for buffer, region in regions.items()
    }
    candidates = []
    for n in range(1, len(sizes)):
        tile_regions = {buffer: tuple(extent[n] for extent in region) for buffer, region in extents.items()}
        candidates.append(L1Tile(axis, int(sizes[n]), tile_regions, saved_cycles=cycles[0] - cycles[n]))
    return candidates


def _cycles(
    kernel: Kernel, stages: StageModels, regions: Mapping[Buffer, Region], counts: Counts, target: Target
) -> Counts:
    """Returns the time that the stages in `regions` take over a fusion tile that is cut into `counts` L1 tiles."""
    not_in_l1 = {*epilogues(kernel).values(), *kernel.results, *cold_buffers(stages)}
    footprint = sum(region_bytes(buffer, region) for buffer, region in regions.items() if buffer not in not_in_l1)
    miss_rate = np.clip(footprint / target.l1_bytes - CACHE_SHARE, 0, 1)
    miss_cycles = miss_rate * footprint * TRANSFERS_PER_MISS / L2_BYTES_PER_CYCLE
    work = sum(
        stages[buffer].cycles(region, with_packing=False) + STAGE_ENTRY_CYCLES for buffer, region in regions.items()
    )
    return (work + miss_cycles) * (counts + np.ceil(counts)) / 2  # a short last tile costs more than its share


def _tileable_stages(kernel: Kernel, regions: Mapping[Buffer, Region], counts: Counts, target: Target) -> list[Buffer]:
    """Returns the stages that can run once for each L1 tile.

    Such a stage repeats no work, its weights stay in cache, and all its consumers run in the L1 tile too.
    """
    computes = dict(kernel.stages)
    reduction_of = epilogues(kernel)
    tileable: set[Buffer] = set()
    for buffer in reversed(computes):
        if buffer in reduction_of.values():  # it goes wherever its epilogue goes
            continue
        group = {buffer, reduction_of.get(buffer, buffer)}
        weights = [source for member in group for source in computes[member].operands if source.scope == "constant"]
        weight_bytes = sum(np.max(region_bytes(source, regions[source])) for source in weights)
        elements = math.prod(regions[buffer]) * counts
        repeats_work = np.any(elements > elements[0] * MAX_WORK_GROWTH)
        consumers = {reader for reader, compute in computes.items() if buffer in compute.operands}
        if consumers <= tileable and weight_bytes <= WEIGHT_SHARE * target.l2_bytes and not repeats_work:
            tileable |= group
    return [buffer for buffer in computes if buffer in tileable]
