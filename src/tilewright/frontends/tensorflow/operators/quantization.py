"""Fake quantisation, which rounds floats to the values that a few bits can stand for."""

from __future__ import annotations

import ml_dtypes

from tilewright.errors import ModelError
from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import constant
from tilewright.ir.dtypes import FLOAT32, INT8, UINT8, UINT16
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM
from tilewright.operators.arithmetic import round_half_away, unfused
from tilewright.operators.elementwise import cast, elementwise, onto
from tilewright.operators.quantization import Granularity, dequantize
from tilewright.operators.reduction import reduce

MAX_FAKE_BITS = 16
MAX_BITS = 62


@handles("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(call: TfCall) -> Tensor:
    """The range is nudged so that zero is exact. The values pass through integers, which products can then use."""
    x, bits = call[0], call.attribute("num_bits")
    if not 2 <= bits <= MAX_FAKE_BITS:
        raise ModelError(f"num_bits must be from 2 to {MAX_FAKE_BITS}, but is {bits}")
    if call.operator == "FakeQuantWithMinMaxArgs":
        lows, highs = (constant(call.attribute(name), FLOAT32) for name in ("min", "max"))
    else:
        lows, highs = call[1], call[2]
    least, most = int(call.attribute("narrow_range")), 2**bits - 1
    code_type = UINT8 if bits <= UINT8.bits else UINT16
    scales = elementwise(lambda low, high: (high - low) / (most - least), lows, highs)

    def zero_point(low: Expr, scale: Expr) -> Expr:
        return scalar.where(scalar.eq(scale, 0), least, round_half_away(scalar.clamp(least - low / scale, least, most)))

    def code(value: Expr, low: Expr, high: Expr, scale: Expr, zero: Expr) -> Expr:
        first, last = unfused((least - zero) * scale), (most - zero) * scale
        steps = unfused((scalar.clamp(value, first, last) - first) * ((most - least) / (high - low)))
        return scalar.cast(scalar.floor(steps - (zero - least) + 0.5) + zero, code_type)

    zeros = elementwise(zero_point, lows, scales)
    codes = onto(code, x, lows, highs, scales, zeros, what="the range")
    return dequantize(codes, scales, cast(zeros, code_type), Granularity(axis=-1), x.dtype)


@handles("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4")
def quantize_and_dequantize(call: TfCall) -> Tensor:
    """The scale is the largest that keeps both ends of the range among the integers. Zero stays at zero."""
    x, axis = call[0], call.attribute("axis")
    bits = call.integer(3) if len(call.inputs) > 3 else call.attribute("num_bits")
    if not 1 <= bits <= MAX_BITS:
        raise ModelError(f"num_bits must be from 1 to {MAX_BITS}, but is {bits}")
    is_narrow, is_signed = call.attribute("narrow_range"), call.attribute("signed_input")
    least, most = (int(is_narrow) - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if is_signed else (0, 2**bits - 1)
    rounds_up = call.choice("round_mode", ("HALF_TO_EVEN", "HALF_UP"), "HALF_TO_EVEN") == "HALF_UP"
    if has_range := call.attribute("range_given"):
        lows, highs = (Granularity(axis).spread(ends, x) for ends in call.tensors[1:3])
    else:
        shared = [other for other in range(x.rank) if other != axis]
        lows, highs = (reduce(reducer, x, shared, keep=True) for reducer in (MINIMUM, MAXIMUM))
    largest = float(ml_dtypes.finfo(x.dtype.numpy).max)  # type: ignore[no-untyped-call]

    def is_set_by_low(low: Expr, high: Expr) -> Expr:
        return scalar.where(low * least > 0, least / low, largest) < scalar.where(high > 0, most / high, largest)

    def code(value: Expr, low: Expr, high: Expr) -> Expr:
        scaled = value * scalar.where(
            is_set_by_low(low, high), least / low, scalar.where(high > 0, most / high, largest)
        )
        whole = scalar.floor(unfused(scaled) + 0.5) if rounds_up else scalar.round_even(scaled)
        return scalar.clamp(whole, least, most) if has_range else whole

    codes = onto(code, x, lows, highs, what="the range")
    steps = elementwise(lambda low, high: scalar.where(is_set_by_low(low, high), low / least, high / most), lows, highs)
    if has_range and bits <= INT8.bits:
        return dequantize(cast(codes, INT8 if is_signed else UINT8), steps, None, Granularity(axis), x.dtype)
    return elementwise(scalar.mul, codes, steps)
