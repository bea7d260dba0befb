"""Infinities, masks and huge exponents, where a zero or a shortcut of the compiler's own could spoil the answer."""

import numpy as np
import onnx
import pytest
from onnx_cases import assert_same
from operator_checks import onnxruntime_answer
from reference import Interpreted, parse

import tilewright as tw


def positive(*shape):
    return np.random.default_rng(0).uniform(1, 2, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("attributes", "weights"),
    [
        ("strides = [2, 2]", (4, 3, 3, 3)),
        ("strides = [3, 2], pads = [1, 0, 0, 1], group = 2", (4, 2, 2, 4)),
        ("strides = [4, 3], dilations = [2, 2], group = 4", (4, 1, 3, 4)),
    ],
)
def test_a_transposed_convolution_keeps_an_infinity_to_its_window(attributes, weights):
    sizes = ",".join(map(str, weights))
    model = parse(
        f"(float[1,4,h,5] x, float[{sizes}] w) => (float[?,?,?,?] y) {{ y = ConvTranspose<{attributes}>(x, w) }}"
    )
    feeds = {"x": positive(1, 4, 4, 5), "w": positive(*weights)}
    feeds["x"][0, 1, 2, 2] = np.inf
    assert_same(tw.compile(model).run(feeds), onnxruntime_answer(model, feeds), 1e-5, 0)


def test_a_transposed_convolution_keeps_an_infinite_weight_from_its_border():
    model = parse("(float[1,1,3] x) => (float[1,1,8] y) { y = ConvTranspose<strides = [2]>(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([[[np.inf, 1, 1, 1]]]), "w"))
    y = tw.compile(model)(np.ones((1, 1, 3), np.float32))
    np.testing.assert_array_equal(y[0, 0], [np.inf, 1, np.inf, 2, np.inf, 2, 1, 1])


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resizing_keeps_the_elements_that_it_lands_on(mode):
    model = parse(f"""(float[n] x) => (float[?] y) <float[1] scales = {{2}}>
        {{ y = Resize<mode = "{mode}", coordinate_transformation_mode = "asymmetric">(x, , scales) }}""")
    x = np.float32([1, 0, np.inf, 3, 4, np.nan, 5, -np.inf, 6, 7])
    np.testing.assert_array_equal(tw.compile(model)(x)[::2], x)


@pytest.mark.parametrize("samples", [0, 1])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_a_region_outside_the_data_is_zero_beside_an_infinity(samples, mode):
    model = parse(f"""(float[1,1,2,2] x, float[1,4] boxes) => (float[1,1,1,1] y) <int64[1] images = {{0}}>
        {{ y = RoiAlign<mode = "{mode}", sampling_ratio = {samples}>(x, boxes, images) }}""")
    assert tw.compile(model)(np.full((1, 1, 2, 2), np.inf, np.float32), np.float32([[5, 5, 7, 7]])).item() == 0


@pytest.mark.parametrize(
    ("kind", "exponent_kind"), [("int64", "int64"), ("int64", "uint64"), ("int32", "int64"), ("uint8", "int32")]
)
def test_integer_powers_wrap_exactly(kind, exponent_kind):
    rng, limits = np.random.default_rng(0), np.iinfo(kind)
    bases = rng.integers(limits.min, limits.max, 256, kind)
    exponents = rng.integers(0, np.iinfo(exponent_kind).max, 256, exponent_kind)
    exponents >>= (np.arange(256) % (8 * exponents.itemsize)).astype(exponent_kind)
    exact = [pow(int(base), int(exponent), 2**64) for base, exponent in zip(bases, exponents, strict=True)]
    model = parse(f"({kind}[256] a, {exponent_kind}[256] b) => ({kind}[256] y) {{ y = Pow(a, b) }}")
    for engine in (Interpreted, tw.compile):
        np.testing.assert_array_equal(engine(model).run({"a": bases, "b": exponents})[0], np.uint64(exact).astype(kind))


def test_a_large_odd_exponent_keeps_the_sign_of_a_float():
    model = tw.compile(parse("(float[3] a, int64[3] b) => (float[3] y) { y = Pow(a, b) }"))
    powers = model(np.float32([-1, -1, -2]), np.int64([2**24 + 1, 2**40, 2**40 + 1]))
    np.testing.assert_array_equal(powers, [-1, 1, -np.inf])


@pytest.mark.parametrize(
    ("kind", "node"),
    [
        ("1,1,3,4", "Attention(q, k, v, bias)"),
        ("1,3,4", "com.microsoft.MultiHeadAttention<num_heads = 1>(q, k, v, , , bias)"),
    ],
)
def test_a_wholly_masked_query_adds_nothing_to_the_gradient(kind, node):
    inputs = f"float[{kind}] q, float[{kind}] k, float[{kind}] v, float[1,1,3,3] bias"
    model = parse(f"({inputs}) => (float[{kind}] y) {{ y = {node} }}", 23)
    model.opset_import.add(domain="com.microsoft", version=1)
    gradient = tw.compile(tw.grad(tw.from_onnx(model), wrt=["q", "k", "v"], cotangent="seed"))
    q, k, v, seed = np.random.default_rng(0).standard_normal((4, *map(int, kind.split(","))), np.float32)
    bias = np.zeros((1, 1, 3, 3), np.float32)
    masked, ignored = bias.copy(), seed.copy()
    masked[..., 2, :], ignored[..., 2, :] = -np.inf, 0
    assert_same(list(gradient(q, k, v, masked, seed)), list(gradient(q, k, v, bias, ignored)), 1e-5, 1e-6)
