"""Reads the operands that describe a shape, a position or a type, whether attributes or inputs give them."""

from __future__ import annotations

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.reader import element_type
from tilewright.frontends.operands import MAX_FOR_AXES, require_short, single
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size
from tilewright.ir.dtypes import INDEX, STRING, DType
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators.tracing import traced


def required_indices(call: OnnxCall, position: int, attribute: str | None = None) -> list[Expr]:
    """One or two for each axis of some tensor."""
    if (tensor := call.optional(position)) is not None:
        require_short(tensor, MAX_FOR_AXES)
    found = call.indices(position, attribute)
    if found is None:
        raise ModelError(f"input {position} is missing")
    return [traced(e) for e in found]


def sizes_from(call: OnnxCall, position: int, attribute: str | None = None) -> list[Size]:
    return [bind_size(e) for e in required_indices(call, position, attribute)]


def optional_single(call: OnnxCall, position: int, what: str) -> Expr | None:
    """Some exporters give an empty tensor for an operand that they leave out."""
    tensor = call.optional(position)
    return None if tensor is None or tensor.size == 0 else single(tensor, what)


def single_index(tensor: Tensor, what: str) -> Expr:
    return scalar.cast(single(tensor, what), INDEX)


def per_axis(call: OnnxCall, name: str, count: int, default: int) -> list[int]:
    values: list[int] = call.attribute(name, None) or [default] * count
    if len(values) != count:
        raise ModelError(f"the attribute {name!r} must have {count} values, but is {values}")
    return values


def numeric_type(call: OnnxCall, attribute: str, default: DType) -> DType:
    """The type that an optional attribute names."""
    code = call.attribute(attribute, 0)
    dtype = element_type(code) if code else default
    if dtype is STRING:
        raise ModelError(f"the {attribute} must be a type of number, not string")
    return dtype
