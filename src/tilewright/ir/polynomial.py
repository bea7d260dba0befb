"""Index arithmetic in canonical form: polynomials over variables, symbols, quotients, remainders, minima and maxima.

A `sum` has its monomials as arguments and (constant, coefficients) as value; a `product` has its factors.
Divisors are taken to be positive. Every rewrite holds for all values within the ranges that the variables carry.
"""

from __future__ import annotations

import math
from typing import TypeAlias

from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import ONE, ZERO, Bound, Expr, index, intern

Terms: TypeAlias = dict[Expr, int]  # coefficient by monomial; ONE stands for the constant term
MAX_PROOF_DEPTH = 6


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
    return monomial.args if monomial.op == "product" else () if monomial is ONE else (monomial,)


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
        c = found[m]
        lo, hi = (lo + c * m.lo, hi + c * m.hi) if c > 0 else (lo + c * m.hi, hi + c * m.lo)
    return intern("sum", INDEX, tuple(monomials), (constant, tuple([found[m] for m in monomials])), lo, hi)


def accumulate(total: Terms, e: Expr, scale: int = 1) -> Terms:
    for m, coefficient in terms(e).items():
        total[m] = total.get(m, 0) + coefficient * scale
    return total


def add(a: Expr, b: Expr, scale: int = 1) -> Expr:
    """a + scale * b"""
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
    if (split := _common_factor(rest, d)) is not None:
        _, high, _, smaller = split
        return add(quotient, floordiv(high, smaller))
    if d.is_const:
        for m, coefficient in terms(rest).items():
            if m.op == "floordiv" and coefficient == 1 and m.args[1].is_const:  # (x // c + y) // d
                x, c = m.args
                return add(quotient, floordiv(add(x, multiply(add(rest, m, -1), c)), multiply(c, d)))
    elif rest.op == "floordiv":
        return add(quotient, floordiv(rest.args[0], multiply(rest.args[1], d)))
    if rest.op == "mod" and (ratio := exact_quotient(rest.args[1], d)) is not None:
        return add(quotient, mod(floordiv(rest.args[0], d), ratio))
    least, most = max(d.lo, 1), d.hi
    lo = _floor(rest.lo, least if rest.lo < 0 else most)
    hi = _floor(rest.hi, least if rest.hi >= 0 else most)
    return add(quotient, intern("floordiv", INDEX, (rest, d), None, lo, hi))


def mod(a: Expr, d: Expr) -> Expr:
    if d is ONE or d.hi <= 0:
        return ZERO
    rest = _divide(a, d)[1]
    if (known := _small_quotient(rest, d)) is not None:
        return add(rest, multiply(known, d), -1)
    if (split := _common_factor(rest, d)) is not None:
        factor, high, low, smaller = split
        return add(multiply(mod(high, smaller), factor), low)
    if rest.op == "mod" and exact_quotient(rest.args[1], d) is not None:
        return mod(rest.args[0], d)
    return intern("mod", INDEX, (rest, d), None, 0, min(d.hi - 1, rest.hi) if rest.lo >= 0 else d.hi - 1)


def extremum(op: str, a: Expr, b: Expr) -> Expr:
    """The "min" or "max" of two indices."""
    kept: list[Expr] = []
    for new in (*(a.args if a.op == op else (a,)), *(b.args if b.op == op else (b,))):
        if not any(_wins(op, old, new) for old in kept):
            kept = [old for old in kept if not _wins(op, new, old)] + [new]
    if len(kept) == 1:
        return kept[0]
    pick = min if op == "min" else max
    kept.sort(key=_digest)
    return intern(op, INDEX, tuple(kept), None, pick(e.lo for e in kept), pick(e.hi for e in kept))


def exact_quotient(a: Expr, d: Expr) -> Expr | None:
    """a / d, if it divides as a polynomial."""
    if d is ZERO:
        return None
    quotient, rest = _divide(a, d)
    return quotient if rest is ZERO else None


def at_most(a: Expr, b: Expr, margin: int = 0) -> bool:
    """Whether a + margin <= b for certain. False means only that no proof was found."""
    if a.hi + margin <= b.lo:
        return True
    if a.lo + margin > b.hi:
        return False
    difference = accumulate(terms(b), a, -1)
    difference[ONE] = difference.get(ONE, 0) - margin
    return _is_nonnegative(from_terms(difference), MAX_PROOF_DEPTH)


def highest(e: Expr, depth: int = MAX_PROOF_DEPTH) -> Bound:
    """A bound on `e` that sees terms cancel through minima, maxima and quotients, as `e.hi` does not."""
    found = terms(e)
    opened = [m for m in found if m.op in ("min", "max") or (m.op == "floordiv" and m.args[1].is_const)]
    if not opened or not depth:
        return e.hi
    term = max(opened, key=lambda m: (m.depth, m.digest))
    coefficient = found.pop(term)
    rest = from_terms(found)
    if term.op == "floordiv":
        x, d = term.args
        nearest = x if coefficient > 0 else add(x, index(d.value - 1), -1)
        return min(e.hi, _floor(highest(add(multiply(rest, d), nearest, coefficient), depth - 1), d.value))
    bounds = [highest(add(rest, arg, coefficient), depth - 1) for arg in term.args]
    return min(e.hi, min(bounds) if (term.op == "min") == (coefficient > 0) else max(bounds))


def coefficient_of(e: Expr, variable: Expr) -> Expr | None:
    """The step of `e` when `variable` grows by one, or None if that is not always the same."""
    found: Terms = {}
    for m, coefficient in terms(e).items():
        if variable in m.variables:
            others = [f for f in factors(m) if f is not variable]
            if len(others) != len(factors(m)) - 1 or any(variable in f.variables for f in others):
                return None
            found[_monomial(others)] = coefficient
    return from_terms(found)


def _digest(e: Expr) -> int:
    return e.digest


def _wins(op: str, a: Expr, b: Expr) -> bool:
    return a is b or (at_most(a, b) if op == "min" else at_most(b, a))


def _floor(a: Bound, d: Bound) -> Bound:
    if a in (math.inf, -math.inf):
        return a
    return a // d if d != math.inf else -1 if a < 0 else 0


def _monomial(parts: list[Expr]) -> Expr:
    if len(parts) < 2:
        return parts[0] if parts else ONE
    lo: Bound = 1
    hi: Bound = 1
    for part in parts:
        corners = [x * y if x and y else 0 for x in (lo, hi) for y in (part.lo, part.hi)]
        lo, hi = min(corners), max(corners)
    return intern("product", INDEX, tuple(sorted(parts, key=_digest)), None, lo, hi)


def _product_terms(a: Terms, b: Terms) -> Terms:
    total: Terms = {}
    for m, x in a.items():
        for n, y in b.items():
            monomial = n if m is ONE else m if n is ONE else _monomial([*factors(m), *factors(n)])
            total[monomial] = total.get(monomial, 0) + x * y
    return total


def _without(monomial: Expr, divisor: Expr) -> Expr | None:
    remaining = list(factors(monomial))
    for factor in factors(divisor):
        if factor not in remaining:
            return None
        remaining.remove(factor)
    return _monomial(remaining)


def _divide(a: Expr, d: Expr) -> tuple[Expr, Expr]:
    """A quotient and a rest with a = quotient * d + rest, taking out what plainly divides."""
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
    count = len(rest)
    for m, c in _product_terms(quotient, divisor).items():
        rest[m] = rest.get(m, 0) - c
    if len(divisor) > 1 and sum(map(bool, rest.values())) >= count:
        return ZERO, a
    return from_terms(quotient), from_terms(rest)


def _small_quotient(a: Expr, d: Expr) -> Expr | None:
    if d.is_const and math.isfinite(a.lo) and math.isfinite(a.hi) and a.lo // d.value == a.hi // d.value:
        return index(a.lo // d.value)
    return ZERO if a is ZERO or (at_most(ZERO, a) and at_most(a, d, 1)) else None


def _common_factor(a: Expr, d: Expr) -> tuple[Expr, Expr, Expr, Expr] | None:
    """(factor, high, low, d / factor) with a = factor * high + low and 0 <= low < factor."""
    divisor = terms(d)
    whole = math.gcd(*divisor.values())
    numbers = {math.gcd(c, whole) for m, c in terms(a).items() if m is not ONE} - {1}
    candidates = [index(n) for n in sorted(numbers, reverse=True)]
    if len(divisor) == 1:
        candidates += factors(next(iter(divisor)))
    for factor in candidates:
        high, low = _divide(a, factor)
        if factor is not d and high is not ZERO and _small_quotient(low, factor) is ZERO:
            return factor, high, low, _divide(d, factor)[0]
    return None


def _join_digits(found: Terms, monomials: list[Expr]) -> Terms | None:
    """Turns x // d * d + x % d back into x, and longer runs of digits likewise."""
    remainders = [(m, f) for m in monomials for f in factors(m) if f.op == "mod"]
    if not remainders or sum(f.op in ("mod", "floordiv") for m in monomials for f in factors(m)) < 2:
        return None
    expansions: dict[Expr, Terms] = {}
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
    candidates = [(f, m, c) for m, c in found.items() for f in factors(m) if _has_bounds(f, c > 0)]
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
            bounds, one_suffices = factor.args, (factor.op == "max") == (coefficient > 0)
        else:
            limit = index(factor.extent) if factor.op == "var" else factor.args[1]
            bounds, one_suffices = (add(limit, ONE, -1),), True
        proofs = (_is_nonnegative(add(rest, multiply(bound, others), coefficient), depth - 1) for bound in bounds)
        return any(proofs) if one_suffices else all(proofs)
    return False


def _has_bounds(factor: Expr, lower: bool) -> bool:
    """Whether a factor has a bound that says more than its numeric range."""
    if factor.op == "var":
        return not lower and isinstance(factor.extent, Expr)
    if factor.op == "mod":
        return not lower and not factor.args[1].is_const
    return factor.op in ("min", "max", "floordiv")
