"""Index arithmetic in canonical form: polynomials over variables, symbols, quotients, remainders, minima and maxima.

The form makes equal indices the same expression, so that reshapes and splits cancel. With i below 8 and j below 4:

    (i * 4 + j) // 4    is    i
    (i * 4 + j) % 4     is    j
    i // 2 * 2 + i % 2  is    i

A `sum` has its monomials as arguments and (constant, coefficients) as value; a `product` has its factors.
Divisors are taken to be positive. Every rewrite holds for all values within the ranges that the variables carry.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple, TypeAlias

from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import ONE, ZERO, Bound, Expr, index, intern

Terms: TypeAlias = dict[Expr, int]  # coefficient by monomial; ONE stands for the constant term
MAX_PROOF_DEPTH = 6  # bounds that one proof may substitute in turn; the work grows exponentially with it
_digest = operator.attrgetter("digest")


def terms(e: Expr) -> Terms:
    if e.op == "sum":
        constant, coefficients = e.value
        found = dict(zip(e.args, coefficients, strict=True))
        if constant:
            found[ONE] = constant
        return found
    if e.op == "const":
        return {ONE: e.value} if e.value else {}
    return {e: 1}


def factors(monomial: Expr) -> tuple[Expr, ...]:
    if monomial.op == "product":
        return monomial.args
    return () if monomial is ONE else (monomial,)


def from_terms(found: Terms) -> Expr:
    monomials = [m for m, coefficient in found.items() if coefficient and m is not ONE]
    constant = found.get(ONE, 0)
    if not monomials:
        return index(constant)
    if len(monomials) == 1:
        if not constant and found[monomials[0]] == 1:
            return monomials[0]
    elif (joined := _join_digits(found, monomials)) is not None:
        return from_terms(joined)
    monomials.sort(key=_digest)
    lo: Bound = constant
    hi: Bound = constant
    for m in monomials:
        coefficient = found[m]
        lo += coefficient * (m.lo if coefficient > 0 else m.hi)
        hi += coefficient * (m.hi if coefficient > 0 else m.lo)
    return intern("sum", INDEX, tuple(monomials), (constant, tuple([found[m] for m in monomials])), lo, hi)


def accumulate(total: Terms, e: Expr, scale: int = 1) -> Terms:
    """Adds scale * e to `total` in place, and returns it."""
    if e.op not in ("sum", "const"):
        total[e] = total.get(e, 0) + scale
        return total
    for m, coefficient in terms(e).items():
        total[m] = total.get(m, 0) + coefficient * scale
    return total


def add(a: Expr, b: Expr, scale: int = 1) -> Expr:
    """Returns a + scale * b."""
    return a if b is ZERO else from_terms(accumulate(terms(a), b, scale))


def multiply(a: Expr, b: Expr) -> Expr:
    if a is ONE or b is ONE:
        return b if a is ONE else a
    return from_terms(_product_terms(terms(a), terms(b)))


def floordiv(a: Expr, d: Expr) -> Expr:
    if d is ONE or d.hi <= 0:
        return a
    quotient, rest = _divide(a, d)
    if (known := _small_quotient(rest, d)) is not None:
        return add(quotient, known)
    if (common := _common_factor(rest, d)) is not None:
        return add(quotient, floordiv(common.high, common.divisor))
    if d.is_const:
        for m, coefficient in terms(rest).items():
            if m.op == "floordiv" and coefficient == 1 and m.args[1].is_const:
                x, c = m.args
                y = add(rest, m, -1)  # (x // c + y) // d is (x + y * c) // (c * d)
                return add(quotient, floordiv(add(x, multiply(y, c)), multiply(c, d)))
    elif rest.op == "floordiv":  # x // c // d is x // (c * d)
        return add(quotient, floordiv(rest.args[0], multiply(rest.args[1], d)))
    if rest.op == "mod" and (ratio := exact_quotient(rest.args[1], d)) is not None:
        return add(quotient, mod(floordiv(rest.args[0], d), ratio))  # x % (ratio * d) // d is x // d % ratio
    least, most = max(d.lo, 1), d.hi
    lo = _floor(rest.lo, least if rest.lo < 0 else most)
    hi = _floor(rest.hi, least if rest.hi >= 0 else most)
    return add(quotient, intern("floordiv", INDEX, (rest, d), lo=lo, hi=hi))


def mod(a: Expr, d: Expr) -> Expr:
    if d is ONE or d.hi <= 0:
        return ZERO
    _, rest = _divide(a, d)
    if (known := _small_quotient(rest, d)) is not None:
        return add(rest, multiply(known, d), -1)
    if (common := _common_factor(rest, d)) is not None:
        return add(multiply(mod(common.high, common.divisor), common.factor), common.low)
    if rest.op == "mod" and exact_quotient(rest.args[1], d) is not None:
        return mod(rest.args[0], d)
    hi = min(d.hi - 1, rest.hi) if rest.lo >= 0 else d.hi - 1
    return intern("mod", INDEX, (rest, d), lo=0, hi=hi)


def extremum(op: str, a: Expr, b: Expr) -> Expr:
    """Returns the "min" or "max" of two indices, as one flat operation on the operands that may win."""
    left = a.args if a.op == op else (a,)
    right = b.args if b.op == op else (b,)
    kept: list[Expr] = []
    for new in left + right:
        if not any(_wins(op, old, new) for old in kept):
            kept = [old for old in kept if not _wins(op, new, old)] + [new]
    if len(kept) == 1:
        return kept[0]
    pick = min if op == "min" else max
    kept.sort(key=_digest)
    return intern(op, INDEX, tuple(kept), lo=pick(e.lo for e in kept), hi=pick(e.hi for e in kept))


def exact_quotient(a: Expr, d: Expr) -> Expr | None:
    """Returns a / d, if it divides as a polynomial."""
    if d is ZERO:
        return None
    quotient, rest = _divide(a, d)
    return quotient if rest is ZERO else None


def at_most(a: Expr, b: Expr, margin: int = 0) -> bool:
    """Says whether a + margin <= b for certain. False means only that no proof was found."""
    if a.hi + margin <= b.lo:
        return True
    if a.lo + margin > b.hi:
        return False
    found = accumulate(terms(b), a, -1)
    found[ONE] = found.get(ONE, 0) - margin
    difference = from_terms(found)
    return _is_nonnegative(difference, MAX_PROOF_DEPTH) if difference.sources else _has_proof(difference)


@functools.lru_cache(maxsize=4096)
def _has_proof(difference: Expr) -> bool:
    """Only for an index with no sources, as the cache would keep a tensor's weights."""
    return _is_nonnegative(difference, MAX_PROOF_DEPTH)


def highest(e: Expr, depth: int = MAX_PROOF_DEPTH) -> Bound:
    """Returns an upper bound on `e` that sees terms cancel through minima, maxima and quotients, as `e.hi` does not."""
    found = terms(e)
    expandable = [m for m in found if m.op in ("min", "max") or (m.op == "floordiv" and m.args[1].is_const)]
    if not expandable or not depth:
        return e.hi
    term = max(expandable, key=lambda m: (m.depth, m.digest))
    coefficient = found.pop(term)
    rest = from_terms(found)
    if term.op == "floordiv":
        x, d = term.args
        nearest = x if coefficient > 0 else add(x, index(d.value - 1), -1)
        return min(e.hi, _floor(highest(add(multiply(rest, d), nearest, coefficient), depth - 1), d.value))
    bounds = [highest(add(rest, arg, coefficient), depth - 1) for arg in term.args]
    acts_as_minimum = (term.op == "min") == (coefficient > 0)
    return min(e.hi, min(bounds) if acts_as_minimum else max(bounds))


def coefficient_of(e: Expr, variable: Expr) -> Expr | None:
    """Returns the step of `e` when `variable` grows by one, or None if that is not always the same."""
    if variable not in e.variables:
        return ZERO
    found: Terms = {}
    for m, coefficient in terms(e).items():
        if m is variable:
            found[ONE] = coefficient
        elif variable in m.variables:
            others = [f for f in factors(m) if f is not variable]
            if len(others) != len(factors(m)) - 1 or any(variable in f.variables for f in others):
                return None
            found[_monomial(others)] = coefficient
    return from_terms(found)


def _wins(op: str, a: Expr, b: Expr) -> bool:
    return a is b or (at_most(a, b) if op == "min" else at_most(b, a))


def _floor(a: Bound, d: Bound) -> Bound:
    if a in (math.inf, -math.inf):
        return a
    if d == math.inf:
        return -1 if a < 0 else 0
    return a // d


def _monomial(parts: list[Expr]) -> Expr:
    if len(parts) < 2:
        return parts[0] if parts else ONE
    lo: Bound = 1
    hi: Bound = 1
    for part in parts:
        corners = [x * y if x and y else 0 for x in (lo, hi) for y in (part.lo, part.hi)]  # 0 * inf would be NaN
        lo, hi = min(corners), max(corners)
    return intern("product", INDEX, tuple(sorted(parts, key=_digest)), lo=lo, hi=hi)


def _product_terms(a: Terms, b: Terms) -> Terms:
    total: Terms = {}
    for left, left_coefficient in a.items():
        for right, right_coefficient in b.items():
            if left is ONE:
                monomial = right
            elif right is ONE:
                monomial = left
            else:
                monomial = _monomial([*factors(left), *factors(right)])
            total[monomial] = total.get(monomial, 0) + left_coefficient * right_coefficient
    return total


def _without(monomial: Expr, divisor: Expr) -> Expr | None:
    """Divides one monomial by another, or returns None if it lacks one of the factors."""
    remaining = list(factors(monomial))
    for factor in factors(divisor):
        if factor not in remaining:
            return None
        remaining.remove(factor)
    return _monomial(remaining)


def _divide(a: Expr, d: Expr) -> tuple[Expr, Expr]:
    """Returns a quotient and a rest with a = quotient * d + rest, taking out what plainly divides."""
    divisor, rest = terms(d), terms(a)
    if d.is_const:
        quotient = {m: c // d.value for m, c in rest.items() if c % d.value == 0 or m is ONE}
    else:
        lead = max(divisor, key=lambda m: (len(factors(m)), m.digest))
        quotient = {
            part: c // divisor[lead]
            for m, c in rest.items()
            if c % divisor[lead] == 0 and (part := _without(m, lead)) is not None
        }
    if not any(quotient.values()):
        return ZERO, a
    terms_before = len(rest)
    for m, c in _product_terms(quotient, divisor).items():
        rest[m] = rest.get(m, 0) - c
    terms_after = sum(map(bool, rest.values()))
    if len(divisor) > 1 and terms_after >= terms_before:  # the division made nothing simpler
        return ZERO, a
    return from_terms(quotient), from_terms(rest)


def _small_quotient(a: Expr, d: Expr) -> Expr | None:
    """Returns a // d if the range of `a` leaves it only one value."""
    if d.is_const and math.isfinite(a.lo) and math.isfinite(a.hi) and a.lo // d.value == a.hi // d.value:
        return index(a.lo // d.value)
    return ZERO if a is ZERO or (at_most(ZERO, a) and at_most(a, d, 1)) else None


class _CommonFactor(NamedTuple):
    """For a division of a by d: a = factor * high + low, with 0 <= low < factor, and d = factor * divisor."""

    factor: Expr
    high: Expr
    low: Expr
    divisor: Expr


def _common_factor(a: Expr, d: Expr) -> _CommonFactor | None:
    divisor = terms(d)
    whole = math.gcd(*divisor.values())
    numbers = {math.gcd(c, whole) for m, c in terms(a).items() if m is not ONE} - {1}
    candidates = [index(n) for n in sorted(numbers, reverse=True)]
    if len(divisor) == 1:
        candidates += factors(next(iter(divisor)))
    for factor in candidates:
        high, low = _divide(a, factor)
        if factor is not d and high is not ZERO and _small_quotient(low, factor) is ZERO:
            return _CommonFactor(factor, high, low, divisor=_divide(d, factor)[0])
    return None


def _join_digits(found: Terms, monomials: list[Expr]) -> Terms | None:
    """Turns x // d * d + x % d back into x, and longer runs of digits likewise."""
    remainders = [(m, f) for m in monomials if m.args for f in factors(m) if f.op == "mod"]
    if not remainders or sum(f.op in ("mod", "floordiv") for m in monomials for f in factors(m)) < 2:
        return None
    expansions: dict[Expr, Terms] = {}  # each term with its x % d written as x - x // d * d
    for m, remainder in remainders:
        x, d = remainder.args
        whole = terms(x)
        for n, c in _product_terms(terms(floordiv(x, d)), terms(d)).items():
            whole[n] = whole.get(n, 0) - c
        others = list(factors(m))
        others.remove(remainder)
        expansions[m] = _product_terms(whole, {_monomial(others): found[m]})

    def expanded(chosen: list[Expr]) -> Terms:
        total = {m: c for m, c in found.items() if m not in chosen}
        for m in chosen:
            for n, c in expansions[m].items():
                total[n] = total.get(n, 0) + c
        return total

    def divisions(total: Terms) -> int:
        return sum(f.op in ("mod", "floordiv") for m, c in total.items() if c for f in factors(m))

    cancelled = {
        m for m, c in expanded(list(expansions)).items() if not c and any(f.op == "floordiv" for f in factors(m))
    }
    joined = expanded([m for m, expansion in expansions.items() if not cancelled.isdisjoint(expansion)])
    return joined if divisions(joined) < divisions(found) else None


def _is_nonnegative(e: Expr, depth: int) -> bool:
    """Replaces one factor at a time by the bound that can only lower `e`, until its range settles the matter."""
    if e.lo >= 0 or e.hi < 0 or not depth:
        return e.lo >= 0
    found = terms(e)
    candidates = [(f, m, c) for m, c in found.items() for f in factors(m) if _has_bounds(f, lower=c > 0)]
    candidates.sort(key=lambda candidate: (candidate[0].op == "var", -candidate[0].depth))
    for factor, m, coefficient in candidates:
        others = _without(m, factor)
        assert others is not None
        if others.lo < 0:
            continue
        rest = from_terms({n: c for n, c in found.items() if n is not m})
        if factor.op == "floordiv":
            x, d = factor.args
            if d.is_const:  # x - d < x // d * d <= x, and an integer above -1 is not negative
                scaled = multiply(add(x, index(d.value - 1), -1) if coefficient > 0 else x, others)
                return _is_nonnegative(add(add(multiply(rest, d), scaled, coefficient), index(d.value - 1)), depth - 1)
            if others is ONE and coefficient == -1:  # x // d <= rest where x < (rest + 1) * d
                return _is_nonnegative(add(add(multiply(add(rest, ONE), d), x, -1), ONE, -1), depth - 1)
            continue
        if factor.op in ("min", "max"):
            bounds = factor.args
            one_suffices = (factor.op == "max") == (coefficient > 0)
        else:
            limit = index(factor.extent) if factor.op == "var" else factor.args[1]
            bounds = (add(limit, ONE, -1),)
            one_suffices = True
        proofs = (_is_nonnegative(add(rest, multiply(bound, others), coefficient), depth - 1) for bound in bounds)
        return any(proofs) if one_suffices else all(proofs)
    return False


def _has_bounds(factor: Expr, *, lower: bool) -> bool:
    """Says whether a factor has a lower, or else an upper, bound that says more than its numeric range."""
    if factor.op == "var":
        return not lower and isinstance(factor.extent, Expr)
    if factor.op == "mod":
        return not lower and not factor.args[1].is_const
    return factor.op in ("min", "max", "floordiv")
