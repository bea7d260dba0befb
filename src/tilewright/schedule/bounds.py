"""Bound inference: what each stage must compute where it runs, and how far each of its loops goes.

Consumers come before producers. A producer computes the hull of what its consumers read within one step of its
compute level, clipped to its shape. Loops are cut short at the end of that region, while buffers get the largest
size that the region can have.

Let `y[i] = x[i] + x[i + 2]` for 10 values of `i`, split `i` by 4, and compute `x` at the outer loop `io`. A step of
`io` covers `min(4, 10 - 4 * io)` values of `y`, so `x` computes two more than that, starting at `4 * io`. That is 6, 6
and then 4 values, and its buffer holds 6.

If `x` is stored outside `io`, it is a sliding window: each step finds the last two values of the step before still in
memory, and computes only the 4 or 2 that are new.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.errors import ScheduleError
from tilewright.ir import polynomial, scalar
from tilewright.ir.expr import TRUE, ZERO, Expr, Size
from tilewright.ir.indexing import Interval, interval_of, whole
from tilewright.ir.rewrite import substitute
from tilewright.schedule.nest import Nest, Region, largest
from tilewright.schedule.schedule import Level, Schedule, Stage


def _in_whole_tiles(needed: Interval, tile: int, size: Size) -> Interval:
    """Widens an interval of a padded stage to whole tiles."""
    if tile == 1:
        return needed
    first = needed.first // tile * tile
    most = largest(needed.last - first + 1, size)
    return Interval(first, first + scalar.ceildiv(most, tile) * tile - 1).clipped(size)


def _never_falls(e: Expr, counter: Expr) -> bool:
    """Returns whether an index plainly rises, or stays as it is, when a loop's counter rises."""
    if e is counter or counter not in e.variables:
        return True
    if e.op == "sum":
        terms = polynomial.terms(e).items()
        return all(counter not in term.variables or (n > 0 and _never_falls(term, counter)) for term, n in terms)
    if e.op == "floordiv":
        return counter not in e.args[1].variables and _never_falls(e.args[0], counter)
    is_monotonic = e.op in ("min", "max") or (e.op == "product" and all(factor.lo >= 0 for factor in e.args))
    return is_monotonic and all(_never_falls(argument, counter) for argument in e.args)


def _stays_in_range(i: Expr, size: Size) -> bool:
    """Returns whether an index is plainly within an axis, so that its interval needs no clipping."""
    return (i.op == "var" and i.extent == size) or (i is ZERO and size == 1)


class Bounds:
    """The nest of every stage, and the region that its memory holds. Building one checks that the levels are legal."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.nests: dict[Stage, Nest] = {}
        self.stored: dict[Stage, Region] = {}
        self._paths: dict[Stage, list[Level]] = {}  # the loops of other stages around each stage, from the outermost
        self._windows: dict[Stage, Region] = {}  # all that a sliding stage provides in a step, old and new
        for stage in reversed(schedule.stages):
            path = self._paths[stage] = self._compute_path(stage)
            computed = self.stored[stage] = self._region_needed(stage, path)
            if stage.store_level is not None:
                self.stored[stage] = self._region_needed(stage, self._store_path(stage, stage.store_level))
                computed = self._slide(stage, path[-1]) or computed
            self.nests[stage] = Nest(stage, computed)

    def loops_around(self, stage: Stage) -> list[Level]:
        """Returns every loop around the body of a stage, from the outermost."""
        return self._paths[stage] + [Level(stage, loop) for loop in stage.loops]

    def _compute_path(self, stage: Stage) -> list[Level]:
        """Returns the loops from the top of the kernel down to a stage's compute level."""
        level = stage.compute_level
        if level is None:
            return []
        consumers = self._schedule.consumers(stage)
        legal = [loop for loop in self._loops_around_all(consumers) if loop.axis.kind != "vector"]
        if level not in legal:
            raise ScheduleError(f"{stage} cannot be computed at {level}, {self._obstacle(stage, level, legal)}")
        return legal[: legal.index(level) + 1]

    def _obstacle(self, stage: Stage, level: Level, legal: Sequence[Level]) -> str:
        """Says why a compute level is illegal, and what to change."""
        elsewhere = f"compute {stage} at one of {legal}, or at the root" if legal else f"leave {stage} at the root"
        outside = [other for other in self._schedule.consumers(stage) if level not in self.loops_around(other)]
        if not outside or level.axis not in level.stage.loops:
            return f"which must be a loop of {level.stage} that is not vectorised: {elsewhere}"
        other = outside[-1]
        place = "the root" if other.compute_level is None else other.compute_level
        reason = f"as {other} reads it too, and is computed outside that loop, at {place}"
        if other.buffer not in self._schedule.kernel.results and level.stage in self._schedule.downstream(other):
            return f"{reason}: call {other}.compute_at({level.stage}, {level}) as well, or {elsewhere}"
        return f"{reason}: {elsewhere}"

    def _slide(self, stage: Stage, level: Level) -> Region | None:
        """Returns the part of a stage that the last step of its compute level did not leave in memory, if it can tell.

        That needs a window that moves forwards along one axis, in a loop that takes all its steps in turn.
        """
        nest = self.nests[level.stage]
        step = nest.variables[level.axis]
        outer = level.stage.loops[: level.stage.loops.index(level.axis)]
        is_for_gpu = any(loop.kind == "thread" for other in self._schedule.stages for loop in other.loops)
        if stage.store_level == level or step is ZERO or nest.guard(level.axis, outer) is not TRUE or is_for_gpu:
            return None
        window = self._region_needed(stage, self._paths[stage], whole_windows=True)
        moving = [n for n, (first, last) in enumerate(window) if step in first.variables | last.variables]
        if len(moving) != 1 or stage.multiples or any(end.sources for interval in window for end in interval):
            return None
        first, last = window[moving[0]]
        if not _never_falls(first, step):
            return None
        last_before = substitute(last, {step: scalar.maximum(step - 1, 0)})
        self._windows[stage] = window
        new = Interval(scalar.maximum(first, (last_before + 1) * scalar.minimum(step, 1)), last)
        return tuple(new if n in moving else interval for n, interval in enumerate(window))

    def _loops_around_all(self, stages: Sequence[Stage]) -> list[Level]:
        if not stages:
            return []
        first, *others = (self.loops_around(stage) for stage in stages)
        return [loop for loop in first if all(loop in other for other in others)]

    def _store_path(self, stage: Stage, level: Level) -> list[Level]:
        """Returns the loops from the top of the kernel down to a stage's store level."""
        path = self._paths[stage]
        last_parallel = max((n for n, loop in enumerate(path) if loop.axis.kind in ("parallel", "thread")), default=0)
        legal = path[last_parallel:]
        if level not in legal:
            raise ScheduleError(
                f"{stage} cannot be stored at {level}, which must enclose where it is computed, with "
                f"no parallel loop between; the legal levels are {legal}"
            )
        return path[: path.index(level) + 1]

    def _region_needed(self, stage: Stage, path: Sequence[Level], *, whole_windows: bool = False) -> Region:
        """Returns the part of a stage that its consumers read in one step of the last loop of `path`.

        With `whole_windows`, the consumers that slide at that level count as if they did not.
        """
        shape = stage.buffer.shape
        if not path:
            return tuple(map(whole, shape))
        ranges_of = {consumer: self._ranges(consumer, path) for consumer in self._schedule.consumers(stage)}
        if whole_windows:
            sliding = [
                consumer for consumer in ranges_of if consumer in self._windows and self._paths[consumer] == path
            ]
            ranges_of |= {consumer: Nest(consumer, self._windows[consumer]).ranges(outer=()) for consumer in sliding}
        region = []
        for n, size in enumerate(shape):
            if stage.axes[n].is_ordered:  # each step of a scan needs all those before it
                region.append(whole(size))
                continue
            intervals = []
            needs_clipping = False
            for consumer, ranges in ranges_of.items():
                for i in dict.fromkeys(load.args[n] for load in consumer.compute.loads if load.value == stage.buffer):
                    intervals.append(interval_of(i, ranges) or whole(size))
                    needs_clipping |= not _stays_in_range(i, size)
            hull = functools.reduce(Interval.hull, dict.fromkeys(intervals))
            if needs_clipping:
                hull = hull.clipped(size)
            region.append(_in_whole_tiles(hull, stage.multiples[n], size) if stage.multiples else hull)
        return tuple(region)

    def _ranges(self, consumer: Stage, path: Sequence[Level]) -> dict[Expr, Interval]:
        """Returns what each axis of a consumer covers in one step of the last loop of `path`."""
        if len(self._paths[consumer]) > len(path):  # it runs many times in that step
            return Nest(consumer, self._region_needed(consumer, path)).ranges(outer=())
        return self.nests[consumer].ranges([level.axis for level in path if level.stage is consumer])
