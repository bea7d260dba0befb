"""Refuses the marks on loops that cannot be honoured. Only a whole schedule shows them, as loops can be reordered."""

from __future__ import annotations

from dataclasses import replace

from tilewright.codegen.loops.ordered import check_update
from tilewright.errors import ScheduleError
from tilewright.ir.expr import TRUE, index
from tilewright.ir.ordered import is_ordered, update_of
from tilewright.schedule.bounds import Bounds
from tilewright.schedule.nest import Nest
from tilewright.schedule.schedule import Axis, Level, Schedule, Stage
from tilewright.target import Target

MAX_UNROLLED = 1024  # copies of a stage's body
MAX_UNROLLED_PRODUCT = 16
MAX_UNROLLED_ON_GPU = 4096  # where they are scalars


def check_marks(schedule: Schedule, bounds: Bounds, target: Target) -> None:
    for stage, nest in bounds.nests.items():
        _check_vectors(nest)
        _check_parallel_loops(schedule, nest)
        _check_copies(stage, bounds, target)
        _check_prefetches(stage, bounds.loops_around(stage))
        if is_ordered(stage.compute) and (update := update_of(replace(stage.compute, body=nest.body()))):
            check_update(nest, update)


def is_long_product(loop: Axis) -> bool:
    """Whether a loop is marked for an instruction that takes many steps. It stays a loop where none is used."""
    return loop.tensorization is not None and index(loop.extent).lo > MAX_UNROLLED_PRODUCT


def _check_vectors(nest: Nest) -> None:
    loops = nest.stage.loops
    for loop in (loop for loop in loops if loop.kind == "vector"):
        if loop is not loops[-1]:
            raise ScheduleError(
                f"only the innermost loop of {nest.stage} can be vectorised, which is {loops[-1]}, not {loop}"
            )
        if nest.guard(loop, loops[:-1]) is not TRUE:
            raise ScheduleError(
                f"{loop} cannot be vectorised, as it is fused from tiles that may be cut short: fuse before "
                "splitting, split by factors that divide, or vectorise the innermost loop without fusing it"
            )


def _check_parallel_loops(schedule: Schedule, nest: Nest) -> None:
    """A task is one step of the outermost loops of a stage at the root, and shares no memory with the others."""
    stage = nest.stage
    for n, loop in enumerate(stage.loops):
        if loop.kind != "parallel":
            continue
        if stage.compute_level is not None:
            raise ScheduleError(
                f"{loop} cannot be parallel, as {stage} is computed inside {stage.compute_level.stage}: make the "
                f"outermost loops around it parallel instead, or leave {stage} at the root"
            )
        outer = stage.loops[:n]
        serial = [axis for axis in outer if axis.kind != "parallel" and (axis.is_reduction or nest.bounds[axis] != 1)]
        if serial:
            raise ScheduleError(
                f"{loop} cannot be parallel inside {serial}: reorder it to be outermost, or make those parallel too"
            )
        for other in schedule.stages:
            level = other.store_level or other.compute_level
            if level and level.axis in outer:
                raise ScheduleError(
                    f"{loop} cannot be parallel, as {other} is kept at {level}, outside it: move {other} to the "
                    f"root or to one of {stage.loops[n:]}, or leave {loop} serial"
                )


def _check_copies(stage: Stage, bounds: Bounds, target: Target) -> None:
    """Counts through the loops of the stages around, too. `code_size.py` counts again, with tails."""
    limit = MAX_UNROLLED_ON_GPU if target.gpu else MAX_UNROLLED
    copies = 1.0
    for level in bounds.loops_around(stage):
        loop = level.axis
        bound = bounds.nests[level.stage].bounds[loop]
        if loop.kind in ("vector", "unrolled") and not is_long_product(loop):
            lanes = target.lanes(stage.buffer.dtype.lane_bytes) if loop.kind == "vector" and not target.gpu else 1
            copies *= max(index(bound).hi / lanes, 1)
            if copies > limit:
                raise ScheduleError(
                    f"{loop} has up to {bound} steps, too many to unroll or vectorise, as with the unrolled loops "
                    f"around it that is over {limit} copies of {stage}: split it and mark the inner part"
                )


def _check_prefetches(stage: Stage, around: list[Level]) -> None:
    for source, level in stage.prefetches:
        if level not in around or source not in stage.schedule.producers(stage):
            raise ScheduleError(f"{stage} can prefetch only what it reads, at one of the levels {around}")
