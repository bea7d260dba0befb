"""The axes of a stage, which splitting and fusing turn into its loops."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tilewright.ir.expr import Size
from tilewright.ir.loops import LoopKind


@dataclass(eq=False)
class Axis:
    """An axis of a stage, a part of one, or several fused. Those not split or fused further are the stage's loops."""

    name: str
    extent: Size
    is_reduction: bool
    parent: Axis | None = None  # what it was split from
    parts: tuple[Axis, Axis] | None = None
    factor: int = 0  # the extent of the inner part
    members: tuple[Axis, ...] = ()  # what it was fused from
    fusion: Axis | None = None  # what it was fused into
    kind: LoopKind = "serial"
    # Whether one matrix instruction is to take all its steps: where that fits, or else the schedule is refused.
    tensorization: Literal["optional", "required"] | None = None

    def __repr__(self) -> str:
        return self.name

    def leaves(self, stride: int = 1) -> Iterator[tuple[Axis, int]]:
        """The unsplit parts that make up this axis, each with how far a step of it moves the axis."""
        if self.parts is None:
            yield self, stride
        else:
            yield from self.parts[0].leaves(stride * self.factor)
            yield from self.parts[1].leaves(stride)
