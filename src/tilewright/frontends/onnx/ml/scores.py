"""From a model's raw scores to its labels and its final scores.

ONNX says little about a model with one score. Converters are tested against ONNX Runtime, so this follows that.
"""

from __future__ import annotations

import math

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM
from tilewright.operators.activations import sigmoid
from tilewright.operators.elementwise import elementwise
from tilewright.operators.normalization import softmax
from tilewright.operators.reduction import arg_extremum

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # in the order of their numbers in opset 5
NEGLIGIBLE_SCORE = 1e-7  # SOFTMAX_ZERO takes one that is no larger for zero
WINITZKI_CONSTANT = 0.147


def choice(call: OnnxCall, attribute: str, options: tuple[str, ...], default: str) -> str:
    """Returns an attribute that is one of some names, or in opset 5 the position of one."""
    given = call.attribute(attribute, default)
    if isinstance(given, int) and 0 <= given < len(options):
        return options[given]
    if given not in options:
        raise ModelError(f"{attribute} must be one of {', '.join(options)}, but is {given!r}")
    return str(given)


def transform_of(call: OnnxCall) -> str:
    return choice(call, "post_transform", TRANSFORMS, "NONE")


def transformed(scores: Tensor, transform: str) -> Tensor:
    """Applies a `post_transform`. Only PROBIT changes a lone score."""
    if transform == "PROBIT":
        return elementwise(_probit, scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return elementwise(sigmoid, scores)
    if transform == "SOFTMAX":
        return softmax(scores, [1])
    return softmax(elementwise(lambda v: scalar.where(_is_negligible(v), -math.inf, v), scores), [1])


def for_two_classes(score: Tensor, transform: str, *, is_signed: bool) -> Tensor:
    """Returns the scores of both classes from that of the second, which is a margin or else a probability."""
    whole = 0 if is_signed or transform == "LOGISTIC" else 1
    both = compute(
        (score.shape[0], 2), lambda row, c: scalar.where(scalar.eq(c, 0), whole - score[row, 0], score[row, 0])
    )
    is_applied = transform in ("PROBIT", "LOGISTIC")
    return transformed(both, transform) if is_applied else both


def best_label(call: OnnxCall, labels: np.ndarray, scores: Tensor) -> Tensor:
    """Returns the label of each row's highest score, or of the first among equals."""
    table = call.context.stored(labels)
    return elementwise(lambda best: table[best], arg_extremum(MAXIMUM, scores, 1))


def label_by_threshold(call: OnnxCall, labels: np.ndarray, score: Tensor, threshold: float) -> Tensor:
    """Returns the second of two labels for the rows whose one score is above a threshold, and else the first."""
    table = call.context.stored(labels)
    return compute(score.shape[:1], lambda row: table[scalar.cast(score[row, 0] > threshold, INT64)])


def _is_negligible(score: Expr) -> Expr:
    return scalar.absolute(score) <= NEGLIGIBLE_SCORE


def _probit(probability: Expr) -> Expr:
    """The normal quantile, by Winitzki's approximation of the inverse of erf, which ONNX's reference also uses."""
    x = 2 * probability - 1
    logarithm = scalar.log((1 - x) * (1 + x))
    middle = 2 / (math.pi * WINITZKI_CONSTANT) + logarithm / 2
    square = scalar.sqrt(middle * middle - logarithm / WINITZKI_CONSTANT) - middle
    magnitude = scalar.sqrt(2 * scalar.maximum(square, 0))
    return scalar.where(x < 0, -magnitude, magnitude)
