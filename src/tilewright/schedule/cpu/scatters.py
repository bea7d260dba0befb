"""The rule for a scatter's updates. Each element gets its updates in order, however many threads there are.

Threads share the free axes if those are long enough. Otherwise each may take a part of a scattered axis, go through all
the indices, and apply the updates that fall in its part.
"""

from __future__ import annotations

import math
from typing import Literal

from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.ordered import Update
from tilewright.ir.ragged import tests_within_loops
from tilewright.schedule.cost.accesses import CACHE_LINE_BYTES
from tilewright.schedule.cpu.stage_groups import StageGroup
from tilewright.schedule.schedule import Axis
from tilewright.target import Target

MIN_SHARED_BYTES = 8 * CACHE_LINE_BYTES  # of an update, for each thread to take a part of it
MIN_OWNED_BYTES = 2 * CACHE_LINE_BYTES  # of an update, to repay the mispredicted test of whose it is
VECTORS_PER_STEP = 4

# What the threads share: the free axes before the first scattered one, a free axis after it, or that axis itself.
Sharing = Literal["outer", "inner", "scattered", "nothing"]


def schedule_scatter(group: StageGroup, update: Update, target: Target) -> None:
    stage = group.consumer
    first = min(update.scattered_axes, default=max(len(stage.axes) - 1, 0))
    outer = list(stage.axes[:first])
    scattered = [stage.axes[n] for n in update.scattered_axes]
    inner = [axis for axis in stage.axes[first:] if not axis.is_scattered]
    is_vector = _can_vectorize(group, update)

    sharing = group.choice("share", *_ways_to_share(group, outer, scattered, inner))
    if sharing == "inner":
        position = next(n for n, axis in enumerate(inner) if axis.extent != 1)
        parts, inner[position] = _split_among_threads(group, inner[position], target)
        outer.append(parts)
    elif sharing == "scattered":
        parts, scattered[0] = stage.split(scattered[0], nparts=group.threads)
        outer.append(parts)
    if is_vector:
        steps, vector = stage.split(inner[-1], VECTORS_PER_STEP * group.vector_lanes(target))
        inner[-1:] = [steps, vector]
        stage.vectorize(vector)
    stage.reorder(*outer, *stage.reduce_axes, *scattered, *inner)
    if sharing != "nothing":
        group.parallelize(outer)


def _can_vectorize(group: StageGroup, update: Update) -> bool:
    """Whether the last axis is free, and its steps go to neighbouring elements under one condition."""
    stage = group.consumer
    if not stage.axes or stage.axes[-1].is_scattered or stage.axes[-1].extent == 1:
        return False
    deciding = [*tests_within_loops(stage.compute), *(update.indices[n] for n in update.scattered_axes)]
    return not any(stage.compute.axes[-1] in e.variables for e in deciding)


def _ways_to_share(group: StageGroup, outer: list[Axis], scattered: list[Axis], inner: list[Axis]) -> list[Sharing]:
    """Returns the options, with the default first."""
    stage = group.consumer
    if group.threads == 1:
        return ["nothing"]
    size_of = dict(zip(stage.axes, group.sizes, strict=True))
    update_bytes = math.prod(size_of[axis] for axis in inner) * stage.buffer.dtype.bytes
    is_worthwhile: dict[Sharing, bool] = {}
    if outer:
        is_worthwhile["outer"] = math.prod(size_of[axis] for axis in outer) >= group.threads
    if any(axis.extent != 1 for axis in inner):
        is_worthwhile["inner"] = update_bytes >= MIN_SHARED_BYTES * group.threads
    if scattered and isinstance(scattered[0].extent, int) and scattered[0].extent >= group.threads:
        is_worthwhile["scattered"] = update_bytes >= MIN_OWNED_BYTES
    fallback: Sharing = "outer" if outer else "nothing"
    return [next((way for way, holds in is_worthwhile.items() if holds), fallback), *is_worthwhile, "nothing"]


def _split_among_threads(group: StageGroup, axis: Axis, target: Target) -> tuple[Axis, Axis]:
    stage = group.consumer
    size = ceil_div(max(group.sizes[stage.axes.index(axis)], 1), group.threads)
    if axis is stage.axes[-1]:
        size = round_up(size, VECTORS_PER_STEP * group.vector_lanes(target))
    return stage.split(axis, size)
