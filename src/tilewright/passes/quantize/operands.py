"""Finds the narrow numbers that a tensor was widened from, through views and padding."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tilewright.ir import scalar
from tilewright.ir.builder import opened
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, DType
from tilewright.ir.expr import FAILURE, TRUE, Expr

MAX_STEPS = 12  # of nodes to look through


@dataclass(frozen=True)
class QuantizedOperand:
    """An element that is (code - zero) * scale where `inside` holds, and else zero."""

    code: Expr  # an integer of up to eight bits, or a float of sixteen
    zero: Expr | None = None  # an int32, within the range of the code's working type
    scale: Expr | None = None
    inside: Expr = TRUE

    def padded(self, inside: Expr) -> QuantizedOperand:
        """A scale or zero point that varies along a padded axis has no element to read in the padding."""

        def guarded(e: Expr | None) -> Expr | None:
            return e if e is None or e.variables.isdisjoint(inside.variables) else scalar.where(inside, e, 0)

        return QuantizedOperand(self.code, guarded(self.zero), guarded(self.scale), self.inside & inside)


def is_low_precision(dtype: DType) -> bool:
    return dtype in (BFLOAT16, FLOAT16) or (dtype.is_integer and dtype.bits <= 8)


def quantized_form(e: Expr, steps: int = MAX_STEPS) -> QuantizedOperand | None:
    """`e` reads tensors."""
    if is_low_precision(e.dtype):
        return QuantizedOperand(e) if FAILURE not in e.sources else None
    match e.op, e.args:
        case "load", _ if steps and (body := _element(e)) is not None:
            return quantized_form(body, steps - 1)
        case "cast", (x,) if e.dtype in (INT32, FLOAT32) if x.dtype.is_integer else e.dtype is FLOAT32:
            return quantized_form(x, steps)
        case "select", (inside, x, padding) if not inside.sources and padding is scalar.const(0, e.dtype):
            return (found := quantized_form(x, steps)) and found.padded(inside)
        case "sub", (x, zero) if (
            e.dtype is INT32 and (found := quantized_form(x, steps)) and found == QuantizedOperand(found.code)
        ):
            point = _zero_point(zero, found.code.dtype.working, steps)
            return None if point is None else replace(found, zero=point)
        case "mul", (x, scale) if (
            e.dtype.is_float and (found := quantized_form(x, steps)) and found.code.dtype.is_integer
        ):
            is_plain = found.scale is None and found.inside is TRUE and FAILURE not in scale.sources
            return replace(found, scale=_through_views(scale, steps)) if is_plain else None
    return None


def _zero_point(e: Expr, dtype: DType, steps: int) -> Expr | None:
    """`e`, if it is within the range of a type; and a constant, if it is the same for every element."""
    source = e
    while source.op != "const":
        if source.op == "cast" and source.args[0].dtype.is_integer and source.args[0].dtype.bits < source.dtype.bits:
            source = source.args[0]
        elif source.op == "load" and steps and (body := _element(source)) is not None:
            source, steps = body, steps - 1
        else:
            break
    values = np.asarray(source.value) if source.is_const else source.value.array if source.op == "load" else None
    if values is None or not values.size:
        return scalar.cast(source, INT32) if source.dtype.working is dtype else None
    low, high = int(values.min()), int(values.max())
    if low < dtype.lowest or high > dtype.highest:
        return None
    return scalar.const(low, INT32) if low == high else e


def _through_views(e: Expr, steps: int) -> Expr:
    """Shows how a scale is spread over the elements."""
    while e.op == "load" and steps and (body := _element(e)) is not None and body.op == "load":
        e, steps = body, steps - 1
    return e


def _element(load: Expr) -> Expr | None:
    node = load.value.node
    is_plain = isinstance(node.definition, Compute) and not node.definition.reducer
    return opened(node, load.args) if is_plain and not any(i.sources for i in load.args) else None
