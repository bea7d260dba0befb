"""Fuses a kernel inside the loop of its last reduction, as `schedule/streaming.py` describes.

With a single query there may be too few tiles for the threads. The steps are then computed side by side, as one more
axis of a fusion tile, and a second function combines them.
"""

from __future__ import annotations

import math

from tilewright.ir.indexing import typical
from tilewright.ir.kernel import Kernel
from tilewright.ir.ragged import contraction_within_bounds
from tilewright.schedule.bounds import Bounds
from tilewright.schedule.cost.fusion_tiles import best_fusion_tile
from tilewright.schedule.cpu.elementwise import schedule_elementwise
from tilewright.schedule.cpu.fusion import axes_to_tile, choose_fusion_tile, fuse_groups, split_off_tiles
from tilewright.schedule.cpu.stage_groups import StageGroup
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.schedule import Level
from tilewright.schedule.streaming import has_few_rows
from tilewright.target import Target

TILES_PER_TASK = (4, 1, 2, 8)
ROWS_AHEAD = (16, 0, 8, 32)
ENOUGH_TASKS_PER_THREAD = 4  # with which an uneven share matters little


def stream_groups(kernel: Kernel, groups: list[StageGroup], target: Target, knobs: Knobs) -> list[StageGroup]:
    """Returns the stage groups that are left for the rules to arrange."""
    *producers, last = groups
    if (
        last.threads > 1
        and has_few_rows(kernel)
        and last.switch("split steps", default=_is_uneven(kernel, last.threads))
    ):
        return _split_steps(kernel, producers, last, target, knobs)

    result = last.consumer
    reduction = result.cache_write() if last.anchor is result else last.anchor
    best = best_fusion_tile(kernel, target)
    sizes = choose_fusion_tile(best, knobs)
    tiled_axes = axes_to_tile(last, sizes, best) or [0]
    tasks = [split_off_tiles(last, n, sizes[n]) for n in tiled_axes]
    tiles = list(tasks)
    rows = next((k for k, n in enumerate(tiled_axes) if sizes[n] > 1 and not isinstance(tasks[k].extent, int)), None)
    if rows is not None:  # they may be many, so each task takes several tiles, and packs the operands once for them
        tasks[rows], within_task = result.split(tasks[rows], last.choice("tiles per task", *TILES_PER_TASK))
        tiles = [*tasks, within_task]
        for group in producers:
            group.around_l1_tiles = Level(result, tasks[-1])
            group.in_l1_tiles = frozenset(buffer for buffer, _ in kernel.stages)
    result.reorder(*tiles, *last.loops)
    last.parallelize(tasks)
    (steps,) = reduction.reduce_axes
    reduction.compute_at(result, tiles[-1])
    reduction.reorder(steps, *reduction.axes)
    for group in producers:
        for stage in dict.fromkeys([group.consumer, group.anchor]):
            if stage is group.consumer or stage.schedule.producers(stage):  # its rule will move an anchor further in
                stage.compute_at(reduction, steps)

    finishing = StageGroup(result, result, last.loops, last.sizes, last.is_tiled, knobs)
    finishing.restrict_to(list(map(min, sizes, last.sizes)))
    combining = StageGroup.whole(reduction, reduction, knobs, threads=1)
    bounds = Bounds(result.schedule)
    for group in (*producers, combining):
        _restrict_to_its_region(group, bounds)
    schedule_elementwise(finishing, target)
    schedule_elementwise(combining, target)
    return producers


def prefetch_keys(group: StageGroup) -> None:
    """Has a product of few rows prefetch an operand whose positions are outermost, as those of a growing state are."""
    anchor = group.anchor
    product = contraction_within_bounds(anchor.compute)
    if product is None or product.right.value not in anchor.schedule.kernel.operands:
        return
    first, *others = product.right.args
    has_positions_first = any(v.op == "var" and v not in product.batch for v in first.variables)
    if has_positions_first and any(not i.variables.isdisjoint(product.batch) for i in others):
        distance = group.choice("rows ahead", *ROWS_AHEAD)
        if distance:
            anchor.prefetch_rows(product.right.value, distance)


def _restrict_to_its_region(group: StageGroup, bounds: Bounds) -> None:
    """Goes by bound inference, since a block may be longer than the whole of a dynamic axis typically is."""
    stage = group.consumer
    group.threads = 1
    for n, axis in enumerate(stage.axes):
        size = bounds.nests[stage].bounds[axis]
        if size != axis.extent:
            group.sizes[n], group.is_tiled[n] = typical(size), True


def _is_uneven(kernel: Kernel, threads: int) -> bool:
    """Whether the products that share no operand are too few to keep every thread busy."""
    product = next(filter(None, (contraction_within_bounds(compute) for _, compute in kernel.stages)))
    tasks = math.prod(typical(axis.extent) for axis in product.batch)
    return tasks % threads != 0 and tasks < ENOUGH_TASKS_PER_THREAD * threads


def _split_steps(
    kernel: Kernel, producers: list[StageGroup], last: StageGroup, target: Target, knobs: Knobs
) -> list[StageGroup]:
    partial = last.anchor.rfactor(last.anchor.reduce_axes[0])
    stages = partial.schedule.stages[: partial.schedule.stages.index(partial) + 1]
    first_part = Kernel(kernel.operands, tuple((stage.buffer, stage.compute) for stage in stages), (partial.buffer,))
    groups = [*producers, StageGroup.whole(partial, partial, knobs, last.threads)]
    fuse_groups(first_part, groups, target, knobs)
    return [*groups, last]
