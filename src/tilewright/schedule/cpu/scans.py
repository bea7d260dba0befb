"""The rule for a scan. Each step waits for the one before, so its speed comes from running many scans side by side.

Along an outer axis, those are the lanes of vectors, over a block of columns whose states stay in L1. Along the last
axis they are a few rows, unrolled, with their states in registers.
"""

from __future__ import annotations

import math

from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.ordered import Recurrence
from tilewright.schedule.cpu.stage_groups import StageGroup
from tilewright.schedule.schedule import Axis
from tilewright.target import Target

MAX_COLUMNS = 1024  # in a block
BLOCK_COLUMNS = (32, 64, 128, 256, 512, 1024)  # offered to the tuner
ROW_COUNTS = (4, 1, 2, 8)  # four hide the latency of an addition
VECTORS_PER_STEP = 4


def schedule_scan(group: StageGroup, recurrence: Recurrence, target: Target) -> None:
    stage = group.consumer
    others = [axis for axis in stage.axes if not axis.is_ordered]
    if recurrence.axis < len(stage.axes) - 1 and stage.axes[-1].extent != 1:
        outer, inner = _across_columns(group, others, target.lanes(recurrence.state.dtype.lane_bytes))
    else:
        outer, inner = _across_rows(group, others)
    stage.reorder(*outer, stage.axes[recurrence.axis], *inner)
    group.parallelize_outermost(outer)


def _across_columns(group: StageGroup, axes: list[Axis], lanes: int) -> tuple[list[Axis], list[Axis]]:
    """Returns the loops to put outside the scan's own, and those to put inside it."""
    stage = group.consumer
    width = lanes * VECTORS_PER_STEP
    rows = math.prod(size for size, axis in zip(group.sizes, stage.axes, strict=True) if axis in axes[:-1])
    per_thread = ceil_div(group.sizes[-1], ceil_div(group.threads, max(rows, 1)))
    default = min(round_up(max(per_thread, 1), width), MAX_COLUMNS)
    blocks, columns = stage.split(axes[-1], group.choice("columns", default, *BLOCK_COLUMNS))
    steps, vector = stage.split(columns, width)
    stage.vectorize(vector)
    return [*axes[:-1], blocks], [steps, vector]


def _across_rows(group: StageGroup, axes: list[Axis]) -> tuple[list[Axis], list[Axis]]:
    stage = group.consumer
    rows = next((axis for axis in reversed(axes) if axis.extent != 1), None)
    if rows is None:
        return axes, []
    per_thread = ceil_div(group.sizes[stage.axes.index(rows)], group.threads)
    tiles, tile = stage.split(rows, group.choice("rows", *(min(n, max(per_thread, 1)) for n in ROW_COUNTS)))
    stage.unroll(tile)
    return [tiles if axis is rows else axis for axis in axes], [tile]
