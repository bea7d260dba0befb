"""How a stage's loops step through its axes: how far each loop goes, and which part of an axis a step covers.

A member of a fused loop counts as a loop of its own, entered once the whole of the fused loop is. It has a variable,
whose tight range serves the simplifier until it is replaced by a digit of the fused loop's value.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tilewright.ir import polynomial, scalar
from tilewright.ir.expr import TRUE, ZERO, Expr, Size, as_size, index, variable
from tilewright.ir.indexing import Interval, interval_of, unflatten, whole
from tilewright.ir.rewrite import Rewriter
from tilewright.schedule.axes import Axis


class Iteration:
    """Given an extent for each axis, and a bound on it. Throughout, `outer` are the loops that have been entered."""

    def __init__(self, roots: Mapping[Axis, tuple[Expr, Size]]) -> None:
        self.bounds: dict[Axis, Size] = {}  # the most that each extent can be, in terms of sizes alone
        self.variables: dict[Axis, Expr] = {}
        self._extents: dict[Axis, Expr] = {}
        self._fusions: list[Axis] = []  # each after those that it is made from
        for root, (extent, bound) in roots.items():
            self._measure(root, extent, bound)
        digits: dict[Expr, Expr] = {}
        for fusion in reversed(self._fusions):
            value = Rewriter(digits)(self._reached(fusion, self.variables))
            for member, digit in zip(fusion.members, self._digits(fusion, value), strict=True):
                if self.variables[member] is not ZERO:
                    digits[self.variables[member]] = digit
        self._resolved = Rewriter(digits)

    def value(self, axis: Axis) -> Expr:
        """Inside all the loops."""
        return self._resolved(self._reached(axis, self.variables))

    def extent(self, loop: Axis, outer: Collection[Axis]) -> Expr:
        """How many steps a loop takes: as many as keep each axis that it is part of in range."""
        return self._resolved(self._steps(loop, self._entered(outer)))

    def guard(self, loop: Axis, outer: Collection[Axis]) -> Expr:
        """Whether a step of a loop is a real one. A fused loop cannot be cut short, so it skips the ends of tiles."""
        entered, conditions = [*self._entered(outer), loop], []
        for member in self._entered(entered)[len(entered) :]:
            steps = self._steps(member, entered)
            if steps is not self._extents[member] and not polynomial.at_most(self._radix(member), steps):
                conditions.append(self.variables[member] < steps)
            entered.append(member)
        return self._resolved(scalar.all_of(conditions)) if conditions else TRUE

    def covered(self, axis: Axis, outer: Collection[Axis]) -> Interval:
        """A hull of the values that an axis takes during one step."""
        return Interval(*map(self._resolved, self._covered(axis, self._entered(outer))))

    def _measure(self, axis: Axis, extent: Expr, bound: Size) -> None:
        self._extents[axis], self.bounds[axis] = extent, bound
        if axis.parts:
            (outer, inner), factor = axis.parts, axis.factor
            self._measure(outer, scalar.ceildiv(extent, factor), as_size(scalar.ceildiv(bound, factor)))
            self._measure(inner, index(factor), min(factor, bound) if isinstance(bound, int) else factor)
            return
        self.variables[axis] = self._variable(axis)
        if (fusion := axis.fusion) and all(member in self.bounds for member in fusion.members):
            self._fusions.append(fusion)
            steps = index(scalar.product(map(self._radix, fusion.members)))
            self._measure(fusion, steps, scalar.product(self.bounds[member] for member in fusion.members))

    def _variable(self, axis: Axis) -> Expr:
        return ZERO if self.bounds[axis] in (0, 1) else variable(axis.name, self.bounds[axis])

    def _radix(self, member: Axis) -> Expr:
        """How many values a member has in its fused loop."""
        extent, bound = scalar.maximum(self._extents[member], 0), self.bounds[member]
        return scalar.minimum(extent, bound) if isinstance(bound, int) else extent

    def _digits(self, fusion: Axis, value: Expr) -> list[Expr]:
        return unflatten(value, [self._radix(member) for member in fusion.members])

    def _entered(self, outer: Collection[Axis]) -> list[Axis]:
        """The loops, followed by the members whose values they settle."""
        entered = list(outer)
        for fusion in reversed(self._fusions):
            if all(leaf in entered for leaf, _ in fusion.leaves()):
                entered += [member for member in fusion.members if member not in entered]
        return entered

    def _reached(self, axis: Axis, entered: Collection[Axis]) -> Expr:
        return sum((self.variables[leaf] * stride for leaf, stride in axis.leaves() if leaf in entered), ZERO)

    def _steps(self, leaf: Axis, entered: Collection[Axis]) -> Expr:
        steps, axis, stride = self._extents[leaf], leaf, 1
        while axis.parent is not None and axis.parent.parts is not None:
            stride *= axis.parent.factor if axis is axis.parent.parts[0] else 1
            axis = axis.parent
            steps = scalar.minimum(steps, scalar.ceildiv(self._extents[axis] - self._reached(axis, entered), stride))
        return steps

    def _is_begun(self, axis: Axis, entered: Collection[Axis]) -> bool:
        return any(
            leaf in entered or (leaf.fusion is not None and self._is_begun(leaf.fusion, entered))
            for leaf, _ in axis.leaves()
        )

    def _covered(self, axis: Axis, entered: Collection[Axis]) -> Interval:
        everything = whole(self._extents[axis])
        if all(leaf in entered for leaf, _ in axis.leaves()):
            return Interval(*[self._reached(axis, entered)] * 2)
        if not self._is_begun(axis, entered):
            return everything
        if fusion := axis.fusion:  # the level cuts through the fused loop
            value = self._variable(fusion)
            digit = self._digits(fusion, value)[fusion.members.index(axis)]
            hull = interval_of(digit, {value: self._covered(fusion, entered)}) if value is not ZERO else None
            return hull or everything
        assert axis.parts is not None
        outer, inner = (self._covered(part, entered) for part in axis.parts)
        first, spread = outer.first * axis.factor + inner.first, (outer.extent - 1) * axis.factor + inner.extent
        return Interval(first, first + scalar.minimum(spread, self._extents[axis] - first) - 1)
