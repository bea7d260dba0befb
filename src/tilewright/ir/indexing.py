"""Converts between indices and offsets in row-major memory, and finds the intervals that indices cover."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.ir import polynomial, scalar
from tilewright.ir.expr import ONE, TRUE, TYPICAL_SIZE, ZERO, Expr, Size, index
from tilewright.ir.rewrite import substitute


def flatten(indices: Sequence[Size], shape: Sequence[Size]) -> Expr:
    total: polynomial.Terms = {}
    stride: Size = 1
    for i, size in zip(reversed(indices), reversed(shape), strict=True):
        if isinstance(stride, int):
            polynomial.accumulate(total, index(i), stride)
        else:
            polynomial.accumulate(total, index(i) * stride)
        stride = stride * size
    return polynomial.from_terms(total)


def unflatten(offset: Size, shape: Sequence[Size]) -> list[Expr]:
    """Returns the indices of an offset that is known to lie inside `shape`."""
    indices, rest = [], index(offset)
    for size in reversed(shape[1:]):
        indices.append(rest % size)
        rest = rest // size
    return [rest, *reversed(indices)] if shape else []


@functools.lru_cache(maxsize=4096)
def offset_of(load: Expr) -> Expr:
    return flatten(load.args, load.value.shape)


def is_in_range(load: Expr) -> bool:
    """Says whether a load is safe wherever it stands."""
    return all(scalar.within(i, size) is TRUE for i, size in zip(load.args, load.value.shape, strict=True))


class Interval(NamedTuple):
    """The indices from `first` to `last`, both included. It is empty if `last` is the lower."""

    first: Expr
    last: Expr

    @property
    def extent(self) -> Expr:
        return self.last - self.first + 1

    def hull(self, other: Interval) -> Interval:
        return Interval(scalar.minimum(self.first, other.first), scalar.maximum(self.last, other.last))

    def clipped(self, size: Size) -> Interval:
        return Interval(scalar.maximum(self.first, ZERO), scalar.minimum(self.last, index(size) - 1))


def whole(size: Size) -> Interval:
    return Interval(ZERO, index(size) - 1)


def interval_of(e: Expr, ranges: Mapping[Expr, Interval]) -> Interval | None:
    """Returns an interval that holds `e` while its variables stay in `ranges`, or None if nothing is known."""
    if e in ranges:
        return ranges[e]
    if not e.sources and e.variables.isdisjoint(ranges):
        return Interval(e, e)
    found = None
    if e.op in _INTERVAL_RULES:
        parts = [interval_of(arg, ranges) for arg in e.args]
        if all(part is not None for part in parts):
            found = _INTERVAL_RULES[e.op](e, [part for part in parts if part is not None])
    if found is None and math.isfinite(e.lo) and math.isfinite(e.hi):
        return Interval(index(int(e.lo)), index(int(e.hi)))
    return found


def _sum(e: Expr, parts: list[Interval]) -> Interval:
    first, last = {ONE: e.value[0]}, {ONE: e.value[0]}
    for part, coefficient in zip(parts, e.value[1], strict=True):
        polynomial.accumulate(first, part.first if coefficient > 0 else part.last, coefficient)
        polynomial.accumulate(last, part.last if coefficient > 0 else part.first, coefficient)
    return Interval(polynomial.from_terms(first), polynomial.from_terms(last))


def _product(e: Expr, parts: list[Interval]) -> Interval | None:
    if any(part.first.lo < 0 for part in parts):
        return None
    return Interval(index(scalar.product(p.first for p in parts)), index(scalar.product(p.last for p in parts)))


def _quotient(e: Expr, parts: list[Interval]) -> Interval | None:
    x, d = parts
    return Interval(x.first // d.first, x.last // d.first) if d.first is d.last else None


def _remainder(e: Expr, parts: list[Interval]) -> Interval:
    x, d = parts
    if d.first is d.last and x.first // d.first is x.last // d.first:
        return Interval(x.first % d.first, x.last % d.first)
    return Interval(ZERO, d.last - 1)


def _extremum(e: Expr, parts: list[Interval]) -> Interval:
    first, last = parts[0]
    for part in parts[1:]:
        first, last = polynomial.extremum(e.op, first, part.first), polynomial.extremum(e.op, last, part.last)
    return Interval(first, last)


_INTERVAL_RULES = {
    "sum": _sum,
    "product": _product,
    "floordiv": _quotient,
    "mod": _remainder,
    "min": _extremum,
    "max": _extremum,
}


def typical(size: Size) -> int:
    """Returns a size to plan for, with every symbol at its typical value and every loop at its start."""
    if isinstance(size, int):
        return size
    return _typical_value(size) if size.sources else _remembered_typical_value(size)  # or it would keep a graph alive


def _typical_value(size: Expr) -> int:
    guess = substitute(size, {v: v.typical if v.op == "symbol" else 0 for v in size.variables})
    return max(int(guess.value), 1) if guess.is_const else TYPICAL_SIZE


_remembered_typical_value = functools.lru_cache(maxsize=4096)(_typical_value)
