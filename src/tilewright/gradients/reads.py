"""The transpose of a read: adds up, for each element of a tensor, the adjoints of the steps that read it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tilewright.gradients.inversion import Inverse, invert
from tilewright.gradients.scalars import Adjoint
from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce_axis, scatter, total
from tilewright.ir.expr import TRUE, Expr, Shape, as_size, index, walk
from tilewright.ir.graph import Tensor, Type
from tilewright.ir.indexing import interval_of, typical, whole
from tilewright.ir.rewrite import Rewriter, renaming

MAX_WASTE = 8  # how many times the steps of a scatter a compute may take, which is worth it for vectors and threads


def zeros(kind: Type) -> Tensor:
    return compute(kind.shape, lambda *_: scalar.const(0, kind.dtype))


def transposed_read(kind: Type, indices: Sequence[Expr], adjoint: Adjoint, variables: Sequence[Expr]) -> Tensor:
    """A compute where the indices can be inverted, and otherwise a scatter."""
    fresh = [reduce_axis(v.extent) for v in variables]  # apart from the axes of the compute that is made here
    apart, variables = renaming(variables, fresh), fresh
    indices, adjoint = list(map(apart, indices)), Adjoint(*map(apart, adjoint))
    element = [index(0) if size == 1 else reduce_axis(size) for size in kind.shape]
    inverse = invert(variables, indices, element, kind.shape)
    domain, size = tuple(v.extent for v in variables), _count(kind.shape)
    if inverse is None or size * _count(tuple(v.extent for v in inverse.free)) > MAX_WASTE * (_count(domain) + size):

        def update(*at: Expr) -> tuple[list[Expr], Expr, Expr]:
            rename = renaming(variables, at)
            return list(map(rename, indices)), rename(adjoint.value), rename(adjoint.condition)

        return scatter(zeros(kind), domain, update, "add")
    term = _term(inverse, adjoint)
    if term.op == "load" and not inverse.free and list(term.args) == element and term.value.shape == kind.shape:
        same: Tensor = term.value
        return same
    body = total(term, inverse.free) if inverse.free else term
    return compute(kind.shape, lambda *at: renaming(element, at)(body))


def _term(inverse: Inverse, adjoint: Adjoint) -> Expr:
    solved = Rewriter(inverse.values)
    ranges = {v: scalar.within(value, v.extent) for v, value in inverse.values.items()}
    straying = {v: inverse.values[v] for v, condition in ranges.items() if condition is not TRUE}
    is_plain_sum = inverse.free and inverse.condition is TRUE and solved(adjoint.condition) is TRUE
    if is_plain_sum and straying and (product := _padded_product(adjoint.value, straying, solved)) is not None:
        return product
    inner = Adjoint(solved(adjoint.value), solved(adjoint.condition)).or_zero
    return Adjoint(inner, scalar.all_of(ranges.values()) & inverse.condition).or_zero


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


def _count(shape: Shape) -> int:
    return math.prod(map(typical, shape))
