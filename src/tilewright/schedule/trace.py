"""Rebuilds a schedule from its steps. They may come from a file, so nothing about them is trusted."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Sequence
from typing import Literal

from tilewright.errors import ScheduleError
from tilewright.ir.kernel import Kernel
from tilewright.schedule.calls import Step
from tilewright.schedule.schedule import Axis, Schedule, Stage

__all__ = ["Step", "replay", "take_steps"]

MAX_STEPS = 20_000

# The kinds of argument. An axis belongs to the last stage that the step has named, and a plural takes all the rest.
_Parameter = Literal["stage", "axis", "axes", "number", "numbers", "source", "name"]
_STEPS: dict[str, tuple[Callable[..., object], tuple[_Parameter, ...]]] = {
    "split": (Stage.split, ("axis", "number")),
    "fuse": (Stage.fuse, ("axes",)),
    "reorder": (Stage.reorder, ("axes",)),
    "parallel": (Stage.parallel, ("axis",)),
    "bind": (Stage.bind, ("axis", "name")),
    "pad": (Stage.pad, ("numbers",)),
    "pipeline": (Stage.pipeline, ("number",)),
    "unroll": (Stage.unroll, ("axis",)),
    "tensorize": (Stage.tensorize, ("axis",)),
    "dot": (Stage.dot, ("axis",)),
    "vectorize": (Stage.vectorize, ("axis",)),
    "compute_at": (Stage.compute_at, ("stage", "axis")),
    "store_at": (Stage.store_at, ("stage", "axis")),
    "store_as": (Stage.store_as, ("axes",)),
    "store_densely": (Stage.store_densely, ("axis",)),
    "compute_inline": (Stage.compute_inline, ()),
    "cache_read": (Stage.cache_read, ("source",)),
    "cache_factor": (Stage.cache_factor, ("number",)),
    "cache_write": (Stage.cache_write, ()),
    "rfactor": (Stage.rfactor, ("axis",)),
    "prefetch": (Stage.prefetch, ("stage", "stage", "axis")),
    "prefetch_rows": (Stage.prefetch_rows, ("source", "number")),
}


def replay(kernel: Kernel, steps: Sequence[Sequence[object]]) -> Schedule:
    """Returns the schedule that some steps make for a kernel. They may be lists, as JSON gives them, or tuples.

    Each step is checked as it is taken. A fault that shows only in the whole schedule is left to lowering.
    """
    if not isinstance(steps, list | tuple) or len(steps) > MAX_STEPS:
        raise ScheduleError(f"a schedule must be a list of at most {MAX_STEPS} steps, but is {reprlib.repr(steps)}")
    schedule = Schedule(kernel)
    take_steps(schedule, steps)
    for stage in schedule.stages:
        _sink_vector_loop(stage)
    return schedule


def take_steps(schedule: Schedule, steps: Sequence[Sequence[object]]) -> None:
    for n, step in enumerate(steps):
        try:
            _take_step(schedule, step)
        except ScheduleError as error:
            raise ScheduleError(f"step {n}, {reprlib.repr(step)}: {error}") from None


def _sink_vector_loop(stage: Stage) -> None:
    """Moves a spatial vector loop inside the plain reduction loops that it holds, so each lane takes its own sum."""
    for loop in reversed(stage.loops):
        if loop.kind == "vector" and not loop.is_reduction:
            stage.loops.remove(loop)
            stage.loops.append(loop)
            return
        if loop.kind == "vector" or not loop.is_reduction:
            return


def _take_step(schedule: Schedule, step: object) -> None:
    if not isinstance(step, list | tuple) or len(step) < 2 or not all(type(part) in (str, int) for part in step):
        raise ScheduleError("a step must list a stage, a method and its arguments, as names and whole numbers")
    stage_name, method_name, *values = step
    if method_name not in _STEPS:
        raise ScheduleError(f"the methods are {list(_STEPS)}")
    method, parameters = _STEPS[method_name]
    is_variadic = parameters in (("axes",), ("numbers",))
    if is_variadic:
        parameters *= len(values)
    elif len(values) != len(parameters):
        raise ScheduleError(f"the arguments of {method_name} are {list(parameters)}")

    stage = schedule[stage_name]
    axis_owner = stage
    arguments: list[object] = []
    for parameter, value in zip(parameters, values, strict=True):
        if parameter == "stage":
            axis_owner = schedule[value]
            arguments.append(axis_owner)
        elif parameter in ("axis", "axes"):
            arguments.append(_axis_named(axis_owner, value))
        else:
            arguments.append(value)
    method(stage, *arguments)


def _axis_named(stage: Stage, name: object) -> Axis:
    leaves = [leaf for root in stage.axes for leaf, _ in root.leaves()]
    for axis in (*stage.loops, *leaves, *stage.axes):  # a layout names the last two kinds, even once they are no loops
        if axis.name == name:
            return axis
    raise ScheduleError(f"{reprlib.repr(name)} is not a loop of {stage}, whose loops are {stage.loops}")
