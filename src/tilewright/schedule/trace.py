"""Rebuilds a schedule from its steps. They may come from a file, so nothing about them is trusted."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Sequence
from typing import Literal

from tilewright.errors import ScheduleError
from tilewright.ir.kernel import Kernel
from tilewright.schedule.calls import Step
from tilewright.schedule.schedule import Axis, Schedule, Stage

__all__ = ["Step", "replay"]

MAX_STEPS = 20_000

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
    "compute_inline": (Stage.compute_inline, ()),
    "cache_read": (Stage.cache_read, ("source",)),
    "cache_write": (Stage.cache_write, ()),
    "rfactor": (Stage.rfactor, ("axis",)),
    "prefetch": (Stage.prefetch, ("stage", "stage", "axis")),
}


def replay(kernel: Kernel, steps: Sequence[Sequence[object]]) -> Schedule:
    """Takes lists for tuples, as JSON gives them. What shows only in the whole schedule is left to lowering."""
    if not isinstance(steps, list | tuple) or len(steps) > MAX_STEPS:
        raise ScheduleError(f"a schedule must be a list of at most {MAX_STEPS} steps, but is {reprlib.repr(steps)}")
    schedule = Schedule(kernel)
    for n, step in enumerate(steps):
        try:
            _take(schedule, step)
        except ScheduleError as error:
            raise ScheduleError(f"step {n}, {reprlib.repr(step)}: {error}") from None
    for stage in schedule.stages:
        _sink_vector_loop(stage)
    return schedule


def _sink_vector_loop(stage: Stage) -> None:
    """A vector loop that holds only a reduction trades places with it, so that each lane takes its own sum."""
    last = next((loop for loop in reversed(stage.loops) if not loop.is_reduction or loop.kind == "vector"), None)
    if last is not None and last.kind == "vector" and not last.is_reduction:
        stage.loops.remove(last)
        stage.loops.append(last)


def _take(schedule: Schedule, step: object) -> None:
    if not isinstance(step, list | tuple) or len(step) < 2 or not all(type(part) in (str, int) for part in step):
        raise ScheduleError("a step must list a stage, a method and its arguments, as names and whole numbers")
    name, method_name, *given = step
    if method_name not in _STEPS:
        raise ScheduleError(f"the methods are {list(_STEPS)}")
    method, parameters = _STEPS[method_name]
    if parameters not in (("axes",), ("numbers",)) and len(given) != len(parameters):
        raise ScheduleError(f"the arguments of {method_name} are {list(parameters)}")
    stage = owner = schedule[name]  # an axis belongs to the last stage that was named
    arguments: list[object] = []
    for parameter, value in zip(parameters * len(given), given, strict=False):
        if parameter == "stage":
            arguments.append(owner := schedule[value])
        else:
            arguments.append(_axis(owner, value) if parameter in ("axis", "axes") else value)
    method(stage, *arguments)


def _axis(stage: Stage, name: object) -> Axis:
    for axis in (*stage.loops, *(leaf for root in stage.axes for leaf, _ in root.leaves())):
        if axis.name == name:
            return axis
    raise ScheduleError(f"{reprlib.repr(name)} is not a loop of {stage}, whose loops are {stage.loops}")
