"""The computes that schedule steps make from a stage's own: copies, and the two halves of a factored reduction."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import scalar
from tilewright.ir.contraction import factors_of
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.expr import FAILURE, Expr, Shape, as_size, index, loads, symbols_in, walk
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Buffer
from tilewright.ir.ragged import conditions_of, without_bounds
from tilewright.ir.reducer import SUM, Reducer
from tilewright.ir.rewrite import Rewriter, renaming
from tilewright.schedule.axes import Axis
from tilewright.schedule.iteration import Iteration


def with_body(compute: Compute, body: Expr) -> Compute:
    return _compute(compute.shape, body, compute.reduce_shape, compute.reducer)


def redirected(compute: Compute, source: Buffer, element: Expr) -> Compute:
    """Returns the compute with each load of `source` replaced by `element`, a formula in that buffer's axes."""

    def read(buffer: Buffer, indices: list[Expr]) -> Expr:
        if buffer != source:
            return scalar.load(buffer, indices)
        return renaming(axes_of(source.shape), indices)(element)

    return with_body(compute, Rewriter(read=read)(compute.body))


def copy_of(source: Buffer) -> Compute:
    return _compute(source.shape, source.at(*axes_of(source.shape)))


def copy_of_load(compute: Compute, load: Expr) -> tuple[Compute, list[Expr]]:
    """Returns a compute that copies what a load reads, and the axes of `compute` that index the copy."""
    indices = axes_of_copy(compute, load)
    shape = tuple(axis.extent for axis in indices)
    if load.op == "load" and is_conditional(compute.body, load):  # the reduction's bounds keep it in range
        load = scalar.where(scalar.all_of(map(scalar.within, load.args, load.value.shape)), load, 0)
    return _compute(shape, renaming(indices, axes_of(shape))(load)), indices


def copy_of_factor(compute: Compute, factor: Expr) -> tuple[Compute, list[Expr]]:
    """Does what `copy_of_load` does for a factor of a sum. One that serves every column has the sum's axes last."""
    order = (*compute.axes[:-1], *compute.reduce_axes, *compute.axes[-1:])
    indices = [axis for axis in order if axis in factor.variables]
    shape = tuple(axis.extent for axis in indices)
    return _compute(shape, renaming(indices, axes_of(shape))(factor)), indices


def can_copy(compute: Compute, load: Expr) -> bool:
    """Returns whether `copy_of_load` is safe: the load has no condition, or only the bounds of a ragged reduction."""
    if not is_conditional(compute.body, load):
        return True
    term = without_bounds(compute).body
    is_plain = load.op == "load" and not any(i.sources for i in load.args)
    return is_plain and load in walk(term) and not is_conditional(term, load)


def axes_of_copy(compute: Compute, load: Expr) -> list[Expr]:
    """Returns the axes that a load uses, with the reduction axes just before the last spatial one.

    So in a matmul over `i`, `j` and `k`, the copy of `b[j, k]` is indexed by `[k, j]`.
    """
    spatial = [axis for axis in compute.axes if axis in load.variables]
    reduced = [axis for axis in compute.reduce_axes if axis in load.variables]
    return [*spatial[:-1], *reduced, *spatial[-1:]]


def with_padding(compute: Compute, load: Expr) -> Expr:
    """Returns `where(inside, load, constant)` if the body uses a load only in that way, and otherwise the load."""
    users = [e for e in walk(compute.body) if load in e.args]
    if len(users) != 1 or users[0].op != "select":
        return load
    condition, *branches = users[0].args
    is_padding = not condition.sources and any(branch.is_const for branch in branches)
    return users[0] if is_padding else load


def is_conditional(body: Expr, load: Expr) -> bool:
    """Returns whether a load stands in a branch of a `where`, which may be all that keeps it in range."""
    return any(load in walk(*e.args[1:]) for e in walk(body) if e.op in ("select", "update"))


def rearranges_weights(compute: Compute) -> bool:
    """Returns whether a compute only copies constants, into a static shape that is no larger than they are."""
    if compute.body.op != "load" or compute.reducer or FAILURE in compute.body.sources:
        return False
    if symbols_in([*compute.shape, compute.body]) or any(source.scope != "constant" for source in compute.operands):
        return False
    return typical(scalar.product(compute.shape)) <= sum(typical(source.size) for source in compute.operands)


def can_pad(compute: Compute) -> bool:
    """Returns whether a compute is a sum of products of two loads, each of which can test any bounds by itself."""
    factors = factors_of(without_bounds(compute).body) if compute.reducer is SUM else None
    if factors is None:
        return False
    axes = {*compute.axes, *compute.reduce_axes}
    return all(
        not condition.sources and condition.variables & axes <= factor.variables
        for condition in conditions_of(compute)
        for factor in factors
    )


def padded(compute: Compute, multiples: Sequence[int]) -> Compute:
    """Returns a sum of products with its axes rounded up, in which each load gives zero beyond the old ends."""
    rank = len(compute.shape)
    old_sizes = compute.shape + compute.reduce_shape
    old_axes = compute.axes + compute.reduce_axes
    sizes = tuple(as_size(scalar.ceildiv(size, n) * n) for size, n in zip(old_sizes, multiples, strict=True))
    shape, reduce_shape = sizes[:rank], sizes[rank:]
    axes = axes_of(shape) + axes_of(reduce_shape, "r")

    def guarded(load: Expr) -> Expr:
        # Both operands are zero beyond the end of the sum, since zero times an infinity would spoil it.
        checked = [n for n, axis in enumerate(old_axes) if axis in load.variables or n >= rank]
        is_inside = scalar.all_of(axes[n] < old_sizes[n] for n in checked)
        return scalar.where(is_inside & rename(scalar.all_of(conditions_of(compute))), rename(load), 0)

    rename = renaming(old_axes, axes)
    body = Rewriter({load: guarded(load) for load in compute.loads})(without_bounds(compute).body)
    return _compute(shape, body, reduce_shape, compute.reducer)


def partial_results(compute: Compute, roots: Sequence[Axis], kept: Axis, others: Sequence[Axis]) -> Compute:
    """Returns a reduction over the loops `others` alone, with a new first axis for the loop `kept`.

    All those loops are made from the reduction axes `roots`. If `k` is split by 4 and the outer part is kept,
    `y[i] = sum of x[i, k]` gives `partial[ko, i] = sum of x[i, 4 * ko + ki]`.
    """
    assert compute.reducer is not None
    iteration = Iteration({root: (index(root.extent), root.extent) for root in roots})
    loops = [kept, *others]
    is_in_range = scalar.all_of(
        (iteration.variables[loop] < iteration.extent(loop, loops[:n])) & iteration.guard(loop, loops[:n])
        for n, loop in enumerate(loops)
    )
    term = renaming(compute.reduce_axes, [iteration.value(root) for root in roots])(compute.body)
    body = scalar.where(is_in_range, term, compute.reducer.identity(compute.dtype))

    shape = (iteration.bounds[kept], *compute.shape)
    reduce_shape = tuple(iteration.bounds[loop] for loop in others)
    kept_axis, *spatial_axes = axes_of(shape)
    old_axes = [*compute.axes, *(iteration.variables[loop] for loop in loops)]
    new_axes = [*spatial_axes, kept_axis, *axes_of(reduce_shape, "r")]
    return _compute(shape, renaming(old_axes, new_axes)(body), reduce_shape, compute.reducer if others else None)


def combination_of(partial: Buffer, reducer: Reducer | None) -> Compute:
    """Returns the compute that reduces partial results along their first axis."""
    reduce_shape, shape = partial.shape[:1], partial.shape[1:]
    return _compute(shape, partial.at(*axes_of(reduce_shape, "r"), *axes_of(shape)), reduce_shape, reducer)


def _compute(shape: Shape, body: Expr, reduce_shape: Shape = (), reducer: Reducer | None = None) -> Compute:
    """Returns a compute whose operands are whatever its body loads from."""
    operands = tuple(dict.fromkeys(load.value for load in loads(body)))
    return Compute(operands, shape, body, reduce_shape, reducer)
