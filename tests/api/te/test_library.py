"""The public operators, against NumPy."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw
from tilewright import ops, te


def windows(x, size, fill=0):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=fill)
    return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::2, ::2]


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


CASES = {
    "add": (lambda x, w, b: ops.add(x, b), lambda x, w, b: x + b),
    "subtract": (lambda x, w, b: ops.subtract(1, x), lambda x, w, b: 1 - x),
    "multiply": (lambda x, w, b: ops.multiply(b, x), lambda x, w, b: b * x),
    "divide": (lambda x, w, b: ops.divide(x, 3), lambda x, w, b: x / 3),
    "relu": (lambda x, w, b: ops.relu(x), lambda x, w, b: np.maximum(x, 0)),
    "gelu": (lambda x, w, b: ops.gelu(x), lambda x, w, b: x * (np.vectorize(math.erf)(x / 2**0.5) + 1) / 2),
    "sigmoid": (lambda x, w, b: ops.sigmoid(x), lambda x, w, b: 1 / (1 + np.exp(-x))),
    "softmax": (lambda x, w, b: ops.softmax(x), lambda x, w, b: softmax(x, -1)),
    "log_softmax": (lambda x, w, b: ops.log_softmax(x, 1), lambda x, w, b: np.log(softmax(x, 1))),
    "layer_norm": (
        lambda x, w, b: ops.layer_norm(x, bias=b),
        lambda x, w, b: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) + b,
    ),
    "matmul": (lambda x, w, b: ops.matmul(x, b), lambda x, w, b: x @ b),
    "conv2d": (
        lambda x, w, b: ops.conv2d(x, w, b, stride=2, padding=(1, 1)),
        lambda x, w, b: np.einsum("ncijkl,fckl->nfij", windows(x, 3), w) + b[:, None, None],
    ),
    "max_pool2d": (lambda x, w, b: ops.max_pool2d(x, 2, padding=1), lambda x, w, b: windows(x, 2, -9).max((4, 5))),
    "avg_pool2d": (lambda x, w, b: ops.avg_pool2d(x, 3, 2, 1), lambda x, w, b: windows(x, 3).mean((4, 5))),
    "reshape": (lambda x, w, b: ops.reshape(x, (x.shape[0], -1)), lambda x, w, b: x.reshape(2, -1)),
    "transpose": (lambda x, w, b: ops.transpose(x, (0, -1, 1, 2)), lambda x, w, b: x.transpose(0, 3, 1, 2)),
    "concat": (lambda x, w, b: ops.concat([x, x], -2), lambda x, w, b: np.concatenate([x, x], -2)),
    "pad": (lambda x, w, b: ops.pad(b, [(1, 2)], 7), lambda x, w, b: np.pad(b, [(1, 2)], constant_values=7)),
    "sum": (lambda x, w, b: ops.sum(x), lambda x, w, b: x.sum()),
    "mean": (lambda x, w, b: ops.mean(x, (0, -1), keepdims=True), lambda x, w, b: x.mean((0, -1), keepdims=True)),
    "max": (lambda x, w, b: ops.max(x, 2), lambda x, w, b: x.max(2)),
}


def test_the_operators_are_numpys():
    inputs = [te.placeholder(shape, name=str(shape)) for shape in [("n", 3, 5, 4), (4, 3, 3, 3), (4,)]]
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in [(2, 3, 5, 4), (4, 3, 3, 3), (4,)]]
    results = tw.compile(te.graph(inputs, [build(*inputs) for build, _ in CASES.values()]))(*arrays)
    for (name, (_, reference)), found in zip(CASES.items(), results, strict=True):
        expected = np.float32(reference(*arrays))
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, err_msg=name, strict=True)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ops.softmax(x, 2), "ops.softmax: axis 2 is out of range"),
        (lambda x: ops.matmul(x, x), "ops.matmul: the inner sizes"),
        (lambda x: ops.add(x, te.placeholder((3,), "int32")), "must have one type"),
        (lambda x: ops.mean(te.placeholder((3,), "int32")), "must be floats"),
        (lambda x: ops.relu("x"), "must be te tensors, not str"),
        (lambda x: ops.reshape(x, (4, -1)), "cannot reshape 6 elements"),
        (lambda x: ops.conv2d(x, x), "must have rank 4"),
        (lambda x: ops.pad(x, [1, 2]), "a pair for each"),
        (lambda x: ops.concat([]), "ops.concat"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises(tw.ModelError, match=message):
        build(te.placeholder((2, 3)))
