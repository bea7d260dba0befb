"""The axes of a stage, which splitting and fusing turn into its loops."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from tilewright.ir.expr import Expr, Size
from tilewright.ir.loops import LoopKind


@dataclass(eq=False)
class Axis:
    """An axis of a stage, a part of one, or several fused. Those not split or fused further are the stage's loops.

    Splitting `c_i0` gives the parts `c_i0o` and `c_i0i`. The first fused axis of the stage `c` is `c_f0`.
    """

    name: str
    extent: Size
    is_reduction: bool
    is_ordered: bool = False  # as a scan's axis and a scatter's updates are, whose steps must run in turn
    is_scattered: bool = False  # as an axis of a scatter is, where data decides the index
    parent: Axis | None = None  # what it was split from
    parts: tuple[Axis, Axis] | None = None  # what it was split into: the outer and the inner
    factor: int = 0  # the extent of the inner part
    members: tuple[Axis, ...] = ()  # what it was fused from
    fused_into: Axis | None = None
    kind: LoopKind = "serial"
    # Set if one matrix instruction is to take all its steps. Where none fits, "required" refuses the schedule.
    tensorization: Literal["optional", "required"] | None = None

    def __repr__(self) -> str:
        return self.name

    def part(self, suffix: str, extent: Size) -> Axis:
        return Axis(f"{self}{suffix}", extent, self.is_reduction, self.is_ordered, self.is_scattered, parent=self)

    def loops(self) -> Iterator[Axis]:
        """Yields the loops that step along this axis."""
        for leaf, _ in self.leaves():
            yield from [leaf] if leaf.fused_into is None else leaf.fused_into.loops()

    def digits(self, i: Expr, parts: Collection[Axis]) -> list[tuple[Axis, Expr]]:
        """Returns an index along this axis as one along each of the `parts`, or leaves, that it was split into."""
        if self in parts or self.parts is None:
            return [(self, i)]
        outer, inner = self.parts
        return outer.digits(i // self.factor, parts) + inner.digits(i % self.factor, parts)

    def leaves(self, stride: int = 1) -> Iterator[tuple[Axis, int]]:
        """Yields the unsplit parts that make up this axis, each with how far a step of it moves the axis."""
        if self.parts is None:
            yield self, stride
        else:
            outer, inner = self.parts
            yield from outer.leaves(stride * self.factor)
            yield from inner.leaves(stride)
