"""The axes of a stage, which splitting and fusing turn into its loops."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tilewright.ir.expr import Size
from tilewright.ir.loops import LoopKind


@dataclass(eq=False)
class Axis:
    """An axis of a stage, a part of one, or several fused. Those not split or fused further are the stage's loops.

    Splitting `c_i0` gives the parts `c_i0o` and `c_i0i`. The first fused axis of the stage `c` is `c_f0`.
    """

    name: str
    extent: Size
    is_reduction: bool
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

    def leaves(self, stride: int = 1) -> Iterator[tuple[Axis, int]]:
        """Yields the unsplit parts that make up this axis, each with how far a step of it moves the axis."""
        if self.parts is None:
            yield self, stride
        else:
            outer, inner = self.parts
            yield from outer.leaves(stride * self.factor)
            yield from inner.leaves(stride)
