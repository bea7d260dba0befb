"""The default schedule of everything but contractions: vectors along whichever axis is contiguous."""

from __future__ import annotations

import itertools
import math
import operator

from tilewright.ir import scalar
from tilewright.ir.contraction import is_weight, stride
from tilewright.ir.cost import arithmetic, gate_of, selectors
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import ONE, ZERO, Expr, index
from tilewright.ir.indexing import typical
from tilewright.ir.reductions import is_row_reduction
from tilewright.schedule.cpu.stage_groups import HEAVY, LIGHT, StageGroup
from tilewright.schedule.schedule import Axis, Stage, is_conditional
from tilewright.target import Target

INDEPENDENT_VECTORS = 4  # enough to hide the latency of an addition
GATED_VECTORS = 2  # the width of a gated stage's register tile
MAX_COPIES = 64
MAX_UNROLLED_VECTORS = 256
SMALL_WINDOW = 9
TASK_ELEMENTS = 2048


def is_elementwise(group: StageGroup) -> bool:
    return not is_reduction(group)


def is_reduction(group: StageGroup) -> bool:
    return group.anchor.compute.reducer is not None


def is_gated(group: StageGroup) -> bool:
    return gate_of(group.anchor.compute) is not None


def reduces_rows(group: StageGroup) -> bool:
    return is_row_reduction(group.anchor.compute)


def schedule_elementwise(group: StageGroup, target: Target) -> None:
    _share(group, _map(group, _lanes(group, target)))
    pack_strided_weights(group.consumer)


def schedule_gated(group: StageGroup, target: Target) -> None:
    _share(group, _reduce_gated(group, _lanes(group, target)))


def schedule_row_reduction(group: StageGroup, target: Target) -> None:
    _share(group, _reduce_rows(group, _lanes(group, target)))


def schedule_window_reduction(group: StageGroup, target: Target) -> None:
    _share(group, _reduce_windows(group, _lanes(group, target), target))
    for stage in dict.fromkeys((group.anchor, group.consumer)):
        pack_strided_weights(stage)


def _lanes(group: StageGroup, target: Target) -> int:
    """How many elements a vector holds, of the widest among the result and the floats that are read."""
    compute = group.anchor.compute
    floats = [load.dtype for load in compute.loads if load.dtype.is_float]
    return target.lanes(max(dtype.bytes for dtype in (compute.dtype, *floats)))


def pack_strided_weights(stage: Stage) -> None:
    """Has weights that the vectors would gather rearranged at compile time."""
    for load in stage.compute.loads if stage.axes else ():
        is_strided = stride(load, stage.compute.axes[-1]) not in (ZERO, ONE)
        if is_weight(load) and is_strided and not is_conditional(stage.compute.body, load) and len(load.sources) == 1:
            copied = scalar.product(v.extent if v.op == "var" else v for v in load.variables)
            if isinstance(copied, int) and copied <= typical(load.value.size):
                stage.cache_read(stage.compute.loads.index(load))


def _map(group: StageGroup, lanes: int) -> list[Axis]:
    stage = group.consumer
    if not group.loops:
        return []
    outer, copies = list(group.loops[:-1]), []
    periods = _periods(stage.compute.body, stage.compute.axes[:-1]) or _transposing(stage.compute, group.sizes, lanes)
    for n, period in periods.items():
        if period < group.sizes[n] or not isinstance(stage.axes[n].extent, int):
            outer[n], copy = stage.split(outer[n], period)
        else:
            copy = outer[n]
        copies.append(copy)
    outer = [loop for loop in outer if loop not in copies]
    is_short = not copies and arithmetic(stage.compute.body) <= HEAVY
    # A part of an axis is cut evenly, or the layout of a packed panel would need a division for each lane.
    counts = [
        n for n in (2, 4) if group.sizes[-1] >= n * lanes and not (group.is_cut[-1] and group.sizes[-1] % (n * lanes))
    ]
    width = lanes * (group.choice("vectors", *counts, 1) if is_short else 1)
    vectors, inner = stage.split(group.loops[-1], width)
    steps = [vectors]
    if group.threads > 1 and (not outer or group.sizes[-1] > 2 * TASK_ELEMENTS):
        blocks, steps[0] = stage.split(vectors, TASK_ELEMENTS // width)
        outer.append(blocks)
    if is_short and outer and len(stage.compute.loads) > 2 and len(group.loops) > 1 and outer[-1] is group.loops[-2]:
        rows = group.choice("rows", 1, *(n for n in (2, 3, 4) if n <= group.sizes[-2]))  # a stencil's rows share loads
        if rows > 1:
            outer[-1], copy = stage.split(outer[-1], rows)
            copies.append(copy)
    stage.reorder(*outer, *steps, *copies, inner)
    for copy in copies:
        stage.unroll(copy)
    stage.vectorize(inner)
    return outer


def _periods(body: Expr, axes: tuple[Expr, ...]) -> dict[int, int]:
    """The axes that choose among formulas, each with how many steps go through them all."""
    found: dict[int, int] = {}
    for selector in selectors(body):
        axis = selector.args[0] if selector.op == "mod" else selector
        if axis in axes and not axis.is_const and selector.hi < MAX_COPIES:
            found[axes.index(axis)] = math.lcm(found.get(axes.index(axis), 1), int(selector.hi) + 1)
    return dict(sorted(found.items())) if math.prod(found.values()) <= MAX_COPIES else {}


def _transposing(compute: Compute, sizes: list[int], lanes: int) -> dict[int, int]:
    """The axes along which a load is contiguous, if that is not the last: then square blocks avoid gathers."""
    for load in compute.loads if arithmetic(compute.body) <= LIGHT else ():
        steps = {stride(load, axis): n for n, axis in enumerate(compute.axes[:-1]) if isinstance(compute.shape[n], int)}
        is_gathered = stride(load, compute.axes[-1]) not in (ZERO, ONE) and len(load.sources) == 1
        block: dict[int, int] = {}
        while is_gathered and (n := steps.pop(index(math.prod(block.values())), None)) is not None:
            block[n] = min(sizes[n], -(-lanes // math.prod(block.values())))
            if math.prod(block.values()) >= lanes:
                return dict(sorted(block.items()))
    return {}


def _reduce_rows(group: StageGroup, lanes: int) -> list[Axis]:
    anchor = group.anchor
    if anchor.reduce_axes:
        length = typical(anchor.compute.reduce_shape[-1])
        width = next(n for n in (INDEPENDENT_VECTORS, 2, 1) if length >= 4 * n * lanes or n == 1)
        width = group.choice("vectors", width, *(n for n in (1, 2, 4, 8) if length >= n * lanes))
        anchor.vectorize(anchor.split(anchor.reduce_axes[-1], lanes * width)[1])
    if anchor is not group.consumer and group.loops:
        anchor.compute_at(group.consumer, group.loops[-1])
    elif anchor is not group.consumer and (level := group.consumer.compute_level):
        anchor.compute_at(level.stage, level.axis)
    return list(group.loops)


def _reduce_windows(group: StageGroup, lanes: int, target: Target) -> list[Axis]:
    """Several neighbouring positions at once, which share their weights and much of their input."""
    consumer, anchor = group.consumer, group.anchor
    last = len(group.loops) - 1
    outer, tile, count = list(group.loops[:-1]), {}, 1
    if last and group.sizes[last - 1] > 1:
        length, most = group.sizes[last - 1], target.isa.registers // 4 if target.isa.registers > 16 else 7
        count = min(range(min(most, length), 0, -1), key=lambda n: -(-length // n) * (n + 3))
        is_fixed = isinstance(consumer.axes[last - 1].extent, int)
        count = group.choice("rows", count if is_fixed else 4, *range(1, min(length, 14 if is_fixed else 6) + 1))
        outer[-1], tile[last - 1] = consumer.split(outer[-1], count)
    fitting = [
        n for n in (1, 2, 3, 4, 6, 8) if (n - 1) * lanes < group.sizes[last] and (count + 1) * n < target.isa.registers
    ]
    width = group.choice("vectors", max(1, INDEPENDENT_VECTORS // count), *fitting)
    vectors, tile[last] = consumer.split(group.loops[last], lanes * width)
    loops = [*outer, vectors]
    if outer and group.sizes[last] > lanes * width and group.switch("vectors outside rows", False):
        loops[-2:] = vectors, outer[-1]
    group.finish_tile(loops, tile)
    if arithmetic(anchor.compute.body) <= LIGHT:
        _unroll_window(group, MAX_UNROLLED_VECTORS // (count * width))
    is_wide = not outer or group.sizes[last] > TASK_ELEMENTS // 4 or math.prod(group.sizes[:-1]) <= 16
    return loops if is_wide or loops[-1] is not vectors else outer


def _reduce_gated(group: StageGroup, lanes: int) -> list[Axis]:
    """One small register tile, within which the gate is the same. It seldom runs, so short code matters most."""
    compute = group.anchor.compute
    gate = gate_of(compute)
    assert gate is not None
    *outer, last = group.loops
    tile: dict[int, Axis] = {}
    if outer and compute.axes[-2] not in gate.variables:
        outer[-1], tile[len(outer) - 1] = group.consumer.split(outer[-1], INDEPENDENT_VECTORS)
    vectors, tile[len(outer)] = group.consumer.split(last, lanes * GATED_VECTORS)
    group.finish_tile([*outer, vectors], tile)
    return outer


def _unroll_window(group: StageGroup, most_copies: int) -> None:
    inner_first = group.anchor.reduce_axes[::-1]
    sizes = (max(axis.extent, 1) if isinstance(axis.extent, int) else 2 * MAX_UNROLLED_VECTORS for axis in inner_first)
    taps = list(itertools.accumulate(sizes, operator.mul))
    possible = sum(count <= max(most_copies, SMALL_WINDOW) for count in taps)
    unrolled = group.choice("unrolled taps", sum(count <= SMALL_WINDOW for count in taps), *range(possible + 1))
    for axis in inner_first[:unrolled]:
        group.anchor.unroll(axis)
    group.unroll_reduction(most_copies)


def _share(group: StageGroup, outer: list[Axis]) -> None:
    """Makes outer loops parallel, until there are plenty of tasks."""
    if group.threads > 1 and outer:
        sizes = (loop.extent if isinstance(loop.extent, int) else 1 for loop in outer[:-1])
        enough = 1 + sum(tasks < 16 * group.threads for tasks in itertools.accumulate(sizes, operator.mul))
        for loop in outer[: group.choice("parallel loops", enough, *range(1, len(outer) + 1))]:
            group.consumer.parallel(loop)
