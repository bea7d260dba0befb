"""Loops over the slices of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.ir import control, scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import TRUE, Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators.sizes import normalize_axis, same_size
from tilewright.operators.views import slice_at

Step = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


class Track(NamedTuple):
    """The axis of a tensor that the steps of a scan run along, and in which direction."""

    axis: int = 0
    backward: bool = False

    def position(self, step: Expr, steps: Size) -> Expr:
        return steps - 1 - step if self.backward else step


def scan(
    initial: Sequence[Tensor], inputs: Sequence[Tensor], step: Step, reading: Sequence[Track], writing: Sequence[Track]
) -> tuple[list[Tensor], list[Tensor]]:
    """The final states and the stacked outputs. `step(states, slices)` gives the next states and slices of output."""
    axes = [normalize_axis(track.axis, x.rank) for x, track in zip(inputs, reading, strict=True)]
    steps = inputs[0].shape[axes[0]]
    for x, axis in zip(inputs, axes, strict=True):
        steps = same_size(steps, x.shape[axis], "the lengths of the scanned inputs")

    def body(iteration: Tensor, states: list[Tensor]) -> tuple[Expr, Sequence[Tensor], Sequence[Tensor]]:
        positions = [track.position(scalar.cast(iteration[()], INDEX), steps) for track in reading]
        return TRUE, *step(states, list(map(slice_at, inputs, axes, positions)))

    finals, stacks = control.loop(steps, TRUE, initial, body)
    return finals, [_along(track, stack) for track, stack in zip(writing, stacks, strict=True)]


def _along(track: Track, stack: Tensor) -> Tensor:
    axis, (steps, *rest) = normalize_axis(track.axis, stack.rank), stack.shape
    if axis == 0 and not track.backward:
        return stack
    shape = (*rest[:axis], steps, *rest[axis:])
    return compute(shape, lambda *i: stack[[track.position(i[axis], steps), *i[:axis], *i[axis + 1 :]]])
