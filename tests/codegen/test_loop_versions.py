"""The loop passes that make versions of a loop, and the rule for dot products, keep every value."""

import re

import numpy as np
import onnxruntime as ort
import pytest
from reference import parse
from small_models import noise
from small_network import with_weights

import tilewright as tw

SIZES = [(1, 1), (3, 5), (4, 8), (13, 22)]


def compare(nodes, channels, *, debug=False, **weights):
    """Compiles once for dynamic sizes and once for fixed ones, and returns the former's schedule."""
    text = f"(float[n,{channels},h,w] x) => (float[?,?,?,?] y) {{ {nodes} }}"
    model = with_weights(parse(text), **{name: noise(*shape) for name, shape in weights.items()})
    session = ort.InferenceSession(model.SerializeToString())
    dynamic = tw.compile(model, threads=2, debug=debug)
    for size in SIZES:
        x = noise(2, channels, *size)
        (want,) = session.run(None, {"x": x})
        np.testing.assert_allclose(dynamic(x), want, atol=1e-4 * abs(want).max())
    np.testing.assert_allclose(tw.compile(model, {"x": x.shape})(x), want, atol=1e-4 * abs(want).max())
    return dynamic.source("schedule")


@pytest.mark.parametrize(("channels", "filters"), [(20, 2), (24, 3), (35, 4)])
@pytest.mark.parametrize("epilogue", ["Identity", "Tanh"])
def test_a_convolution_with_few_filters_is_vectorised_along_its_channels(channels, filters, epilogue):
    nodes = f"a = Conv(x, A)  b = Conv<pads=[1,2,1,2]>(a, B)  y = {epilogue}(b)"
    schedule = compare(nodes, 8, A=(channels, 8, 1, 1), B=(filters, channels, 3, 5), debug=filters == 3)
    assert re.search(r"vectorize\(t\d+_r2i\)", schedule)


def test_one_filter_sums_several_rows_at_once():
    schedule = compare("a = Conv(x, A)  b = Relu(a)  y = Conv(b, B)", 8, A=(68, 8, 1, 1), B=(1, 68, 1, 1))
    assert re.search(r"unroll\(t\d+_i2i?\)\n.*vectorize\(t\d+_r0i\)", schedule)


@pytest.mark.parametrize("widths", [(64, 32), (40, 19), (3, 70)])
def test_a_concat_along_the_vector_axis(widths):
    first, second = widths
    nodes = "a = Conv(x, A)  b = Conv(x, B)  c = Concat<axis=1>(a, b, a)  y = Conv(c, C)"
    compare(nodes, 8, A=(first, 8, 1, 1), B=(second, 8, 1, 1), C=(16, 2 * first + second, 1, 1))


def test_winograd_on_channels_first_data_at_the_borders_and_inside():
    compare("a = Conv<pads=[1,1,1,1]>(x, A)  y = Relu(a)", 32, A=(40, 32, 3, 3))
