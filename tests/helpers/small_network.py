"""Models that are quick to compile, but have the kinds of kernel that real ones have."""

import numpy as np
import onnx
from reference import parse
from small_models import noise

from tilewright.driver.build import Build
from tilewright.frontends.interface import Request
from tilewright.frontends.onnx.importer import import_model
from tilewright.frontends.onnx.reader import TensorReader
from tilewright.runtime.targets import parse_target

IMAGE = noise(1, 5, 13, 11)
PIXELS, WEIGHTS = noise(64, 256), noise(256, 256)


def with_weights(model, **weights):
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def convolution_and_attention():
    model = parse("""(float[1,5,13,11] x) => (float[143,24] y) <int64[2] flat = {24,143}> {
        c = Conv<pads=[1,1,1,1]>(x, filters)  e = Erf(c)  keys = Reshape(e, flat)  tokens = Transpose(keys)
        queries = MatMul(tokens, w)  scores = MatMul(queries, keys)  p = Softmax(scores)  y = MatMul(p, tokens) }""")
    return with_weights(model, filters=noise(24, 5, 3, 3) / 8, w=noise(24, 24) / 8)


def built(model, target):
    return Build(import_model(model, TensorReader(None), Request({}, None)), parse_target(target, 2))


def dense():
    """`PIXELS @ WEIGHTS`, for any number of rows."""
    model = parse("(float[rows,256] pixels) => (float[rows,256] y) { [projection] y = MatMul(pixels, w) }")
    return with_weights(model, w=WEIGHTS)


def assert_dense(y, x=PIXELS, weights=WEIGHTS):
    np.testing.assert_allclose(y, x @ weights, rtol=1e-4, atol=1e-4 * abs(x).max(initial=1), strict=True)


def saved_with_external_data(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    return path
