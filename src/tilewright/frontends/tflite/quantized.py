"""Conversions between quantised integers and the numbers that they stand for, with TFLite's rounding."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.tflite.call import Operand
from tilewright.frontends.tflite.fixed_point import Multiplier, rescaled, round_away
from tilewright.frontends.tflite.model import TensorInfo
from tilewright.ir import scalar
from tilewright.ir.builder import constant
from tilewright.ir.dtypes import FLOAT32, INT32
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators import quantization
from tilewright.operators.arithmetic import round_half_away
from tilewright.operators.elementwise import onto
from tilewright.operators.quantization import Granularity


class Bounds(NamedTuple):
    """The range of real values that an activation lets through."""

    lowest: float = -math.inf
    highest: float = math.inf

    def clamp(self, x: Expr) -> Expr:
        """For floats, and for integers that have no scale."""
        x = x if self.lowest == -math.inf else scalar.maximum(x, self.lowest)
        return x if self.highest == math.inf else scalar.minimum(x, self.highest)

    def as_integers(self, info: TensorInfo) -> tuple[int, int]:
        """Returns the least and the greatest value that a quantised tensor may then hold."""

        def integer(real: float) -> int:
            steps = real if math.isinf(real) else round_away(float(np.float32(real) / info.scale))
            return int(min(max(steps + info.zero_point, info.dtype.lowest), info.dtype.highest))

        return integer(self.lowest), integer(self.highest)


UNBOUNDED = Bounds()


def steps_of(value: Expr, info: TensorInfo) -> Expr:
    """Returns a quantised value less its zero point, as an int32."""
    return scalar.cast(value, INT32) - info.zero_point


def from_steps(steps: Expr, info: TensorInfo, bounds: Bounds = UNBOUNDED) -> Expr:
    """The inverse of `steps_of`, which saturates."""
    return scalar.cast(scalar.clamp(steps + info.zero_point, *bounds.as_integers(info)), info.dtype)


def requantized(steps: Expr, factor: float, info: TensorInfo, bounds: Bounds = UNBOUNDED) -> Expr:
    """Returns an element of a quantised tensor, from steps that are `factor` times as large as its own."""
    return from_steps(steps if factor == 1 else rescaled(steps, Multiplier.of(factor)), info, bounds)


def real_of(value: Expr, info: TensorInfo) -> Expr:
    return scalar.cast(steps_of(value, info), FLOAT32) * float(info.scale)


def from_real(real: Expr, info: TensorInfo, bounds: Bounds = UNBOUNDED) -> Expr:
    return from_steps(round_half_away(real / float(info.scale)), info, bounds)


def dequantized(x: Operand) -> Tensor:
    """Returns a quantised tensor as float32, and any other as it is."""
    if not x.info.is_quantized:
        return x.tensor
    scales, zero_points, per = _parameters(x)
    return quantization.dequantize(x.tensor, scales, zero_points, per, FLOAT32)


def centered(x: Operand) -> Tensor:
    """Returns a tensor less its zero points, as int32, in the form that gets the integer dot instructions."""
    _, zero_points, per = _parameters(x)
    return quantization.centered(x.tensor, zero_points, per)


def quantized(real: Tensor, info: TensorInfo) -> Tensor:
    scales, zero_points, per = _parameters(Operand(real, info))

    def element(value: Expr, scale: Expr, zero_point: Expr) -> Expr:
        return scalar.cast(round_half_away(value / scale) + scalar.cast(zero_point, FLOAT32), info.dtype)  # saturates

    return onto(element, real, per.spread(scales, real), per.spread(zero_points, real), what="the scales")


def _parameters(x: Operand) -> tuple[Tensor, Tensor, Granularity]:
    given = x.info.quantization
    if given is None:
        raise ModelError(f"the tensor {x.info.name!r} must be quantised, but has no scale")
    is_uniform = (given.zero_points == given.zero_points[0]).all()
    zero_points = constant(given.zero_points[0] if is_uniform else given.zero_points, INT32)
    return constant(given.scales), zero_points, Granularity(given.axis)
