"""Chooses the order of each tensor in memory.

A contraction puts its columns last, which makes convolutions channels-last, and joins the rows that it can walk as
one. What follows it element by element takes its shape, and anything else the order of its largest input. So a
transpose only renames axes, and data moves only where something other than a compute needs its declared order.

For example, the result y[n, f, h, w] of a 1x1 convolution, declared as (1, 64, 8, 8), is stored as a (64, 64) matrix
with that element at (h * 8 + w, f). The ReLU after it then runs over that matrix, and never sees the four axes.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.ir import polynomial, scalar
from tilewright.ir.contraction import MIN_COLUMNS, Contraction, best_way_round, contraction_of, is_weight, stride
from tilewright.ir.cost import gate_of
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.expr import ONE, Expr, Shape, index, symbols_in
from tilewright.ir.graph import Graph, Node, Tensor, Type, copy, is_effect
from tilewright.ir.indexing import flatten, offset_of, typical, unflatten
from tilewright.ir.kernel import Alias
from tilewright.ir.loops import Buffer
from tilewright.ir.rewrite import Rewriter, renaming
from tilewright.passes.reindex import Reindexed, contraction_in, split_divided_axes, with_reduce_axes

SHORT_AXIS = 64  # an innermost axis below this is joined with the next, to fill vectors
SHORT_COPY_AXIS = 2 * MIN_COLUMNS  # the same for a copy back into the declared order
MIN_SEPARATE_ROW = 12  # from this typical length on, a dynamic row of an image fills enough register tiles by itself
MIN_STENCIL_LOADS = 16  # of one operand, as in the smaller of Winograd's patches
MAX_DOT_OPERAND_BYTES = 2  # dot-product instructions take elements of 8 or 16 bits


class _Layout(NamedTuple):
    """How a tensor is stored."""

    shape: Shape
    position: tuple[Expr, ...]  # of an element in that shape, over the tensor's declared axes
    is_reduced: bool = False  # whether a reduction stores it, so that an epilogue should take the same shape


class _MergePolicy(NamedTuple):
    """Which neighbouring axes are joined into one."""

    as_matrices: bool
    image_sizes: frozenset[Expr]  # the symbols in the dynamic sizes that windows slide along

    def keeps_apart(self, inner: Expr) -> bool:
        """Whether an axis stays apart from the one before it, so that fusion tiles can cut both.

        To find the pixels of a tile of joined axes takes a division by the inner size. If that size is dynamic, bound
        inference can only give the tile the whole image.
        """
        is_image_axis = not self.image_sizes.isdisjoint(symbols_in([inner.extent]))
        return is_image_axis and typical(inner.extent) >= MIN_SEPARATE_ROW


class _OperandCopy(NamedTuple):
    """A copy of one operand of a compute into another layout."""

    position: int  # among the operands
    compute: Compute
    layout: _Layout


def choose_layouts(graph: Graph, *, as_matrices: bool = False) -> Graph:
    """Returns the graph with every compute rewritten over the shapes in which tensors are stored.

    `as_matrices` joins a contraction's rows, and the axes of its sum, even where that takes divisions. A convolution is
    then a matmul. This suits a GPU, which works the divisions out once, on the way into shared memory.
    """
    policy = _MergePolicy(as_matrices, frozenset() if as_matrices else _image_sizes(graph))
    plan = functools.cache(_plan)
    restoring_steps = functools.cache(_restoring_steps)
    copy_for_dot_product = functools.cache(_copy_for_dot_product)
    copy_for_stencil = functools.cache(_copy_for_stencil)
    # For each tensor of the old graph: the new tensor that stores it, its layout there, and one in its declared order.
    stored = {tensor: tensor for tensor in graph.inputs}
    layout_of = {tensor: _as_declared(tensor) for tensor in graph.inputs}
    declared = {tensor: tensor for tensor in graph.inputs}

    def in_declared_order(tensor: Tensor) -> Tensor:
        if tensor not in declared:
            result = stored[tensor]
            for step in restoring_steps(tensor.type, layout_of[tensor]):
                result = Node(step, [result], result.node.origins).output
            declared[tensor] = result
        return declared[tensor]

    def place_compute(node: Node, definition: Compute) -> None:
        inputs = [stored[tensor] for tensor in node.inputs]
        layouts = [layout_of[tensor] for tensor in node.inputs]
        if not as_matrices and (stencil_copy := copy_for_stencil(definition, tuple(layouts))):
            position, tensor = stencil_copy.position, node.inputs[stencil_copy.position]
            # Later readers take the copy too.
            stored[tensor] = inputs[position] = Node(stencil_copy.compute, [inputs[position]], node.origins).output
            layout_of[tensor] = layouts[position] = stencil_copy.layout
        operand_copy = None if as_matrices else copy_for_dot_product(definition, tuple(layouts))
        if operand_copy is not None:
            position = operand_copy.position
            inputs[position] = Node(operand_copy.compute, [inputs[position]], node.origins).output
            layouts[position] = operand_copy.layout
        compute, layout = plan(definition, tuple(layouts), policy)
        stored[node.output] = inputs[0] if compute is None else Node(compute, inputs, node.origins).output
        layout_of[node.output] = layout

    effects = []
    for node in graph.nodes:
        if isinstance(node.definition, Compute):
            place_compute(node, node.definition)
            continue
        new_node = copy(node, [in_declared_order(tensor) for tensor in node.inputs])
        if is_effect(new_node):
            effects.append(new_node)
        for old, new in zip(node.outputs, new_node.outputs, strict=True):
            stored[old] = declared[old] = new
            layout_of[old] = _as_declared(new)
    return Graph(graph.inputs, tuple(map(in_declared_order, graph.outputs)), tuple(effects))


def _image_sizes(graph: Graph) -> frozenset[Expr]:
    computes = {node.definition for node in graph.nodes if isinstance(node.definition, Compute)}
    return frozenset(symbols_in(axis.extent for compute in computes for axis in _sliding_axes(compute)))


def _sliding_axes(compute: Compute) -> list[Expr]:
    """Returns the dynamic axes along which an element reads a window of an operand, as in a convolution or a pool."""
    dynamic = [axis for axis in compute.axes if not axis.is_const and not isinstance(axis.extent, int)]
    indices: dict[tuple[Expr, Buffer, int], set[Expr]] = defaultdict(set)  # by axis, operand and position
    for load in compute.loads if dynamic else ():
        for position, i in enumerate(load.args):
            for axis in i.variables.intersection(dynamic):
                indices[axis, load.value, position].add(i)
    return [
        axis
        for (axis, _, _), found in indices.items()
        if len(found) > 1 or any(not i.variables.isdisjoint(compute.reduce_axes) for i in found)
    ]


def _as_declared(tensor: Tensor) -> _Layout:
    return _Layout(tensor.shape, axes_of(tensor.shape))


def _restoring_steps(declared: Type, layout: _Layout) -> tuple[Alias | Compute, ...]:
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


def _copy_for_dot_product(compute: Compute, layouts: tuple[_Layout, ...]) -> _OperandCopy | None:
    """Returns a copy that makes K innermost in low-precision data, as dot-product instructions need, if it is not."""
    contraction = contraction_in(compute)
    if contraction is None or max(contraction.left.dtype.bytes, contraction.right.dtype.bytes) > MAX_DOT_OPERAND_BYTES:
        return None
    source = best_way_round(contraction).left.value
    load = next(e for e in compute.loads if e.value == source)
    axes = axes_of(source.shape)
    k_axes = [axis for axis, i in zip(axes, load.args, strict=True) if compute.reduce_axes[-1] in i.variables]
    return _copy_with_innermost(compute, source, layouts, k_axes[0]) if len(k_axes) == 1 else None


def _copy_for_stencil(compute: Compute, layouts: tuple[_Layout, ...]) -> _OperandCopy | None:
    """Returns a copy that puts the channels innermost, if a large strided window would otherwise gather each read."""
    if compute.reducer:
        return None
    for source, layout in zip(compute.operands, layouts, strict=True):
        loads = [load for load in compute.loads if load.value == source]
        if len(loads) < MIN_STENCIL_LOADS:
            continue
        stored = source._replace(shape=layout.shape).at(*layout.position)
        indices = {axis: {load.args[n] for load in loads} for n, axis in enumerate(axes_of(source.shape))}
        is_gathered = any(stride(stored, axis) is ONE and _is_strided_window(found) for axis, found in indices.items())
        channels = [axis for axis, found in indices.items() if _is_channel_axis(found)]
        if is_gathered and channels:
            return _copy_with_innermost(compute, source, layouts, channels[-1])
    return None


def _is_strided_window(indices: set[Expr]) -> bool:
    """Whether some indices along one axis are like `4 * i`, `4 * i + 1` and so on."""
    steps = [step for i in indices for term, step in polynomial.terms(i).items() if term.op == "var"]
    return len(indices) > 1 and any(step > 1 for step in steps)


def _is_channel_axis(indices: set[Expr]) -> bool:
    """Whether all the reads go along an axis together, for at least a vector."""
    return len(indices) == 1 and all(i.op == "var" and index(i.extent).lo >= MIN_COLUMNS for i in indices)


def _copy_with_innermost(
    compute: Compute, source: Buffer, layouts: tuple[_Layout, ...], innermost: Expr
) -> _OperandCopy | None:
    """Returns a copy of an operand in which one of its axes is contiguous, or None if it is so already."""
    position = compute.operands.index(source)
    layout = layouts[position]
    stored = source._replace(name="a0", shape=layout.shape)
    if stride(stored.at(*layout.position), innermost) is ONE:
        return None
    axes = axes_of(source.shape)
    order = [*(axis for axis in axes if axis is not innermost and not axis.is_const), innermost]
    moved = Reindexed(Compute((stored,), source.shape, stored.at(*layout.position)), axes).permuted(order)
    return _OperandCopy(position, moved.compute, _Layout(moved.compute.shape, moved.position))


def _plan(compute: Compute, layouts: tuple[_Layout, ...], policy: _MergePolicy) -> tuple[Compute | None, _Layout]:
    """Returns the compute over its inputs as they are stored, and its own layout.

    The compute is None for a view that only renames the axes of its input.
    """
    start = Reindexed(_reading_stored(compute, layouts), compute.axes)
    body = start.compute.body
    if compute.reducer:
        chosen = _arrange_reduction(start, policy)
    elif body.op == "load" and len(layouts) == 1 and _in_shape_of(body.value, start) is not None:
        return None, layouts[0]._replace(position=body.args)
    else:
        chosen = _arrange_elementwise(start, layouts, policy)
    is_reduced = compute.reducer is not None and gate_of(compute) is None
    return chosen.compute, _Layout(chosen.compute.shape, chosen.position, is_reduced)


def _reading_stored(compute: Compute, layouts: Sequence[_Layout]) -> Compute:
    layout_of = dict(zip(compute.operands, layouts, strict=True))
    buffers = {source: source._replace(shape=layout.shape) for source, layout in layout_of.items()}

    def read(source: Buffer, indices: list[Expr]) -> Expr:
        at_indices = renaming(axes_of(source.shape), indices)
        return scalar.load(buffers[source], [at_indices(i) for i in layout_of[source].position])

    body = Rewriter(read=read)(compute.body)
    return Compute(tuple(buffers.values()), compute.shape, body, compute.reduce_shape, compute.reducer)


def _arrange_reduction(start: Reindexed, policy: _MergePolicy) -> Reindexed:
    split = split_divided_axes(start, lambda compute: compute.loads)
    contraction = contraction_of(split.compute)
    if contraction is None:
        return _follow_input(start, policy)
    return _arrange_contraction(split, best_way_round(contraction), policy)


def _arrange_elementwise(start: Reindexed, layouts: Sequence[_Layout], policy: _MergePolicy) -> Reindexed:
    """Takes the shape of a reduction whose epilogue the compute can be, or else the order of its largest input."""
    for source, layout in zip(start.compute.operands, layouts, strict=True):
        if layout.is_reduced and (epilogue := _in_shape_of(source, start)) is not None:
            return epilogue
    return _follow_input(start, policy)


def _in_shape_of(source: Buffer, start: Reindexed) -> Reindexed | None:
    """Returns the compute over the axes of `source`, if it reads each element of that exactly once."""

    def reads(compute: Compute) -> list[Expr]:
        return [load for load in compute.loads if load.value == source]

    if len(reads(start.compute)) != 1 or scalar.product(start.compute.shape) != source.size or source.size == 0:
        return None
    split = split_divided_axes(start, reads)
    (load,) = reads(split.compute)
    order = _dense_order(split.compute.axes, load)
    if order is None:
        return None
    axes = axes_of(source.shape)
    indices = unflatten(flatten(axes, source.shape), [axis.extent for axis in order])
    old_from_new = dict(zip(order, indices, strict=True))
    moved = split.over(source.shape, [old_from_new.get(axis, axis) for axis in split.compute.axes], load.args)
    # The read of the source is now at the compute's own axes, though the simplifier may not see it.
    plain = Rewriter(read=lambda buffer, at: scalar.load(buffer, axes if buffer == source else at))
    return Reindexed(replace(moved.compute, body=plain(moved.compute.body)), reads(start.compute)[0].args)


def _dense_order(axes: Sequence[Expr], load: Expr) -> list[Expr] | None:
    """Returns the order of loops, outermost first, in which a load walks memory from its start without a gap."""
    remaining = [axis for axis in axes if not axis.is_const]
    order: list[Expr] = []
    while remaining:
        inner_size = index(scalar.product(axis.extent for axis in order))
        outer = next((axis for axis in remaining if stride(load, axis) is inner_size), None)
        if outer is None:
            return None
        order.insert(0, outer)
        remaining.remove(outer)
    return order if offset_of(load) is flatten(order, [axis.extent for axis in order]) else None


def _arrange_contraction(start: Reindexed, contraction: Contraction, policy: _MergePolicy) -> Reindexed:
    """Orders the batch axes and rows as the data has them, puts the columns last, and joins what it can."""
    outer = [axis for axis in start.compute.axes if axis in contraction.batch + contraction.rows]
    chosen = _order_reduction(start, contraction.left)
    # Columns that can fill a vector go innermost.
    columns = sorted(contraction.columns, key=lambda axis: typical(axis.extent) >= MIN_COLUMNS)
    order = _in_memory_order(outer, contraction.left) + columns
    chosen = chosen.permuted(order)
    for at in reversed(range(len(order) - 1)):  # From the last, so that a merge moves no axis that is still to come.
        pair = set(order[at : at + 2])
        is_alike = pair <= set(contraction.rows) or pair <= set(contraction.columns)
        if is_alike and (policy.as_matrices or _can_merge(chosen.compute, at, policy)):
            chosen = chosen.merged(at)
    reduce_shape = chosen.compute.reduce_shape
    if policy.as_matrices and len(reduce_shape) > 1:
        flat_shape = (scalar.product(reduce_shape),)
        (k,) = axes_of(flat_shape, "r")
        return replace(chosen, compute=with_reduce_axes(chosen.compute, flat_shape, unflatten(k, reduce_shape)))
    return chosen


def _follow_input(start: Reindexed, policy: _MergePolicy) -> Reindexed:
    """Orders the axes as the main input has them: the one that uses most of them, data before weights, the largest."""
    axes = [axis for axis in start.compute.axes if not axis.is_const]

    def importance(load: Expr) -> tuple[int, bool, int]:
        return sum(axis in load.variables for axis in axes), not is_weight(load), typical(load.value.size)

    if start.compute.loads:
        main = max(start.compute.loads, key=importance)
        chosen = _order_reduction(start, main).permuted(_in_memory_order(axes, main))
    else:
        chosen = start.permuted(axes)
    while _has_short_mergeable_axis(chosen.compute, policy):
        chosen = chosen.merged(len(chosen.compute.shape) - 2)
    return chosen


def _has_short_mergeable_axis(compute: Compute, policy: _MergePolicy) -> bool:
    shape = compute.shape
    if compute.reducer or len(shape) < 2:
        return False
    return typical(shape[-1]) < SHORT_AXIS and _can_merge(compute, len(shape) - 2, policy)


def _order_reduction(start: Reindexed, load: Expr) -> Reindexed:
    axes = start.compute.reduce_axes
    order = _in_memory_order([axis for axis in axes if not axis.is_const], load)
    shape = tuple(axis.extent for axis in order)
    new = dict(zip(order, axes_of(shape, "r"), strict=True))
    return Reindexed(with_reduce_axes(start.compute, shape, [new.get(axis, axis) for axis in axes]), start.position)


def _in_memory_order(axes: Sequence[Expr], load: Expr) -> list[Expr]:
    """Returns the axes from the slowest to the fastest in a load. Those that it does not use keep their places."""

    def key(axis: Expr) -> tuple[int, int]:
        dimension = max(position for position, i in enumerate(load.args) if axis in i.variables)
        strides = []
        for monomial, coefficient in polynomial.terms(load.args[dimension]).items():
            if axis in monomial.variables:
                others = [factor for factor in polynomial.factors(monomial) if axis not in factor.variables]
                strides.append(abs(coefficient) * typical(scalar.product(others)))
        return dimension, -min(strides)

    used = iter(sorted((axis for axis in axes if axis in load.variables), key=key))
    return [next(used) if axis in load.variables else axis for axis in axes]


def _can_merge(compute: Compute, at: int, policy: _MergePolicy) -> bool:
    """Whether the body uses two neighbouring axes only to walk memory as one axis would."""
    outer, inner = compute.axes[at : at + 2]
    if policy.keeps_apart(inner):
        return False
    for load in compute.loads:
        step = stride(load, inner)
        if step is None or stride(load, outer) is not step * inner.extent:
            return False
    without_indices = Rewriter(read=lambda source, _: scalar.load(source, ()))(compute.body)
    return without_indices.variables.isdisjoint((outer, inner))
