"""Shortens the arithmetic that follows an integer contraction.

Its sums are scaled into floats, and often quantised again. The division by the new scale is moved onto the constants:

    max(float32(sum) * scale[j] + bias[j], 0) / 0.5    ->    max(float32(sum) * (scale[j] * 2) + bias[j] * 2, 0)

This rounds differently, but by no more than reordering a float sum of the dequantised operands would.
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

MAX_DIVISOR = 2.0**60  # folding a divisor above this, or below its inverse, could overflow


def gather_factors(graph: Graph) -> Graph:
    is_integer_sum = functools.cache(_is_sum_of_bytes)
    shortened = functools.cache(_shortened)

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        are_sums = tuple(is_integer_sum(tensor.node.definition) for tensor in node.inputs)
        if not isinstance(node.definition, Compute) or node.definition.reducer or not any(are_sums):
            return None
        return Node(shortened(node.definition, are_sums), inputs, node.origins).outputs

    if not any(is_integer_sum(node.definition) for node in graph.nodes):
        return graph
    return transform(graph, visit)


def _is_sum_of_bytes(definition: Definition) -> bool:
    if not isinstance(definition, Compute) or definition.dtype is not INT32 or definition.reducer is not SUM:
        return False
    factors = factors_of(definition.body)
    return factors is not None and any(load.dtype.bytes == 1 for load in factors)


def _shortened(compute: Compute, are_sums: tuple[bool, ...]) -> Compute:
    """Rewrites an epilogue. `are_sums` tells which of its operands are the results of integer contractions."""
    sums = {source for source, is_sum in zip(compute.operands, are_sums, strict=True) if is_sum}

    def has_scaled_sum(e: Expr) -> bool:
        return any(part.op == "mul" and part.dtype is FLOAT32 and not sums.isdisjoint(part.sources) for part in walk(e))

    def rule(e: Expr) -> Expr:
        match e.op, e.args:
            case "div", (x, divisor) if divisor.is_const and has_scaled_sum(x):
                if 1 / MAX_DIVISOR < divisor.value < MAX_DIVISOR:
                    return _times(x, 1 / divisor.value)
            case "cast", (x,) if e.dtype is FLOAT32 and has_scaled_sum(x):
                if (clamped := _round_trip_as_clamp(x)) is not None:
                    return clamped
            case "add", (x, zero) if x.op == "round" and zero is scalar.const(0, e.dtype) and has_scaled_sum(x):
                return x
        return e

    return replace(compute, body=expand(compute.body, rule, {}))


def _times(e: Expr, factor: float) -> Expr:
    """Moves a positive factor onto the weights and constants within `e`, where it costs nothing for each element."""
    match e.op, e.args:
        case "add" | "max" | "min", (a, b) if all(map(_absorbs_factor, e.args)):
            return scalar.BINARY[e.op](_times(a, factor), _times(b, factor))
        case "mul", (a, b) if _is_constant(a) or _is_constant(b):
            return a * (b * factor) if _is_constant(b) else (a * factor) * b
    return e * factor


def _absorbs_factor(e: Expr) -> bool:
    if e.op in ("add", "max", "min"):
        return all(map(_absorbs_factor, e.args))
    return _is_constant(e) or (e.op == "mul" and any(map(_is_constant, e.args)))


def _is_constant(e: Expr) -> bool:
    return all(getattr(source, "scope", None) == "constant" for source in e.sources)


def _round_trip_as_clamp(centered: Expr) -> Expr | None:
    """Computes in floats a value that is quantised only to be dequantised at once.

    As a cast saturates, `int32(uint8(round(x) + 3)) - 3` is `clamp(round(x), -3, 252)`.
    """
    quantized, zero_point = centered, scalar.const(0, INT32)
    if centered.op == "sub" and centered.dtype is INT32:  # A difference of bytes would wrap around.
        quantized, zero_point = centered.args
    if quantized.op == "cast" and quantized.dtype is INT32:
        quantized = quantized.args[0]
    if not zero_point.is_const or quantized.op != "cast" or quantized.dtype not in (INT8, UINT8):
        return None
    (rounded,) = quantized.args
    if rounded.dtype is not FLOAT32:
        return None
    if zero_point.value != 0:
        if rounded.op != "add" or rounded.args[1] is not scalar.const(zero_point.value, FLOAT32):
            return None
        rounded = rounded.args[0]
    if rounded.op != "round":
        return None
    return scalar.clamp(rounded, quantized.dtype.lowest - zero_point.value, quantized.dtype.highest - zero_point.value)
