"""The loops of one stage over the region that it computes.

A reduction's loops cover its whole axes, unless it is ragged. Take `y[i] = sum of x[k] for k <= i`, in tiles of 4 rows:

    with i outside k, the loop over k takes i + 1 steps, and the condition is settled
    with a tile's rows inside k, it takes as many steps as the tile's last row needs, and the condition stays
"""

from __future__ import annotations

import bisect
from collections.abc import Collection

from tilewright.ir import polynomial, scalar
from tilewright.ir.conditions import conjuncts, room_of
from tilewright.ir.expr import FALSE, TRUE, ZERO, Expr, Size, as_size, index, walk
from tilewright.ir.indexing import Interval, interval_of, whole
from tilewright.ir.ordered import recurrence_of
from tilewright.ir.ragged import narrowed, ragged_axes
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.upper_bounds import upper_bound
from tilewright.schedule.iteration import Iteration
from tilewright.schedule.schedule import Axis, Stage

Region = tuple[Interval, ...]
MAX_FIXED_BOUND = 4096  # a larger one may be just the range of an index's type, and far above a dynamic size
MAX_USEFUL_BOUND = 2**31  # from here on, a bound says nothing that the axis's own size does not


class Nest(Iteration):
    def __init__(self, stage: Stage, region: Region) -> None:
        compute = stage.compute
        self.stage = stage
        self.region = region
        roots = stage.axes + stage.reduce_axes
        self._axes = dict(zip(roots, compute.axes + compute.reduce_axes, strict=True))  # in the definition
        self._intervals = dict(zip(roots, (*region, *map(whole, compute.reduce_shape)), strict=True))
        recurrence = recurrence_of(compute)
        self._reversed = stage.axes[recurrence.axis] if recurrence and recurrence.is_reversed else None
        self._loops_before: dict[Axis, list[Axis]] = {}  # of each ragged axis, whose interval may depend on them
        self._settled: list[Expr] = []
        self._lay_out_loops()
        ragged = [root for root, axis in self._axes.items() if axis in ragged_axes(compute)]
        for root in sorted(ragged, key=self._first_loop):
            self._narrow(root)

    def position(self) -> list[Expr]:
        """Returns the value of each axis of the definition, spatial and then reduced, inside all the loops."""
        return [
            interval.last - self.value(root) if root is self._reversed else interval.first + self.value(root)
            for root, interval in self._intervals.items()
        ]

    def ranges(self, outer: Collection[Axis]) -> dict[Expr, Interval]:
        """Returns what each axis of the definition covers during one step of the loops `outer`."""
        not_begun = [root for root, before in self._loops_before.items() if not all(loop in outer for loop in before)]
        ranges = {}
        for root, axis in self._axes.items():
            if root in not_begun:
                ranges[axis] = whole(root.extent)
            elif not axis.is_const:
                start, end = self._intervals[root]
                first, last = self.covered(root, outer)
                is_reversed = root is self._reversed
                ranges[axis] = (
                    Interval(end - last, end - first) if is_reversed else Interval(start + first, start + last)
                )
        for axis in map(self._axes.__getitem__, not_begun):
            ranges[axis] = narrowed(self.stage.compute, axis, ranges, self._can_read).interval
        return ranges

    def body(self) -> Expr:
        """Returns the stage's formula, without the outermost conditions that its loops make sure of."""
        body = self.stage.compute.body
        settled = self._settled + [e for e in walk(body) if e.op == "optional"]
        if body.op == "select" and self.stage.compute_level is not None:
            settled += filter(self._always_holds, conjuncts(body.args[0]))
        known = {c.args[0] if c.op == "not" else c: FALSE if c.op == "not" else TRUE for c in settled}
        return Rewriter(known)(body)

    def _lay_out_loops(self) -> None:
        intervals = self._intervals.items()
        super().__init__(
            {root: (interval.extent, largest(interval.extent, root.extent)) for root, interval in intervals}
        )

    def _first_loop(self, root: Axis) -> int:
        return min(map(self.stage.loops.index, root.loops()))

    def _narrow(self, root: Axis) -> None:
        before = self.stage.loops[: self._first_loop(root)]
        interval, settled = narrowed(self.stage.compute, self._axes[root], self.ranges(before), self._can_read)
        self._intervals[root] = interval
        self._loops_before[root] = before
        self._settled += settled
        self._lay_out_loops()

    def _can_read(self, load: Expr) -> bool:
        """Whether a load finds its element at any level, and at the indices that it has."""
        source = next((stage for stage in self.stage.schedule.stages if stage.buffer == load.value), None)
        if source is None:
            return True
        return source.compute_level is None and source.storage is None and not source.is_packing

    def _always_holds(self, condition: Expr) -> bool:
        room = None if condition.sources else room_of(condition)
        hull = None if room is None else interval_of(room, self.ranges(outer=()))
        return hull is not None and polynomial.at_most(ZERO, hull.first)


def largest(extent: Expr, limit: Size) -> Size:
    """Returns a bound on an extent that is at most `limit`. It has no loop variables, and is a number if it can be."""
    most = min(polynomial.highest(extent), index(limit).hi)
    if most > MAX_FIXED_BOUND and polynomial.at_most(extent, index(MAX_FIXED_BOUND)):
        # The simplifier has dropped a tile's size from a minimum, by a proof that only it can repeat.
        most = _least_provable_bound(extent)
    if most <= MAX_FIXED_BOUND:
        return max(int(most), 0)
    if most < MAX_USEFUL_BOUND:
        return as_size(scalar.minimum(int(most), limit))
    formula = None if extent is index(limit) else upper_bound(extent)
    return limit if formula is None else as_size(scalar.minimum(scalar.maximum(formula, 0), limit))


def _least_provable_bound(extent: Expr) -> int:
    """Searches for the first number that the simplifier can prove to be at least an extent."""
    return bisect.bisect_left(range(MAX_FIXED_BOUND), x=True, key=lambda n: polynomial.at_most(extent, index(n)))
