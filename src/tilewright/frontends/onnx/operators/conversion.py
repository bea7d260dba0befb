"""Changes of type, and the lack of one."""

from __future__ import annotations

import contextlib

from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.onnx.reader import element_type
from tilewright.frontends.onnx.values import OnnxValue
from tilewright.ir.builder import rounding_as_written
from tilewright.ir.dtypes import HALVES
from tilewright.ir.graph import Tensor
from tilewright.operators.conversion import convert, reinterpret


@handles("Identity")
def identity(call: OnnxCall) -> list[OnnxValue | None]:
    return call.inputs[:1]


@handles("Cast", "CastLike")
def cast(call: OnnxCall) -> Tensor:
    dtype = element_type(call.attribute("to")) if call.operator == "Cast" else call[1].dtype
    with rounding_as_written() if dtype in HALVES else contextlib.nullcontext():
        return convert(call[0], dtype, bool(call.attribute("saturate", 1)), call.attribute("round_mode", "up"))


@handles("BitCast")
def bit_cast(call: OnnxCall) -> Tensor:
    return reinterpret(call[0], element_type(call.attribute("to")))
