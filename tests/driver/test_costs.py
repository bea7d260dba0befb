"""Operators whose plain forms would cost far too much: their values, and how their work grows."""

import numpy as np
import pytest
from reference import Interpreted, parse
from small_models import noise

import tilewright as tw
from tilewright.frontends.interface import Request
from tilewright.frontends.onnx.importer import import_model
from tilewright.frontends.onnx.reader import TensorReader
from tilewright.ir.builder import MAX_SYMBOLS
from tilewright.ir.expr import index


def as_complex(x):
    return x[..., 0].astype(np.float64) + 1j * x[..., 1]


def assert_rounded_once(got, want):
    np.testing.assert_allclose(as_complex(got), want, rtol=2e-7, atol=1e-10)


def operations(model, feeds):
    """The count that the profile's rates were worked out from."""
    return sum(kernel.gflops * kernel.seconds for kernel in model.profile(feeds))


def test_a_transform_of_dynamic_length():
    model = tw.compile(parse("(float[b,n,2] x) => (float[b,n,2] y) { y = DFT(x) }"))
    for batch, length in [(1, 1), (0, 5), (2, 2), (3, 3), (1, 64), (2, 65), (1, 10_007)]:
        x = noise(batch, length, 2)
        assert_rounded_once(model.run({"x": x})[0], np.fft.fft(as_complex(x)))
    short, long = (operations(model, {"x": noise(1, length, 2)}) for length in (256, 4096))
    assert long < 2 * 16 * short


def test_an_inverse_transform_with_a_large_prime_factor():
    x = noise(2, 2 * 1009, 2)
    model = tw.compile(parse("(float[2,2018,2] x) => (float[2,2018,2] y) { y = DFT<inverse=1>(x) }"))
    assert_rounded_once(model.run({"x": x})[0], np.fft.ifft(as_complex(x)))


def test_the_gradient_of_a_transform_of_dynamic_length():
    graph = tw.from_onnx(parse("(float[b,n,2] x) => (float[b,n,2] y) { y = DFT(x) }"))
    gradient = tw.compile(tw.grad(graph, "y", wrt=["x"], cotangent="seed"))
    for length in (1, 7, 100):
        seed = noise(2, length, 2)
        assert_rounded_once(gradient.run({"x": -seed, "seed": seed})[0], length * np.fft.ifft(as_complex(seed)))


def cofactors(a):
    def minor(i, j):
        return np.linalg.det(np.delete(np.delete(a, i, 0), j, 1))

    return np.reshape([(-1) ** (i + j) * minor(i, j) for i, j in np.ndindex(a.shape)], a.shape)


@pytest.fixture(scope="module")
def determinant_gradient():
    return tw.grad(tw.from_onnx(parse("(double[n,n] x) => (double y) { y = Det(x) }")), "y", wrt=["x"])


RANDOM = np.random.default_rng(0).normal(size=(5, 5))
SINGULAR = np.array([[1.0, 2, 3], [2, 4, 6], [0, 1, 5]])


def test_the_gradient_of_a_determinant_at_every_rank(determinant_gradient):
    model = tw.compile(determinant_gradient)
    exact = [np.zeros((0, 0)), np.zeros((1, 1)), np.zeros((3, 3)), np.ones((3, 3)), SINGULAR, np.eye(4, k=1)]
    for x in [*exact, RANDOM, RANDOM[:, :4] @ RANDOM[:4], RANDOM[:, :3] @ RANDOM[:3]]:
        np.testing.assert_allclose(model.run({"x": x})[0], cofactors(x), atol=1e-11)
    assert np.isnan(model.run({"x": np.diag([0, np.nan, 0])})[0]).any()
    large = np.eye(200) + np.random.default_rng(1).normal(size=(200, 200)) / 50  # its minors would fill 12 GB
    np.testing.assert_allclose(model.run({"x": large})[0], np.linalg.det(large) * np.linalg.inv(large).T, atol=1e-11)


def test_the_second_derivative_of_a_singular_determinant(determinant_gradient):
    first, direction = determinant_gradient.outputs[0].name, RANDOM[:3, :3].copy()
    model = tw.compile(tw.grad(determinant_gradient, first, wrt=["x"], cotangent="direction"))
    want = (cofactors(SINGULAR + direction) - cofactors(SINGULAR - direction)) / 2  # exact, as they are quadratic
    np.testing.assert_allclose(model.run({"x": SINGULAR, "direction": direction})[0], want, atol=1e-11)


PARTS = [f"x{n}" for n in range(20)]
CHAIN = " ".join(f"c{n} = Concat<axis=0>(c{n - 1}, x{n})" for n in range(1, len(PARTS)))


def on_many_inputs(nodes):
    inputs = ", ".join(f"float[n{name},2] {name}" for name in PARTS)
    return parse(f"({inputs}) => (float[] y) {{ {nodes} }}")


def assert_sizes_are_short(model):
    graph = import_model(model, TensorReader(None), Request()).graph
    sizes = [index(size) for node in graph.nodes for tensor in node.outputs for size in tensor.shape]
    assert max(len(size.variables) for size in sizes) <= MAX_SYMBOLS


@pytest.mark.parametrize(
    ("nodes", "engine"),
    [
        (f"y = Concat<axis=0>({', '.join(PARTS)})", tw.compile),
        (f"c0 = Identity(x0) {CHAIN} y = Identity(c{len(PARTS) - 1})", Interpreted),
    ],
    ids=["one node", "a chain"],
)
def test_joining_many_dynamic_sizes(nodes, engine):
    model, feeds = on_many_inputs(nodes), {name: noise(n % 3, 2) + n for n, name in enumerate(PARTS)}
    assert_sizes_are_short(model)
    np.testing.assert_array_equal(engine(model).run(feeds)[0], np.concatenate(list(feeds.values())))


def test_broadcasting_many_dynamic_sizes():
    model = on_many_inputs(f"y = Sum({', '.join(PARTS)})")
    feeds = {name: np.full((3 if n == 12 else 1, 2), n, np.float32) for n, name in enumerate(PARTS)}
    assert_sizes_are_short(model)
    np.testing.assert_array_equal(tw.compile(model).run(feeds)[0], sum(feeds.values()))


def test_splitting_into_many_dynamic_sizes():
    outputs = ", ".join(f"float[] {name}" for name in PARTS)
    model = parse(f"(float[n] x, int64[20] lengths) => ({outputs}) {{ {', '.join(PARTS)} = Split(x, lengths) }}")
    lengths = np.arange(20) % 3
    x = noise(lengths.sum())
    graph = import_model(model, TensorReader(None), Request()).graph
    assert max(len(node.symbols) for node in graph.nodes) <= 2 * MAX_SYMBOLS
    parts = tw.compile(model).run({"x": x, "lengths": lengths})
    for got, want in zip(parts, np.split(x, lengths.cumsum()[:-1]), strict=True):
        np.testing.assert_array_equal(got, want)
