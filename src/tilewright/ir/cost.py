"""Rough counts of work, for the passes and schedule rules to compare choices by."""

from __future__ import annotations

import math

from tilewright.ir import scalar
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr, index, walk
from tilewright.ir.ordered import update_of
from tilewright.ir.semantics import MATH

_FREE = (
    *("const", "var", "symbol", "parameter", "load", "fail", "choose", "bitcast", "unlikely", "optional", "undefined"),
    *("tuple", "field", "scan", "update"),
)
_LIBRARY_CALL = 100  # what a call to the C library for each lane is worth, in vector instructions
_MAX_ALTERNATIVES = 8  # a selector with more values than this is not counted on to be unrolled
_INSTRUCTIONS = dict.fromkeys(MATH, _LIBRARY_CALL) | {
    "exp": 12,
    "erf": 16,
    "tanh": 16,
    "log": 20,
    "pow": _LIBRARY_CALL,
    "div": 6,
    "rem": 20,
    "sqrt": 8,
    "floor": 1,
    "ceil": 1,
    "round": 1,
}


def arithmetic(body: Expr) -> int:
    """Estimates the vector instructions of an expression, leaving out loads and whatever indices alone decide."""
    varying: set[Expr] = set()  # from data, or from the operands of a reducer or a scan
    total = 0
    for e in walk(body):
        if e.sources or e.op == "parameter" or not varying.isdisjoint(e.args):
            varying.add(e)
        if e.op not in _FREE and e.dtype is not INDEX and (e in varying or e.dtype.is_float):
            total += _INSTRUCTIONS.get(e.op, 1)
    return total


def gate_of(compute: Compute) -> Expr | None:
    """Returns the gate of a compute of the form `where(unlikely(gate), ..., undefined)`, which is seldom run."""
    body = compute.body
    if body.op == "select" and body.args[0].op == "unlikely" and body.args[2].op == "undefined":
        return body.args[0].args[0]
    return None


def selectors(body: Expr) -> set[Expr]:
    """Returns the expressions that pick among alternatives. Unrolling them leaves one alternative in each copy."""
    return {e.args[0] for e in walk(body) if e.op == "choose"}


def alternatives(body: Expr) -> int:
    """Returns how many elements share the work of an expression, once its selectors are unrolled."""
    return math.prod(int(e.hi - e.lo) + 1 for e in selectors(body) if e.hi - e.lo < _MAX_ALTERNATIVES)


def operations(compute: Compute) -> Expr:
    """Counts the arithmetic that a compute does, with a function such as exp as one operation."""
    if gate_of(compute) is not None:
        return index(0)
    per_point = sum(e.op not in _FREE and e.dtype is not INDEX and bool(e.sources) for e in walk(compute.body))
    per_point = round(per_point / alternatives(compute.body))
    if compute.reducer is not None:
        per_point += 1
    update = update_of(compute)
    shape = compute.shape if update is None else tuple(compute.shape[n] for n in update.free_axes)
    return index(scalar.product(shape + compute.reduce_shape)) * per_point
