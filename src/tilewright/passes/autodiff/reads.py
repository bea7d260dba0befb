"""The transpose of a read: adds up, for each element of a tensor, the adjoints of the iterations that read it.

It takes one of two forms:

    y[i, j] = x[j]           ->    dx[e] = sum over i of dy[i, e]      a compute, as the index can be inverted
    y[i] = x[index[i]]       ->    dx[index[i]] += dy[i]               a scatter, as it comes from data
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce_axis, scatter, total
from tilewright.ir.expr import FAILURE, TRUE, Expr, Shape, as_size, index, loads, walk
from tilewright.ir.graph import Tensor, Type
from tilewright.ir.indexing import interval_of, is_in_range, typical, whole
from tilewright.ir.reducer import SUM
from tilewright.ir.rewrite import Rewriter, renaming
from tilewright.passes.autodiff.inversion import Inverse, invert
from tilewright.passes.autodiff.scalars import Adjoint
from tilewright.passes.autodiff.sums import zeros

MAX_WASTE = 8  # a compute, which has vectors and threads, may take this many times the iterations of a scatter


def transposed_read(tensor_type: Type, indices: Sequence[Expr], adjoint: Adjoint, variables: Sequence[Expr]) -> Tensor:
    """Returns the gradient of a tensor that loops over `variables` read at `indices`, given that read's adjoint."""
    fresh = [reduce_axis(v.extent) for v in variables]  # apart from the axes of the compute that is made here
    rename = renaming(variables, fresh)
    variables = fresh
    indices = [rename(i) for i in indices]
    adjoint = Adjoint(rename(adjoint.value), rename(adjoint.condition))
    element = [index(0) if size == 1 else reduce_axis(size) for size in tensor_type.shape]
    inverse = invert(variables, indices, element, tensor_type.shape)
    if inverse and _is_wasteful(inverse, variables, tensor_type.shape):
        inverse = None
    term = _unguarded_term(inverse, adjoint) if inverse else None
    if term is None:
        used = [v for v in variables if any(v in i.variables for i in indices)]
        if len(used) < len(variables) and (sums := _summed_first(adjoint, variables, used)):
            return transposed_read(tensor_type, indices, Adjoint(sums[used], adjoint.condition), used)
    if inverse is None:
        return _scattered(tensor_type, indices, adjoint, variables)
    if term is None:
        term = _guarded_term(inverse, adjoint)
    if term.op == "load" and not inverse.free and list(term.args) == element and term.value.shape == tensor_type.shape:
        unchanged: Tensor = term.value
        return unchanged
    body = total(term, inverse.free) if inverse.free else term
    return compute(tensor_type.shape, lambda *at: renaming(element, at)(body))


def _is_wasteful(inverse: Inverse, variables: Sequence[Expr], shape: Shape) -> bool:
    size = math.prod(map(typical, shape))
    iterations = math.prod(typical(v.extent) for v in variables)
    return size * math.prod(typical(v.extent) for v in inverse.free) > MAX_WASTE * (iterations + size)


def _scattered(tensor_type: Type, indices: Sequence[Expr], adjoint: Adjoint, variables: Sequence[Expr]) -> Tensor:
    def update(*at: Expr) -> tuple[list[Expr], Expr, Expr]:
        rename = renaming(variables, at)
        return list(map(rename, indices)), rename(adjoint.value), rename(adjoint.condition)

    return scatter(zeros(tensor_type), [v.extent for v in variables], update, SUM)


def _summed_first(adjoint: Adjoint, variables: Sequence[Expr], kept: Sequence[Expr]) -> Tensor | None:
    """Sums over the loops that the indices ignore. Without the other loops' conditions, that can be a contraction."""
    others = [v for v in variables if v not in kept]
    is_safe = FAILURE not in adjoint.value.sources and all(map(is_in_range, loads(adjoint.value)))
    if adjoint.condition is not TRUE and not (is_safe and adjoint.condition.variables.isdisjoint(others)):
        return None
    body = total(adjoint.value, others)
    return compute([v.extent for v in kept], lambda *at: renaming(kept, at)(body))


def _unguarded_term(inverse: Inverse, adjoint: Adjoint) -> Expr | None:
    """Returns what each iteration of the free variables adds to an element, if that needs no condition."""
    solved = Rewriter(inverse.values)
    if inverse.condition is not TRUE or solved(adjoint.condition) is not TRUE:
        return None
    unbounded = {v: value for v, value in inverse.values.items() if scalar.within(value, v.extent) is not TRUE}
    if not unbounded:
        return solved(adjoint.value)
    is_window = any(not value.variables.isdisjoint(inverse.free) for value in unbounded.values())
    return _padded_product(adjoint.value, unbounded, solved) if is_window else None


def _guarded_term(inverse: Inverse, adjoint: Adjoint) -> Expr:
    solved = Rewriter(inverse.values)
    in_range = scalar.all_of(scalar.within(value, v.extent) for v, value in inverse.values.items())
    term = Adjoint(solved(adjoint.value), solved(adjoint.condition)).or_zero
    return scalar.where(in_range & inverse.condition, term, 0)


def _padded_product(value: Expr, unbounded: Mapping[Expr, Expr], solved: Rewriter) -> Expr | None:
    """Keeps a product of two loads a contraction, by padding its operands with zeros instead of testing ranges.

    `unbounded` has the variables whose solved values may leave their ranges.
    """
    if value.op != "mul" or any(factor.op != "load" for factor in value.args):
        return None
    indices = [i for factor in value.args for i in factor.args]
    if any(i.sources or (i not in unbounded and not i.variables.isdisjoint(unbounded)) for i in indices):
        return None
    if not all(variable in indices for variable in unbounded):
        return None
    ranges = {v: whole(v.extent) for v in walk(*unbounded.values()) if v.op == "var"}
    reach = {}
    for variable, solution in unbounded.items():
        interval = interval_of(solution, ranges)
        if interval is None:
            return None
        reach[variable] = interval

    def padded(load: Expr) -> Expr:
        if not any(i in reach for i in load.args):
            return solved(load)
        shifts = [reach[i].first if i in reach else index(0) for i in load.args]
        sizes = zip(load.args, load.value.shape, strict=True)
        shape = [as_size(scalar.maximum(reach[i].extent, 0)) if i in reach else size for i, size in sizes]

        def element(*at: Expr) -> Expr:
            inner = [j + shift for j, shift in zip(at, shifts, strict=True)]
            inside = (scalar.within(j, i.extent) for j, i in zip(inner, load.args, strict=True) if i in reach)
            return scalar.where(scalar.all_of(inside), load.value[inner], 0)

        return compute(shape, element)[[solved(i) - shift for i, shift in zip(load.args, shifts, strict=True)]]

    return padded(value.args[0]) * padded(value.args[1])
