"""Random schedules by hand for a GPU. Lowering may refuse one, but must be right about any that it takes."""

import contextlib

from random_kernels import _place, _reshape, _restructure

from tilewright.codegen.kernels import lower_schedule
from tilewright.errors import ScheduleError
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import replay

MAX_MARKED = 40  # steps of a loop
ATTEMPTS = 30


def random_bindings(kernel, target, rng):
    for _ in range(ATTEMPTS):
        with contextlib.suppress(ScheduleError):
            lower_schedule(schedule := _attempt(kernel, rng), target)
            return schedule
    return Schedule(kernel)


def disturbed(schedule, target, rng):
    """The schedule with whichever of some blind changes to its steps are accepted."""
    for _ in range(8):
        steps, stage, other = schedule.steps, *rng.choices(schedule.stages, k=2)
        mine, theirs = ([loop.name for loop in one.loops] or [""] for one in (stage, other))
        step = rng.choice(
            [
                ("bind", rng.choice(mine), rng.choice(["thread", "thread", "block"])),
                ("pipeline", rng.randint(1, 4)),
                (rng.choice(["vectorize", "dot"]), rng.choice(mine)),
                (rng.choice(["cache_write", "compute_inline"]),),
                (rng.choice(["compute_at", "compute_at", "store_at"]), other.name, rng.choice(theirs)),
                ("reorder", *rng.sample(mine, min(len(mine), 2))),
                ("cache_read", rng.choice([other.name, 0, 1])),
            ]
        )
        steps.append((stage.name, *step))
        if rng.random() < 0.4:
            del steps[rng.randrange(len(steps))]
        elif rng.random() < 0.3 and (splits := [n for n, one in enumerate(steps) if one[1] == "split"]):
            at = rng.choice(splits)
            steps[at] = (*steps[at][:3], rng.choice([1, 2, 3, 4, 8, 16]))
        with contextlib.suppress(ScheduleError):
            lower_schedule(changed := replay(schedule.kernel, steps), target)
            schedule = changed
    return schedule


def _attempt(kernel, rng):
    schedule = Schedule(kernel)
    for stage in list(schedule.stages):
        if rng.random() < 0.4:
            with contextlib.suppress(ScheduleError):
                _stage_operands(stage, rng)
                continue
        _restructure(stage, rng)
    for stage in reversed(schedule.stages):
        is_inner = stage.buffer not in kernel.results
        around = _place(stage, rng) if is_inner else []
        _reshape(stage, rng)
        is_alone = any(level.axis.kind == "thread" for level in around)
        _mark(stage, rng, not around, not is_alone)
        if is_inner and rng.random() < 0.2:
            spatial = [leaf for axis in stage.axes for leaf, _ in axis.leaves()]
            stage.store_as(*rng.sample(spatial, len(spatial)))
        may_run_ahead = around and around[-1].axis.kind != "parallel" and not is_alone and not stage.compute.reducer
        if may_run_ahead and stage.store_level is None and rng.random() < 0.6:
            stage.pipeline(rng.randint(2, 4))
    return schedule


def _stage_operands(stage, rng):
    """Pads the stage if it is a product, and copies its operands."""
    if stage.compute.reducer and stage.buffer in stage.schedule.kernel.results:
        stage = stage.cache_write()
    with contextlib.suppress(ScheduleError):
        stage.pad(*rng.choices([1, 2, 3, 4, 8, 16], k=len(stage.loops)))
    for number in range(len(stage.compute.loads)):
        stage.cache_read(number)


def _mark(stage, rng, is_root, may_share):
    share = rng.choice([0, 0.4, 0.8]) * may_share
    for loop in stage.loops:
        is_short = isinstance(loop.extent, int) and loop.extent <= MAX_MARKED
        is_root = is_root and not loop.is_reduction and rng.random() < 0.5
        if is_root:
            stage.bind(loop, "block")
        elif is_short and loop is stage.loops[-1] and rng.random() < 0.4:
            stage.vectorize(loop)
        elif is_short and rng.random() < share:
            stage.bind(loop, "thread")
        elif is_short and rng.random() < 0.2:
            stage.unroll(loop)
