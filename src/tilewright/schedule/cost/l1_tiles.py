"""Cuts a band finer along one axis, so that its last stages hand over their results in the first cache."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.reductions import epilogues
from tilewright.schedule.cost.fusion_tiles import CACHE_SHARE, NEAR_BYTES_PER_CYCLE, TASK_CYCLES
from tilewright.schedule.cost.register_tiles import Counts
from tilewright.schedule.cost.stages import Region, Stages, cold_buffers, regions_of, stages_of
from tilewright.target import Target

PASSES = 4  # over a stage's result: to fetch it, write it back and read it about twice
MAX_ALIGNED_SIZES = 32


class L1Tile(NamedTuple):
    axis: int
    regions: Mapping[Buffer, tuple[int, ...]]  # of the stages that go strip by strip
    gain: float  # in cycles for each band


def l1_tiles(kernel: Kernel, fusion_tile: tuple[int, ...], alignments: tuple[int, ...], target: Target) -> list[L1Tile]:
    """The ways to cut a band, the most gainful first."""
    stages, found = stages_of(kernel, target), []
    for axis, (size, alignment) in enumerate(zip(fusion_tile[:-1], alignments, strict=False)):
        if alignment < size:
            sizes = np.array([size, *range(alignment, min(size, alignment * MAX_ALIGNED_SIZES), alignment)])
            regions = regions_of(stages, (*fusion_tile[:axis], sizes, *fusion_tile[axis + 1 :]))
            members = _followers(kernel, regions, size / sizes, target)
            cycles = _cycles(kernel, stages, {b: regions[b] for b in members}, size / sizes, target)
            spread = {b: [np.broadcast_to(n, sizes.shape).tolist() for n in regions[b]] for b in members}
            found += [
                L1Tile(axis, {b: tuple(n[at] for n in region) for b, region in spread.items()}, cycles[0] - cycles[at])
                for at in range(1, len(sizes) if members else 0)
            ]
    return sorted(found, key=lambda l1_tile: -l1_tile.gain)


def _cycles(kernel: Kernel, stages: Stages, regions: Mapping[Buffer, Region], counts: Counts, target: Target) -> Counts:
    elsewhere = {*epilogues(kernel).values(), *kernel.results, *cold_buffers(stages)}
    footprint = sum(math.prod(region) * b.dtype.bytes for b, region in regions.items() if b not in elsewhere)
    misses = np.clip(footprint / target.l1_bytes - CACHE_SHARE, 0, 1) * footprint * PASSES / NEAR_BYTES_PER_CYCLE
    work = sum(stages[b].cycles(region, packs=False) + TASK_CYCLES for b, region in regions.items())
    return (work + misses) * (counts + np.ceil(counts)) / 2  # a short last strip costs more than its share


def _followers(kernel: Kernel, regions: Mapping[Buffer, Region], counts: Counts, target: Target) -> list[Buffer]:
    """The stages that can go strip by strip, as they repeat no work and their weights stay in cache."""
    computes, finished = dict(kernel.stages), epilogues(kernel)
    members: set[Buffer] = set()
    for buffer in reversed(computes):
        group = {buffer, finished.get(buffer, buffer)}
        work = math.prod(regions[buffer]) * counts
        weights = [b for member in group for b in computes[member].operands if b.scope == "constant"]
        is_light = sum(np.max(math.prod(regions[b])) * b.dtype.bytes for b in weights) <= target.l2_bytes / 8
        is_private = all(reader in members for reader in computes if buffer in computes[reader].operands)
        if buffer not in finished.values() and is_private and is_light and np.all(work <= work[0] * 1.01):
            members |= group
    return [buffer for buffer in computes if buffer in members]
