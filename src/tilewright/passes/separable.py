"""Splits a reduction over a large window into one pass along each of its axes.

    y[i, j] = max of x[i + r, j + s]        ->        t[h, j] = max of x[h, j + s]
                                                      y[i, j] = max of t[i + r, j]

A window of 13 x 13 then takes 26 steps for each result, instead of 169.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.indexing import typical
from tilewright.ir.interpret import work_of
from tilewright.ir.loops import Buffer
from tilewright.ir.rewrite import renaming

STORE_STEPS = 4  # what it costs to store a partial result and read it again, in steps of a reduction


def separate_windows(graph: Graph) -> Graph:
    passes_of = functools.cache(_passes)

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if not isinstance(node.definition, Compute) or len(passes := passes_of(node.definition)) == 1:
            return None
        for compute in passes:
            inputs = list(Node(compute, inputs, node.origins).outputs)
        return inputs

    return transform(graph, visit)


def _passes(compute: Compute) -> tuple[Compute, ...]:
    """Returns computes that give the same result in turn, each from the one before."""
    taps = [axis for axis in compute.reduce_axes if not axis.is_const]
    if len(taps) < 2 or len(compute.operands) != 1 or not _is_window(compute, taps):
        return (compute,)
    first, rest = _peeled(compute, taps[-1])
    storing = STORE_STEPS * math.prod(map(typical, first.shape))
    if work_of(first) + storing + work_of(rest) >= work_of(compute):
        return (compute,)
    return (first, *_passes(rest))


def _is_window(compute: Compute, taps: Sequence[Expr]) -> bool:
    """Whether the body is one load, whose index along each axis has the result's own and at most one of the taps."""
    load = compute.body
    if load.op != "load" or len(load.sources) > 1 or len(load.args) != len(compute.axes):
        return False
    axes = {*compute.axes, *compute.reduce_axes}
    return all(sum(tap in i.variables for i in load.args) == 1 for tap in taps) and all(
        axes.intersection(i.variables) - {axis} in (set(), *({tap} for tap in taps))
        for axis, i in zip(compute.axes, load.args, strict=True)
    )


def _peeled(compute: Compute, tap: Expr) -> tuple[Compute, Compute]:
    """Returns the reduction along one tap for all of the operand, and that along the other taps of its result."""
    load = compute.body
    source: Buffer = load.value
    position = next(n for n, i in enumerate(load.args) if tap in i.variables)
    shape = (*source.shape[:position], compute.shape[position], *source.shape[position + 1 :])
    indices = list(axes_of(shape))
    indices[position] = renaming([tap], axes_of([tap.extent], "r"))(load.args[position])
    first = Compute((source,), shape, source.at(*indices), (tap.extent,), compute.reducer)

    partial = source._replace(shape=shape, scope="global")
    others = [axis for axis in compute.reduce_axes if axis is not tap and not axis.is_const]
    reduce_shape = tuple(axis.extent for axis in others)
    indices = [compute.axes[n] if n == position else i for n, i in enumerate(load.args)]
    body = renaming(others, axes_of(reduce_shape, "r"))(partial.at(*indices))
    return first, Compute((partial,), compute.shape, body, reduce_shape, compute.reducer)
