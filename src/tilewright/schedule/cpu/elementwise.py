"""The rule for a stage with no reduction: vectors along its last axis, a few in each step."""

from __future__ import annotations

import math

from tilewright.ir.contraction import stride
from tilewright.ir.cost import arithmetic, selectors
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import index
from tilewright.ir.integers import ceil_div
from tilewright.schedule.cpu.stage_groups import HEAVY_BODY, LIGHT_BODY, StageGroup, keep_in_registers
from tilewright.schedule.cpu.strided_weights import is_gathered, pack_strided_weights
from tilewright.schedule.schedule import Axis
from tilewright.target import Target

MAX_COPIES = 64  # of a body that is unrolled over its alternatives
TASK_ELEMENTS = 2048  # of a long row, for each parallel task
MIN_STENCIL_LOADS = 3

UnrollFactors = dict[int, int]  # from the position of an axis to how many of its steps are unrolled


def schedule_elementwise(group: StageGroup, target: Target) -> None:
    if not group.loops:
        return
    stage = group.consumer
    lanes = group.vector_lanes(target)
    factors = _selector_periods(stage.compute) or _transpose_block(stage.compute, group.sizes, lanes)
    outer, unrolled = _split_off_unrolled(group, factors)
    may_unroll_more = not unrolled and arithmetic(stage.compute.body) <= HEAVY_BODY

    width = lanes * _vectors_per_step(group, lanes) if may_unroll_more else lanes
    steps, vector = stage.split(group.loops[-1], width)
    if group.threads > 1 and (not outer or group.sizes[-1] > 2 * TASK_ELEMENTS):
        tasks, steps = stage.split(steps, TASK_ELEMENTS // width)
        outer.append(tasks)

    # Neighbouring rows of a stencil share loads.
    ends_with_rows = bool(outer) and len(group.loops) > 1 and outer[-1] is group.loops[-2]
    if may_unroll_more and ends_with_rows and len(stage.compute.loads) >= MIN_STENCIL_LOADS:
        row_count = group.choice("rows", 1, *(n for n in (2, 3, 4) if n <= group.sizes[-2]))
        if row_count > 1:
            outer[-1], rows = stage.split(outer[-1], row_count)
            unrolled.append(rows)

    stage.reorder(*outer, steps, *unrolled, vector)
    keep_in_registers(stage, [*unrolled, vector])
    group.parallelize_outermost(outer)
    pack_strided_weights(stage)


def _split_off_unrolled(group: StageGroup, factors: UnrollFactors) -> tuple[list[Axis], list[Axis]]:
    """Divides the loops of all axes but the last into those that stay loops and those that are to be unrolled."""
    stage = group.consumer
    outer: list[Axis] = []
    unrolled: list[Axis] = []
    for n, loop in enumerate(group.loops[:-1]):
        if n not in factors:
            outer.append(loop)
        elif factors[n] < group.sizes[n] or not isinstance(stage.axes[n].extent, int):
            blocks, steps = stage.split(loop, factors[n])
            outer.append(blocks)
            unrolled.append(steps)
        else:
            unrolled.append(loop)
    return outer, unrolled


def _vectors_per_step(group: StageGroup, lanes: int) -> int:
    length = group.sizes[-1]
    counts = [n for n in (2, 4) if length >= n * lanes]
    if group.is_tiled[-1]:
        # A tile is cut evenly, or the layout of a packed panel would need a division for each lane.
        counts = [n for n in counts if length % (n * lanes) == 0]
    return group.choice("vectors", *counts, 1)


def _selector_periods(compute: Compute) -> UnrollFactors:
    """Finds the outer axes that choose among formulas, and how many steps of each go through them all.

    Unrolling that many steps leaves one formula in each copy of the body.
    """
    outer_axes = compute.axes[:-1]
    periods: UnrollFactors = {}
    for selector in selectors(compute.body):
        axis = selector.args[0] if selector.op == "mod" else selector
        if axis in outer_axes and not axis.is_const and selector.hi < MAX_COPIES:
            n = outer_axes.index(axis)
            periods[n] = math.lcm(periods.get(n, 1), int(selector.hi) + 1)
    return periods if math.prod(periods.values()) <= MAX_COPIES else {}


def _transpose_block(compute: Compute, sizes: list[int], lanes: int) -> UnrollFactors:
    """Finds outer axes along which a gathered load is contiguous for a whole vector.

    Unrolling them makes a square block, which is loaded as vectors and transposed in registers.
    """
    if arithmetic(compute.body) > LIGHT_BODY:
        return {}
    for load in compute.loads:
        if not is_gathered(compute, load):
            continue
        position_by_stride = {stride(load, axis): n for n, axis in enumerate(compute.axes[:-1])}
        block: UnrollFactors = {}
        contiguous = 1  # elements of the load that the block covers so far
        while index(contiguous) in position_by_stride:
            n = position_by_stride.pop(index(contiguous))
            block[n] = min(sizes[n], ceil_div(lanes, contiguous))
            contiguous *= block[n]
            if contiguous >= lanes:
                return block
            if not isinstance(compute.shape[n], int):
                break
    return {}
