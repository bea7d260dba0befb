"""The computes that schedule steps make from a stage's own: copies, and the two halves of a factored reduction."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import scalar
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.expr import FAILURE, Expr, Shape, as_size, index, loads, symbols_in, walk
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Buffer
from tilewright.ir.reducer import Reducer
from tilewright.ir.rewrite import Rewriter, renaming
from tilewright.schedule.axes import Axis
from tilewright.schedule.iteration import Iteration


def with_body(compute: Compute, body: Expr) -> Compute:
    return _closed(compute.shape, body, compute.reduce_shape, compute.reducer)


def redirected(compute: Compute, source: Buffer, element: Expr) -> Compute:
    """The compute with each load of `source` replaced by an expression of that buffer's axes."""

    def read(buffer: Buffer, indices: list[Expr]) -> Expr:
        if buffer != source:
            return scalar.load(buffer, indices)
        return renaming(axes_of(source.shape), indices)(element)

    return with_body(compute, Rewriter(read=read)(compute.body))


def copy_of(source: Buffer) -> Compute:
    return _closed(source.shape, source.at(*axes_of(source.shape)))


def copy_of_load(compute: Compute, load: Expr) -> tuple[Compute, list[Expr]]:
    """What a load takes, indexed by the axes that it uses, the reduced ones just before the last spatial one."""
    spatial = [axis for axis in compute.axes if axis in load.variables]
    used = [*spatial[:-1], *(axis for axis in compute.reduce_axes if axis in load.variables), *spatial[-1:]]
    shape = tuple(axis.extent for axis in used)
    return _closed(shape, renaming(used, axes_of(shape))(load)), used


def with_padding(compute: Compute, load: Expr) -> Expr:
    """The load, with the choice between it and a constant that stands directly around it, if one does."""
    uses = [e for e in walk(compute.body) if load in e.args]
    is_padded = len(uses) == 1 and uses[0].op == "select" and not uses[0].args[0].sources
    return uses[0] if is_padded and any(arg.is_const for arg in uses[0].args[1:]) else load


def rearranges_weights(compute: Compute) -> bool:
    if compute.body.op != "load" or compute.reducer or FAILURE in compute.body.sources:
        return False
    if symbols_in([*compute.shape, compute.body]) or any(source.scope != "constant" for source in compute.operands):
        return False
    return typical(scalar.product(compute.shape)) <= sum(typical(source.size) for source in compute.operands)


def padded(compute: Compute, multiples: Sequence[int]) -> Compute:
    """A sum of products over axes that are rounded up, where each load gives zero beyond the old ends."""
    old, rank = compute.shape + compute.reduce_shape, len(compute.shape)
    sizes = tuple(as_size(scalar.ceildiv(size, n) * n) for size, n in zip(old, multiples, strict=True))
    before, after = compute.axes + compute.reduce_axes, axes_of(sizes[:rank]) + axes_of(sizes[rank:], "r")

    def read(load: Expr) -> Expr:
        # Both operands end with the sum, since zero times an infinity would spoil it.
        ends = (n for n, axis in enumerate(before) if axis in load.variables or n >= rank)
        return scalar.where(scalar.all_of(after[n] < old[n] for n in ends), renaming(before, after)(load), 0)

    body = Rewriter({load: read(load) for load in compute.loads})(compute.body)
    return _closed(sizes[:rank], body, sizes[rank:], compute.reducer)


def partial_results(compute: Compute, roots: Sequence[Axis], kept: Axis, others: Sequence[Axis]) -> Compute:
    """A reduction over the loops `others` alone, with a first axis for `kept`. All are made from the axes `roots`."""
    assert compute.reducer is not None
    iteration = Iteration({root: (index(root.extent), root.extent) for root in roots})
    loops = [kept, *others]
    is_real = scalar.all_of(
        (iteration.variables[loop] < iteration.extent(loop, loops[:n])) & iteration.guard(loop, loops[:n])
        for n, loop in enumerate(loops)
    )
    term = renaming(compute.reduce_axes, [iteration.value(root) for root in roots])(compute.body)
    body = scalar.where(is_real, term, compute.reducer.identity(compute.dtype))
    shape, reduce_shape = (iteration.bounds[kept], *compute.shape), tuple(iteration.bounds[loop] for loop in others)
    first, *spatial = axes_of(shape)
    renamed = renaming(
        [*compute.axes, *(iteration.variables[loop] for loop in loops)], [*spatial, first, *axes_of(reduce_shape, "r")]
    )
    return _closed(shape, renamed(body), reduce_shape, compute.reducer if others else None)


def combination_of(partial: Buffer, reducer: Reducer | None) -> Compute:
    """Reduces partial results along their first axis."""
    count, shape = partial.shape[:1], partial.shape[1:]
    return _closed(shape, partial.at(*axes_of(count, "r"), *axes_of(shape)), count, reducer)


def _closed(shape: Shape, body: Expr, reduce_shape: Shape = (), reducer: Reducer | None = None) -> Compute:
    return Compute(tuple(dict.fromkeys(load.value for load in loads(body))), shape, body, reduce_shape, reducer)
