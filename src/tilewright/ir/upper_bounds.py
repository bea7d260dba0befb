"""Bounds an index from above by a formula of sizes alone, whatever its loop variables are.

A tile of 4 rows of a flattened image of width `w` covers `min(4 * t + 4, h) * w - 4 * t * w` elements. No number bounds
that, and the whole image is far too much. Taking the first argument of the minimum cancels `t`, and leaves `4 * w`.
"""

from __future__ import annotations

from tilewright.ir import polynomial
from tilewright.ir.expr import ONE, ZERO, Expr, index, symbols_in
from tilewright.ir.rewrite import substitute

MAX_STEPS = 12  # each takes away one minimum, maximum, quotient, remainder or variable
HUGE_SIZE = 1 << 40  # of two bounds, the better is the lower when every size is this large


def upper_bound(e: Expr, steps: int = MAX_STEPS) -> Expr | None:
    """Returns a formula without loop variables that is at least `e`, or None if it finds none."""
    terms = polynomial.terms(e)
    varying = [(factor, monomial) for monomial in terms for factor in polynomial.factors(monomial) if _varies(factor)]
    if not varying:
        return e
    if e.sources or not steps:
        return None
    # The outermost operation goes first, as the variables inside it may then cancel those outside.
    factor, monomial = max(varying, key=lambda pair: (pair[0].depth, pair[0].digest))
    others = polynomial.exact_quotient(monomial, factor)
    if others is None or others.lo < 0:
        return None
    coefficient = terms.pop(monomial)
    rest, scale, is_added = polynomial.from_terms(terms), others * coefficient, coefficient > 0

    def with_factor(value: Expr) -> Expr | None:
        return upper_bound(rest + scale * value, steps - 1)

    match factor.op:
        case "min" | "max":
            bounds = [with_factor(argument) for argument in factor.args]
            found = [bound for bound in bounds if bound is not None]
            if (factor.op == "min") == is_added:  # each argument gives a bound
                return min(found, key=_at_huge_sizes, default=None)
            return _maximum(found) if len(found) == len(bounds) else None
        case "floordiv" if not _varies(factor.args[1]):
            dividend, divisor = factor.args  # dividend - divisor < quotient * divisor <= dividend
            nearest = dividend if is_added else dividend - divisor + 1
            scaled = upper_bound(rest * divisor + scale * nearest, steps - 1)
            return None if scaled is None else scaled // divisor
        case "mod":
            return with_factor(factor.args[1] - ONE if is_added else ZERO)
        case "var":
            return with_factor(index(factor.extent) - ONE if is_added else ZERO)
    return None


def _varies(e: Expr) -> bool:
    return bool(e.sources) or any(variable.op == "var" for variable in e.variables)


def _maximum(bounds: list[Expr]) -> Expr:
    largest, *others = bounds
    for bound in others:
        largest = polynomial.extremum("max", largest, bound)
    return largest


def _at_huge_sizes(e: Expr) -> int:
    return int(substitute(e, dict.fromkeys(symbols_in([e]), HUGE_SIZE)).value)
