"""The default schedule of everything but contractions: vectors along whichever axis is contiguous."""

from __future__ import annotations

import math

from tilewright.ir import scalar
from tilewright.ir.contraction import is_weight, stride
from tilewright.ir.cost import arithmetic, selectors
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import ONE, ZERO, Expr
from tilewright.ir.indexing import typical
from tilewright.schedule.schedule import Axis, Stage, is_conditional
from tilewright.schedule.units import Unit, is_row_reduction
from tilewright.target import Target

INDEPENDENT_VECTORS = 4  # enough to hide the latency of an addition
LIGHT = 8  # instructions in a body that is worth unrolling
HEAVY = 40  # and in one that is not worth even a second copy
MAX_COPIES = 64
SMALL_WINDOW = 9
TASK_ELEMENTS = 2048


def schedule_vectors(unit: Unit, target: Target) -> None:
    compute = unit.anchor.compute
    lanes = target.lanes(
        max(e.dtype.bytes for e in (compute.body, *compute.loads) if e.dtype.is_float or e is compute.body)
    )
    if not compute.combiner:
        outer = _map(unit, lanes)
    elif is_row_reduction(compute):
        outer = _reduce_rows(unit, lanes)
    else:
        outer = _reduce_windows(unit, lanes, target)
    _share(unit, outer)
    for stage in dict.fromkeys((unit.anchor, unit.host)) if not is_row_reduction(compute) else ():
        pack_strided_weights(stage)


def pack_strided_weights(stage: Stage) -> None:
    """Has weights that the vectors would gather rearranged at compile time."""
    for load in stage.compute.loads if stage.axes else ():
        is_strided = stride(load, stage.compute.axes[-1]) not in (ZERO, ONE)
        if is_weight(load) and is_strided and not is_conditional(stage.compute.body, load) and len(load.sources) == 1:
            copied = scalar.product(v.extent if v.op == "var" else v for v in load.variables)
            if isinstance(copied, int) and copied <= typical(load.value.size):
                stage.cache_read(stage.compute.loads.index(load))


def _map(unit: Unit, lanes: int) -> list[Axis]:
    stage = unit.host
    if not unit.loops:
        return []
    outer, copies = list(unit.loops[:-1]), []
    periods = _periods(stage.compute.body, stage.compute.axes[:-1]) or _transposing(stage.compute, unit.sizes, lanes)
    for n, period in periods.items():
        if period < unit.sizes[n] or not isinstance(stage.axes[n].extent, int):
            outer[n], copy = stage.split(outer[n], period)
        else:
            copy = outer[n]
        copies.append(copy)
    outer = [loop for loop in outer if loop not in copies]
    width = lanes * (2 if not copies and arithmetic(stage.compute.body) <= HEAVY and unit.sizes[-1] >= 2 * lanes else 1)
    vectors, inner = stage.split(unit.loops[-1], width)
    steps = [vectors]
    if unit.threads > 1 and (not outer or unit.sizes[-1] > 2 * TASK_ELEMENTS):
        blocks, steps[0] = stage.split(vectors, TASK_ELEMENTS // width)
        outer.append(blocks)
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
    """The axis along which a load is contiguous, if that is not the last: then square blocks avoid gathers."""
    for load in compute.loads if arithmetic(compute.body) <= LIGHT else ():
        if stride(load, compute.axes[-1]) not in (None, ZERO, ONE):
            for n, axis in enumerate(compute.axes[:-1]):
                if sizes[n] >= lanes and isinstance(compute.shape[n], int) and stride(load, axis) is ONE:
                    return {n: lanes}
    return {}


def _reduce_rows(unit: Unit, lanes: int) -> list[Axis]:
    anchor = unit.anchor
    if anchor.reduce_axes:
        length = typical(anchor.compute.reduce_shape[-1])
        width = next(n for n in (INDEPENDENT_VECTORS, 2, 1) if length >= 4 * n * lanes or n == 1)
        anchor.vectorize(anchor.split(anchor.reduce_axes[-1], lanes * width)[1])
    if anchor is not unit.host and unit.loops:
        anchor.compute_at(unit.host, unit.loops[-1])
    elif anchor is not unit.host and (level := unit.host.compute_level):
        anchor.compute_at(level.stage, level.axis)
    return list(unit.loops)


def _reduce_windows(unit: Unit, lanes: int, target: Target) -> list[Axis]:
    """Several neighbouring positions at once, which share their weights and much of their input."""
    host, anchor = unit.host, unit.anchor
    last = len(unit.loops) - 1
    outer, tile, width = list(unit.loops[:-1]), {}, INDEPENDENT_VECTORS
    if last and unit.sizes[last - 1] > 1:
        length, most = unit.sizes[last - 1], target.isa.registers // 4 if target.isa.registers > 16 else 7
        count = min(range(min(most, length), 0, -1), key=lambda n: -(-length // n) * (n + 3))
        outer[-1], tile[last - 1] = host.split(outer[-1], count if isinstance(host.axes[last - 1].extent, int) else 4)
        width = max(1, INDEPENDENT_VECTORS // count)
    vectors, tile[last] = host.split(unit.loops[last], lanes * width)
    unit.finish_tile([*outer, vectors], tile, arithmetic(host.compute.body) <= LIGHT)
    taps = 1
    for axis in reversed(anchor.reduce_axes):
        taps *= axis.extent if isinstance(axis.extent, int) else MAX_COPIES
        if taps <= SMALL_WINDOW and arithmetic(anchor.compute.body) <= LIGHT:
            anchor.unroll(axis)
    return (
        outer
        if outer and unit.sizes[last] <= TASK_ELEMENTS // 4 and math.prod(unit.sizes[:-1]) > 16
        else [*outer, vectors]
    )


def _share(unit: Unit, outer: list[Axis]) -> None:
    """Makes outer loops parallel, until there are plenty of tasks."""
    tasks = 1
    for loop in outer if unit.threads > 1 else ():
        if tasks < 16 * unit.threads:
            unit.host.parallel(loop)
            tasks *= loop.extent if isinstance(loop.extent, int) else 1
