"""Solves a read's indices for the loop variables: which iterations of the loops read a given element.

A window reads x[i + k], for i in range(8) and k in range(3). The element x[e] is read where i = e - k, for any k such
that i is in range. So the inverse has the values {i: e - k, k: k}, and k is free: the gradient sums over it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir import polynomial, scalar
from tilewright.ir.builder import reduce_axis
from tilewright.ir.expr import ONE, TRUE, ZERO, Expr, Shape, as_size, index, walk
from tilewright.ir.indexing import flatten, typical
from tilewright.ir.kernel import is_flag
from tilewright.ir.rewrite import substitute


class _LinearTerm(NamedTuple):
    variable: Expr
    stride: Expr


@dataclass
class Inverse:
    """The iterations that read an element.

    They are those where the variables have these `values`, for any values of the `free` ones, provided that `condition`
    holds and each value is in its variable's range.
    """

    values: dict[Expr, Expr]
    free: list[Expr]
    condition: Expr = TRUE

    def assign(self, variable: Expr, value: Expr, *new: Expr) -> None:
        """Gives a free variable a value, in which some `new` ones are free instead."""
        at = self.free.index(variable)
        self.free[at : at + 1] = new
        self.values = {v: substitute(e, {variable: value}) for v, e in self.values.items()}
        self.condition = substitute(self.condition, {variable: value})
        if variable not in self.values:
            self.condition &= scalar.within(value, variable.extent)


def invert(variables: Sequence[Expr], indices: Sequence[Expr], element: Sequence[Expr], shape: Shape) -> Inverse | None:
    """Solves `indices == element` for the variables, of which `element` must use none.

    Returns None if the indices depend on data, or are beyond this solver.
    """
    if any(i.sources for i in indices):
        return None
    if any(e.op in ("floordiv", "mod") and not e.variables.isdisjoint(variables) for e in walk(*indices)):
        inverse = _unsolved(variables)
        if _solve(inverse, flatten(indices, shape), flatten(element, shape)):  # A reshape's divisions cancel here.
            return inverse
    inverse = _unsolved(variables)
    _split_divided(inverse, indices)
    for position, wanted in zip(indices, element, strict=True):
        if not _solve(inverse, substitute(position, inverse.values), wanted):
            return None
    return inverse


def _unsolved(variables: Sequence[Expr]) -> Inverse:
    return Inverse(values={variable: variable for variable in variables}, free=list(variables))


def _split_divided(inverse: Inverse, indices: Sequence[Expr]) -> None:
    """Replaces each variable that is divided evenly by its quotient and remainder."""
    for e in walk(*indices):
        if e.op in ("floordiv", "mod") and e.args[0] in inverse.free and e.args[1].lo > 0:
            variable, divisor = e.args
            if (count := polynomial.exact_quotient(index(variable.extent), divisor)) is not None:
                quotient, remainder = reduce_axis(as_size(count)), reduce_axis(as_size(divisor))
                inverse.assign(variable, quotient * divisor + remainder, quotient, remainder)


def _solve(inverse: Inverse, position: Expr, wanted: Expr) -> bool:
    """Makes `position` equal `wanted`, if it is linear in the free variables. Returns whether it could."""
    terms = []
    for variable in [v for v in inverse.free if v in position.variables]:
        stride = polynomial.coefficient_of(position, variable)
        if stride is None or any(v.op == "var" for v in stride.variables):
            return False
        if stride.is_const and stride.value < 0:  # Count it from the other end, and start again.
            forwards = reduce_axis(variable.extent)
            backwards = index(variable.extent) - 1 - forwards
            inverse.assign(variable, backwards, forwards)
            return _solve(inverse, substitute(position, {variable: backwards}), wanted)
        terms.append(_LinearTerm(variable, stride))
    for variable, stride in terms:
        if is_flag(stride) and position is variable * stride:  # The axis is broadcast or not, as the sizes decide.
            copy = reduce_axis(as_size(scalar.where(stride.args[0], 1, index(variable.extent))))
            inverse.assign(variable, wanted + copy, copy)
            return True
    terms.sort(key=lambda term: (typical(term.stride), typical(term.variable.extent)))
    if not all(term.stride.is_const for term in terms) and not _is_dense(terms):
        return False
    offset = substitute(position, {term.variable: 0 for term in terms})
    _solve_digits(inverse, terms, wanted - offset)
    return True


def _solve_digits(inverse: Inverse, terms: Sequence[_LinearTerm], wanted: Expr) -> None:
    """Reads off variables as digits, from the largest stride, for as long as the lower terms add up to less than it."""
    while terms:
        *lower, top = terms
        lower_reach = sum(((index(term.variable.extent) - 1) * term.stride for term in lower), ZERO)
        if not _is_dense(terms) and (lower_reach < top.stride) is not TRUE:
            _solve_window(inverse, terms, wanted)
            return
        inverse.assign(top.variable, wanted // top.stride)
        wanted = wanted % top.stride
        terms = lower
    inverse.condition &= scalar.eq(wanted, 0)


def _is_dense(terms: Sequence[_LinearTerm]) -> bool:
    """Whether the terms are the digits of one number. A dynamic stride is then zero only if there are no elements."""
    expected = ONE
    for variable, stride in terms:
        if stride is not expected:
            return False
        expected = stride * variable.extent
    return True


def _solve_window(inverse: Inverse, terms: Sequence[_LinearTerm], wanted: Expr) -> None:
    """Solves for the longest variable and leaves the taps free, as several overlapping windows reach an element."""
    variable, stride = max(terms, key=lambda term: (typical(term.variable.extent), typical(term.stride)))
    taps = [term for term in terms if term.variable is not variable]
    if stride is not ONE and len(taps) == 1 and taps[0].stride is ONE:  # Only every stride-th tap can land on it.
        tap = taps[0].variable
        count = reduce_axis(as_size(scalar.ceildiv(tap.extent, stride)))
        inverse.assign(tap, count * stride + wanted % stride, count)
        inverse.assign(variable, wanted // stride - count)
        return
    rest = wanted - sum((tap.variable * tap.stride for tap in taps), ZERO)
    inverse.assign(variable, rest // stride)
    inverse.condition &= scalar.eq(rest % stride, 0)
