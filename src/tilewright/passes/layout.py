"""Chooses the order of each tensor in memory.

A contraction puts its columns last, which makes convolutions channels-last, and joins the rows that it can walk as
one. What follows it element by element takes its shape, and anything else the order of its largest input. So a
transpose only renames axes, and data moves only where something other than a compute needs its declared order.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.ir import polynomial, scalar
from tilewright.ir.contraction import MIN_COLUMNS, Contraction, best_way_round, contraction_of, is_weight, stride
from tilewright.ir.cost import gate_of
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.expr import ONE, Expr, Shape, index
from tilewright.ir.graph import Graph, Node, Tensor, Type, copy, is_effect
from tilewright.ir.indexing import flatten, offset_of, typical, unflatten
from tilewright.ir.kernel import Alias
from tilewright.ir.loops import Buffer
from tilewright.ir.rewrite import Rewriter, renaming
from tilewright.passes.reindex import Reindexed, contraction_in, refined, with_reduce_axes

SHORT_AXIS = 64  # an innermost axis below this is joined with the next, to fill vectors


class _Layout(NamedTuple):
    shape: Shape
    position: tuple[Expr, ...]  # of an element in memory, over the tensor's declared axes
    is_reduced: bool = False


def choose_layouts(graph: Graph, as_matrices: bool = False) -> Graph:
    """`as_matrices` joins a contraction's rows and the axes of its sum even where that takes divisions, as a GPU works
    those out once, on the way into shared memory. A convolution is then a matrix product."""
    plan, restore, for_dots = functools.cache(_plan), functools.cache(_restore), functools.cache(_for_dots)
    placed = {tensor: (tensor, _as_declared(tensor)) for tensor in graph.inputs}
    declared = {tensor: tensor for tensor in graph.inputs}

    def in_declared_order(tensor: Tensor) -> Tensor:
        if tensor not in declared:
            stored, layout = placed[tensor]
            for step in restore(tensor.type, layout):
                stored = Node(step, [stored], stored.node.origins).output
            declared[tensor] = stored
        return declared[tensor]

    effects = []
    for node in graph.nodes:
        if isinstance(node.definition, Compute):
            inputs, layouts = [placed[t][0] for t in node.inputs], [placed[t][1] for t in node.inputs]
            if moved := not as_matrices and for_dots(node.definition, tuple(layouts)):
                at, move, layouts[at] = moved
                inputs[at] = Node(move, [inputs[at]], node.origins).output
            compute, layout = plan(node.definition, tuple(layouts), as_matrices)
            placed[node.output] = (Node(compute, inputs, node.origins).output if compute else inputs[0]), layout
        else:
            made = copy(node, [in_declared_order(t) for t in node.inputs])
            effects += [made] if is_effect(made) else []
            for old, new in zip(node.outputs, made.outputs, strict=True):
                placed[old], declared[old] = (new, _as_declared(new)), new
    return Graph(graph.inputs, tuple(map(in_declared_order, graph.outputs)), tuple(effects))


def _as_declared(tensor: Tensor) -> _Layout:
    return _Layout(tensor.shape, axes_of(tensor.shape))


def _restore(kind: Type, layout: _Layout) -> tuple[Alias | Compute, ...]:
    """The steps that put a tensor in its declared order."""
    if flatten(layout.position, layout.shape) is flatten(axes_of(kind.shape), kind.shape):
        return (Alias(kind),)
    source = Buffer("a0", layout.shape, kind.dtype)
    moved = Reindexed(Compute((source,), kind.shape, scalar.load(source, layout.position)), axes_of(kind.shape))
    while (
        len(shape := moved.compute.shape) > 1
        and all(isinstance(size, int) and size for size in shape[-2:])
        and typical(shape[-1]) < 2 * MIN_COLUMNS
        and stride(moved.compute.body, moved.compute.axes[-2]) is not ONE
    ):
        moved = moved.merged(len(shape) - 2)
    return (moved.compute,) if shape == kind.shape else (moved.compute, Alias(kind))


def _for_dots(compute: Compute, layouts: tuple[_Layout, ...]) -> tuple[int, Compute, _Layout] | None:
    """A dot product needs the last axis of its sum to be innermost in the narrow data. If it is not: that operand's
    position, a copy in which it is, and the copy's layout."""
    found = contraction_in(compute)
    if found is None or found.left.dtype.bytes > 2 or found.right.dtype.bytes > 2:
        return None
    source = best_way_round(found).left.value
    load, at = next(e for e in compute.loads if e.value == source), compute.operands.index(source)
    axes, layout = axes_of(source.shape), layouts[at]
    depth = [axis for axis, i in zip(axes, load.args, strict=True) if compute.reduce_axes[-1] in i.variables]
    stored = source._replace(name="a0", shape=layout.shape)
    if len(depth) != 1 or stride(stored.at(*layout.position), depth[0]) is ONE:
        return None
    order = [axis for axis in axes if axis is not depth[0] and not axis.is_const] + depth
    moved = Reindexed(Compute((stored,), source.shape, stored.at(*layout.position)), axes).permuted(order)
    return at, moved.compute, _Layout(moved.compute.shape, moved.position)


def _plan(compute: Compute, layouts: tuple[_Layout, ...], as_matrices: bool) -> tuple[Compute | None, _Layout]:
    """The compute over its inputs as they are stored, and its own layout. None if it only renames its input."""
    stored = {
        old: (old._replace(shape=layout.shape), layout) for old, layout in zip(compute.operands, layouts, strict=True)
    }

    def read(source: Buffer, indices: list[Expr]) -> Expr:
        buffer, layout = stored[source]
        return scalar.load(buffer, list(map(renaming(axes_of(source.shape), indices), layout.position)))

    body = Rewriter(read=read)(compute.body)
    operands = tuple(buffer for buffer, _ in stored.values())
    start = Reindexed(Compute(operands, compute.shape, body, compute.reduce_shape, compute.reducer), compute.axes)
    if not compute.reducer:
        if body.op == "load" and len(operands) == 1 and _adopt(start, body.value):
            return None, layouts[0]._replace(position=body.args)
        reduced = [buffer for buffer, layout in stored.values() if layout.is_reduced]
        chosen = next(filter(None, (_adopt(start, buffer) for buffer in reduced)), None) or _follow_input(start)
    else:
        split = refined(start, lambda c: c.loads)
        contraction = contraction_of(split.compute)
        chosen = _arrange(split, best_way_round(contraction), as_matrices) if contraction else _follow_input(start)
    is_reduced = compute.reducer is not None and gate_of(compute) is None
    return chosen.compute, _Layout(chosen.compute.shape, chosen.position, is_reduced)


def _adopt(start: Reindexed, source: Buffer) -> Reindexed | None:
    """The compute over the axes of `source`, if it reads each element of that exactly once."""

    def reads(compute: Compute) -> list[Expr]:
        return [load for load in compute.loads if load.value == source]

    if len(reads(start.compute)) != 1 or scalar.product(start.compute.shape) != source.size or source.size == 0:
        return None
    split = refined(start, reads)
    (load,) = reads(split.compute)
    rest = [axis for axis in split.compute.axes if not axis.is_const]
    digits: list[Expr] = []  # the axes, from the fastest in memory
    while rest:
        step = index(scalar.product(axis.extent for axis in digits))
        following = [axis for axis in rest if stride(load, axis) is step]
        if not following:
            return None
        digits.append(following[0])
        rest.remove(following[0])
    shape = [axis.extent for axis in reversed(digits)]
    if offset_of(load) is not flatten(digits[::-1], shape):
        return None
    axes = axes_of(source.shape)
    old = dict(zip(reversed(digits), unflatten(flatten(axes, source.shape), shape), strict=True))
    moved = split.over(source.shape, [old.get(axis, axis) for axis in split.compute.axes], load.args)
    plain = Rewriter(read=lambda buffer, at: scalar.load(buffer, axes if buffer == source else at))
    return Reindexed(replace(moved.compute, body=plain(moved.compute.body)), reads(start.compute)[0].args)


def _arrange(start: Reindexed, contraction: Contraction, as_matrices: bool) -> Reindexed:
    outer = [axis for axis in start.compute.axes if axis in contraction.batch + contraction.rows]
    chosen = _order_reduction(start, contraction.left)
    columns = sorted(contraction.columns, key=lambda axis: typical(axis.extent) >= MIN_COLUMNS)
    order = _in_memory_order(outer, contraction.left) + columns
    chosen = chosen.permuted(order)
    for at in reversed(range(len(order) - 1)):  # from the last, so that a merge moves no axis that is still to come
        pair = set(order[at : at + 2])
        is_alike = pair <= set(contraction.rows) or pair <= set(contraction.columns)
        if is_alike and (as_matrices or _can_merge(chosen.compute, at)):
            chosen = chosen.merged(at)
    if as_matrices and len(lengths := chosen.compute.reduce_shape) > 1:
        whole = (scalar.product(lengths),)
        return replace(
            chosen, compute=with_reduce_axes(chosen.compute, whole, unflatten(axes_of(whole, "r")[0], lengths))
        )
    return chosen


def _follow_input(start: Reindexed) -> Reindexed:
    axes = [axis for axis in start.compute.axes if not axis.is_const]
    if start.compute.loads:
        main = max(
            start.compute.loads,
            key=lambda load: (
                sum(axis in load.variables for axis in axes),
                not is_weight(load),
                typical(load.value.size),
            ),
        )
        start, axes = _order_reduction(start, main), _in_memory_order(axes, main)
    chosen = start.permuted(axes)
    while (
        not chosen.compute.reducer
        and len(shape := chosen.compute.shape) > 1
        and typical(shape[-1]) < SHORT_AXIS
        and _can_merge(chosen.compute, len(shape) - 2)
    ):
        chosen = chosen.merged(len(shape) - 2)
    return chosen


def _order_reduction(start: Reindexed, load: Expr) -> Reindexed:
    axes = start.compute.reduce_axes
    order = _in_memory_order([axis for axis in axes if not axis.is_const], load)
    shape = tuple(axis.extent for axis in order)
    new = dict(zip(order, axes_of(shape, "r"), strict=True))
    return Reindexed(with_reduce_axes(start.compute, shape, [new.get(axis, axis) for axis in axes]), start.position)


def _in_memory_order(axes: Sequence[Expr], load: Expr) -> list[Expr]:
    """The axes from the slowest to the fastest in a load. Those that it does not use keep their places."""

    def key(axis: Expr) -> tuple[int, int]:
        dimension = max(n for n, i in enumerate(load.args) if axis in i.variables)
        steps = [
            abs(c) * typical(scalar.product(f for f in polynomial.factors(m) if axis not in f.variables))
            for m, c in polynomial.terms(load.args[dimension]).items()
            if axis in m.variables
        ]
        return dimension, -min(steps)

    used = iter(sorted((axis for axis in axes if axis in load.variables), key=key))
    return [next(used) if axis in load.variables else axis for axis in axes]


def _can_merge(compute: Compute, at: int) -> bool:
    """Whether the body uses two neighbouring axes only to walk memory as one axis would."""
    outer, inner = compute.axes[at : at + 2]
    for load in compute.loads:
        step = stride(load, inner)
        if step is None or stride(load, outer) is not step * inner.extent:
            return False
    blind = Rewriter(read=lambda source, _: scalar.load(source, ()))(compute.body)
    return blind.variables.isdisjoint((outer, inner))
