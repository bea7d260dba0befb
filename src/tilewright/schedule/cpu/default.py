"""The analytic default schedule, written with the same steps that a user has.

A kernel of several units is cut into bands, which the threads share; a lone unit shares out its own outer loops.
Within that, a contraction gets register tiles over packed panels, and anything else gets vectors. Each choice is a
knob whose first option is the analytic one, so the default is a point in the space that the tuner searches.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.ir.contraction import contraction_of
from tilewright.ir.cost import arithmetic
from tilewright.ir.definitions import Compute
from tilewright.ir.indexing import typical
from tilewright.ir.kernel import Kernel
from tilewright.ir.reductions import epilogues, is_row_reduction
from tilewright.schedule.cost.fusion_tiles import best_fusion_tile
from tilewright.schedule.cost.l1_tiles import L1Tile, l1_tiles
from tilewright.schedule.cost.stages import UNCUT, regions_of, stage_cycles, stages_of
from tilewright.schedule.cpu.rules import RULES
from tilewright.schedule.cpu.stage_groups import HEAVY, StageGroup
from tilewright.schedule.cpu.transposed_matmul import block_elements, is_transposed_a
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.schedule import Level, Schedule
from tilewright.target import Target

MIN_PARALLEL_CYCLES = 4000
MAX_L1_TILE_OPTIONS = 12
MAX_INLINED_READS = 9
PARTS_PER_THREAD = 4
TILE_VECTORS = 8  # about what one task of a reduction keeps in registers


def cpu_schedule(kernel: Kernel, target: Target, knobs: Knobs) -> Schedule:
    schedule = Schedule(kernel)
    kernel = _inline(schedule, knobs)
    cycles = sum(stage_cycles(compute, target) for _, compute in kernel.stages)
    is_dynamic = any(not isinstance(size, int) for _, compute in kernel.stages for size in compute.shape)
    is_shared = cycles >= MIN_PARALLEL_CYCLES or is_dynamic
    if target.threads > 1 and cycles < 8 * MIN_PARALLEL_CYCLES:
        is_shared = knobs.choice("parallel", (is_shared, not is_shared))
    threads = target.threads if is_shared else 1
    is_split = _split_reductions(schedule, threads, target, knobs)
    kernel = _current_kernel(schedule) if is_split else kernel
    finished = epilogues(kernel)
    groups = [
        StageGroup.whole(schedule[buffer.name], schedule[finished.get(buffer, buffer).name], knobs)
        for buffer, _ in kernel.stages
        if buffer not in finished.values()
    ]
    is_whole = len(groups) == 1 or len(kernel.results) > 1 or is_split
    if is_whole or not _cut_into_fusion_tiles(kernel, groups, target, threads, knobs):
        for group in groups:
            group.threads = threads
    for group in groups:
        rule = next(rule for rule in RULES if rule.applies(group))
        rule.apply(group, target)
    return schedule


def _inline(schedule: Schedule, knobs: Knobs) -> Kernel:
    """Offers to recompute one light stage where it is read. The passes have inlined all that plainly pays."""
    kernel = schedule.kernel
    offers: list[str | None] = [None]
    for stage in schedule.stages:
        readers = [reader.compute for reader in schedule.consumers(stage)]
        reads = sum(load.value == stage.buffer for reader in readers for load in reader.loads)
        is_light = not stage.compute.reducer and arithmetic(stage.compute.body) <= HEAVY and reads <= MAX_INLINED_READS
        if is_light and stage.buffer not in kernel.results and not any(map(contraction_of, readers)):
            offers.append(stage.name)
    if (name := knobs.choice("inline", offers)) is None:
        return kernel
    schedule[name].compute_inline()
    return _current_kernel(schedule)


def _split_reductions(schedule: Schedule, threads: int, target: Target, knobs: Knobs) -> bool:
    """Cuts each long reduction that has too few results to share out into parts, one for each task."""
    split = False
    for stage in list(schedule.stages) if threads > 1 else ():
        compute = stage.compute
        axis = next((axis for axis in stage.reduce_axes if axis.extent != 1), None)
        if axis is None or not all(isinstance(size, int) for size in (*compute.shape, axis.extent)):
            continue
        length, results = typical(axis.extent), math.prod(map(typical, compute.shape))
        tasks = results / _results_per_task(compute, target)
        most = min(length, stage_cycles(compute, target) // MIN_PARALLEL_CYCLES)
        # Parts of equal length need no guard on their reads.
        counts = [n for n in range(2, int(min(most, PARTS_PER_THREAD * threads)) + 1) if length % n == 0]
        if counts and tasks < PARTS_PER_THREAD * threads:
            options = [*counts[-1:][: tasks < threads], 1, *counts[::-1]]
            if (count := knobs.choice(f"{stage.name}.parts", options)) > 1:
                stage.rfactor(stage.split(axis, length // count)[0])
                split = True
    return split


def _results_per_task(compute: Compute, target: Target) -> int:
    if (contraction := contraction_of(compute)) and is_transposed_a(compute, contraction):
        return block_elements(compute, target)
    return 1 if is_row_reduction(compute) else TILE_VECTORS * target.lanes(compute.dtype.bytes)


def _current_kernel(schedule: Schedule) -> Kernel:
    return replace(schedule.kernel, stages=tuple((stage.buffer, stage.compute) for stage in schedule.stages))


def _cut_into_fusion_tiles(
    kernel: Kernel, groups: list[StageGroup], target: Target, threads: int, knobs: Knobs
) -> bool:
    """Returns False, having done nothing, if the best band is the whole result."""
    fusion_tile, root = best_fusion_tile(kernel, target), groups[-1]
    stage = root.consumer
    sizes = tuple(knobs.choice(f"band{n}", (size, *fusion_tile.options[n])) for n, size in enumerate(fusion_tile.sizes))
    # An open size is always cut, as it may turn out to be large, unless it is the vectors' axis.
    cut = [
        n
        for n, axis in enumerate(stage.axes)
        if sizes[n] < root.sizes[n]
        or not (isinstance(axis.extent, int) or fusion_tile.alignments[n] == UNCUT or axis is stage.axes[-1])
    ]
    if not cut:
        return False
    regions, outer = regions_of(stages_of(kernel, target), sizes), []
    for group in groups:
        group.narrow(regions[group.consumer.buffer])
    for n in cut:
        fusion_tiles, root.loops[n] = stage.split(
            stage.axes[n], -(-sizes[n] // fusion_tile.alignments[n]) * fusion_tile.alignments[n]
        )
        outer.append(fusion_tiles)
    l1_tile, inner = _choose_l1_tile(l1_tiles(kernel, sizes, fusion_tile.alignments, target), root, knobs), []
    if l1_tile is not None:
        steps, root.loops[l1_tile.axis] = stage.split(
            root.loops[l1_tile.axis], l1_tile.regions[stage.buffer][l1_tile.axis]
        )
        inner.append(steps)
    stage.reorder(*outer, *inner, *root.loops)
    for fusion_tiles in outer if threads > 1 else ():
        stage.parallel(fusion_tiles)
    for group in groups:
        if l1_tile is not None and group.consumer.buffer in l1_tile.regions:
            group.narrow(l1_tile.regions[group.consumer.buffer])
            group.fusion_tile, group.in_l1_tiles = Level(stage, outer[-1]), frozenset(l1_tile.regions)
        if group is not root:
            group.consumer.compute_at(stage, inner[-1] if group.fusion_tile else outer[-1])
    return True


def _choose_l1_tile(found: list[L1Tile], root: StageGroup, knobs: Knobs) -> L1Tile | None:
    named = {
        (l1_tile.axis, l1_tile.regions[root.consumer.buffer][l1_tile.axis]): l1_tile
        for l1_tile in found[:MAX_L1_TILE_OPTIONS]
    }
    gainful = [name for name, l1_tile in named.items() if l1_tile.gain > 0]
    chosen = knobs.choice("strip", [*gainful, None, *named])
    return None if chosen is None else named[chosen]
