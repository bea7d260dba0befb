"""Orders and joins the axes of one compute, given how its operands are stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import polynomial, scalar
from tilewright.ir.contraction import MIN_COLUMNS, Contraction, best_way_round, contraction_of, is_weight, stride
from tilewright.ir.cost import gate_of
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Expr, index
from tilewright.ir.indexing import flatten, offset_of, typical, unflatten
from tilewright.ir.loops import Buffer
from tilewright.ir.panels import panel_width
from tilewright.ir.rewrite import Rewriter, renaming
from tilewright.passes.layout.merge_policy import MergePolicy
from tilewright.passes.layout.result_order import choose_declared_order, has_rows_last
from tilewright.passes.layout.stored import Layout
from tilewright.passes.reindex import Reindexed, split_divided_axes, with_reduce_axes
from tilewright.schedule.knobs import Knobs
from tilewright.target import Target

SHORT_AXIS = 64  # an innermost axis below this is joined with the next, to fill vectors
MIN_SUM_TO_DIVIDE = 128  # steps of a contraction's sum, for a division in the address of each row to cost little


def plan(compute: Compute, layouts: tuple[Layout, ...], policy: MergePolicy) -> tuple[Compute | None, Layout]:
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
    return chosen.compute, Layout(chosen.compute.shape, chosen.position, is_reduced)


def plan_as_declared(
    compute: Compute, layouts: tuple[Layout, ...], policy: MergePolicy, target: Target, knobs: Knobs
) -> tuple[Compute, Layout] | None:
    """Does what `plan` does for a contraction that is better off in its declared order, and otherwise returns None."""
    if not compute.reducer or panel_width(compute) is not None:
        return None
    start = Reindexed(_reading_stored(compute, layouts), compute.axes)
    split = split_divided_axes(start, lambda compute: compute.loads)
    contraction = contraction_of(split.compute)
    if contraction is None or not has_rows_last(split.compute, contraction):
        return None
    order = [axis for axis in split.compute.axes if not axis.is_const]
    declared = _with_alike_axes_merged(_order_reduction(split, contraction.left), order, contraction, policy)
    columns_last = _arrange_contraction(split, contraction, policy)
    if not choose_declared_order(declared.compute, columns_last.compute, target, knobs):
        return None
    return declared.compute, Layout(declared.compute.shape, declared.position, is_reduced=True)


def _reading_stored(compute: Compute, layouts: Sequence[Layout]) -> Compute:
    layout_of = dict(zip(compute.operands, layouts, strict=True))
    buffers = {source: source._replace(shape=layout.shape) for source, layout in layout_of.items()}

    def read(source: Buffer, indices: list[Expr]) -> Expr:
        at_indices = renaming(axes_of(source.shape), indices)
        return scalar.load(buffers[source], [at_indices(i) for i in layout_of[source].position])

    body = Rewriter(read=read)(compute.body)
    return Compute(tuple(buffers.values()), compute.shape, body, compute.reduce_shape, compute.reducer)


def _arrange_reduction(start: Reindexed, policy: MergePolicy) -> Reindexed:
    if panel_width(start.compute) is not None:
        return _with_rows_merged(start, policy)
    split = split_divided_axes(start, lambda compute: compute.loads)
    contraction = contraction_of(split.compute)
    if contraction is None:
        return _follow_input(start, policy)
    return _arrange_contraction(split, best_way_round(contraction), policy)


def _with_rows_merged(start: Reindexed, policy: MergePolicy) -> Reindexed:
    """Joins what it can of all the axes but the last."""
    chosen = start.permuted([axis for axis in start.compute.axes if not axis.is_const])
    for at in reversed(range(len(chosen.compute.shape) - 2)):
        if _can_merge(chosen.compute, at, policy):
            chosen = chosen.merged(at)
    return chosen


def _arrange_elementwise(start: Reindexed, layouts: Sequence[Layout], policy: MergePolicy) -> Reindexed:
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


def _arrange_contraction(start: Reindexed, contraction: Contraction, policy: MergePolicy) -> Reindexed:
    """Orders the batch axes and rows as the data has them, puts the columns last, and joins what it can."""
    outer = [axis for axis in start.compute.axes if axis in contraction.batch + contraction.rows]
    chosen = _order_reduction(start, contraction.left)
    # Columns that can fill a vector go innermost.
    columns = sorted(contraction.columns, key=lambda axis: typical(axis.extent) >= MIN_COLUMNS)
    order = in_memory_order(outer, contraction.left) + columns
    chosen = _with_alike_axes_merged(chosen, order, contraction, policy)
    reduce_shape = chosen.compute.reduce_shape
    if policy.as_matrices and len(reduce_shape) > 1:
        flat_shape = (scalar.product(reduce_shape),)
        (k,) = axes_of(flat_shape, "r")
        return replace(chosen, compute=with_reduce_axes(chosen.compute, flat_shape, unflatten(k, reduce_shape)))
    return chosen


def _with_alike_axes_merged(
    start: Reindexed, order: Sequence[Expr], contraction: Contraction, policy: MergePolicy
) -> Reindexed:
    """Puts the axes in an order, and joins neighbours that are both rows or both columns, where it can."""
    chosen = start.permuted(order)
    for at in reversed(range(len(order) - 1)):  # From the last, so that a merge moves no axis that is still to come.
        pair = set(order[at : at + 2])
        is_alike = pair <= set(contraction.rows) or pair <= set(contraction.columns)
        if not is_alike:
            continue
        is_starved = order[at + 1] in contraction.rows and _starves_register_tile(chosen.compute, at + 1, policy)
        if policy.as_matrices or is_starved or _can_merge(chosen.compute, at, policy):
            chosen = chosen.merged(at)
    return chosen


def _starves_register_tile(compute: Compute, row_axis: int, policy: MergePolicy) -> bool:
    """Whether a register tile's rows would be a dynamic batch that is typically one, as in a time-major RNN.

    Joining them to the axis before takes a division for each row, which a long sum repays. A matrix instruction needs
    its rows evenly spaced, so this is only for float32.
    """
    size = compute.shape[row_axis]
    if isinstance(size, int) or typical(size) > 1 or not policy.image_sizes.isdisjoint(size.variables):
        return False
    is_long_sum = typical(scalar.product(compute.reduce_shape)) >= MIN_SUM_TO_DIVIDE
    is_float32 = all(load.dtype is FLOAT32 for load in compute.loads)
    return row_axis == len(compute.shape) - 2 and is_long_sum and is_float32 and any(map(is_weight, compute.loads))


def _follow_input(start: Reindexed, policy: MergePolicy) -> Reindexed:
    """Orders the axes as the main input has them: the one that uses most of them, data before weights, the largest."""
    axes = [axis for axis in start.compute.axes if not axis.is_const]

    def importance(load: Expr) -> tuple[int, bool, int]:
        return sum(axis in load.variables for axis in axes), not is_weight(load), typical(load.value.size)

    if start.compute.loads:
        main = max(start.compute.loads, key=importance)
        chosen = _order_reduction(start, main).permuted(in_memory_order(axes, main))
    else:
        chosen = start.permuted(axes)
    while _has_short_mergeable_axis(chosen.compute, policy):
        chosen = chosen.merged(len(chosen.compute.shape) - 2)
    return chosen


def _has_short_mergeable_axis(compute: Compute, policy: MergePolicy) -> bool:
    shape = compute.shape
    if compute.reducer or len(shape) < 2:
        return False
    return typical(shape[-1]) < SHORT_AXIS and _can_merge(compute, len(shape) - 2, policy)


def _order_reduction(start: Reindexed, load: Expr) -> Reindexed:
    axes = start.compute.reduce_axes
    order = in_memory_order([axis for axis in axes if not axis.is_const], load)
    shape = tuple(axis.extent for axis in order)
    new = dict(zip(order, axes_of(shape, "r"), strict=True))
    return Reindexed(with_reduce_axes(start.compute, shape, [new.get(axis, axis) for axis in axes]), start.position)


def in_memory_order(axes: Sequence[Expr], load: Expr) -> list[Expr]:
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


def _can_merge(compute: Compute, at: int, policy: MergePolicy) -> bool:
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
