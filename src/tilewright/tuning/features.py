"""Describes a schedule by numbers that mean the same for any kernel, so that one cost model serves them all."""

from __future__ import annotations

import math

from tilewright.ir.cost import arithmetic
from tilewright.ir.expr import Size
from tilewright.ir.indexing import typical
from tilewright.schedule.bounds import Bounds
from tilewright.schedule.schedule import Axis, Level, Schedule, Stage
from tilewright.target import Target

STAGES = 2  # the heaviest ones are described one by one
LEVELS = 4  # as are the innermost loops around them


def features_of(schedule: Schedule, target: Target) -> dict[str, float]:
    """Raises ScheduleError if the schedule's levels are illegal."""
    bounds = Bounds(schedule)

    def steps(level: Level) -> int:
        return _count(bounds.nests[level.stage].bounds[level.axis])

    def work(stage: Stage) -> float:
        """Counts short tiles as whole, and repeated borders each time, so it grows with what is wasted."""
        return math.prod(map(steps, bounds.loops_around(stage))) * (arithmetic(stage.compute.body) + 1.0)

    def held(stage: Stage) -> int:
        return math.prod(_count(bounds.nests[stage].bounds[axis]) for axis in stage.axes) * stage.buffer.dtype.bytes

    running = [stage for stage in schedule.stages if any(b.scope != "constant" for b in stage.compute.operands)]
    running = sorted(running or schedule.stages, key=lambda stage: -work(stage))
    tasks = math.prod(steps(level) for level in bounds.loops_around(running[0]) if level.axis.kind == "parallel")
    workers = target.gpu.multiprocessors if target.gpu else target.threads
    found = {
        "work": _log(sum(map(work, running))),
        "tasks": _log(tasks),
        "idle": 1 - tasks / (math.ceil(tasks / workers) * workers),
        "scratch": _log(sum(held(stage) for stage in running if stage.compute_level)),
        "stages": len(running),
        "copies": _log(
            sum(math.prod(steps(Level(s, axis)) for axis in s.loops if axis.kind == "unrolled") for s in running)
        ),
    }
    if target.gpu:
        threads = [level for level in bounds.loops_around(running[0]) if level.axis.kind == "thread"]
        found |= {
            "threads": _log(math.prod(map(steps, threads))),
            "groups": _log(math.prod(steps(level) for level in threads if level.axis.is_reduction)),
            "depth": max(stage.depth for stage in running),
            "launches": sum(stage.compute_level is None for stage in running),
        }
    for rank, stage in enumerate(running[:STAGES]):
        around = [level for level in bounds.loops_around(stage) if steps(level) > 1]
        fixed = {
            (kind, reduces): math.prod(
                steps(level)
                for level in around
                if level.stage is stage and (level.axis.kind, level.axis.is_reduction) == (kind, reduces)
            )
            for kind in ("unrolled", "vector")
            for reduces in (False, True)
        }
        rows, vectors = (
            fixed["unrolled", False],
            fixed["vector", False] * fixed["vector", True] / target.lanes(stage.buffer.dtype.bytes),
        )
        own = {
            "work": _log(work(stage)),
            "rows": rows,
            "vectors": vectors,
            "registers": rows * vectors,
            "reuse": rows * vectors / (rows + vectors),
            "steps": fixed["unrolled", True],
            "held": _log(held(stage)),
            "prefetch": len(stage.prefetches),
            "reduces": len(stage.reduce_axes),
        }
        rolled = [level for level in around if level.axis.kind in ("serial", "parallel")]
        for depth, level in enumerate(rolled[::-1][:LEVELS]):
            own |= {f"loop{depth}": _log(steps(level)), f"axis{depth}": _position(level)}
        found |= {f"{name}.{rank}": value for name, value in own.items()}
    return {name: round(float(value), 3) for name, value in found.items()}


def _position(level: Level) -> int:
    """Which axis a loop walks, counting from the last in memory; -1 for a reduction."""
    axis: Axis = level.axis
    while axis.parent is not None:
        axis = axis.parent
    return level.stage.axes[::-1].index(axis) if axis in level.stage.axes else -1


def _count(size: Size) -> int:
    return max(typical(size), 1)


def _log(count: float) -> float:
    return math.log2(count + 1)
