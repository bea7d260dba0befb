"""Solves a read's indices for the loop variables: which steps of the loops reach a given element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir import polynomial, scalar
from tilewright.ir.builder import reduce_axis
from tilewright.ir.expr import ONE, TRUE, ZERO, Expr, Shape, as_size, index, walk
from tilewright.ir.indexing import flatten, typical
from tilewright.ir.kernel import is_flag
from tilewright.ir.rewrite import substitute


@dataclass
class Inverse:
    """The steps are those where the variables have these `values`, for any values of the `free` ones, provided that
    `condition` holds and each value is in its variable's range."""

    values: dict[Expr, Expr]
    free: list[Expr]
    condition: Expr = TRUE

    def set(self, variable: Expr, value: Expr, *new: Expr) -> None:
        """Gives a free variable a value, in which some `new` ones are free instead."""
        at = self.free.index(variable)
        self.free[at : at + 1] = new
        self.values = {v: substitute(e, {variable: value}) for v, e in self.values.items()}
        self.condition = substitute(self.condition, {variable: value})
        if variable not in self.values:
            self.condition &= scalar.within(value, variable.extent)


def invert(variables: Sequence[Expr], indices: Sequence[Expr], element: Sequence[Expr], shape: Shape) -> Inverse | None:
    """None if the indices depend on data, or are beyond this solver. `element` shares no variable with the loops."""
    if any(i.sources for i in indices):
        return None
    by_axis = list(zip(indices, element, strict=True))
    as_offset = [(flatten(indices, shape), flatten(element, shape))]  # in which a reshape's divisions cancel
    divides = any(e.op in ("floordiv", "mod") and not e.variables.isdisjoint(variables) for e in walk(*indices))
    for equations in (as_offset, by_axis) if divides else (by_axis,):
        inverse = Inverse({v: v for v in variables}, list(variables))
        if equations is by_axis:
            _split_divided(inverse, indices)
        if all(_solve(inverse, substitute(i, inverse.values), wanted) for i, wanted in equations):
            return inverse
    return None


def _split_divided(inverse: Inverse, indices: Sequence[Expr]) -> None:
    """Replaces each variable that is divided evenly by its quotient and remainder."""
    for e in walk(*indices):
        if e.op in ("floordiv", "mod") and e.args[0] in inverse.free and e.args[1].lo > 0:
            variable, divisor = e.args
            if (count := polynomial.exact_quotient(index(variable.extent), divisor)) is not None:
                quotient, remainder = reduce_axis(as_size(count)), reduce_axis(as_size(divisor))
                inverse.set(variable, quotient * divisor + remainder, quotient, remainder)


def _solve(inverse: Inverse, position: Expr, wanted: Expr) -> bool:
    """Makes `position` equal `wanted`, if it is linear in the free variables."""
    terms: list[tuple[Expr, Expr]] = []
    for variable in [v for v in inverse.free if v in position.variables]:
        step = polynomial.coefficient_of(position, variable)
        if step is None or any(v.op == "var" for v in step.variables):
            return False
        if step.is_const and step.value < 0:
            backwards = index(variable.extent) - 1 - (forwards := reduce_axis(variable.extent))
            inverse.set(variable, backwards, forwards)
            return _solve(inverse, substitute(position, {variable: backwards}), wanted)
        terms.append((variable, step))
    for variable, flag in terms:
        if is_flag(flag) and position is variable * flag:  # an axis that is broadcast or not, as the sizes decide
            copy = reduce_axis(as_size(scalar.where(flag.args[0], 1, index(variable.extent))))
            inverse.set(variable, wanted + copy, copy)
            return True
    terms.sort(key=lambda term: (typical(term[1]), typical(term[0].extent)))
    if not all(step.is_const for _, step in terms) and not _is_dense(terms):
        return False
    rest = wanted - substitute(position, {variable: 0 for variable, _ in terms})
    while terms:  # take digits from the top, for as long as the lower terms cannot reach the next
        variable, step = terms[-1]
        lower = sum(((index(v.extent) - 1) * c for v, c in terms[:-1]), ZERO)
        if not _is_dense(terms) and (lower < step) is not TRUE:
            _solve_window(inverse, terms, rest)
            return True
        inverse.set(variable, rest // step)
        rest, terms = rest % step, terms[:-1]
    inverse.condition &= scalar.eq(rest, 0)
    return True


def _is_dense(terms: Sequence[tuple[Expr, Expr]]) -> bool:
    """Whether they are the digits of one number. A symbolic step is then zero only where there are no elements."""
    expected = ONE
    for variable, step in terms:
        if step is not expected:
            return False
        expected = step * variable.extent
    return True


def _solve_window(inverse: Inverse, terms: Sequence[tuple[Expr, Expr]], wanted: Expr) -> None:
    """Windows overlap, so several steps reach an element. The longest variable is solved for; the taps stay free."""
    variable, stride = max(terms, key=lambda term: (typical(term[0].extent), typical(term[1])))
    taps = [term for term in terms if term[0] is not variable]
    if stride is not ONE and [step for _, step in taps] == [ONE]:  # only every stride-th tap can land on it
        tap, count = taps[0][0], reduce_axis(as_size(scalar.ceildiv(taps[0][0].extent, stride)))
        inverse.set(tap, count * stride + wanted % stride, count)
        inverse.set(variable, wanted // stride - count)
        return
    rest = wanted - sum((tap * step for tap, step in taps), ZERO)
    inverse.set(variable, rest // stride)
    inverse.condition &= scalar.eq(rest % stride, 0)
