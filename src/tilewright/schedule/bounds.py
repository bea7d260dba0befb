"""Bound inference: what each stage must compute where it runs, and how far each of its loops goes.

Consumers come before producers. A producer computes the hull of what its consumers read within one step of its
compute level, clipped to its shape. Loops are cut short at the end of that region, while buffers get the largest
size that the region can have.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Collection, Sequence

from tilewright.errors import ScheduleError
from tilewright.ir import polynomial, scalar
from tilewright.ir.expr import ZERO, Expr, Size, as_size, index
from tilewright.ir.indexing import Interval, interval_of, whole
from tilewright.schedule.iteration import Iteration
from tilewright.schedule.schedule import Axis, Level, Schedule, Stage

Region = tuple[Interval, ...]
MAX_FIXED_BOUND = 4096  # a larger one may be just the range of an index's type, and far above an open size


class Nest(Iteration):
    """The loops of one stage over the region that it computes."""

    def __init__(self, stage: Stage, region: Region) -> None:
        self.stage = stage
        self._roots = dict(
            zip(stage.axes + stage.reduce_axes, (*region, *map(whole, stage.compute.reduce_shape)), strict=True)
        )
        super().__init__({root: (i.extent, largest(i.extent, root.extent)) for root, i in self._roots.items()})

    def position(self) -> list[Expr]:
        """The value of each axis of the definition, spatial and then reduced, inside all the loops."""
        return [interval.first + self.value(root) for root, interval in self._roots.items()]

    def ranges(self, outer: Collection[Axis]) -> dict[Expr, Interval]:
        """What each axis of the definition covers during one step of the loops `outer`."""
        compute, found = self.stage.compute, {}
        for axis, (root, interval) in zip(compute.axes + compute.reduce_axes, self._roots.items(), strict=True):
            if not axis.is_const:
                first, last = self.covered(root, outer)
                found[axis] = Interval(interval.first + first, interval.first + last)
        return found


def largest(extent: Expr, limit: Size) -> Size:
    """A bound on an extent that is at most `limit`: a number if there is a modest one, and free of loop variables."""
    most = min(polynomial.highest(extent), index(limit).hi)
    if most > MAX_FIXED_BOUND and polynomial.at_most(extent, index(MAX_FIXED_BOUND)):
        # The simplifier has dropped a tile's size from a minimum, by a proof that only it can repeat.
        most = bisect.bisect(range(MAX_FIXED_BOUND), False, key=lambda n: polynomial.at_most(extent, index(n)))
    if most <= MAX_FIXED_BOUND:
        return max(int(most), 0)
    return as_size(scalar.minimum(int(most), limit)) if most < 2**31 else limit


def _in_whole_tiles(needed: Interval, tile: int, size: Size) -> Interval:
    first = needed.first // tile * tile
    most = largest(needed.last - first + 1, size)
    return needed if tile == 1 else Interval(first, first + scalar.ceildiv(most, tile) * tile - 1).clipped(size)


class Bounds:
    """The nest of every stage, and the region that its memory holds. Building one checks that the levels are legal."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.nests: dict[Stage, Nest] = {}
        self.stored: dict[Stage, Region] = {}
        self._paths: dict[Stage, list[Level]] = {}
        for stage in reversed(schedule.stages):
            self._paths[stage] = self._path_to(stage, stage.compute_level)
            region = self.stored[stage] = self._needed(stage, self._paths[stage])
            if stage.store_level is not None:
                self.stored[stage] = self._needed(stage, self._store_path(stage, stage.store_level))
            self.nests[stage] = Nest(stage, region)

    def loops_around(self, stage: Stage) -> list[Level]:
        """Every loop around the body of a stage, from the outermost."""
        return self._paths[stage] + [Level(stage, loop) for loop in stage.loops]

    def _path_to(self, stage: Stage, level: Level | None) -> list[Level]:
        if level is None:
            return []
        consumers = self._schedule.consumers(stage)
        around = [self.loops_around(consumer) for consumer in consumers]
        legal = [
            one
            for one in (around[0] if around else ())
            if all(one in others for others in around) and one.axis.kind != "vector"
        ]
        if level not in legal:
            raise ScheduleError(
                f"{stage} cannot be computed at {level}, which must enclose all of its consumers "
                f"{consumers} and not be vectorised; the legal levels are {legal} and the root"
            )
        return legal[: legal.index(level) + 1]

    def _store_path(self, stage: Stage, level: Level) -> list[Level]:
        path = self._paths[stage]
        last_parallel = max((n for n, one in enumerate(path) if one.axis.kind in ("parallel", "thread")), default=0)
        if level not in path[last_parallel:]:
            raise ScheduleError(
                f"{stage} cannot be stored at {level}, which must enclose where it is computed, with "
                f"no parallel loop between; the legal levels are {path[last_parallel:]}"
            )
        return path[: path.index(level) + 1]

    def _needed(self, stage: Stage, path: Sequence[Level]) -> Region:
        shape = stage.buffer.shape
        if not path:
            return tuple(map(whole, shape))
        needs: list[dict[Interval, None]] = [{} for _ in shape]
        exact = [True] * len(shape)
        for consumer in self._schedule.consumers(stage):
            ranges = self._ranges(consumer, path)
            reads = [load.args for load in consumer.compute.loads if load.value == stage.buffer]
            for n, size in enumerate(shape):
                for i in dict.fromkeys(read[n] for read in reads):
                    needs[n][interval_of(i, ranges) or whole(size)] = None
                    exact[n] &= (i.op == "var" and i.extent == size) or (i is ZERO and size == 1)
        hulls = [functools.reduce(Interval.hull, need) for need in needs]
        region = [hull if fits else hull.clipped(size) for hull, fits, size in zip(hulls, exact, shape, strict=True)]
        return tuple(map(_in_whole_tiles, region, stage.multiples, shape) if stage.multiples else region)

    def _ranges(self, consumer: Stage, path: Sequence[Level]) -> dict[Expr, Interval]:
        """What a consumer covers in one step of the last loop of `path`."""
        if len(self._paths[consumer]) > len(path):  # it runs many times in that step
            return Nest(consumer, self._needed(consumer, path)).ranges(())
        return self.nests[consumer].ranges([level.axis for level in path if level.stage is consumer])
