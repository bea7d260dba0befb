"""Linear models and support vector machines."""

from __future__ import annotations

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.ml.domain import as_rows, handles, matrix, numbers, one_of
from tilewright.frontends.onnx.ml.scores import (
    best_label,
    for_two_classes,
    label_by_threshold,
    transform_of,
    transformed,
)
from tilewright.ir import scalar
from tilewright.ir.builder import constant
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.graph import Tensor
from tilewright.operators import support_vectors
from tilewright.operators.elementwise import elementwise
from tilewright.operators.linalg import gemm
from tilewright.operators.sizes import same_size


@handles("LinearRegressor")
def linear_regressor(call: OnnxCall) -> Tensor:
    weights = matrix(call, "coefficients", call.attribute("targets", 1))
    intercepts = numbers(call, "intercepts", np.float32, len(weights), default=0)
    return transformed(_linear(as_rows(call[0]), weights, intercepts), transform_of(call))


@handles("LinearClassifier")
def linear_classifier(call: OnnxCall) -> tuple[Tensor, Tensor]:
    labels = one_of(call, classlabels_ints=np.int64, classlabels_strings=object)
    weights = matrix(call, "coefficients", len(call.attribute("intercepts", ())) or len(labels))
    scores = _linear(as_rows(call[0]), weights, numbers(call, "intercepts", np.float32, len(weights), default=0))
    if len(weights) == 1 and len(labels) == 2:
        return label_by_threshold(call, labels, scores, 0), for_two_classes(scores, transform_of(call), is_signed=False)
    if len(weights) != len(labels):
        raise ModelError(f"there are {len(labels)} labels for {len(weights)} intercepts")
    if len(labels) == 1:
        no_and_yes = np.array(["0", "1"], object) if labels.dtype == object else np.array([0, 1], np.int64)
        return label_by_threshold(call, no_and_yes, scores, 0), transformed(scores, transform_of(call))
    return best_label(call, labels, scores), transformed(scores, transform_of(call))


@handles("SVMRegressor")
def svm_regressor(call: OnnxCall) -> Tensor:
    x, count = as_rows(call[0]), call.attribute("n_supports", 0)
    if count:
        x = _similarities(call, x, count)
    scores = _linear(x, matrix(call, "coefficients", 1), numbers(call, "rho", np.float32, 1))
    if call.attribute("one_class", 0):
        return elementwise(lambda score: scalar.where(score > 0, scalar.const(1, FLOAT32), -1), scores)
    return transformed(scores, transform_of(call))


@handles("SVMClassifier")
def svm_classifier(call: OnnxCall) -> tuple[Tensor, Tensor]:
    x, transform = as_rows(call[0]), transform_of(call)
    labels = one_of(call, classlabels_ints=np.int64, classlabels_strings=object)
    classes, pairs = len(labels), len(labels) * (len(labels) - 1) // 2
    if not any(call.attribute("vectors_per_class", ())):
        scores = _linear(x, matrix(call, "coefficients", classes), numbers(call, "rho", np.float32, default=0)[:1])
        return best_label(call, labels, scores), transformed(scores, transform)

    counts = numbers(call, "vectors_per_class", np.int64, classes).tolist()
    if classes < 2 or min(counts) < 0:
        raise ModelError(f"vectors_per_class must have a count for each of two or more classes, but is {counts}")
    coefficients = numbers(call, "coefficients", np.float32, (classes - 1) * sum(counts)).reshape(classes - 1, -1)
    intercepts = numbers(call, "rho", np.float32, pairs)
    scores = support_vectors.pair_scores(_similarities(call, x, sum(counts)), counts, coefficients, intercepts)
    label = best_label(call, labels, support_vectors.votes(scores, classes))
    if call.attribute("prob_a", ()):
        slopes, offsets = numbers(call, "prob_a", np.float32, pairs), numbers(call, "prob_b", np.float32, pairs)
        return label, transformed(support_vectors.probabilities(scores, classes, slopes, offsets), transform)
    if classes == 2:
        return label, for_two_classes(scores, transform, is_signed=transform == "NONE")
    return label, transformed(scores, transform)


def _linear(x: Tensor, weights: np.ndarray, intercepts: np.ndarray) -> Tensor:
    same_size(x.shape[1], weights.shape[1], "the numbers of features and of coefficients")
    return gemm(x, constant(weights.T.copy()), constant(intercepts))


def _similarities(call: OnnxCall, x: Tensor, count: int) -> Tensor:
    parameters = numbers(call, "kernel_params", np.float32, 3, default=0).tolist()
    kernel = support_vectors.KernelFunction(call.attribute("kernel_type", "LINEAR"), *parameters)
    return support_vectors.similarities(x, matrix(call, "support_vectors", count), kernel)
