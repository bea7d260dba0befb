"""Finds the states that grow along an axis, and writes their updates as `Append`.

    present[b, h, j, f] = where(j < n, past[b, h, j, f], new[b, h, j - n, f])

Such a state is stored with `j` outermost, so that its old rows stay where they are. The `n` may also come from data, as
where each example of a batch has a length of its own. The rows before the least of them are then kept.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir import builder, scalar
from tilewright.ir.definitions import Append, Bind, Compute, axes_of
from tilewright.ir.dtypes import INDEX, INT64
from tilewright.ir.expr import FALSE, Expr, as_size, index, symbol
from tilewright.ir.graph import Node, Tensor, Type
from tilewright.ir.reducer import MINIMUM
from tilewright.operators.views import move_axis

TYPICAL_ADDED_ROWS = 16


class Growth(NamedTuple):
    node: Node  # the compute that gives the new value
    axis: int


def growth_of(old: Tensor, new: Tensor) -> Growth | None:
    node = _before_copies(new).node
    compute = node.definition
    if not isinstance(compute, Compute) or compute.reducer or compute.shape == old.shape:
        return None
    bounds, first = _prefix(builder.opened(node, compute.axes), compute.axes)
    is_old = first.op == "load" and first.args == compute.axes and _before_copies(first.value) is old
    axes = {compute.axes.index(axis) for axis, _ in bounds}
    if not is_old or len(axes) != 1:
        return None
    (axis,) = axes
    is_fixed = isinstance(old.shape[axis], int)
    return None if is_fixed or _has_same_rows(old, new, axis) is FALSE else Growth(node, axis)


class Appender:
    """Layers that keep the same number of rows share one symbol for it, so that they still compile alike."""

    def __init__(self) -> None:
        self._added: dict[Expr, Expr] = {}

    def append(self, stored: Tensor, updated: Tensor, axis: int) -> Tensor:
        """Returns `updated`, which grows from the state that is `stored`, in that state's order of axes."""
        axes, length = axes_of(updated.shape), index(updated.shape[axis])
        bounds, first = _prefix(builder.opened(updated.node, axes), axes)
        kept = scalar.minimum(length, stored.shape[0])
        for _, bound in bounds:
            kept = scalar.minimum(kept, scalar.maximum(_least(bound, axes), 0))
        kept = scalar.where(_has_same_rows(first.value, updated, axis), kept, 0)
        added = self._as_size(length - kept)

        def element(row: Expr, *others: Expr) -> Expr:
            return builder.opened(updated.node, [*others[:axis], length - added + row, *others[axis:]])

        row_shape = updated.shape[:axis] + updated.shape[axis + 1 :]
        tail = builder.compute((as_size(added), *row_shape), element)
        append = Append(Type((as_size(length), *row_shape), updated.dtype), 0, as_size(length - added))
        return builder.emit(append, [stored, tail]).output

    def _as_size(self, rows: Expr) -> Expr:
        if rows.sources and rows not in self._added:
            self._added[rows] = symbol(f"?added{len(self._added)}", TYPICAL_ADDED_ROWS)
            builder.emit(Bind(self._added[rows]), [builder.compute((), lambda: scalar.cast(rows, INT64))])
        return self._added.get(rows, rows)


def as_declared(stored: Tensor, axis: int) -> Tensor:
    return move_axis(stored, 0, axis) if axis else stored


def _prefix(element: Expr, axes: Sequence[Expr]) -> tuple[list[tuple[Expr, Expr]], Expr]:
    """Returns each axis and bound of the leading conditions `axis < bound`, and the value where all of them hold."""
    bounds = []
    while element.op == "select" and element.args[0].op == "lt":
        low, high = element.args[0].args
        if low.dtype is not INDEX:
            break
        found = [(a, high - low + a) for a in axes if not a.is_const and a in low.variables]
        found = [(axis, bound) for axis, bound in found if axis not in bound.variables]
        if len(found) != 1:
            break
        bounds += found
        element = element.args[1]
    return bounds, element


def _least(bound: Expr, axes: Sequence[Expr]) -> Expr:
    over = [axis for axis in axes if axis in bound.variables]
    return scalar.cast(builder.reduce(MINIMUM, bound, over), INDEX) if over else bound


def _has_same_rows(old: Tensor, new: Tensor, axis: int) -> Expr:
    sizes = enumerate(zip(old.shape, new.shape, strict=True))
    return scalar.all_of(scalar.eq(before, after) for other, (before, after) in sizes if other != axis)


def _before_copies(tensor: Tensor) -> Tensor:
    while isinstance(copy := tensor.node.definition, Compute) and not copy.reducer:
        if copy.body.op != "load" or copy.body.args != copy.axes or copy.body.value.shape != copy.shape:
            break
        (tensor,) = tensor.node.inputs
    return tensor
