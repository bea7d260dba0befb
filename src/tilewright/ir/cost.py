"""Rough counts of work, for the passes and schedule rules to compare choices by."""

from __future__ import annotations

import math

from tilewright.ir import scalar
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr, index, walk
from tilewright.ir.semantics import MATH

_FREE = ("const", "var", "symbol", "load", "fail", "choose", "bitcast", "unlikely", "undefined")
_INSTRUCTIONS = dict.fromkeys(MATH, 100) | {
    "exp": 12,
    "erf": 16,
    "tanh": 16,
    "log": 20,
    "pow": 100,
    "div": 6,
    "rem": 20,
    "sqrt": 8,
    "floor": 1,
    "ceil": 1,
    "round": 1,
}


def arithmetic(body: Expr) -> int:
    """About how many vector instructions an expression takes, leaving out loads and whatever indices alone decide."""
    return sum(
        _INSTRUCTIONS.get(e.op, 1)
        for e in walk(body)
        if e.op not in _FREE and e.dtype is not INDEX and (e.sources or e.dtype.is_float)
    )


def gate_of(compute: Compute) -> Expr | None:
    """The condition of a gated compute: one that is `where(unlikely(gate), ..., undefined)`, and so is seldom run."""
    body = compute.body
    if body.op == "select" and body.args[0].op == "unlikely" and body.args[2].op == "undefined":
        return body.args[0].args[0]
    return None


def selectors(body: Expr) -> set[Expr]:
    """The expressions that pick among alternatives. Unrolling them leaves one alternative in each copy."""
    return {e.args[0] for e in walk(body) if e.op == "choose"}


def alternatives(body: Expr) -> int:
    """How many elements share the work of an expression, once its selectors are unrolled."""
    return math.prod(int(e.hi - e.lo) + 1 for e in selectors(body) if e.hi - e.lo < 8)


def operations(compute: Compute) -> Expr:
    """The arithmetic that a compute does, counting a function such as exp as one operation."""
    if gate_of(compute) is not None:
        return index(0)
    each = sum(e.op not in _FREE and e.dtype is not INDEX and bool(e.sources) for e in walk(compute.body))
    each = round(each / alternatives(compute.body)) + (compute.reducer is not None)
    return index(scalar.product(compute.shape + compute.reduce_shape)) * each
