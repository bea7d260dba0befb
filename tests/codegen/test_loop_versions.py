"""The loop passes that make versions of a loop, and the rule for dot products, keep every value."""

import re

import numpy as np
import onnxruntime as ort
import pytest
from reference import parse
from small_models import noise
from small_network import with_weights

import tilewright as tw

SIZES = [(1, 1), (3, 5), (4, 8), (13, 42)]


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


@pytest.mark.parametrize("first", ["Identity(x)", "Conv(x, A)"], ids=["channels first", "channels last"])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_large_depthwise_window_at_the_borders_and_inside(first, stride):
    nodes = f"a = {first}  y = Conv<pads=[2,3,2,3], group=16, strides=[{stride},{stride}]>(a, B)"
    compare(nodes, 16, A=(16, 16, 1, 1), B=(16, 1, 5, 7))


def test_attention_has_a_version_for_a_few_queries():
    model = parse("""(float[2,t,24] q, float[2,n,24] k, float[2,n,24] v) => (float[2,t,24] y)
        { a = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, a)  p = Softmax(s)  y = MatMul(p, v) }""")
    compiled, session = tw.compile(model, threads=2), ort.InferenceSession(model.SerializeToString())
    kernels = {}
    for queries, keys in [(0, 9), (1, 1), (1, 77), (3, 20), (4, 130), (5, 33), (40, 61)]:
        feeds = {"q": noise(2, queries, 24), "k": noise(2, keys, 24), "v": noise(2, keys, 24) + 1}
        want = session.run(None, feeds)[0] if queries else np.zeros((2, 0, 24))
        np.testing.assert_allclose(compiled(**feeds), want, atol=1e-4)
        if keys in (77, 61):
            kernels[queries] = {kernel.name for kernel in compiled.profile(feeds)}
    assert kernels[1] != kernels[40]
    assert {task.name for task in tw.tasks(model, threads=2)} == kernels[1] | kernels[40]


def test_a_transposed_result_with_every_length_of_tail():
    model = parse("(float[n,w,16] x) => (float[n,16,w] y) { y = Transpose<perm=[0,2,1]>(x) }")
    compiled = tw.compile(model)
    for width in range(35):
        x = noise(2, width, 16)
        np.testing.assert_array_equal(compiled(x), x.transpose(0, 2, 1))


@pytest.mark.parametrize("element", ["float", "double", "int16"])
def test_a_transposed_operand_with_every_length_of_tail(element):
    model = parse(f"({element}[n,20,w] x) => ({element}[n,w,20] y) {{ y = Transpose<perm=[0,2,1]>(x) }}")
    dynamic = tw.compile(model)
    for width in range(35):
        x = (100 * noise(2, 20, width)).astype(dynamic.inputs[0].dtype)
        for compiled in (dynamic, tw.compile(model, {"x": x.shape})) if width in (9, 30) else (dynamic,):
            np.testing.assert_array_equal(compiled(x), x.transpose(0, 2, 1))


def test_a_partial_square_is_transposed_without_gathers():
    model = parse("(float[n,32,w] x) => (float[n,w,32] y) { y = Transpose<perm=[0,2,1]>(x) }")
    for shape in [("n", 32, "w"), (2, 32, 30)]:
        assert "gather" not in tw.compile(model, {"x": shape}, target="skylake-avx512").source("llvm")
