"""Describes a schedule by numbers that mean the same for any kernel, so that one cost model serves them all."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilewright.ir.cost import arithmetic
from tilewright.ir.expr import Size
from tilewright.ir.indexing import typical
from tilewright.schedule.bounds import Bounds
from tilewright.schedule.cost.accesses import access_of
from tilewright.schedule.schedule import Axis, Level, Schedule, Stage
from tilewright.target import Target

DESCRIBED_STAGES = 2  # the costliest stages get features of their own
DESCRIBED_LOOPS = 4  # and so do the innermost loops around each of them


def features_of(schedule: Schedule, target: Target) -> dict[str, float]:
    """Returns the features by name, which records store. Raises ScheduleError if the schedule's levels are illegal."""
    bounds = Bounds(schedule)
    # A stage that reads only weights runs at compile time.
    stages = [stage for stage in schedule.stages if any(b.scope != "constant" for b in stage.compute.operands)]
    stages = sorted(stages or schedule.stages, key=lambda stage: -_work(bounds, stage))
    features = _kernel_features(bounds, stages, target)
    if target.gpu:
        features |= _gpu_features(bounds, stages)
    for rank, stage in enumerate(stages[:DESCRIBED_STAGES]):
        features |= {f"{name}.{rank}": value for name, value in _stage_features(bounds, stage, target).items()}
    return {name: round(float(value), 3) for name, value in features.items()}


def _kernel_features(bounds: Bounds, stages: Sequence[Stage], target: Target) -> dict[str, float]:
    """Describes the kernel as a whole. The costliest of `stages` comes first."""
    tasks = _iterations(bounds, _of_kind("parallel", bounds.loops_around(stages[0])))
    workers = target.gpu.multiprocessors if target.gpu else target.threads
    own_loops = [[Level(stage, axis) for axis in stage.loops] for stage in stages]
    return {
        "work": _log(sum(_work(bounds, stage) for stage in stages)),
        "tasks": _log(tasks),
        "idle": 1 - tasks / (math.ceil(tasks / workers) * workers),
        "scratch": _log(sum(_region_bytes(bounds, stage) for stage in stages if stage.compute_level)),
        "stages": len(stages),
        "copies": _log(sum(_iterations(bounds, _of_kind("unrolled", loops)) for loops in own_loops)),
    }


def _gpu_features(bounds: Bounds, stages: Sequence[Stage]) -> dict[str, float]:
    thread_loops = _of_kind("thread", bounds.loops_around(stages[0]))
    return {
        "threads": _log(_iterations(bounds, thread_loops)),
        "groups": _log(_iterations(bounds, [loop for loop in thread_loops if loop.axis.is_reduction])),
        "depth": max(stage.depth for stage in stages),
        "launches": sum(stage.compute_level is None for stage in stages),
    }


def _stage_features(bounds: Bounds, stage: Stage, target: Target) -> dict[str, float]:
    """Describes a stage's register tile, and the loops just outside it."""
    loops = [loop for loop in bounds.loops_around(stage) if _extent(bounds, loop) > 1]
    own_loops = [loop for loop in loops if loop.stage is stage]
    unrolled = _of_kind("unrolled", own_loops)
    rows = _iterations(bounds, [loop for loop in unrolled if not loop.axis.is_reduction])
    vectors = _iterations(bounds, _of_kind("vector", own_loops)) / target.lanes(stage.buffer.dtype.lane_bytes)
    features = {
        "work": _log(_work(bounds, stage)),
        "rows": rows,
        "vectors": vectors,
        "registers": rows * vectors,
        "reuse": rows * vectors / (rows + vectors),
        "steps": _iterations(bounds, [loop for loop in unrolled if loop.axis.is_reduction]),
        "held": _log(_region_bytes(bounds, stage)),
        "prefetch": len(stage.prefetches),
        "reduces": len(stage.reduce_axes),
    }
    features |= _access_features(bounds, stage, target)
    innermost_first = [loop for loop in reversed(loops) if loop.axis.kind in ("serial", "parallel")]
    for number, loop in enumerate(innermost_first[:DESCRIBED_LOOPS]):
        features[f"loop{number}"] = _log(_extent(bounds, loop))
        features[f"axis{number}"] = _position(loop)
    return features


def _access_features(bounds: Bounds, stage: Stage, target: Target) -> dict[str, float]:
    """Describes how a stage's register tile reads: by what strides, and how many of its copies share each load."""
    axes = stage.axes + stage.reduce_axes
    vector = stage.loops[-1] if stage.loops and stage.loops[-1].kind == "vector" else None
    if vector is None or _root(vector) not in axes:
        return {}
    vector_axis, lanes = axes.index(_root(vector)), target.lanes(stage.buffer.dtype.lane_bytes)
    copies = [1] * len(axes)
    for loop in stage.loops:
        if loop.kind in ("unrolled", "vector") and _root(loop) in axes:
            steps = _extent(bounds, Level(stage, loop))
            copies[axes.index(_root(loop))] *= math.ceil(steps / lanes) if loop is vector else steps
    laid_out = {producer.buffer for producer in stage.schedule.producers(stage) if producer.storage}
    reads = [replace(access_of(stage.compute, load), is_packed=load.value in laid_out) for load in stage.compute.loads]
    loads = [read.footprint(copies, scaled=(vector_axis, lanes)).elements for read in reads]
    gathers = [n for n, read in zip(loads, reads, strict=True) if read.strides[vector_axis] > 1 and not read.is_packed]
    return {
        "loads": sum(loads) / math.prod(copies),
        "gathers": sum(gathers) / math.prod(copies),
        "scatters": not vector.is_reduction and vector_axis != len(stage.axes) - 1,
        "dot products": vector.is_reduction,
        "filled lanes": min(_count(bounds.nests[stage].bounds[axes[vector_axis]]) / lanes, 1),
    }


def _root(axis: Axis) -> Axis:
    while axis.parent is not None:
        axis = axis.parent
    return axis


def _of_kind(kind: str, loops: Iterable[Level]) -> list[Level]:
    return [loop for loop in loops if loop.axis.kind == kind]


def _extent(bounds: Bounds, loop: Level) -> int:
    return _count(bounds.nests[loop.stage].bounds[loop.axis])


def _iterations(bounds: Bounds, loops: Iterable[Level]) -> int:
    return math.prod(_extent(bounds, loop) for loop in loops)


def _work(bounds: Bounds, stage: Stage) -> float:
    """Returns a stage's operations. Short tiles count as whole and overlaps count each time, so waste shows."""
    return _iterations(bounds, bounds.loops_around(stage)) * (arithmetic(stage.compute.body) + 1.0)


def _region_bytes(bounds: Bounds, stage: Stage) -> int:
    """Returns the size of the region that a stage computes at a time."""
    return math.prod(_count(bounds.nests[stage].bounds[axis]) for axis in stage.axes) * stage.buffer.dtype.bytes


def _position(level: Level) -> int:
    """Returns which axis a loop walks, counting from the last in memory, or -1 for a reduction."""
    axis = _root(level.axis)
    return level.stage.axes[::-1].index(axis) if axis in level.stage.axes else -1


def _count(size: Size) -> int:
    return max(typical(size), 1)


def _log(count: float) -> float:
    return math.log2(count + 1)
