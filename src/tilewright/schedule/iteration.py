"""How a stage's loops step through its axes: how far each loop goes, and which part of an axis a step covers.

Split an axis `i` of extent 10 by 4, into `io` and `ii`. Then:

    value(i)          = 4 * io + ii
    extent(ii, [io])  = min(4, 10 - 4 * io), so the last tile is cut short
    covered(i, [io])  = the interval of that length that starts at 4 * io

Throughout, `outer` is the loops that have been entered.

A member of a fused loop counts as a loop of its own, which is entered once the whole of the fused loop is. It has a
variable, whose tight range serves the simplifier until it is replaced by a digit of the fused loop's value.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tilewright.ir import polynomial, scalar
from tilewright.ir.expr import TRUE, ZERO, Expr, Size, as_size, index, variable
from tilewright.ir.indexing import Interval, interval_of, unflatten, whole
from tilewright.ir.rewrite import Rewriter
from tilewright.schedule.axes import Axis


def radix(extent: Expr, bound: Size) -> Expr:
    """Returns an extent in a form that shows its range: from zero up to its bound."""
    extent = scalar.maximum(extent, 0)
    return scalar.minimum(extent, bound) if isinstance(bound, int) else extent


class Iteration:
    """The loops that were made from some axes. `roots` gives each of those its extent, and a bound on that extent."""

    def __init__(self, roots: Mapping[Axis, tuple[Expr, Size]]) -> None:
        self.bounds: dict[Axis, Size] = {}  # the most that each extent can be, in terms of sizes alone
        self.variables: dict[Axis, Expr] = {}
        self._extents: dict[Axis, Expr] = {}
        self._fused_axes: list[Axis] = []  # each after those that it is made from
        for root, (extent, bound) in roots.items():
            self._add_axis(root, extent, bound)
        self._members_to_digits = Rewriter(self._digit_by_member())

    def value(self, axis: Axis) -> Expr:
        """Returns the value of an axis inside all the loops."""
        return self._members_to_digits(self._offset(axis, self.variables))

    def extent(self, loop: Axis, outer: Collection[Axis]) -> Expr:
        """Returns how many steps a loop takes: as many as keep each axis that it is part of in range."""
        return self._members_to_digits(self._steps(loop, self._with_members(outer)))

    def guard(self, loop: Axis, outer: Collection[Axis]) -> Expr:
        """Returns the condition for a step of a loop to run.

        A fused loop cannot be cut short, so it skips the steps that lie past the end of a short tile.
        """
        entered = [*self._with_members(outer), loop]
        conditions = []
        for member in self._settled_members(entered):
            steps = self._steps(member, entered)
            may_be_short = steps is not self._extents[member] and not polynomial.at_most(self._radix(member), steps)
            if may_be_short:
                conditions.append(self.variables[member] < steps)
            entered.append(member)
        return self._members_to_digits(scalar.all_of(conditions)) if conditions else TRUE

    def covered(self, axis: Axis, outer: Collection[Axis]) -> Interval:
        """Returns a hull of the values that an axis takes during one step of the loops `outer`."""
        first, last = self._covered(axis, self._with_members(outer))
        return Interval(self._members_to_digits(first), self._members_to_digits(last))

    def _add_axis(self, axis: Axis, extent: Expr, bound: Size) -> None:
        """Notes the extent of an axis, and of all that is made from it."""
        self._extents[axis] = extent
        self.bounds[axis] = bound
        if axis.parts:
            outer, inner = axis.parts
            factor = axis.factor
            self._add_axis(outer, scalar.ceildiv(extent, factor), as_size(scalar.ceildiv(bound, factor)))
            self._add_axis(inner, index(factor), min(factor, bound) if isinstance(bound, int) else factor)
            return
        self.variables[axis] = self._variable(axis)
        fused = axis.fused_into
        if fused is not None and all(member in self.bounds for member in fused.members):
            self._fused_axes.append(fused)
            steps = index(scalar.product(map(self._radix, fused.members)))
            self._add_axis(fused, steps, scalar.product(self.bounds[member] for member in fused.members))

    def _variable(self, axis: Axis) -> Expr:
        return ZERO if self.bounds[axis] in (0, 1) else variable(axis.name, self.bounds[axis])

    def _radix(self, member: Axis) -> Expr:
        """Returns how many values a member has in its fused loop."""
        return radix(self._extents[member], self.bounds[member])

    def _digits(self, fused: Axis, value: Expr) -> list[Expr]:
        """Returns the value of each member, given that of their fused axis."""
        return unflatten(value, [self._radix(member) for member in fused.members])

    def _digit_by_member(self) -> dict[Expr, Expr]:
        """Expresses each member's variable in the variables of real loops."""
        digits: dict[Expr, Expr] = {}
        for fused in reversed(self._fused_axes):
            value = Rewriter(digits)(self._offset(fused, self.variables))
            for member, digit in zip(fused.members, self._digits(fused, value), strict=True):
                if self.variables[member] is not ZERO:
                    digits[self.variables[member]] = digit
        return digits

    def _settled_members(self, entered: Collection[Axis]) -> list[Axis]:
        """Returns the further members of fused axes whose values are known, once some loops have been entered."""
        settled: list[Axis] = []
        for fused in reversed(self._fused_axes):
            if all(leaf in entered or leaf in settled for leaf, _ in fused.leaves()):
                settled += [member for member in fused.members if member not in entered]
        return settled

    def _with_members(self, outer: Collection[Axis]) -> list[Axis]:
        return [*outer, *self._settled_members(outer)]

    def _offset(self, axis: Axis, entered: Collection[Axis]) -> Expr:
        """Returns how far the entered loops have moved an axis."""
        return sum((self.variables[leaf] * stride for leaf, stride in axis.leaves() if leaf in entered), ZERO)

    def _steps(self, leaf: Axis, entered: Collection[Axis]) -> Expr:
        """Returns the extent of a loop, cut to what is left of each axis that it was split from."""
        steps = self._extents[leaf]
        axis, stride = leaf, 1
        while axis.parent is not None and axis.parent.parts is not None:
            is_outer_part = axis is axis.parent.parts[0]
            axis = axis.parent
            if is_outer_part:
                stride *= axis.factor
            elif self._is_in_whole_tile(axis, entered):
                continue
            remaining = self._extents[axis] - self._offset(axis, entered)
            steps = scalar.minimum(steps, scalar.ceildiv(remaining, stride))
        return steps

    def _is_in_whole_tile(self, split: Axis, entered: Collection[Axis]) -> bool:
        """Whether a tile of a split axis has been chosen, and all are whole. Ranges alone may not show that."""
        assert split.parts is not None
        has_chosen_tile = all(leaf in entered for leaf, _ in split.parts[0].leaves())
        return has_chosen_tile and scalar.mod(self._extents[split], split.factor) is ZERO

    def _is_partly_entered(self, axis: Axis, entered: Collection[Axis]) -> bool:
        return any(
            leaf in entered or (leaf.fused_into is not None and self._is_partly_entered(leaf.fused_into, entered))
            for leaf, _ in axis.leaves()
        )

    def _covered(self, axis: Axis, entered: Collection[Axis]) -> Interval:
        if all(leaf in entered for leaf, _ in axis.leaves()):
            value = self._offset(axis, entered)
            return Interval(value, value)
        everything = whole(self._extents[axis])
        if not self._is_partly_entered(axis, entered):
            return everything
        fused = axis.fused_into
        if fused is not None:  # the level cuts through the fused loop
            value = self._variable(fused)
            if value is ZERO:
                return everything
            digit = self._digits(fused, value)[fused.members.index(axis)]
            return interval_of(digit, {value: self._covered(fused, entered)}) or everything
        assert axis.parts is not None
        outer, inner = (self._covered(part, entered) for part in axis.parts)
        first = outer.first * axis.factor + inner.first
        length = (outer.extent - 1) * axis.factor + inner.extent
        return Interval(first, first + scalar.minimum(length, self._extents[axis] - first) - 1)
