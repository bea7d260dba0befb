"""The transpose of a read: adds up, for each element of a tensor, the adjoints of the steps that read it."""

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

MAX_WASTE = 8  # how many times the steps of a scatter a compute may take, which is worth it for vectors and threads


def transposed_read(kind: Type, indices: Sequence[Expr], adjoint: Adjoint, variables: Sequence[Expr]) -> Tensor:
    """A compute where the indices can be inverted, and otherwise a scatter."""
    fresh = [reduce_axis(v.extent) for v in variables]  # apart from the axes of the compute that is made here
    apart, variables = renaming(variables, fresh), fresh
    indices, adjoint = list(map(apart, indices)), Adjoint(*map(apart, adjoint))
    element = [index(0) if size == 1 else reduce_axis(size) for size in kind.shape]
    inverse = invert(variables, indices, element, kind.shape)
    if inverse and _is_wasteful(inverse, variables, kind.shape):
        inverse = None
    term = _plain_term(inverse, adjoint) if inverse else None
    if term is None:
        used = [v for v in variables if any(v in i.variables for i in indices)]
        if len(used) < len(variables) and (sums := _summed_first(adjoint, variables, used)):
            return transposed_read(kind, indices, Adjoint(sums[used], adjoint.condition), used)
    if inverse is None:
        return _scattered(kind, indices, adjoint, variables)
    term = _guarded_term(inverse, adjoint) if term is None else term
    if term.op == "load" and not inverse.free and list(term.args) == element and term.value.shape == kind.shape:
        same: Tensor = term.value
        return same
    body = total(term, inverse.free) if inverse.free else term
    return compute(kind.shape, lambda *at: renaming(element, at)(body))


def _is_wasteful(inverse: Inverse, variables: Sequence[Expr], shape: Shape) -> bool:
    size, steps = math.prod(map(typical, shape)), math.prod(typical(v.extent) for v in variables)
    return size * math.prod(typical(v.extent) for v in inverse.free) > MAX_WASTE * (steps + size)


def _scattered(kind: Type, indices: Sequence[Expr], adjoint: Adjoint, variables: Sequence[Expr]) -> Tensor:
    def update(*at: Expr) -> tuple[list[Expr], Expr, Expr]:
        rename = renaming(variables, at)
        return list(map(rename, indices)), rename(adjoint.value), rename(adjoint.condition)

    return scatter(zeros(kind), [v.extent for v in variables], update, SUM)


def _summed_first(adjoint: Adjoint, variables: Sequence[Expr], kept: Sequence[Expr]) -> Tensor | None:
    """The sum over the loops that the indices ignore. Free of their conditions, a product stays a contraction."""
    others = [v for v in variables if v not in kept]
    is_safe = FAILURE not in adjoint.value.sources and all(map(is_in_range, loads(adjoint.value)))
    if adjoint.condition is not TRUE and not (is_safe and adjoint.condition.variables.isdisjoint(others)):
        return None
    body = total(adjoint.value, others)
    return compute([v.extent for v in kept], lambda *at: renaming(kept, at)(body))


def _plain_term(inverse: Inverse, adjoint: Adjoint) -> Expr | None:
    """What each free step adds to an element, if that needs no condition."""
    solved = Rewriter(inverse.values)
    if inverse.condition is not TRUE or solved(adjoint.condition) is not TRUE:
        return None
    straying = {v: value for v, value in inverse.values.items() if scalar.within(value, v.extent) is not TRUE}
    if not straying:
        return solved(adjoint.value)
    is_window = any(not value.variables.isdisjoint(inverse.free) for value in straying.values())
    return _padded_product(adjoint.value, straying, solved) if is_window else None


def _guarded_term(inverse: Inverse, adjoint: Adjoint) -> Expr:
    solved = Rewriter(inverse.values)
    in_range = scalar.all_of(scalar.within(value, v.extent) for v, value in inverse.values.items())
    return Adjoint(Adjoint(*map(solved, adjoint)).or_zero, in_range & inverse.condition).or_zero


def _padded_product(value: Expr, straying: Mapping[Expr, Expr], solved: Rewriter) -> Expr | None:
    """A product of two loads stays a contraction if zeros around its operands stand in for the tests of range."""
    if value.op != "mul" or any(factor.op != "load" for factor in value.args):
        return None
    indices = [i for factor in value.args for i in factor.args]
    if any(i.sources or (i not in straying and not i.variables.isdisjoint(straying)) for i in indices):
        return None
    if not all(variable in indices for variable in straying):
        return None
    ranges = {v: whole(v.extent) for v in walk(*straying.values()) if v.op == "var"}
    reach = {v: found for v, e in straying.items() if (found := interval_of(e, ranges)) is not None}
    if len(reach) < len(straying):
        return None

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
