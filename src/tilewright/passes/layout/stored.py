"""How a tensor is stored, and the steps that put it back in its declared order."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.ir import scalar
from tilewright.ir.contraction import MIN_COLUMNS, stride
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.expr import ONE, Expr, Shape
from tilewright.ir.graph import Tensor, Type
from tilewright.ir.indexing import flatten, typical
from tilewright.ir.kernel import Alias
from tilewright.ir.loops import Buffer
from tilewright.passes.reindex import Reindexed

SHORT_COPY_AXIS = 2 * MIN_COLUMNS  # a copy's innermost axis below this is joined with the next, to fill vectors


class Layout(NamedTuple):
    """How a tensor is stored."""

    shape: Shape
    position: tuple[Expr, ...]  # of an element in that shape, over the tensor's declared axes
    is_reduced: bool = False  # whether a reduction stores it, so that an epilogue should take the same shape


def as_declared(tensor: Tensor) -> Layout:
    return Layout(tensor.shape, axes_of(tensor.shape))


def restoring_steps(declared: Type, layout: Layout) -> tuple[Alias | Compute, ...]:
    """Returns the nodes' definitions that put a stored tensor back in its declared order and shape."""
    axes = axes_of(declared.shape)
    if flatten(layout.position, layout.shape) is flatten(axes, declared.shape):
        return (Alias(declared),)
    source = Buffer("a0", layout.shape, declared.dtype)
    moved = Reindexed(Compute((source,), declared.shape, scalar.load(source, layout.position)), axes)
    while _has_short_copy_axis(moved.compute):
        moved = moved.merged(len(moved.compute.shape) - 2)
    if moved.compute.shape == declared.shape:
        return (moved.compute,)
    return moved.compute, Alias(declared)


def _has_short_copy_axis(compute: Compute) -> bool:
    """Whether a copy should join its last two axes. It keeps apart one that is contiguous in the source."""
    shape = compute.shape
    if len(shape) < 2 or not all(isinstance(size, int) and size > 0 for size in shape[-2:]):
        return False
    return typical(shape[-1]) < SHORT_COPY_AXIS and stride(compute.body, compute.axes[-2]) is not ONE
