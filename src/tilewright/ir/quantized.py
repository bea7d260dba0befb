"""The one form of a quantised operand: `real_value` writes it, and `quantized_form` reads it back.

The graph holds a quantised tensor as the arithmetic that gives its real value, so it needs no node of its own:

    QuantizedOperand(q[i, j], zero_point=z[j], scale=s[j])    <->    float32(int32(q[i, j]) - int32(z[j])) * s[j]

ONNX's quantised operators and `precision="int8"` both write this. The reader looks through views and zero padding, and
across nodes, so it also finds an operand that a model spells out in plain Cast, Sub and Mul nodes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tilewright.ir import scalar
from tilewright.ir.builder import opened
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, DType
from tilewright.ir.expr import FAILURE, TRUE, Expr

MAX_NODES = 12  # how many nodes the reader looks through, which bounds its recursion


@dataclass(frozen=True)
class QuantizedOperand:
    """An element that stands for (value - zero_point) * scale where `inside` holds, and for zero in the padding."""

    value: Expr
    zero_point: Expr | None = None
    scale: Expr | None = None
    inside: Expr = TRUE


def is_low_precision(dtype: DType) -> bool:
    return dtype in (BFLOAT16, FLOAT16) or (dtype.is_integer and dtype.bits <= 8)


def difference_type(dtype: DType) -> DType:
    """Returns the type in which a zero point is subtracted from values of `dtype`, so that nothing wraps around."""
    return INT32 if dtype.is_integer else FLOAT32


def real_value(operand: QuantizedOperand, dtype: DType) -> Expr:
    """Returns the number that an operand stands for, as a `dtype`, which must be the scale's type if there is one."""
    wide = difference_type(operand.value.dtype)
    result = scalar.cast(operand.value, wide)
    if operand.zero_point is not None:
        result = result - scalar.cast(operand.zero_point, wide)
    result = scalar.cast(result, dtype)
    if operand.scale is not None:
        result = result * operand.scale
    return result if operand.inside is TRUE else scalar.where(operand.inside, result, 0)


def quantized_form(e: Expr, max_nodes: int = MAX_NODES) -> QuantizedOperand | None:
    """Returns the low-precision operand whose real value is `e`, an expression that reads tensors, if there is one.

    Its value is an integer of up to 8 bits or a float of 16. Only an integer has a zero point or a scale, and the zero
    point is an int32 within the range of the value's working type.
    """
    if is_low_precision(e.dtype):
        return None if FAILURE in e.sources else QuantizedOperand(e)
    match e.op, e.args:
        case "load", _ if max_nodes > 0:
            element = _loaded_element(e)
            return None if element is None else quantized_form(element, max_nodes - 1)
        case "cast", (x,) if e.dtype is FLOAT32 or (e.dtype is INT32 and x.dtype.is_integer):
            return quantized_form(x, max_nodes)
        case "select", (inside, x, padding) if not inside.sources and padding is scalar.const(0, e.dtype):
            operand = quantized_form(x, max_nodes)
            return None if operand is None else _with_padding(operand, inside)
        case "sub", (x, zero_point) if e.dtype is INT32:
            operand = quantized_form(x, max_nodes)
            return None if operand is None else _with_zero_point(operand, zero_point, max_nodes)
        case "mul", (x, scale) if e.dtype.is_float:
            operand = quantized_form(x, max_nodes)
            return None if operand is None else _with_scale(operand, scale, max_nodes)
    return None


def _with_padding(operand: QuantizedOperand, inside: Expr) -> QuantizedOperand:
    def guarded(e: Expr | None) -> Expr | None:
        # A scale or zero point that varies along a padded axis has no element to read in the padding.
        if e is None or e.variables.isdisjoint(inside.variables):
            return e
        return scalar.where(inside, e, 0)

    return QuantizedOperand(operand.value, guarded(operand.zero_point), guarded(operand.scale), operand.inside & inside)


def _with_zero_point(operand: QuantizedOperand, zero_point: Expr, max_nodes: int) -> QuantizedOperand | None:
    """Accepts a zero point that is known to fit the type of the value. A uniform one becomes a constant."""
    if operand.zero_point is not None or operand.scale is not None or operand.inside is not TRUE:
        return None
    dtype = operand.value.dtype.working
    source = _before_widening(zero_point, max_nodes)
    known = _known_values(source)
    if known is None or known.size == 0:
        return replace(operand, zero_point=scalar.cast(source, INT32)) if source.dtype.working is dtype else None
    low, high = int(known.min()), int(known.max())
    if low < dtype.lowest or high > dtype.highest:
        return None
    return replace(operand, zero_point=scalar.const(low, INT32) if low == high else zero_point)


def _with_scale(operand: QuantizedOperand, scale: Expr, max_nodes: int) -> QuantizedOperand | None:
    if not operand.value.dtype.is_integer or operand.scale is not None or operand.inside is not TRUE:
        return None
    if FAILURE in scale.sources:
        return None
    return replace(operand, scale=_through_views(scale, max_nodes))


def _before_widening(e: Expr, max_nodes: int) -> Expr:
    """Follows an integer back through the nodes that compute it and the casts that widen it."""
    while True:
        if e.op == "cast" and e.args[0].dtype.is_integer and e.args[0].dtype.bits < e.dtype.bits:
            e = e.args[0]
        elif e.op == "load" and max_nodes > 0 and (element := _loaded_element(e)) is not None:
            e = element
            max_nodes -= 1
        else:
            return e


def _known_values(e: Expr) -> np.ndarray | None:
    """Returns all the values that `e` can take, if it is a constant or a load of a stored tensor."""
    if e.is_const:
        return np.asarray(e.value)
    return e.value.array if e.op == "load" else None


def _through_views(e: Expr, max_nodes: int) -> Expr:
    """Follows a load back through views, so that its indices show which elements share a scale."""
    for _ in range(max_nodes):
        element = _loaded_element(e) if e.op == "load" else None
        if element is None or element.op != "load":
            break
        e = element
    return e


def _loaded_element(load: Expr) -> Expr | None:
    """Returns the formula of the element that a load reads, unless that is reduced or its index comes from data."""
    node = load.value.node
    if not isinstance(node.definition, Compute) or node.definition.reducer or any(i.sources for i in load.args):
        return None
    return opened(node, load.args)
