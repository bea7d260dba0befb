"""Functions of one tensor's elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from tilewright.frontends.tflite import lookup_tables
from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.frontends.tflite.fixed_point import Multiplier, rescaled, rounding_shift, within_range
from tilewright.frontends.tflite.fixed_point_functions import SHORT, inverse_root
from tilewright.frontends.tflite.model import TensorInfo
from tilewright.frontends.tflite.operators.options import CLAMPS
from tilewright.frontends.tflite.quantized import Bounds, from_steps, real_of, requantized, steps_of
from tilewright.ir import scalar
from tilewright.ir.dtypes import INT16, INT32
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators import activations, arithmetic
from tilewright.operators.elementwise import elementwise, widened

HARD_SWISH_EXTRA_BITS = 7  # which bring a difference of bytes up to 16 bits
RSQRT_FRACTION_BITS = 20

Function = Callable[[Expr], Expr]

_FUNCTIONS: dict[str, Function] = {
    "CEIL": scalar.ceil,
    "COS": functools.partial(scalar.unary, "cos"),
    "ELU": activations.elu,
    "EXP": scalar.exp,
    "FLOOR": scalar.floor,
    "LOG": scalar.log,
    "LOGICAL_NOT": scalar.invert,
    "LOGISTIC": activations.sigmoid,
    "NEG": scalar.neg,
    "ROUND": scalar.round_even,
    "SIGN": arithmetic.sign,
    "SIN": functools.partial(scalar.unary, "sin"),
    "SQRT": scalar.sqrt,
    "SQUARE": lambda x: x * x,
    "TANH": scalar.tanh,
}
_SHORT_FUNCTIONS = {"LOGISTIC": lookup_tables.logistic, "TANH": lookup_tables.tanh}
_INTERPOLATED = ("EXP", "GELU", "LOG", "RSQRT")  # on 16 bits
_RECTIFIERS = {**CLAMPS, "RELU_0_TO_1": Bounds(0, 1)}


def _applied(call: TfliteCall, function: Function) -> Tensor:
    """On bytes, TFLite looks up what the function gives for the real value. We compute that, which vectorises."""
    x, info, result = call[0], call.info(0), call.result
    if not info.is_quantized:
        return widened(function, x)
    if x.dtype is INT16 and call.kind in _SHORT_FUNCTIONS:
        return _SHORT_FUNCTIONS[call.kind](x, float(info.scale))
    if x.dtype is INT16 and call.kind in _INTERPOLATED:
        table = lookup_tables.tabulated(function, info, result)
        return elementwise(lambda v: scalar.cast(lookup_tables.interpolated(table, scalar.cast(v, INT32)), INT16), x)
    inverse_scale = float(1 / result.scale)
    return elementwise(
        lambda v: from_steps(arithmetic.round_half_away(function(real_of(v, info)) * inverse_scale), result), x
    )


@handles(*_FUNCTIONS)
def function(call: TfliteCall) -> Tensor:
    return _applied(call, _FUNCTIONS[call.kind])


@handles("GELU")
def gelu(call: TfliteCall) -> Tensor:
    return _applied(call, activations.tanh_gelu if call.option("approximate", False) else activations.gelu)


@handles("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
def rectifier(call: TfliteCall) -> Tensor:
    info, result, bounds = call.info(0), call.result, _RECTIFIERS[call.kind]
    if not info.is_quantized:
        return elementwise(bounds.clamp, call[0])
    factor = float(info.scale / result.scale)
    return elementwise(lambda v: requantized(steps_of(v, info), factor, result, bounds), call[0])


@handles("ABS")
def absolute(call: TfliteCall) -> Tensor:
    info, result = call.info(0), call.result
    if not info.is_quantized:
        return elementwise(scalar.absolute, call[0])
    factor = float(info.scale / result.scale)
    return elementwise(lambda v: requantized(scalar.absolute(steps_of(v, info)), factor, result), call[0])


@handles("LEAKY_RELU")
def leaky_relu(call: TfliteCall) -> Tensor:
    info, result, alpha = call.info(0), call.result, call.option("alpha", 0.0)
    if not info.is_quantized:
        return widened(lambda v: activations.leaky_relu(v, alpha), call[0])
    slope = info.scale * np.float32(alpha) / result.scale
    return elementwise(lambda v: _two_slopes(steps_of(v, info), 1, float(slope), info, result), call[0])


@handles("PRELU")
def prelu(call: TfliteCall) -> Tensor:
    info, alphas, result = call.info(0), call.info(1), call.result
    if not info.is_quantized:
        return widened(activations.leaky_relu, call[0], call[1])
    slope = float(info.scale * alphas.scale / result.scale)
    return elementwise(
        lambda v, alpha: _two_slopes(steps_of(v, info), steps_of(alpha, alphas), slope, info, result), call[0], call[1]
    )


def _two_slopes(steps: Expr, alpha: Expr | int, slope: float, info: TensorInfo, result: TensorInfo) -> Expr:
    """Requantises the steps that are positive, and multiplies the others by `alpha * slope`."""
    upper, lower = Multiplier.of(float(info.scale / result.scale)), Multiplier.of(slope)
    factor = Multiplier(*(scalar.where(steps >= 0, a, b) for a, b in zip(upper, lower, strict=True)))
    return from_steps(rescaled(scalar.where(steps >= 0, steps, steps * alpha), factor), result)


@handles("HARD_SWISH")
def hard_swish(call: TfliteCall) -> Tensor:
    info, result = call.info(0), call.result
    if not info.is_quantized or info.dtype is INT16:
        return _applied(call, activations.hard_swish)
    fine_scale = info.scale / np.float32(2**HARD_SWISH_EXTRA_BITS)
    to_result = Multiplier.of(float(fine_scale / result.scale))
    to_gate = Multiplier.of(float(fine_scale / np.float32(3 / 2**SHORT.fraction_bits)))  # from [-3, 3] to [-1, 1]
    gate_exponent = int(to_gate.exponent.value)

    def element(value: Expr) -> Expr:
        fine = steps_of(value, info) << HARD_SWISH_EXTRA_BITS
        if gate_exponent > 0:  # the last doubling comes after the product, so that only it can saturate the gate
            halved = SHORT.times(within_range(fine << (gate_exponent - 1), INT16), to_gate.short_mantissa)
            gate = within_range(halved << 1, INT16)
        else:
            gate = rounding_shift(SHORT.times(fine, to_gate.short_mantissa), -gate_exponent)
        share = (gate + 2**SHORT.fraction_bits) >> 1
        gated = share * SHORT.times(fine, to_result.short_mantissa) / 2**SHORT.fraction_bits  # rounded toward zero
        raised = gated << scalar.maximum(to_result.exponent, 0)
        return from_steps(rounding_shift(raised, scalar.maximum(-to_result.exponent, 0)), result)

    return elementwise(element, call[0])


@handles("RSQRT")
def rsqrt(call: TfliteCall) -> Tensor:
    info, result = call.info(0), call.result
    if not info.is_quantized or info.dtype is INT16:
        return _applied(call, arithmetic.inverse_root)
    factor = Multiplier.of(1 / float(np.float32(math.sqrt(info.scale)) * result.scale))

    def entry(value: Expr) -> Expr:
        steps = steps_of(value, info)
        root = rescaled(scalar.const(1, INT32), inverse_root(scalar.maximum(steps, 1)).shifted(RSQRT_FRACTION_BITS))
        scaled = from_steps(rescaled(root, factor.shifted(-RSQRT_FRACTION_BITS)), result)
        return scalar.where(steps > 0, scaled, result.dtype.highest)

    return lookup_tables.looked_up(entry, call[0])
