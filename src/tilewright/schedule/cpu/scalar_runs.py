"""The rule for a ragged reduction that gathers, as a sparse product does: a plain loop for each result.

Its runs are mostly short, and vectors would read their elements one by one anyway, under masks.
"""

from __future__ import annotations

from tilewright.ir.ragged import axes_that_pick_bounds
from tilewright.schedule.cost.accesses import IRREGULAR
from tilewright.schedule.cost.tilings import best_vector_axis
from tilewright.schedule.cpu.stage_groups import StageGroup
from tilewright.schedule.cpu.tiling import space_of
from tilewright.target import Target


def gathers_along_runs(group: StageGroup, target: Target) -> bool:
    compute = group.anchor.compute
    if not axes_that_pick_bounds(compute):
        return False
    space = space_of(group, target)
    vector_axis = best_vector_axis(space)
    return any(read.strides[vector_axis] == IRREGULAR for read in space.reads)


def schedule_scalar_runs(group: StageGroup) -> None:
    group.compute_anchor_inside(group.loops)
    group.parallelize_outermost(group.loops)
