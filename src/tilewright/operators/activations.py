"""Activation functions, of single values. All but the thresholds keep NaN."""

from __future__ import annotations

import math

from tilewright.ir import scalar
from tilewright.ir.expr import Expr, Value


def relu(x: Expr) -> Expr:
    return scalar.maximum(x, 0)


def sigmoid(x: Expr) -> Expr:
    return 1 / (scalar.exp(-x) + 1)


def hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return scalar.clamp(x * alpha + beta, 0, 1)


def swish(x: Expr, alpha: float = 1.0) -> Expr:
    return x * sigmoid(x * alpha)


def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, 1 / 6)


def softplus(x: Expr) -> Expr:
    """Both terms take the same side at zero, so that the derivatives are right there too."""
    return scalar.where(x > 0, x, 0) + scalar.unary("log1p", scalar.exp(scalar.where(x > 0, -x, x)))


def log_sigmoid(x: Expr) -> Expr:
    return -softplus(-x)


def softsign(x: Expr) -> Expr:
    return x / (scalar.absolute(x) + 1)


def mish(x: Expr) -> Expr:
    return x * scalar.tanh(softplus(x))


def gelu(x: Expr) -> Expr:
    return x * 0.5 * (scalar.erf(x * math.sqrt(0.5)) + 1)


def tanh_gelu(x: Expr) -> Expr:
    return x * 0.5 * (scalar.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


GELUS = {"none": gelu, "tanh": tanh_gelu}  # by the approximation


def leaky_relu(x: Expr, alpha: Value = 0.01) -> Expr:
    return scalar.where(x > 0, x, x * alpha)


def elu(x: Expr, alpha: float = 1.0) -> Expr:
    return scalar.where(x > 0, x, scalar.unary("expm1", x) * alpha)


def selu(x: Expr, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Expr:
    return elu(x, alpha) * gamma


def celu(x: Expr, alpha: Value = 1.0) -> Expr:
    return scalar.where(x < 0, scalar.unary("expm1", x / alpha) * alpha, x)


def thresholded_relu(x: Expr, alpha: float = 1.0) -> Expr:
    return scalar.where(x > alpha, x, 0)


def shrink(x: Expr, lambd: float = 0.5, bias: float = 0.0) -> Expr:
    return scalar.where(x < -lambd, x + bias, scalar.where(x > lambd, x - bias, 0))
