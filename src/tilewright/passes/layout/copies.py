"""Copies an operand into another layout, where a compute would otherwise read it a lane at a time."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tilewright.ir.contraction import MIN_COLUMNS, best_way_round, contraction_of, stride
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.expr import ONE, Expr, index
from tilewright.ir.graph import Graph, Tensor
from tilewright.ir.indexing import typical
from tilewright.ir.interpret import work_of
from tilewright.ir.loops import Buffer
from tilewright.passes.layout.stored import Layout
from tilewright.passes.reindex import Reindexed, contraction_in

MIN_STENCIL_LOADS = 5  # of one operand, as in the smallest of Winograd's patches
MIN_SAMPLES = 2  # reads for each element of an operand, to repay copying all of it
MAX_DOT_OPERAND_BYTES = 2  # dot-product instructions take elements of 8 or 16 bits


class OperandCopy(NamedTuple):
    """A copy of one operand of a compute into another layout."""

    position: int  # among the operands
    compute: Compute
    layout: Layout


def copy_for_dot_product(compute: Compute, layouts: tuple[Layout, ...]) -> OperandCopy | None:
    """Returns a copy that makes K innermost in low-precision data, as dot-product instructions need, if it is not."""
    contraction = contraction_in(compute)
    if contraction is None or max(contraction.left.dtype.bytes, contraction.right.dtype.bytes) > MAX_DOT_OPERAND_BYTES:
        return None
    source = best_way_round(contraction).left.value
    load = next(e for e in compute.loads if e.value == source)
    axes = axes_of(source.shape)
    k_axes = [axis for axis, i in zip(axes, load.args, strict=True) if compute.reduce_axes[-1] in i.variables]
    return _copy_with_innermost(compute, source, layouts, k_axes[0]) if len(k_axes) == 1 else None


def summed_axes(graph: Graph) -> dict[Tensor, int]:
    """Returns, for the data of each contraction, the longest of its axes that is summed as it stands: its channels."""
    axis_in = functools.cache(_summed_axis)
    found = {}
    for node in graph.nodes:
        if isinstance(node.definition, Compute) and (summed := axis_in(node.definition)) is not None:
            position, axis = summed
            found[node.inputs[position]] = axis
    return found


def _summed_axis(compute: Compute) -> tuple[int, int] | None:
    """Returns the position of a contraction's data among its operands, and which axis of that is the channels."""
    contraction = contraction_of(compute)
    if contraction is None:
        return None
    data = best_way_round(contraction).left
    summed = [n for n, i in enumerate(data.args) if i in compute.reduce_axes and not i.is_const]
    if not summed:
        return None
    return compute.operands.index(data.value), max(summed, key=lambda n: typical(data.args[n].extent))


def copy_for_channels(compute: Compute, layouts: tuple[Layout, ...], summed_axis: int | None) -> OperandCopy | None:
    """Returns a copy that puts an operand's channels innermost, if a compute reads it so often as to repay that.

    One such compute is a large stencil that feeds a contraction, as Winograd's input transform does: `summed_axis` is
    the axis of its result that the contraction sums. The other reads points that data picks, as GridSample does.
    """
    if compute.reducer:
        return None
    for source, layout in zip(compute.operands, layouts, strict=True):
        loads = [load for load in compute.loads if load.value == source]
        if len(loads) <= 1:
            continue
        stored = source._replace(shape=layout.shape).at(*layout.position)
        indices = {axis: {load.args[n] for load in loads} for n, axis in enumerate(axes_of(source.shape))}
        channels = [axis for axis, found in indices.items() if _is_channel_axis(found)]
        if summed_axis is not None and len(loads) >= MIN_STENCIL_LOADS:
            channels = [axis for axis in channels if indices[axis] == {compute.axes[summed_axis]}]
        elif len(loads) * work_of(compute) < MIN_SAMPLES * typical(source.size) or not any(
            stride(stored, axis) is ONE and _is_picked_by_data(found) for axis, found in indices.items()
        ):
            continue
        if channels:
            return _copy_with_innermost(compute, source, layouts, channels[-1])
    return None


def _is_picked_by_data(indices: set[Expr]) -> bool:
    """Whether indices come from a table with an entry for each point, rather than one for each row or column."""
    return all(i.sources and sum(variable.op == "var" for variable in i.variables) > 1 for i in indices)


def _is_channel_axis(indices: set[Expr]) -> bool:
    """Whether all the reads go along an axis together, for at least a vector."""
    return len(indices) == 1 and all(i.op == "var" and index(i.extent).lo >= MIN_COLUMNS for i in indices)


def _copy_with_innermost(
    compute: Compute, source: Buffer, layouts: tuple[Layout, ...], innermost: Expr
) -> OperandCopy | None:
    """Returns a copy of an operand in which one of its axes is contiguous, or None if it is so already."""
    position = compute.operands.index(source)
    layout = layouts[position]
    stored = source._replace(name="a0", shape=layout.shape)
    if stride(stored.at(*layout.position), innermost) is ONE:
        return None
    axes = axes_of(source.shape)
    order = [*(axis for axis in axes if axis is not innermost and not axis.is_const), innermost]
    moved = Reindexed(Compute((stored,), source.shape, stored.at(*layout.position)), axes).permuted(order)
    return OperandCopy(position, moved.compute, Layout(moved.compute.shape, moved.position))
