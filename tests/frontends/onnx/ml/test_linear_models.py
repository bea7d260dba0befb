"""Linear models and support vector machines, against ONNX Runtime."""

import numpy as np
import pytest
from ml_models import single
from onnx_cases import assert_same
from operator_checks import onnxruntime_answer
from reference import Interpreted

import tilewright as tw

X = np.random.default_rng(0).standard_normal((21, 3), np.float32)


def floats(count):
    return np.random.default_rng(count).standard_normal(count).tolist()


def agree(operator, x=X, engine=Interpreted, **attributes):
    model = single(operator, {"x": x}, **attributes)
    assert_same(engine(model).run({"x": x}), onnxruntime_answer(model, {"x": x}), atol=1e-5)


def machine(counts, kernel="RBF"):
    classes, vectors = len(counts), sum(counts)
    return {
        "classlabels_ints": list(range(10, 10 + classes)),
        "vectors_per_class": counts,
        "support_vectors": floats(3 * vectors),
        "coefficients": floats((classes - 1) * vectors),
        "rho": [value / 8 for value in floats(classes * (classes - 1) // 2)],
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
    }


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize(("rows", "labels"), [(1, "ab"), (2, "ab"), (4, "abcd")])
def test_linear_classifier(rows, labels, transform):
    weights = {"coefficients": floats(3 * rows), "intercepts": floats(rows)}
    agree("LinearClassifier", classlabels_strings=list(labels), post_transform=transform, **weights)


@pytest.mark.parametrize("targets", [1, 2])
def test_linear_regressor(targets):
    agree("LinearRegressor", targets=targets, coefficients=floats(3 * targets), intercepts=floats(targets))


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("counts", [[2, 3], [3, 1, 4, 2]])
def test_support_vector_classifier(kernel, counts):
    agree("SVMClassifier", **machine(counts, kernel))


@pytest.mark.parametrize("counts", [[2, 3], [3, 1, 4, 2]])
def test_probabilities(counts):
    attributes = machine(counts)
    pairs = len(attributes["rho"])
    agree("SVMClassifier", engine=tw.compile, prob_a=[-2.0] * pairs, prob_b=floats(pairs), **attributes)


def test_a_classifier_with_no_support_vectors():
    agree("SVMClassifier", classlabels_ints=[1, 2, 3], coefficients=floats(9), rho=[0.5], kernel_params=[0.0] * 3)


@pytest.mark.parametrize("one_class", [0, 1])
def test_support_vector_regressor(one_class):
    kernel = {"kernel_type": "POLY", "kernel_params": [0.3, -0.5, 3.0], "one_class": one_class}
    agree("SVMRegressor", n_supports=5, support_vectors=floats(15), coefficients=floats(5), rho=[0.1], **kernel)


def test_coefficients_must_suit_the_features():
    with pytest.raises(tw.ModelError, match="features and of coefficients"):
        tw.compile(single("LinearRegressor", {"x": X}, coefficients=floats(4)))
