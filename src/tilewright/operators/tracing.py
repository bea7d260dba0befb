"""Sees through the small computations that assemble a shape from known and unknown parts."""

from __future__ import annotations

from tilewright.ir.builder import MAX_CONTENTS_DEPTH
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.rewrite import Rewriter

MAX_STEPS = 16


def traced(e: Expr) -> Expr:
    """`e` in terms of what its integers were computed from.

    One unknown size among several then leaves the others known, and two copies of a size get one symbol.
    """
    for _ in range(MAX_STEPS):
        earlier = Rewriter(read=_formula)(e)
        if earlier is e or earlier.depth > MAX_CONTENTS_DEPTH:
            break
        e = earlier
    return e


def _formula(tensor: Tensor, at: list[Expr]) -> Expr:
    definition = tensor.node.definition
    if not isinstance(definition, Compute) or definition.reducer or tensor.dtype.is_float:
        return tensor[at]
    if not all(i.is_const for i in at):  # inlining would drop a failure that the index holds
        return tensor[at]
    inputs = dict(zip(definition.operands, tensor.node.inputs, strict=True))
    positions = {axis: i for axis, i in zip(definition.axes, at, strict=True) if not axis.is_const}
    return Rewriter(positions, lambda operand, indices: inputs[operand][indices])(definition.body)
