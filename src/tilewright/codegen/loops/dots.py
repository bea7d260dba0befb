"""Turns a loop that is marked `dot` into one dot-product instruction, where the target has one that fits."""

from __future__ import annotations

from tilewright.ir import polynomial, scalar
from tilewright.ir.contraction import factors_of
from tilewright.ir.expr import ONE, ZERO, Expr
from tilewright.ir.indexing import offset_of
from tilewright.ir.rewrite import substitute
from tilewright.target import Target


def dot_product(total: Expr, term: Expr, step: Expr, lane: Expr, target: Target) -> Expr | None:
    """`total` plus `term` for every `step`. The steps of each factor must be neighbours in memory, and one factor
    must be the same in all lanes, while the other's follow on from lane to lane."""
    factors = factors_of(term)
    if factors is None or step is ZERO or lane is ZERO:
        return None
    left, right = sorted(factors, key=lambda load: lane in load.variables)
    dot = target.dot(left.dtype, right.dtype)
    if dot is None or (dot.total, dot.steps) != (term.dtype, step.extent) or lane in left.variables:
        return None
    if any(polynomial.coefficient_of(offset_of(load), step) is not ONE for load in factors):
        return None
    if polynomial.coefficient_of(offset_of(right), lane) is not ONE * dot.steps:
        return None
    return scalar.dot(dot.name, total, *(scalar.word(substitute(load, {step: 0}), dot.steps) for load in (left, right)))
