"""Shortens the arithmetic that follows a product of quantised operands.

Its sums are scaled into floats, and often quantised again. Those floats are as good as a reordered sum of the widened
operands would be, and no better, so the factors that follow may be gathered into one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import scalar
from tilewright.ir.contraction import factors_of
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from tilewright.ir.expr import Expr, walk
from tilewright.ir.graph import Definition, Graph, Node, Tensor, transform
from tilewright.ir.reducer import SUM
from tilewright.ir.rewrite import expand

MAX_FACTOR = 2.0**60  # and its inverse: gathering stranger ones could overflow


def gather_factors(graph: Graph) -> Graph:
    is_sum, shortened = functools.cache(_is_narrow_sum), functools.cache(_shortened)

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        sums = tuple(is_sum(tensor.node.definition) for tensor in node.inputs)
        if not isinstance(node.definition, Compute) or node.definition.reducer or not any(sums):
            return None
        return Node(shortened(node.definition, sums), inputs, node.origins).outputs

    return transform(graph, visit) if any(is_sum(node.definition) for node in graph.nodes) else graph


def _is_narrow_sum(definition: Definition) -> bool:
    if not isinstance(definition, Compute) or definition.dtype is not INT32 or definition.reducer is not SUM:
        return False
    return any(load.dtype.bytes == 1 for load in factors_of(definition.body) or ())


def _shortened(compute: Compute, are_sums: tuple[bool, ...]) -> Compute:
    sums = {source for source, is_sum in zip(compute.operands, are_sums, strict=True) if is_sum}

    def is_scaled(e: Expr) -> bool:
        return any(part.op == "mul" and part.dtype is FLOAT32 and not sums.isdisjoint(part.sources) for part in walk(e))

    def rule(e: Expr) -> Expr:
        match e.op, e.args:
            case "div", (x, by) if by.is_const and 1 / MAX_FACTOR < by.value < MAX_FACTOR and is_scaled(x):
                return _times(x, 1 / by.value)
            case "cast", (x,) if e.dtype is FLOAT32 and is_scaled(x) and (steps := _steps_from_zero(x)) is not None:
                return steps
            case "add", (x, zero) if x.op == "round" and zero is scalar.const(0, e.dtype) and is_scaled(x):
                return x
        return e

    return replace(compute, body=expand(compute.body, rule, {}))


def _times(e: Expr, factor: float) -> Expr:
    """Moves a positive factor onto the weights and constants within `e`, where it costs nothing for each element."""
    match e.op, e.args:
        case "add" | "max" | "min", (a, b) if all(map(_takes_factor, e.args)):
            return scalar.BINARY[e.op](_times(a, factor), _times(b, factor))
        case "mul", (a, b) if _is_fixed(a) or _is_fixed(b):
            return a * (b * factor) if _is_fixed(b) else (a * factor) * b
    return e * factor


def _takes_factor(e: Expr) -> bool:
    if e.op in ("add", "max", "min"):
        return all(map(_takes_factor, e.args))
    return _is_fixed(e) or (e.op == "mul" and any(map(_is_fixed, e.args)))


def _is_fixed(e: Expr) -> bool:
    return all(getattr(source, "scope", None) == "constant" for source in e.sources)


def _steps_from_zero(difference: Expr) -> Expr | None:
    """A code that has just been made, less its zero point, without leaving the floats."""
    is_shifted = difference.op == "sub" and difference.dtype is INT32  # a difference of bytes would wrap
    code, zero = difference.args if is_shifted else (difference, scalar.const(0, INT32))
    code = code.args[0] if code.op == "cast" and code.dtype is INT32 else code
    if not zero.is_const or code.op != "cast" or code.dtype not in (INT8, UINT8) or code.args[0].dtype is not FLOAT32:
        return None
    (steps,) = code.args
    if zero.value:
        if steps.op != "add" or steps.args[1] is not scalar.const(zero.value, FLOAT32):
            return None
        steps = steps.args[0]
    if steps.op != "round":
        return None
    return scalar.clamp(steps, code.dtype.lowest - zero.value, code.dtype.highest - zero.value)
