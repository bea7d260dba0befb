"""Changes of type, and of quantisation."""

from __future__ import annotations

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.frontends.tflite.fixed_point import round_away
from tilewright.frontends.tflite.model import COMPLEX
from tilewright.frontends.tflite.quantized import dequantized, quantized, requantized, steps_of
from tilewright.ir import scalar
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators.arithmetic import round_half_away
from tilewright.operators.conversion import reinterpret_parts
from tilewright.operators.elementwise import cast, elementwise


@handles("CAST")
def cast_(call: TfliteCall) -> Tensor:
    call.redundant("in_data_type", "out_data_type")
    x, dtype = call[0], call.result.dtype
    if x.dtype is dtype:
        return x
    if dtype is COMPLEX:
        return elementwise(lambda v: scalar.packed([scalar.cast(v, FLOAT32), scalar.const(0, FLOAT32)]), x)
    return cast(elementwise(lambda v: scalar.field(v, 0), x) if x.dtype is COMPLEX else x, dtype)


@handles("DEQUANTIZE")
def dequantize(call: TfliteCall) -> Tensor:
    real = dequantized(call.operand(0))
    if not real.dtype.is_float:
        raise ModelError(f"the tensor {call.info(0).name!r} must be quantised, but has no scale")
    return cast(real, call.result.dtype)


@handles("QUANTIZE")
def quantize(call: TfliteCall) -> Tensor:
    info, result = call.info(0), call.result
    if info.dtype.is_float:
        return quantized(cast(call[0], FLOAT32), result)
    factor = float(info.scale) / float(result.scale)
    return elementwise(lambda v: requantized(steps_of(v, info), factor, result), call[0])


@handles("DENSIFY")
def densify(call: TfliteCall) -> Tensor:
    """A sparse tensor is made dense as it is read."""
    return call[0]


@handles("FAKE_QUANT")
def fake_quantize(call: TfliteCall) -> Tensor:
    """Rounds to a grid over a range, which is moved so that zero lies on the grid."""
    low, high = np.float32(call.option("min", 0.0)), np.float32(call.option("max", 0.0))
    step_count = 2 ** call.option("num_bits", 0) - 1
    if not (low < high and step_count > 0):
        raise ModelError(f"the range from {low} to {high} cannot be cut into {step_count} steps")
    scale = (high - low) / np.float32(step_count)
    zero_point = min(max(round_away(float(-low / scale)), 0), step_count)
    first, last = (float(np.float32(steps - zero_point) * scale) for steps in (0, step_count))

    def element(x: Expr) -> Expr:
        return round_half_away((scalar.clamp(x, first, last) - first) * float(1 / scale)) * float(scale) + first

    return elementwise(element, call[0])


@handles("BITCAST")
def bitcast(call: TfliteCall) -> Tensor:
    return reinterpret_parts(call[0], call.result.dtype)
